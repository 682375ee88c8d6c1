"""Give each core operator one spelling: no defaults to look up, no negative axes, no auto_pad."""

import numpy as np
import onnx_ir as ir

from compiler.passes.editing import Builder, Rule, apply_rules, set_attributes
from compiler.passes.geometry import resampling_of, slice_ranges, window_of
from compiler.passes.operators import CONVOLUTIONS, POOLS, REDUCTIONS
from compiler.passes.values import (
    attribute,
    attributes,
    axis_of,
    constant,
    integers,
    operand,
    operands,
    optional_operand,
    rank_of,
    shape_of,
)


def make_explicit(model: ir.Model) -> None:
    apply_rules(model.graph, _RULES)


def reduced_axes(node: ir.Node) -> list[int] | None:
    """The axes that a reduction runs over; None where they are not constant."""
    given, rank = optional_operand(node, 1), rank_of(operand(node, 0))
    axes = [] if given is None or shape_of(given) == (0,) else integers(given)
    if axes is None:
        return None
    if not axes and not attribute(node, "noop_with_empty_axes"):
        return list(range(rank))
    return sorted({axis % rank for axis in axes})


def _window(_: Builder, node: ir.Node) -> None:
    window = window_of(node)
    set_attributes(
        node,
        kernel_shape=window.kernel,
        strides=window.strides,
        dilations=window.dilations,
        pads=window.pads,
        auto_pad=None,
        output_shape=None,
        output_padding=window.output_padding if node.op_type == "ConvTranspose" else None,
        group=attribute(node, "group", 1) if node.op_type in CONVOLUTIONS else None,
    )


def _reduction(build: Builder, node: ir.Node) -> ir.Value | None:
    axes = reduced_axes(node)
    if axes:
        build.set_inputs(operand(node, 0), axes)
        set_attributes(node, keepdims=attribute(node, "keepdims", 1), noop_with_empty_axes=None)
    return operand(node, 0) if axes == [] else None


def _axis(_: Builder, node: ir.Node) -> None:
    set_attributes(node, axis=axis_of(node, -1 if node.op_type == "Softmax" else 0))
    if node.op_type in ("ArgMax", "ArgMin"):
        set_attributes(node, keepdims=attribute(node, "keepdims", 1))


def _concat(build: Builder, node: ir.Node) -> None:
    axis = axis_of(node, 0)
    set_attributes(node, axis=axis)
    build.set_inputs(*([part for part in operands(node) if shape_of(part)[axis]] or node.inputs))


def _transpose(_: Builder, node: ir.Node) -> ir.Value | None:
    rank = rank_of(operand(node, 0))
    if rank < 2:
        return operand(node, 0)
    set_attributes(node, perm=list(attribute(node, "perm") or reversed(range(rank))))
    return None


def _slice(build: Builder, node: ir.Node) -> ir.Value | None:
    ranges = slice_ranges(node)
    return None if ranges is None else build.slice(operand(node, 0), dict(enumerate(ranges)))


def _expand(build: Builder, node: ir.Node) -> None:
    build.set_inputs(operand(node, 0), shape_of(node.outputs[0]))


def _pad(build: Builder, node: ir.Node) -> ir.Value | None:
    """Pads for every axis, none of them negative, and a scalar fill."""
    source, listed = operand(node, 0), optional_operand(node, 3)
    shape, amounts = shape_of(source), integers(operand(node, 1))
    axes = list(range(len(shape))) if listed is None else integers(listed)
    if amounts is None or axes is None:
        return None
    pads = np.zeros((2, len(shape)), np.int64)
    pads[:, axes] = np.reshape(amounts, (2, len(axes)))
    cut = np.maximum(-pads, 0).tolist()
    if any(before + after > size for before, after, size in zip(*cut, shape, strict=True)):
        return None
    source = build.slice(
        source, {axis: range(cut[0][axis], size - cut[1][axis]) for axis, size in enumerate(shape)}
    )
    if not (pads > 0).any():
        return source
    mode, fill = attribute(node, "mode", "constant"), optional_operand(node, 2)
    if fill is not None:
        fill = build.reshape(fill, ()) if mode == "constant" and 0 not in shape_of(fill) else None
    build.set_inputs(source, np.maximum(pads, 0).reshape(-1), fill)
    set_attributes(node, mode=mode)
    return None


def _resize(build: Builder, node: ir.Node) -> ir.Value | None:
    """Scales or sizes for every axis, never both, and a region only where it is read."""
    resampling, source = resampling_of(node), operand(node, 0)
    if resampling is None:
        return None
    scales = None if resampling.scales is None else np.array(resampling.scales, np.float32)
    if scales is not None:
        sizes = (scales * np.array(shape_of(source), np.float32)).astype(np.int64)
        if sizes.tolist() != resampling.output:
            return None  # keep_aspect_ratio_policy rounded a size up, which no scale can say
    region = None
    if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        given, rank = constant(optional_operand(node, 1)), rank_of(source)
        if given is None:
            return None
        region = np.array([[0] * rank, [1] * rank], np.float32)
        region[:, list(attribute(node, "axes") or range(rank))] = given.reshape(2, -1)
        region = region.reshape(-1)
    elif tuple(resampling.output) == shape_of(source):
        return source  # as ONNX Runtime does, whatever the scales are
    set_attributes(node, axes=None, keep_aspect_ratio_policy=None)
    if scales is None:
        build.set_inputs(source, region, None, resampling.output)
        return None
    build.set_inputs(source, region, scales)
    if node.meta.pop("legacy", False) and (scales < 1).any():
        # Before opset 11, the nearest pixel was rounded up along the axes that shrink.
        rounding_up = attributes(node) | {"nearest_mode": "ceil"}
        shrunk = build.op("Resize", source, None, np.minimum(scales, 1), **rounding_up)
        if (scales <= 1).all():
            return shrunk
        build.set_inputs(shrunk, None, np.maximum(scales, 1))
    return None


_RULES: dict[str, Rule] = {
    **dict.fromkeys(CONVOLUTIONS | POOLS, _window),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(("Softmax", "ArgMax", "ArgMin", "Gather"), _axis),
    "Concat": _concat,
    "Transpose": _transpose,
    "Slice": _slice,
    "Expand": _expand,
    "Pad": _pad,
    "Resize": _resize,
}
