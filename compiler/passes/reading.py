"""Operands that are sizes, read at run time where the compiler cannot tell them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from compiler import dims
from compiler.dims import Dim
from compiler.passes.names import fresh_name
from compiler.passes.nodes import bind
from compiler.passes.size_arithmetic import (
    MOVEMENTS,
    TRACKED_TYPES,
    apply,
    can_track,
    count_terms,
    data_operands,
)
from compiler.passes.values import Array, OpenFormError, is_static, operand, shape_of, size_of
from compiler.shapes import DOMAIN, LARGEST_SIZE, SIZES, sizes_of

if TYPE_CHECKING:
    from compiler.passes.editing import Builder

# The key in a graph's `meta` of the expressions already cut, while its nodes are walked in order.
CUTS = "cuts"
_MOST_TERMS = 40
_DEEPEST_LOOK = 12
# These give the same sizes from operands that were limited to LARGEST_SIZE.
_SEEN_THROUGH = MOVEMENTS | {"Cast", "Where", "Min", "Max", "ReduceMin", "ReduceMax", "Not"}
# So do these, while all operands but one are moderate.
_SEEN_THROUGH_ONE = frozenset({"Add", "Sub", "Mul", "Equal"})


def read(build: Builder, value: ir.Value, count: int | None = None) -> list[Dim]:
    """A tensor's elements. `count` is how many there must be, if the operator says so."""
    if count is not None:
        build.require(
            dims.equal(size_of(value), count), f"needs {count} numbers, not {{}}", size_of(value)
        )
        value = value if is_static(value) else build.reshape(value, (count,))
    if not is_static(value):
        raise OpenFormError("a list of sizes or axes whose length is only known at run time")
    if value.dtype not in TRACKED_TYPES:
        value = build.cast(value, ir.DataType.INT64)
    return list(_elements(build, value, _DEEPEST_LOOK).flat)


def _elements(build: Builder, value: ir.Value, depth: int) -> Array:
    """Looking behind the tensor keeps the 3 in a shape such as [n, 3]."""
    if (known := sizes_of(value)) is not None:
        return known
    node = value.producer()
    if node is not None and depth and _can_see_through(node):
        sources = [_elements(build, source, depth - 1) for source in data_operands(node)]
        result = apply(build, node, sources)
        if result is not None and all(count_terms(item) <= _MOST_TERMS for item in result.flat):
            return result
    reader = value.meta.get("reader")
    if reader is None or reader.graph is None:
        reader = value.meta["reader"] = _reader(build, value)
        is_signed = value.dtype != ir.DataType.BOOL
        symbols = [
            bind(reader, "size", 100 if is_signed else 1, is_signed) for _ in range(size_of(value))
        ]
        reader.outputs[0].meta[SIZES] = np.array(symbols, object).reshape(shape_of(value))
    sizes: Array = reader.outputs[0].meta[SIZES]
    return sizes


def _can_see_through(node: ir.Node) -> bool:
    if not can_track(node) or any(v.dtype not in TRACKED_TYPES for v in data_operands(node)):
        return False
    if node.op_type == "Cast" and node.outputs[0].dtype == ir.DataType.INT32:
        return operand(node, 0).dtype != ir.DataType.INT64 or _is_assembled(operand(node, 0))
    if node.op_type in _SEEN_THROUGH_ONE:
        return any(map(_is_moderate, data_operands(node)))
    return node.op_type in _SEEN_THROUGH


def _is_assembled(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and node.op_type == "Concat"


def _is_moderate(value: ir.Value) -> bool:
    sizes = sizes_of(value)
    return sizes is not None and all(abs(dims.estimate(item)) < 2**20 for item in sizes.flat)


def _reader(build: Builder, value: ir.Value) -> ir.Node:
    """It goes right behind the value, so that every user of the value can share its symbols."""
    name = fresh_name(build.graph, build.anchor.name)
    result = ir.val(name, value.dtype, value.shape)
    node = ir.node("ReadSizes", [value], domain=DOMAIN, name=name, outputs=[result])
    assert isinstance(value.graph, ir.Graph)
    if (source := value.producer()) is not None:
        value.graph.insert_after(source, node)
    else:
        value.graph.insert_before(value.graph[0], node)
    return node


def as_dimensions(build: Builder, sizes: Sequence[Dim]) -> list[Dim]:
    """The same sizes, checked not to be negative, with one symbol for each long expression."""
    assert build.anchor.graph is not None
    cuts = build.anchor.graph.meta.get(CUTS, {})
    sizes = [dims.canonical(size) for size in sizes]
    for size in sizes:
        if size in cuts:
            continue
        if not build.facts.is_size(size):
            build.require(dims.at_most(0, size), "is given the negative size {}", size)
        if may_be_signed(size) or count_terms(size) > _MOST_TERMS * 2:
            reader = _reader(build, build.sizes([size]))
            cuts[size] = bind(reader, "size", _typical(size))
            reader.outputs[0].meta[SIZES] = np.array([cuts[size]], object)
            # Larger numbers were read as this one.
            build.require(dims.less(cuts[size], LARGEST_SIZE), "is given a size that is too large")
    return [cuts.get(size, size) for size in sizes]


def may_be_signed(dim: Dim) -> bool:
    """Whether it depends on the numbers in a tensor that may hold negative ones."""
    return any(symbol.signed for symbol in dims.symbols_of(dim))


def _typical(size: Dim) -> int:
    likely = dims.estimate(size)
    return likely if likely > 0 else 32
