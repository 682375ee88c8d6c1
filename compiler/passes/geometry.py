"""Where windows, slices and resampled grids fall, as ONNX Runtime reckons it.

ONNX's own shape inference rounds differently in places, and the reference decides.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from compiler.passes.values import (
    attribute,
    constant,
    integers,
    operand,
    optional_operand,
    shape_of,
)


@dataclass(frozen=True)
class Window:
    """A convolution's or pool's geometry, with nothing left implicit."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]
    output_padding: list[int]
    output: list[int]


def window_of(node: ir.Node) -> Window:
    sizes = shape_of(operand(node, 0))[2:]
    count = len(sizes)
    is_pool = node.op_type.endswith("Pool")
    kernel = list(attribute(node, "kernel_shape") if is_pool else shape_of(operand(node, 1))[2:])
    strides = list(attribute(node, "strides") or [1] * count)
    dilations = list(attribute(node, "dilations") or [1] * count)
    extra = list(attribute(node, "output_padding") or [0] * count)
    auto_pad = attribute(node, "auto_pad") or "NOTSET"
    pads = list((auto_pad == "NOTSET" and attribute(node, "pads")) or [0] * 2 * count)
    wanted = attribute(node, "output_shape")
    output = []
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        reach = (kernel[axis] - 1) * dilations[axis] + 1
        if node.op_type == "ConvTranspose":
            full = (size - 1) * stride + reach + extra[axis]
            if wanted or auto_pad.startswith("SAME"):
                total = full - (wanted[axis - count] if wanted else size * stride)
                pads[axis::count] = _share(max(total, 0), auto_pad)
                if wanted and total < 0:
                    extra[axis] -= total
                    full -= total
            output.append(full - sum(pads[axis::count]))
            continue
        if auto_pad.startswith("SAME"):
            # ONNX Runtime leaves a pool's dilation out of this.
            covered = kernel[axis] if is_pool else reach
            total = (math.ceil(size / stride) - 1) * stride + covered - size
            pads[axis::count] = _share(max(total, 0), auto_pad)
        room = size + sum(pads[axis::count]) - reach
        steps = room // stride
        # Rounding up adds a window, unless that one would start in the padding behind the data.
        if attribute(node, "ceil_mode"):
            steps = math.ceil(room / stride)
            steps -= steps * stride >= size + pads[axis]
        output.append(steps + 1)
    return Window(kernel, strides, dilations, pads, extra, output)


def _share(total: int, auto_pad: str) -> list[int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return [before, total - before]


def slice_ranges(node: ir.Node) -> list[range] | None:
    """The indices that a Slice takes along every axis; None unless its operands are constant."""
    given = [optional_operand(node, index) for index in range(1, 5)]
    starts, ends, axes, steps = (integers(value) for value in given)
    if starts is None or ends is None:
        return None
    if any(value is not None and value.const_value is None for value in given):
        return None
    shape = shape_of(operand(node, 0))
    ranges = [range(size) for size in shape]
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        size = shape[axis]
        if step < 0:
            # Unlike Python, ONNX clamps a start before the first element to that element.
            start = max(start, -size)
            # ONNX Runtime reads the largest integer as "to the end" in either direction.
            end = -size - 1 if end in (2**31 - 1, 2**63 - 1) else end
        ranges[axis] = range(size)[start:end:step]
    return ranges


@dataclass(frozen=True)
class Resampling:
    """A Resize's output shape, and its scale along every axis unless the sizes imply it."""

    output: list[int]
    scales: list[float] | None


def resampling_of(node: ir.Node) -> Resampling | None:
    shape = shape_of(operand(node, 0))
    axes = [axis % len(shape) for axis in attribute(node, "axes") or range(len(shape))]
    factors = constant(optional_operand(node, 2))
    sizes = integers(optional_operand(node, 3))
    output, scales = list(shape), [1.0] * len(shape)
    if factors is not None and factors.size:
        for axis, factor in zip(axes, factors, strict=True):
            scales[axis] = float(factor)
            output[axis] = int(np.float32(factor) * np.float32(shape[axis]))
        return Resampling(output, scales)
    if not sizes:
        return None
    policy = attribute(node, "keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        for axis, size in zip(axes, sizes, strict=True):
            output[axis] = size
        return Resampling(output, None)
    ratios = np.array(sizes, np.float32) / np.array([shape[axis] for axis in axes], np.float32)
    ratio = ratios.min() if policy == "not_larger" else ratios.max()
    for axis in axes:
        scales[axis] = float(ratio)
        output[axis] = math.floor(float(ratio * np.float32(shape[axis])) + 0.5)
    return Resampling(output, scales)
