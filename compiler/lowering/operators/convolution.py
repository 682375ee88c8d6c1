"""Conv and ConvTranspose, and the choice of a kernel for each.

A Conv is first offered to `excitation` and `separable`, which fuse it with its neighbours.
Otherwise it gets the first kernel that applies: general depthwise, Winograd, the GPU's implicit
GEMM, the paired product, or direct convolution. `padded_windows` skips what lies in the padding.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from compiler.errors import UnsupportedFormError
from compiler.graph.dims import ceil_div, estimate, is_static, product
from compiler.graph.values import attribute, constant_of, kind_of, optional_operand
from compiler.kernels.builder import KernelBuilder
from compiler.kernels.cpu.convolution import convolution
from compiler.kernels.cpu.convolution_plan import plan_convolution
from compiler.kernels.epilogue import Epilogue
from compiler.kernels.expressions import Expr, cast
from compiler.kernels.gpu.builder import NeedsHostError
from compiler.kernels.gpu.convolution import gpu_convolution, plan_gpu_convolution
from compiler.kernels.portable.dispatch import depthwise_convolution
from compiler.kernels.views import View, collapse
from compiler.kernels.window import POINTWISE, Window2D, WindowAxis
from compiler.lowering.context import Lowering
from compiler.lowering.operators.excitation import multiplied, take_gates
from compiler.lowering.operators.padded_windows import crop_window, launch_split, split_share
from compiler.lowering.operators.paired import try_paired
from compiler.lowering.operators.registry import lowers
from compiler.lowering.operators.separable import try_separable
from compiler.lowering.operators.windows import as_planes, groups_first, image_operands, window_of
from compiler.lowering.operators.winograd import try_winograd
from compiler.lowering.packing import dense, pack_for_gpu, pack_panels


@lowers("Conv", takes_epilogue=True)
def lower_conv(lowering: Lowering, node: ir.Node) -> None:
    source, weights, window, epilogue = _operands(lowering, node)
    if follows_gpu_rules(lowering):
        _convolve(lowering, source, weights, window, epilogue)
    elif gated := take_gates(lowering, node, weights, window, epilogue):
        launch_direct(lowering, gated.source, weights, window, epilogue, gated.gates)
    elif not try_separable(lowering, source, weights, window, epilogue):
        _convolve(lowering, source, weights, window, epilogue)


@lowers("ConvTranspose", takes_epilogue=True)
def lower_conv_transpose(lowering: Lowering, node: ir.Node) -> None:
    """Lower to one ordinary convolution for each phase of the stride."""
    source, weights, window, epilogue = _operands(lowering, node)
    weights = weights.transpose((0, 2, 1, 3, 4))
    for phases in itertools.product(*(range(window_axis.stride) for window_axis in window)):
        part, phase_weights, phase_window = epilogue, weights, []
        for axis, (phase, window_axis) in enumerate(zip(phases, window, strict=True), start=1):
            count = ceil_div(epilogue.output.shape[axis] - phase, window_axis.stride)
            part = part.map(
                partial(View.slice, axis=axis, start=phase, count=count, step=window_axis.stride)
            )
            phase_weights, phase_axis = _phase(
                lowering, phase_weights, axis + 2, window_axis, phase
            )
            phase_window.append(phase_axis)
        if part.output.size != 0:
            _convolve(lowering, source, phase_weights, (phase_window[0], phase_window[1]), part)


def follows_gpu_rules(lowering: Lowering) -> bool:
    """Return whether to skip Winograd and depthwise fusion.

    GPU builds have neither, and so their fp16 emulation on the CPU must skip them too.
    """
    return lowering.target.gpu is not None or lowering.target.fp16


def _phase(
    lowering: Lowering, weights: View, axis: int, window_axis: WindowAxis, phase: int
) -> tuple[View, WindowAxis]:
    """Return the weights that contribute to one phase's outputs, reversed, and their window."""
    reach = [
        phase + window_axis.padding - offset * window_axis.dilation
        for offset in range(window_axis.kernel_size)
    ]
    offsets = [
        offset
        for offset in range(window_axis.kernel_size)
        if reach[offset] % window_axis.stride == 0
    ]
    if not offsets:
        zeros = View.allocate(weights.dtype, weights.slice(axis, 0, 1).shape)
        lowering.clear(zeros)
        return zeros, WindowAxis()
    common = math.gcd(window_axis.stride, window_axis.dilation)
    chosen = weights.slice(axis, offsets[-1], len(offsets), -window_axis.stride // common)
    dilation = window_axis.dilation // common if len(offsets) > 1 else 1
    return chosen, WindowAxis(len(offsets), 1, dilation, -reach[offsets[-1]] // window_axis.stride)


def _operands(lowering: Lowering, node: ir.Node) -> tuple[View, View, Window2D, Epilogue]:
    source, epilogue = image_operands(lowering, node)
    weights, groups = lowering.view(node.inputs[1]), attribute(node, "group", 1)
    if not is_static(*weights.shape):
        raise UnsupportedFormError("weights whose shape is only known at run time")
    if (bias := optional_operand(node, 2)) is not None:
        per_filter = lowering.match(lowering.view(bias), epilogue.output.shape[-1:])
        epilogue = epilogue.after_adding(per_filter)
    channels = weights.shape[1] * groups if node.op_type == "Conv" else weights.shape[0]
    source = lowering.match(source, (*source.shape[:-1], channels))
    grouped = as_planes(weights).split(0, (groups, weights.shape[0] // groups))
    return source, grouped, window_of(node, weights.shape[2:]), epilogue


def _convolve(
    lowering: Lowering, source: View, weights: View, window: Window2D, epilogue: Epilogue
) -> None:
    """Launch a convolution whose weights are ``(groups, filters, channels, rows, columns)``.

    The filters and channels are counted per group.
    """
    weights, window = crop_window(lowering, source, weights, window, epilogue.output)
    groups, filters, channels = weights.shape[:3]
    lanes = lowering.host.vector_bytes // source.itemsize
    min_tiled = _MIN_GPU_TILED_FILTERS if follows_gpu_rules(lowering) else lanes
    if groups > 1 and channels == 1 and filters < min_tiled:
        for number in range(filters):
            depthwise_weights = dense(lowering, weights.slice(1, number, 1).transpose((3, 4, 0)))
            part = epilogue.map(
                partial(View.slice, axis=3, start=number, count=groups, step=filters)
            )
            lowering.launch_portable(depthwise_convolution, source, depthwise_weights, window, part)
        return

    allows_winograd = groups == 1 and not follows_gpu_rules(lowering)
    share = split_share(lowering, source, weights, window, epilogue.output)
    if allows_winograd and try_winograd(lowering, source, weights, window, epilogue, share):
        return

    def launch(source: View, weights: View, window: Window2D, epilogue: Epilogue) -> None:
        by_group = partial(groups_first, groups)
        launch_direct(lowering, by_group(source), weights, window, epilogue.map(by_group))

    if share < 1:
        launch_split(lowering, source, weights, window, epilogue, launch)
    else:
        launch(source, weights, window, epilogue)


def launch_direct(
    lowering: Lowering,
    source: View,
    weights: View,
    window: Window2D,
    epilogue: Epilogue,
    gates: View | None = None,
) -> None:
    """Launch the GPU's convolution kernel, or else the CPU's direct one.

    Weights are ``(*batch, filters, channels, rows, columns)``, and images are ``(*batch, *pixels,
    channels)``. A pointwise window allows any number of pixel axes. On the CPU, it also allows
    ``(batch, channels)`` gates, by which the source is multiplied.
    """
    batch = weights.rank - 4
    if lowering.target.gpu is None:
        source, weights = _emulate_fp16(lowering, source, weights)
    if window == POINTWISE and source.shape[:-1] == epilogue.output.shape[:-1]:
        source, *views = collapse([source, *epilogue.views], batch, source.rank - 1)
        if source.rank == batch + 2:
            source, *views = (view.insert_axis(batch) for view in (source, *views))
        epilogue = epilogue.with_views(views)
    if _try_gpu(lowering, source, weights, window, epilogue):
        return
    gates = gates and gates.insert_axis(1).insert_axis(1).broadcast(source.shape)
    if try_paired(lowering, source, weights, window, epilogue, gates):
        return
    if gates and estimate(product(source.shape[1:-1])) < epilogue.output.shape[-1]:
        # The image is smaller than the weights, so it is the cheaper one to gate.
        source, gates = multiplied(lowering, source, gates), None
    plan = plan_convolution(lowering.host, source, epilogue.output, window)
    packed = pack_panels(lowering, weights, plan.panel, plan.chunk)
    if gates:
        packed = multiplied(lowering, packed, gates.transpose((0, 3)).insert_axis(1).insert_axis(3))
    while packed.rank < source.rank:
        packed = packed.insert_axis(batch)
    packed = lowering.broadcast(packed, (*source.shape[:-3], *packed.shape[-3:]))
    lowering.launch(convolution(lowering.host, plan, source, packed, epilogue))


# On a GPU, a depthwise convolution with this many filters per channel uses the dense kernel.
_MIN_GPU_TILED_FILTERS = 4
_MAX_FP16 = float(np.finfo(np.float16).max)


def supports_fp16(node: ir.Node) -> bool:
    """Return whether a node is a dense convolution or product whose weights suit fp16."""
    if kind_of(node) not in ("Conv", "ConvTranspose", "MatMul"):
        return False
    weights = constant_of(node.inputs[1])
    if weights is None or not _fit_fp16(weights):
        return False
    groups = attribute(node, "group", 1) if kind_of(node) == "Conv" else 1
    return (
        groups == 1 or weights.shape[1] > 1 or weights.shape[0] // groups >= _MIN_GPU_TILED_FILTERS
    )


def _uses_fp16(lowering: Lowering) -> bool:
    wanted = lowering.target.fp16 and lowering.schedule.fp16
    return wanted and supports_fp16(lowering.group.nodes[0])


def _emulate_fp16(lowering: Lowering, source: View, weights: View) -> tuple[View, View]:
    """Round the operands as a GPU's fp16 kernel would, if this CPU build emulates one."""
    known = lowering.array(weights)
    if known is None or not _uses_fp16(lowering):
        return source, weights
    rounded = View.allocate(source.dtype, source.shape, source.order)
    lowering.write(Epilogue(rounded, (source,), _round_to_fp16))
    return rounded, lowering.constant(known.astype(np.float16).astype(np.float32))


def _round_to_fp16(kernel: KernelBuilder, _: Expr, operands: Sequence[Expr], lanes: int) -> Expr:
    return cast(kernel.let(cast(operands[0], "float16")), "float32")


def _fit_fp16(weights: NDArray[Any]) -> bool:
    """Return whether weights are within fp16's range and not all integers.

    Models that hold integers in floats rely on exact sums, so such layers stay in fp32.
    """
    return bool(
        weights.dtype == np.float32
        and np.abs(weights).max(initial=0) <= _MAX_FP16
        and (weights != np.rint(weights)).any()
    )


def _try_gpu(
    lowering: Lowering, source: View, weights: View, window: Window2D, epilogue: Epilogue
) -> bool:
    """Launch the GPU kernel if it applies, and return whether it did. See `launch_direct`."""
    gpu = lowering.target.gpu
    if gpu is None or source.dtype != "float32":
        return False
    batch, shape, known = weights.rank - 4, epilogue.output.shape, lowering.array(weights)
    fp16 = known is not None and _uses_fp16(lowering)
    sizes = product(shape[:batch]), product(shape[batch:-1]), shape[-1], product(weights.shape[-3:])
    plan = plan_gpu_convolution(gpu, *sizes, fp16)
    if known is not None and fp16:
        weights = lowering.constant(known.astype(np.float16))
    if lowering.is_constant(weights):
        weights = pack_for_gpu(lowering, weights)
    weights = lowering.broadcast(weights, (*shape[:batch], *weights.shape[batch:]))
    try:
        lowering.launch(
            gpu_convolution(lowering.target, plan, source, weights, window, batch, epilogue)
        )
    except NeedsHostError:
        return False
    return True
