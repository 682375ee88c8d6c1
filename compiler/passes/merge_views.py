"""Merge chains of Reshapes, Transposes and Slices, and drop operators that change nothing."""

from collections.abc import Sequence

import onnx_ir as ir

from compiler.passes.editing import Builder, Rule, apply_rules
from compiler.passes.geometry import slice_ranges
from compiler.passes.values import attribute, operand, producer, shape_of


def merge_views(model: ir.Model) -> None:
    apply_rules(model.graph, _RULES)


def keeps_order(shape: Sequence[int], perm: Sequence[int]) -> bool:
    """Whether the transposition moves only axes of size 1, and so is a reshape."""
    moved = [axis for axis in perm if shape[axis] != 1]
    return moved == sorted(moved)


def _reshape(build: Builder, node: ir.Node) -> ir.Value:
    return build.reshape(operand(node, 0), shape_of(node.outputs[0]))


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
    outer, inner = slice_ranges(earlier), slice_ranges(node)
    if outer is None or inner is None:
        return None
    ranges = {}
    for axis, (first, second) in enumerate(zip(outer, inner, strict=True)):
        start, step = first.start + second.start * first.step, first.step * second.step
        ranges[axis] = range(start, start + len(second) * step, step)
    return build.slice(operand(earlier, 0), ranges)


def _drop_if_unchanged(_: Builder, node: ir.Node) -> ir.Value | None:
    source, result = operand(node, 0), node.outputs[0]
    return source if (source.dtype, source.shape) == (result.dtype, result.shape) else None


def _drop_if_alone(_: Builder, node: ir.Node) -> ir.Value | None:
    return operand(node, 0) if len(node.inputs) == 1 else None


_RULES: dict[str, Rule] = {
    "Reshape": _reshape,
    "Transpose": _transpose,
    "Slice": _slice,
    **dict.fromkeys(("Identity", "Cast", "Expand"), _drop_if_unchanged),
    **dict.fromkeys(("Concat", "Min", "Max"), _drop_if_alone),
}
