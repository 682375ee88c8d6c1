"""Resize."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from compiler.dims import Shape
from compiler.kernels.cpu.resize import COORDINATE_RULES, AxisScale, Sampling, count_taps, resize
from compiler.kernels.epilogue import Epilogue
from compiler.lowering.context import Lowering
from compiler.lowering.nodes import UnsupportedFormError, attribute, constant_list
from compiler.lowering.operators.registry import lowers
from compiler.views import View

# With more taps than this, a pass per axis is less work than one pass over all of them.
_MOST_JOINT_TAPS = 8
_MOST_TAPS = 256


@lowers("Resize", takes_epilogue=True)
def lower_resize(lowering: Lowering, node: ir.Node) -> None:
    sampling = _sampling(node)
    source = lowering.view(node.inputs[0])
    if sampling.mode != "nearest" and np.dtype(source.dtype).kind != "f":
        raise UnsupportedFormError(f"{sampling.mode} interpolation of {source.dtype} tensors")
    order = source.order
    epilogue = lowering.epilogue(order)
    axes = _resized_axes(node, sampling, source.shape, epilogue.output.shape)
    if any(count_taps(sampling, scale) > _MOST_TAPS for scale in axes.values()):
        raise UnsupportedFormError(f"an antialiasing filter of more than {_MOST_TAPS} taps")

    while (
        len(axes) > 1
        and math.prod(count_taps(sampling, a) for a in axes.values()) > _MOST_JOINT_TAPS
    ):
        axis, scale = axes.popitem()
        shape = source.slice(axis, 0, epilogue.output.shape[axis]).shape
        partly = View.allocate(source.dtype, shape, order)
        lowering.launch(resize(lowering.target, source, sampling, {axis: scale}, Epilogue(partly)))
        source = partly
    lowering.launch(resize(lowering.target, source, sampling, axes, epilogue))


def _sampling(node: ir.Node) -> Sampling:
    rule = attribute(node, "coordinate_transformation_mode", "half_pixel")
    if rule not in COORDINATE_RULES:
        raise UnsupportedFormError(f"coordinate_transformation_mode {rule!r}")
    return Sampling(
        mode=attribute(node, "mode", "nearest"),
        coordinate_transformation_mode=rule,
        nearest_mode=attribute(node, "nearest_mode", "round_prefer_floor"),
        cubic_coeff_a=attribute(node, "cubic_coeff_a", -0.75),
        exclude_outside=bool(attribute(node, "exclude_outside", 0)),
        extrapolation_value=attribute(node, "extrapolation_value", 0.0),
        antialias=bool(attribute(node, "antialias", 0)),
    )


def _resized_axes(
    node: ir.Node, sampling: Sampling, before: Shape, after: Shape
) -> dict[int, AxisScale]:
    rank = len(before)
    scales = constant_list(node, 2, "scales")
    if not scales:
        sizes = constant_list(node, 3, "sizes") or after
        scales = [
            float(np.float32(new) / np.float32(old)) for new, old in zip(sizes, before, strict=True)
        ]
        policy = attribute(node, "keep_aspect_ratio_policy", "stretch")
        if policy != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * rank
    region = [0.0] * rank + [1.0] * rank
    if sampling.coordinate_transformation_mode == "tf_crop_and_resize":
        region = constant_list(node, 1, "a region") or region
    axes = {i: AxisScale(scales[i], (region[i], region[rank + i])) for i in range(rank)}
    return {axis: scale for axis, scale in axes.items() if scale != AxisScale(1.0)}
