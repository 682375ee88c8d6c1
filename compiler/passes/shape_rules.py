"""Output shapes that ONNX's inference cannot give in symbols, or gives unlike ONNX Runtime.

A rule returns the shape of each output. It may assume a valid model where lowering checks it.
"""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from compiler import dims
from compiler.dims import Dim
from compiler.passes.broadcasting import broadcast, broadcast_sizes
from compiler.passes.geometry import window_of
from compiler.passes.nodes import bind
from compiler.passes.operators import CONVOLUTIONS, ELEMENTWISE, POOLS, RARE_ELEMENTWISE
from compiler.passes.reading import as_dimensions, read
from compiler.passes.size_arithmetic import TRACKED_TYPES
from compiler.passes.tracking import exact_floats
from compiler.passes.values import (
    OpenFormError,
    attribute,
    axis_of,
    constant,
    dtype_of,
    operand,
    operands,
    rank_of,
    shape_of,
    size_of,
)

if TYPE_CHECKING:
    from compiler.passes.editing import Builder

Shapes = Sequence[Sequence[Dim]]
ShapeRule = Callable[["Builder", ir.Node], Shapes]


def _elementwise(_: Builder, node: ir.Node) -> Shapes:
    is_one_way = node.op_type in ("Clip", "PRelu")
    return [broadcast(map(shape_of, operands(node)[: 1 if is_one_way else None]))]


def _window(build: Builder, node: ir.Node) -> Shapes:
    batch, channels, *sizes = shape_of(operand(node, 0))
    if node.op_type in CONVOLUTIONS:
        groups = int(attribute(node, "group", 1))
        first, second = shape_of(operand(node, 1))[:2]
        pair = (second * groups, first)
        taken, made = pair if node.op_type == "Conv" else pair[::-1]
        if dims.equal(taken, channels) == 0:
            raise ValueError(f"the weights are for {taken} input channels")
        channels = made
    output = window_of(node).output
    for size, result in zip(sizes, output, strict=True):
        build.require(dims.less(0, result), "needs more than {} elements for its kernel", size)
    return [(batch, channels, *output)] * len(node.outputs)


def _matmul(_: Builder, node: ir.Node) -> Shapes:
    left, right = map(shape_of, operands(node))
    columns = right[-1:] if len(right) > 1 else ()
    return [(*broadcast([left[:-2], right[:-2]]), *left[-2:-1], *columns)]


def subscripts(text: str, rank: int) -> list[str]:
    """Of one of Einsum's terms. The axes under an ellipsis are numbered from the right."""
    before, _, after = text.partition("...")
    return [*before, *map(str, range(rank - len(before) - len(after), 0, -1)), *after]


def einsum_subscripts(node: ir.Node) -> tuple[list[list[str]], list[str]]:
    """Those of each operand, and of the result."""
    inputs, arrow, output = attribute(node, "equation").replace(" ", "").partition("->")
    texts = zip(inputs.split(","), operands(node), strict=True)
    terms = [subscripts(text, rank_of(value)) for text, value in texts]
    if not arrow:
        output = "..." + "".join(c for c in sorted(string.ascii_letters) if inputs.count(c) == 1)
    dots = len({label for term in terms for label in term if label.isdigit()})
    return terms, subscripts(output, len(output) + (dots - 3 if "..." in output else 0))


def einsum_sizes(node: ir.Node) -> dict[str, Dim]:
    sizes: dict[str, Dim] = {}
    for term, value in zip(einsum_subscripts(node)[0], operands(node), strict=True):
        for label, size in zip(term, shape_of(value), strict=True):
            sizes[label] = broadcast_sizes([sizes.get(label, 1), size])
    return sizes


def _einsum(_: Builder, node: ir.Node) -> Shapes:
    sizes = einsum_sizes(node)
    return [[sizes[label] for label in einsum_subscripts(node)[1]]]


