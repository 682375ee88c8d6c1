"""Merge chains of Reshape, Transpose and Slice, and drop operators that change nothing."""

from collections.abc import Sequence

import onnx_ir as ir

from compiler.graph.builder import Builder, Rule, apply_rules
from compiler.graph.dims import Dim
from compiler.graph.inference.slices import Span, as_span, spans_of
from compiler.graph.operators import REDUCTIONS
from compiler.graph.values import (
    attribute,
    attributes,
    has_one_use,
    integers,
    operand,
    operands,
    optional_operand,
    producer,
    shape_of,
)


def merge_views(model: ir.Model) -> None:
    """Merge consecutive views, and adjacent slices of one tensor in a Concat.

    Needs canonical operators. Ensures that no Reshape, Transpose or Slice directly follows another
    of its kind.
    """
    apply_rules(model.graph, _RULES)


def keeps_order(shape: Sequence[Dim], perm: Sequence[int]) -> bool:
    """Return whether the transposition moves only axes of size 1, and so is a reshape."""
    moved = [axis for axis in perm if shape[axis] != 1]
    return moved == sorted(moved)


def _reshape(build: Builder, node: ir.Node) -> ir.Value:
    source, shape = operand(node, 0), shape_of(node.outputs[0])
    if (reduction := producer(source, *REDUCTIONS)) and _restores_axes(reduction, shape):
        settings = attributes(reduction) | {"keepdims": 1}
        return build.shaped(shape, reduction.op_type, *reduction.inputs, **settings)
    return build.reshape(source, shape)


def _restores_axes(reduction: ir.Node, shape: Sequence[Dim]) -> bool:
    """Return whether reshaping a reduction's result only gives it back the axes that it dropped."""
    axes, before = integers(optional_operand(reduction, 1)), shape_of(operand(reduction, 0))
    if not axes or attribute(reduction, "keepdims", 1) or not has_one_use(reduction.outputs[0]):
        return False
    return list(shape) == [1 if axis in axes else size for axis, size in enumerate(before)]


def _transpose(build: Builder, node: ir.Node) -> ir.Value:
    result = build.transpose(operand(node, 0), attribute(node, "perm"))
    merged = producer(result, "Transpose")
    if merged and keeps_order(shape_of(operand(merged, 0)), attribute(merged, "perm")):
        return build.reshape(operand(merged, 0), shape_of(result))
    return result


def _slice(build: Builder, node: ir.Node) -> ir.Value | None:
    earlier = producer(operand(node, 0), "Slice")
    if earlier is None:
        return None
    spans = {
        axis: Span(first.start + second.start * first.step, second.length, first.step * second.step)
        for axis, (first, second) in enumerate(zip(spans_of(earlier), spans_of(node), strict=True))
    }
    return build.slice(operand(earlier, 0), spans)


def _concat(build: Builder, node: ir.Node) -> ir.Value | None:
    axis, parts = attribute(node, "axis"), operands(node)[:1]
    for part in operands(node)[1:]:
        joined = _rejoin(build, parts[-1], part, axis)
        parts[-1:] = [parts[-1], part] if joined is None else [joined]
    build.set_inputs(*parts)
    return _drop_if_alone(build, node)


def _rejoin(build: Builder, first: ir.Value, second: ir.Value, axis: int) -> ir.Value | None:
    """Return one slice for two slices of a tensor, if the second continues the first."""
    left, right = producer(first, "Slice"), producer(second, "Slice")
    if left is None or right is None or operand(left, 0) is not operand(right, 0):
        return None
    before, after = spans_of(left), spans_of(right)
    start, length, step = before[axis]
    whole = Span(start, length + after[axis].length, step)
    before[axis] = as_span(Span(start + length * step, after[axis].length, step))
    if before != after:
        return None
    return build.slice(operand(left, 0), dict(enumerate(before)) | {axis: whole})


def _expand(build: Builder, node: ir.Node) -> ir.Value | None:
    before, after = shape_of(operand(node, 0)), shape_of(node.outputs[0])
    only_adds_axes = (1,) * (len(after) - len(before)) + before == after
    return build.reshape(operand(node, 0), after) if only_adds_axes else None


def _drop_if_unchanged(_: Builder, node: ir.Node) -> ir.Value | None:
    source, result = operand(node, 0), node.outputs[0]
    return source if (source.dtype, source.shape) == (result.dtype, result.shape) else None


def _drop_if_alone(_: Builder, node: ir.Node) -> ir.Value | None:
    return operand(node, 0) if len(node.inputs) == 1 else None


_RULES: dict[str, Rule] = {
    "Reshape": _reshape,
    "Transpose": _transpose,
    "Slice": _slice,
    "Concat": _concat,
    **dict.fromkeys(("Identity", "Cast"), _drop_if_unchanged),
    "Expand": _expand,
    **dict.fromkeys(("Min", "Max"), _drop_if_alone),
}
