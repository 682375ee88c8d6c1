"""Resize."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from compiler.errors import UnsupportedFormError
from compiler.graph import dims
from compiler.graph.dims import Shape
from compiler.graph.values import attribute, constant_list, optional_operand, shape_of
from compiler.kernels.epilogue import Epilogue
from compiler.kernels.portable.resize import (
    COORDINATE_RULES,
    AxisScale,
    Number,
    Resizing,
    Sampling,
    resize,
    support_size,
)
from compiler.kernels.views import View
from compiler.lowering.context import Lowering
from compiler.lowering.fusion import FusionGroup, has_one_reader
from compiler.lowering.operators.registry import lowers

# If a sample reads more pixels than this, one pass per axis is less work than a single pass.
_MAX_JOINT_NEIGHBOURS = 8


@lowers("Resize", takes_epilogue=True)
def lower_resize(lowering: Lowering, node: ir.Node) -> None:
    sampling = _sampling(node)
    source = lowering.view(node.inputs[0])
    if sampling.mode != "nearest" and np.dtype(source.dtype).kind != "f":
        raise UnsupportedFormError(f"{sampling.mode} interpolation of {source.dtype} tensors")
    order = source.order
    # A change of layout is cheapest while the tensor is small.
    grows = dims.estimate(dims.product(shape_of(node.outputs[0]))) > dims.estimate(source.size)
    final = lowering.allocator.final_order(lowering.group.output, order) if grows else order
    epilogue = lowering.epilogue(final)
    axes = _resized_axes(lowering, node, sampling, source.shape, epilogue.output.shape)
    has_source = dims.any_of(dims.less(0, source.size), dims.equal(epilogue.output.size, 0))
    lowering.require(has_source, "an empty tensor cannot be resized to one that is not.")

    def resized_along(axis: int, image: View) -> View:
        shape = image.slice(axis, 0, epilogue.output.shape[axis]).shape
        partly = View.allocate(image.dtype, shape, order)
        along_one = Resizing(image, sampling, {axis: axes.pop(axis)})
        lowering.launch_portable(resize, [along_one], Epilogue(partly))
        return partly

    # Along its vectors a CPU must gather lane by lane, so that axis goes first, while it is small.
    on_cpu = lowering.target.gpu is None
    if on_cpu and grows and len(axes) > 1 and final[-1] in axes:
        source = resized_along(final[-1], source)
    while len(axes) > 1 and (
        sampling.antialias or support_size(sampling) ** len(axes) > _MAX_JOINT_NEIGHBOURS
    ):
        source = resized_along(max(axes), source)
    if on_cpu and final != order:
        turned = View.allocate(source.dtype, source.shape, final)
        lowering.copy(source, turned)
        source = turned
    resizing = Resizing(source, sampling, axes)
    # A constant may be resized while loading, where no sum can take its kernel in.
    if on_cpu and np.dtype(source.dtype).kind == "f" and not lowering.is_constant(source):
        _launch_sum(lowering, resizing, epilogue)
    else:
        lowering.launch_portable(resize, [resizing], epilogue)


def _launch_sum(lowering: Lowering, own: Resizing, epilogue: Epilogue) -> None:
    """Launch a Resize, in place of the earlier ones whose results are only added to it.

    Feature pyramids sum several upsampled maps, each of which would be a pass over memory.
    """
    group, output = lowering.group, epilogue.output
    terms, operands, nodes = [own], list(epilogue.operands), list(group.nodes)
    for value in _summands(group):
        earlier = lowering.fusion_chains.get(value)
        if (
            isinstance(earlier, Resizing)
            and shape_of(value) == output.shape
            and earlier.source.order[-1] == output.order[-1]
        ):
            terms.append(earlier)
            nodes = [*lowering.remove_producer(value).nodes, *nodes]
            nothing = lowering.constant(np.array(-0.0, output.dtype))
            operands[group.operands.index(value)] = nothing.broadcast(output.shape)
    kernel = resize(lowering.host, terms, replace(epilogue, operands=tuple(operands)))
    lowering.emit(replace(kernel, nodes=tuple(nodes)))
    if not group.elementwise:
        lowering.fusion_chains[group.output] = own


def _summands(group: FusionGroup) -> list[ir.Value]:
    """Return the operands that are read only by a sum that holds the result of the group's head."""

    def is_added(value: ir.Value) -> bool:
        reader = value.consumers()[0] if has_one_reader(value) else None
        return reader is not None and reader.op_type == "Add" and reader in group.elementwise

    def total_of(value: ir.Value) -> ir.Value:
        return total_of(value.consumers()[0].outputs[0]) if is_added(value) else value

    total = total_of(group.nodes[0].outputs[0])
    return [v for v in group.operands if total_of(v) is total]


def _sampling(node: ir.Node) -> Sampling:
    rule = attribute(node, "coordinate_transformation_mode", "half_pixel")
    if rule not in COORDINATE_RULES:
        raise UnsupportedFormError(f"coordinate_transformation_mode {rule!r}")
    mode = attribute(node, "mode", "nearest")
    return Sampling(
        mode=mode,
        coordinate_transformation_mode=rule,
        nearest_mode=attribute(node, "nearest_mode", "round_prefer_floor"),
        cubic_coeff_a=attribute(node, "cubic_coeff_a", -0.75),
        exclude_outside=bool(attribute(node, "exclude_outside", 0)),
        extrapolation_value=attribute(node, "extrapolation_value", 0.0),
        antialias=bool(attribute(node, "antialias", 0)) and mode != "nearest",
    )


def _resized_axes(
    lowering: Lowering, node: ir.Node, sampling: Sampling, before: Shape, after: Shape
) -> dict[int, AxisScale]:
    rank = len(before)
    scales: Sequence[Number] = _numbers(lowering, node, 2, rank) or _scales_of_policy(node, before)
    region: Sequence[Number] = (0.0,) * rank + (1.0,) * rank
    ignored = 0
    if sampling.coordinate_transformation_mode == "tf_crop_and_resize":
        region = _numbers(lowering, node, 1, 2 * rank) or region
    elif scales:
        ignored = dims.all_of(*map(dims.equal, before, after))
    axes = {}
    for axis in range(rank):
        scale, ends = scales[axis] if scales else None, (region[axis], region[rank + axis])
        is_one = scale == 1.0 or not isinstance(scale, float)
        if not (is_one and before[axis] == after[axis] and ends == (0.0, 1.0)):
            axes[axis] = AxisScale(scale, ends, ignored)
    return axes


def _numbers(lowering: Lowering, node: ir.Node, position: int, count: int) -> list[Number]:
    value = optional_operand(node, position)
    if value is None or 0 in shape_of(value):
        return []
    view = lowering.match(lowering.view(value), (count,))
    known = lowering.array(view)
    if known is None:
        return [view.slice(0, index, 1) for index in range(count)]
    return [float(number) for number in known]


def _scales_of_policy(node: ir.Node, before: Shape) -> list[Number]:
    policy = attribute(node, "keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return []
    sizes = constant_list(node, 3, "sizes") or []
    if not dims.is_static(*before):
        raise UnsupportedFormError("keep_aspect_ratio_policy on a size only known at run time")
    axes = [axis % len(before) for axis in attribute(node, "axes") or range(len(before))]
    ratios = np.array(sizes, np.float32) / np.array([before[axis] for axis in axes], np.float32)
    ratio = float(ratios.min() if policy == "not_larger" else ratios.max())
    return [ratio if axis in axes else 1.0 for axis in range(len(before))]
