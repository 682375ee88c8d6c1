"""Express windows over volumes as windows over planes."""

from typing import Any

import onnx_ir as ir

from compiler import dims
from compiler.passes.editing import Builder, Rule, apply_rules
from compiler.passes.geometry import window_of
from compiler.passes.spans import Span
from compiler.passes.values import (
    is_used,
    operand,
    optional_operand,
    rank_of,
    shape_of,
)

# The attributes that have a number for each axis, and the one that leaves an axis as it is.
_PER_AXIS = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 0, "pads": 0}


def rewrite_volumes(model: ir.Model) -> None:
    apply_rules(model.graph, RULES)


def _along(node: ir.Node, *axes: int | None) -> dict[str, Any]:
    """The node's attributes for a window over these of its three axes. None adds an idle axis."""
    settings = {name: item.value for name, item in node.attributes.items()}
    for name in settings.keys() & _PER_AXIS:
        numbers = settings[name]
        settings[name] = [
            _PER_AXIS[name] if axis is None else numbers[side + axis]
            for side in range(0, len(numbers), 3)
            for axis in axes
        ]
    if "output_shape" in settings:
        settings["output_shape"] = list(settings["output_shape"][-2:])
    return settings


def _as_planes(build: Builder, volume: ir.Value) -> ir.Value:
    batch, channels, depth, height, width = shape_of(volume)
    slices = build.transpose(volume, (0, 2, 1, 3, 4))
    return build.reshape(slices, (batch * depth, channels, height, width))


def _as_volume(build: Builder, planes: ir.Value, batch: dims.Dim, depth: dims.Dim) -> ir.Value:
    slices = build.reshape(planes, (batch, depth, *shape_of(planes)[1:]))
    return build.transpose(slices, (0, 2, 1, 3, 4))


def _pad_axis(
    build: Builder, value: ir.Value, axis: int, before: dims.Dim, length: dims.Dim
) -> ir.Value:
    """Zeros before and behind, or a crop, to give this length."""
    shape = shape_of(value)
    pads = [0] * 2 * len(shape)
    pads[axis :: len(shape)] = before, length - shape[axis] - before
    return build.op("Pad", value, pads)


def _convolution(build: Builder, node: ir.Node) -> ir.Value | None:
    """The planes that a window's depth covers become more channels of one plane."""
    source, weights = operand(node, 0), operand(node, 1)
    if rank_of(source) != 5:
        return None
    window = window_of(node)
    batch, channels, depth, *plane = shape_of(source)
    taps, stride, dilation = window.kernel[0], window.strides[0], window.dilations[0]
    before, outputs = window.pads[0], window.output[0]
    starts = [tap * dilation for tap in range(taps)]
    first, second, _, *kernel = shape_of(weights)
    if node.op_type == "Conv":
        weights = build.reshape(weights, (first, second * taps, *kernel))
    else:
        # Along the depth, this is a plain convolution of mirrored taps over spaced-out planes.
        spaced = build.reshape(source, (batch, channels, depth, 1, *plane))
        spaced = _pad_axis(build, spaced, 3, 0, stride)
        source = build.reshape(spaced, (batch, channels, depth * stride, *plane))
        before, stride, starts = starts[-1] - before, 1, starts[::-1]
        weights = build.transpose(weights, (0, 2, 1, 3, 4))
        weights = build.reshape(weights, (first * taps, second, *kernel))

    source = _pad_axis(build, source, 2, before, (outputs - 1) * stride + max(starts) + 1)
    layers = [build.slice(source, {2: Span(start, outputs, stride)}) for start in starts]
    layers = [build.reshape(layer, (batch, channels, 1, outputs, *plane)) for layer in layers]
    stacked = build.op("Concat", *layers, axis=2)
    planes = _as_planes(build, build.reshape(stacked, (batch, channels * taps, outputs, *plane)))
    bias = optional_operand(node, 2)
    result = build.op(node.op_type, planes, weights, bias, **_along(node, 1, 2))
    return _as_volume(build, result, batch, outputs)


def _pool(build: Builder, node: ir.Node) -> ir.Value | None:
    """Within each plane, then across the planes. MaxPool's indices have a kernel of their own."""
    source = operand(node, 0)
    if rank_of(source) != 5 or any(map(is_used, node.outputs[1:])):
        return None
    batch, channels, depth, _, _ = shape_of(source)
    planes = build.op(node.op_type, _as_planes(build, source), **_along(node, 1, 2))
    plane = shape_of(planes)[2:]
    volume = _as_volume(build, planes, batch, depth)
    columns = build.reshape(volume, (batch, channels, depth, dims.product(plane)))
    result = build.op(node.op_type, columns, **_along(node, 0, None))
    return build.reshape(result, (*shape_of(result)[:3], *plane))


RULES: dict[str, Rule] = {
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "MaxPool": _pool,
    "AveragePool": _pool,
}
