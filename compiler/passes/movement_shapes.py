"""Output shapes of the operators that move elements, most of which take sizes as operands."""

from __future__ import annotations

from typing import TYPE_CHECKING

import onnx_ir as ir
import sympy

from compiler import dims
from compiler.dims import Dim
from compiler.passes.axes import count_flags, flags_of, per_axis, read_axes, with_ones, without
from compiler.passes.broadcasting import broadcast
from compiler.passes.reading import as_dimensions, may_be_signed, read
from compiler.passes.shape_rules import ShapeRule, Shapes
from compiler.passes.spans import SPANS, Span, span_between
from compiler.passes.values import (
    attribute,
    axis_of,
    is_static,
    operand,
    operands,
    optional_operand,
    shape_of,
    size_of,
)
from compiler.shapes import DECLARED_RANK, LARGEST_SIZE

if TYPE_CHECKING:
    from compiler.passes.editing import Builder


def _read_shape(build: Builder, node: ir.Node, index: int) -> list[Dim]:
    """Where the list's length is open, the rank that the model declares settles it."""
    given = operand(node, index)
    rank = None if is_static(given) else node.outputs[0].meta.get(DECLARED_RANK)
    return read(build, given, rank)


def _reshape(build: Builder, node: ir.Node) -> Shapes:
    source, wanted = shape_of(operand(node, 0)), _read_shape(build, node, 1)
    total = dims.product(source)
    is_free = [_is_minus_one(build, size) for size in wanted]
    build.require(dims.at_most(sum(is_free), 1), "is given more than one size of -1")
    if not attribute(node, "allowzero"):
        wanted = [_copy_if_zero(build, size, source, axis) for axis, size in enumerate(wanted)]
    given = [dims.select(free, 1, size) for free, size in zip(is_free, wanted, strict=True)]
    given = as_dimensions(build, given)
    if any(free != 0 for free in is_free):
        rest = _quotient(total, dims.product(given))
        if dims.is_static(rest) and 0 in given:
            # The count says nothing here, so the sizes that are not 0 settle it.
            rest = dims.floor_div(*(dims.product(filter(None, s)) for s in (source, given)))
        filled = [dims.select(free, rest, size) for free, size in zip(is_free, given, strict=True)]
        given = as_dimensions(build, filled)
    if dims.equal(dims.product(given), total) == 0:
        raise ValueError(f"the elements do not fill the shape {given}")
    return [given]


def _is_minus_one(build: Builder, size: Dim) -> Dim:
    """Arithmetic on sizes that comes to -1 is a fault, and gets the error of a negative size."""
    is_chosen = dims.is_static(size) or may_be_signed(size) or size.has(dims.Select)
    return dims.equal(size, -1) if is_chosen and not build.facts.is_size(size) else 0


def _copy_if_zero(build: Builder, size: Dim, source: dims.Shape, axis: int) -> Dim:
    is_zero = 0 if build.facts.least(size) > 0 else dims.equal(size, 0)
    if axis >= len(source):
        build.require(1 - is_zero, f"is given a 0 for axis {axis}, which its input does not have")
        return size
    if is_zero == 0 or size == source[axis]:
        return size
    inputs = dims.symbols_of(*(dim for value in build.graph.inputs for dim in shape_of(value)))
    if dims.is_static(size) or not dims.symbols_of(size) <= inputs:
        return dims.select(is_zero, source[axis], size)
    # Such a 0 is an accident of an empty input. Following it would hide every size behind it.
    build.require(
        dims.any_of(1 - is_zero, dims.equal(source[axis], 0)),
        f"is given a 0 for axis {axis}, which ONNX reads as {{}}: the model cannot take this "
        "empty input",
        source[axis],
    )
    return size


def _quotient(total: Dim, part: Dim) -> Dim:
    if dims.is_static(part):
        return dims.floor_div(total, part)
    return dims.floor_div(*sympy.cancel(total / part).as_numer_denom())


def _flatten(_: Builder, node: ir.Node) -> Shapes:
    shape, axis = shape_of(operand(node, 0)), axis_of(node, 1)
    return [(dims.product(shape[:axis]), dims.product(shape[axis:]))]


def _squeeze(build: Builder, node: ir.Node) -> Shapes:
    shape, given = shape_of(operand(node, 0)), optional_operand(node, 1)
    if given is not None and size_of(given) != 0:
        axes = read_axes(build, given, len(shape))
        flags = flags_of(axes, len(shape))
        count = count_flags(build, axes, flags)
        for flag, size in zip(flags, shape, strict=True):
            problem = "cannot remove an axis of {} elements"
            build.require(dims.any_of(1 - flag, dims.equal(size, 1)), problem, size)
        return [as_dimensions(build, without(shape, flags, count))]
    shape = tuple(size for size in shape if size != 1)
    flags = [dims.equal(size, 1) for size in shape]
    open_count = sum(flag != 0 for flag in flags)
    count = len(shape) - node.outputs[0].meta.get(DECLARED_RANK, len(shape))
    count = count if 0 <= count <= open_count else 0
    build.require(
        dims.equal(sum(flags), count),
        f"names no axes, so it was compiled for a result of {len(shape) - count} dimensions, and "
        "these sizes give another number. Pin the sizes with --shape, or export it with axes",
    )
    if count == open_count:
        flags = [int(flag != 0) for flag in flags]
    return [without(shape, flags, count)]


def _unsqueeze(build: Builder, node: ir.Node) -> Shapes:
    shape, given = shape_of(operand(node, 0)), operand(node, 1)
    rank = len(shape) + len(read(build, given))
    axes = read_axes(build, given, rank)
    flags = flags_of(axes, rank)
    count_flags(build, axes, flags)
    return [as_dimensions(build, with_ones(shape, flags))]


