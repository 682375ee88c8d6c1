"""What operators do to small integer and bool tensors whose elements are dimensions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from compiler import dims
from compiler.dims import Dim
from compiler.passes.spans import spans_of
from compiler.passes.values import (
    Array,
    attribute,
    constant,
    dtype_of,
    integers,
    is_resolved,
    is_static,
    kind,
    operand,
    operands,
    optional_operand,
    shape_of,
    size_of,
)

if TYPE_CHECKING:
    from compiler.passes.editing import Builder

TRACKED_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
_MOST_ELEMENTS = 64
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
MOVEMENTS = frozenset({*_RESHAPES, "Concat", "Slice", "Gather", "Transpose", "Expand"})


def is_small(value: ir.Value) -> bool:
    return is_static(value) and size_of(value) <= _MOST_ELEMENTS


def data_operands(node: ir.Node) -> list[ir.Value]:
    """Those whose elements make up the result's; the others say which and where."""
    return (
        operands(node) if kind(node) in {*_FORMULAS, "Concat", "Div", "Mod"} else [operand(node, 0)]
    )


@functools.lru_cache(maxsize=1 << 16)
def count_terms(dim: Dim) -> int:
    return 1 + sum(map(count_terms, getattr(dim, "args", ())))


def can_track(node: ir.Node) -> bool:
    return (
        kind(node) in _TRACKED
        and node.outputs[0].dtype in TRACKED_TYPES
        and is_resolved(node)
        and all(map(is_small, (*data_operands(node), node.outputs[0])))
    )


def apply(build: Builder, node: ir.Node, arrays: Sequence[Array]) -> Array | None:
    """The node's result for these elements of its data operands."""
    if node.op_type in MOVEMENTS:
        return move(node, arrays)
    if node.op_type in _REDUCTIONS:
        return _reduce(node, arrays[0])
    if node.op_type == "Cast":
        return each(functools.partial(_cast, dtype_of(node.outputs[0])), *arrays)
    if node.op_type in ("Div", "Mod"):
        return each(functools.partial(_divide, build, node), *arrays)
    if node.op_type == "Equal":
        return each(functools.partial(_equal, build), *arrays)
    return each(_FORMULAS[node.op_type], *arrays)


def each(function: Callable[..., Any], *arrays: Array) -> Array:
    return np.array(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def move(node: ir.Node, arrays: Sequence[Array]) -> Array | None:
    data, shape = arrays[0], shape_of(node.outputs[0])
    if node.op_type == "Concat":
        return np.concatenate(arrays, attribute(node, "axis"))
    if node.op_type == "Transpose":
        return data.transpose(attribute(node, "perm"))
    if node.op_type == "Expand":
        return np.broadcast_to(data, shape)
    if node.op_type == "Gather":
        indices = constant(operand(node, 1))
        if indices is None:
            return None
        data = np.array(data.take(indices, attribute(node, "axis", 0)), object)
    if node.op_type == "Slice":
        for axis, (start, length, step) in enumerate(spans_of(node)):
            if not dims.is_static(start, step):
                return None
            data = data.take(start + step * np.arange(length), axis)
    return data.reshape(shape)


def _reduce(node: ir.Node, data: Array) -> Array | None:
    given = optional_operand(node, 1)
    axes = [] if given is None else integers(given)
    if axes is None or data.size == 0 or attribute(node, "noop_with_empty_axes"):
        return None
    combine = np.frompyfunc(_REDUCTIONS[node.op_type], 2, 1)
    for axis in axes or range(data.ndim):
        data = combine.reduce(data, axis, keepdims=True)
    return each(dims.canonical, data).reshape(shape_of(node.outputs[0]))


def _cast(dtype: ir.DataType, item: Dim) -> Dim:
    if dtype == ir.DataType.BOOL:
        return item if dims.bounds(item) == (0, 1) else dims.canonical(1 - dims.equal(item, 0))
    return int(np.array(item).astype(dtype.numpy())) if dims.is_static(item) else item


def _equal(build: Builder, a: Dim, b: Dim) -> Dim:
    if dims.is_static(b) and b < 0 and build.facts.is_size(a):
        return 0  # how exporters ask whether a size means "as it is"
    return dims.equal(a, b)


def truncate(build: Builder, a: Dim, b: Dim) -> Dim:
    a, b = dims.canonical(a), dims.canonical(b)
    signs = [0 if build.facts.is_size(item) else dims.less(item, 0) for item in (a, b)]
    return dims.select(dims.equal(*signs), dims.floor_div(a, b), -dims.floor_div(-a, b))


def _divide(build: Builder, node: ir.Node, a: Dim, b: Dim) -> Dim:
    build.require(1 - dims.equal(b, 0), "divides by zero")
    if node.op_type == "Div":
        return truncate(build, a, b)
    quotient = truncate(build, a, b) if attribute(node, "fmod") else dims.floor_div(a, b)
    return dims.canonical(a - quotient * b)


def _folded(combine: Callable[[Dim, Dim], Dim]) -> Callable[..., Dim]:
    return lambda *items: dims.canonical(functools.reduce(combine, items))


_FORMULAS: dict[str, Callable[..., Dim]] = {
    "Add": _folded(operator.add),
    "Sub": _folded(operator.sub),
    "Mul": _folded(operator.mul),
    "Min": _folded(dims.minimum),
    "Max": _folded(dims.maximum),
    "Neg": lambda a: dims.canonical(-a),
    "Abs": lambda a: dims.maximum(a, -a),
    "Where": dims.select,
    "Equal": dims.equal,
    "Less": dims.less,
    "LessOrEqual": dims.at_most,
    "Greater": lambda a, b: dims.less(b, a),
    "GreaterOrEqual": lambda a, b: dims.at_most(b, a),
    "And": dims.all_of,
    "Or": dims.any_of,
    "Xor": lambda a, b: dims.canonical(1 - dims.equal(a, b)),
    "Not": lambda a: dims.canonical(1 - a),
}
_REDUCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "ReduceSum": operator.add,
    "ReduceProd": operator.mul,
    "ReduceMin": dims.minimum,
    "ReduceMax": dims.maximum,
}
_TRACKED = frozenset({*MOVEMENTS, *_FORMULAS, *_REDUCTIONS, "Cast", "Div", "Mod"})