def _range(build: Builder, node: ir.Node) -> Shapes:
    start, limit, delta = (build.reshape(value, ()) for value in operands(node))
    exact = [exact_floats(build, value) for value in (start, limit, delta)]
    first, last, step = (None if array is None else array.item() for array in exact)
    if first is not None and last is not None and step is not None:
        distance, step = (last - first, step)
        for _ in range(2):  # clear the fractions on both sides
            distance, step = step, distance
            scale = 1 if dims.is_static(step) else step.as_numer_denom()[1]
            distance, step = distance * scale, step * scale
    elif dtype_of(start).is_floating_point():
        start, limit, delta = (build.cast(v, ir.DataType.DOUBLE) for v in (start, limit, delta))
        (stands_still,) = read(build, build.op("Equal", delta, 0))
        build.require(dims.equal(stands_still, 0), "is given a step of 0")
        turns = build.op("Ceil", build.op("Div", build.op("Sub", limit, start), delta))
        (distance,), step = read(build, build.op("Clip", turns, 0, 2**50)), 1
    else:
        if start.dtype not in TRACKED_TYPES:
            start, limit = (build.cast(value, ir.DataType.INT64) for value in (start, limit))
        (distance,), (step,) = read(build, build.op("Sub", limit, start)), read(build, delta)
    build.require(1 - dims.equal(step, 0), "is given a step of 0")
    if dims.is_static(step := dims.canonical(step)) and step > 0:
        count = dims.floor_div(distance + step - 1, step)
    else:
        count = -dims.floor_div(-distance, step)
    return [as_dimensions(build, [count if build.facts.is_size(count) else dims.maximum(count, 0)])]


def _top_k(build: Builder, node: ir.Node) -> Shapes:
    shape, axis = list(shape_of(operand(node, 0))), axis_of(node, -1)
    (count,) = read(build, operand(node, 1), 1)
    fits = dims.all_of(dims.at_most(0, count), dims.at_most(count, shape[axis]))
    build.require(fits, "cannot take the top {} of {} elements", count, shape[axis])
    (shape[axis],) = as_dimensions(build, [count])
    build.set_inputs(operand(node, 0), [shape[axis]])
    return [shape, shape]


def _found(node: ir.Node, among: Dim) -> Dim:
    return bind(node, "count", max(1, min(dims.estimate(among), 100)))


def _non_zero(_: Builder, node: ir.Node) -> Shapes:
    source = operand(node, 0)
    array = constant(source)
    count = _found(node, size_of(source)) if array is None else np.count_nonzero(array)
    return [(max(rank_of(source), 1), count)]


def _suppression(_: Builder, node: ir.Node) -> Shapes:
    return [(_found(node, size_of(operand(node, 1))), 3)]


def _unique(_: Builder, node: ir.Node) -> Shapes:
    source, is_flat = operand(node, 0), attribute(node, "axis") is None
    shape, axis = ([size_of(source)], 0) if is_flat else (list(shape_of(source)), axis_of(node, 0))
    total, shape[axis] = shape[axis], _found(node, shape[axis])
    return [shape, [shape[axis]], [total], [shape[axis]]]


def _gather(build: Builder, node: ir.Node) -> Shapes:
    shape, axis = shape_of(operand(node, 0)), axis_of(node, 0)
    indices = constant(operand(node, 1))
    if indices is not None and indices.size:
        needed = max(int(indices.max()) + 1, -int(indices.min()))
        problem = "reads past the {} elements of its input"
        build.require(dims.at_most(needed, shape[axis]), problem, shape[axis])
    return [(*shape[:axis], *shape_of(operand(node, 1)), *shape[axis + 1 :])]


def _gather_nd(_: Builder, node: ir.Node) -> Shapes:
    *outer, depth = shape_of(operand(node, 1))
    if not dims.is_static(depth):
        raise OpenFormError("indices whose last dimension is only known at run time")
    return [(*outer, *shape_of(operand(node, 0))[attribute(node, "batch_dims", 0) + depth :])]


def _roi_align(_: Builder, node: ir.Node) -> Shapes:
    sides = (attribute(node, f"output_{side}", 1) for side in ("height", "width"))
    return [(shape_of(operand(node, 1))[0], shape_of(operand(node, 0))[1], *sides)]


def _grid_sample(_: Builder, node: ir.Node) -> Shapes:
    return [(*shape_of(operand(node, 0))[:2], *shape_of(operand(node, 1))[1:-1])]


def _like(index: int) -> ShapeRule:
    return lambda _, node: [shape_of(operand(node, index))]


RULES: dict[str, ShapeRule] = {
    **dict.fromkeys(ELEMENTWISE | RARE_ELEMENTWISE | {"Sum", "Mean"}, _elementwise),
    **dict.fromkeys(CONVOLUTIONS | POOLS, _window),
    "MatMul": _matmul,
    "Einsum": _einsum,
    "Range": _range,
    "TopK": _top_k,
    "NonZero": _non_zero,
    "NonMaxSuppression": _suppression,
    "Unique": _unique,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "GatherElements": _like(1),
    "RoiAlign": _roi_align,
    "GridSample": _grid_sample,
}