def _concat(build: Builder, node: ir.Node) -> Shapes:
    axis, shapes = axis_of(node, 0), [shape_of(part) for part in operands(node)]
    # ONNX Runtime ignores an empty part's other sizes, so those of a part with rows come first.
    shapes = [shape for shape in shapes if shape[axis] != 0] or shapes
    shapes.sort(key=lambda shape: build.facts.least(shape[axis]) < 1)
    columns = zip(*shapes, strict=True)
    result = [min(sizes, key=lambda size: not dims.is_static(size)) for sizes in columns]
    result[axis] = sum(shape[axis] for shape in shapes)
    return [result]


def _split(build: Builder, node: ir.Node) -> Shapes:
    shape, axis, count = shape_of(operand(node, 0)), axis_of(node, 0), len(node.outputs)
    size, given = shape[axis], optional_operand(node, 1)
    if given is not None and size_of(given) != 0:
        parts = read(build, given, count)
    elif node.meta.get("evenly"):
        parts = [dims.floor_div(size, count)] * count
    else:
        parts = [dims.ceil_div(size, count)] * (count - 1)
        parts.append(size - sum(parts))
    problem = "cannot split {} elements into parts that add up to {}"
    build.require(dims.equal(sum(parts), size), problem, size, sum(parts))
    return [(*shape[:axis], part, *shape[axis + 1 :]) for part in as_dimensions(build, parts)]


def _slice(build: Builder, node: ir.Node) -> Shapes:
    shape, listed, given = shape_of(operand(node, 0)), *(optional_operand(node, i) for i in (3, 4))
    counts = [size_of(value) for value in operands(node)[1:] if is_static(value)]
    starts = read(build, operand(node, 1), counts[0] if counts else None)
    count, rank = len(starts), len(shape)
    ends = read(build, operand(node, 2), count)
    axes = range(count) if listed is None else read_axes(build, listed, rank, count)
    steps = [1] * count if given is None else read(build, given, count)
    count_flags(build, axes, flags_of(axes, rank))
    for step in steps:
        build.require(1 - dims.equal(step, 0), "is given a step of 0")
    if not dims.is_static(*axes):
        ends = [min(end, LARGEST_SIZE) if dims.is_static(end) else end for end in ends]
    lists = ((starts, 0), (ends, LARGEST_SIZE), (steps, 1))
    columns = (per_axis(axes, items, [default] * rank) for items, default in lists)
    spans = [span_between(build.facts, *bounds) for bounds in zip(shape, *columns, strict=True)]
    lengths = [
        size if span.length == size else as_dimensions(build, [span.length])[0]
        for span, size in zip(spans, shape, strict=True)
    ]
    node.meta[SPANS] = [Span(s.start, n, s.step) for s, n in zip(spans, lengths, strict=True)]
    return [lengths]


def _expand(build: Builder, node: ir.Node) -> Shapes:
    source, wanted = shape_of(operand(node, 0)), as_dimensions(build, read(build, operand(node, 1)))
    for have, want in zip(reversed(source), reversed(wanted), strict=False):
        fits = dims.any_of(dims.equal(have, want), dims.equal(have, 1), dims.equal(want, 1))
        build.require(fits, "cannot broadcast {} elements to {}", have, want)
    return [broadcast([source, wanted])]


def _constant_of_shape(build: Builder, node: ir.Node) -> Shapes:
    return [as_dimensions(build, _read_shape(build, node, 0))]


def _tile(build: Builder, node: ir.Node) -> Shapes:
    shape = shape_of(operand(node, 0))
    repeats = as_dimensions(build, read(build, operand(node, 1), len(shape)))
    build.set_inputs(operand(node, 0), repeats)
    return [[count * size for count, size in zip(repeats, shape, strict=True)]]


def _pad(build: Builder, node: ir.Node) -> Shapes:
    """Also gives the node pads for every axis."""
    shape, listed = shape_of(operand(node, 0)), optional_operand(node, 3)
    rank = len(shape)
    axes = range(rank) if listed is None else read_axes(build, listed, rank)
    pads = read(build, operand(node, 1), 2 * len(axes))
    before, after = (per_axis(axes, p, [0] * rank) for p in (pads[: len(axes)], pads[len(axes) :]))
    build.set_inputs(operand(node, 0), before + after, optional_operand(node, 2))
    sizes = [dims.canonical(sum(parts)) for parts in zip(shape, before, after, strict=True)]
    for size in set(sizes) - set(shape):
        build.require(dims.at_most(0, size), "crops more than its input has")
    return [sizes]


def _depth_to_space(build: Builder, node: ir.Node) -> Shapes:
    batch, channels, height, width = shape_of(operand(node, 0))
    block = attribute(node, "blocksize")
    return [(batch, _divided(build, channels, block**2), height * block, width * block)]


def _space_to_depth(build: Builder, node: ir.Node) -> Shapes:
    batch, channels, *sides = shape_of(operand(node, 0))
    block = attribute(node, "blocksize")
    return [(batch, channels * block**2, *(_divided(build, side, block) for side in sides))]


def _divided(build: Builder, size: Dim, divisor: int) -> Dim:
    quotient = dims.floor_div(size, divisor)
    problem = f"needs a multiple of {divisor}, not {{}}"
    build.require(dims.equal(quotient * divisor, size), problem, size)
    return quotient


RULES: dict[str, ShapeRule] = {
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "Expand": _expand,
    "ConstantOfShape": _constant_of_shape,
    "Tile": _tile,
    "Pad": _pad,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
