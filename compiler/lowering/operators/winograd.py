"""Chooses between Winograd's algorithms and direct convolution."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from compiler.graph.values import kind_of, operand
from compiler.kernels.cpu.paired_product import PAIRED_KERNEL
from compiler.kernels.cpu.winograd import WINOGRAD_KERNEL, winograd_convolution
from compiler.kernels.cpu.winograd_plan import WinogradPlan, direct_cost, winograd_plans
from compiler.kernels.cpu.winograd_stem import STEM_KERNEL, plan_stem, winograd_stem
from compiler.kernels.epilogue import Epilogue
from compiler.kernels.views import View
from compiler.kernels.window import Window2D, window_area
from compiler.lowering.context import Lowering
from compiler.lowering.packing import pack_panels
from compiler.lowering.program import Program, all_kernels

# Transformed weights may add this much to a loaded model, or a quarter of the originals if more.
_SPARE_BYTES, _SPARE_SHARE = 250e6, 0.25
# Adding as many bytes as a model's own windows have must save this many multiply-adds. A small
# model thus gives up its least useful forms, whose bytes would be a large share of its memory.
_MEMORY_PRICE, _SMALL_MODEL_BYTES = 26e6, 9e6


def try_winograd(
    lowering: Lowering,
    source: View,
    weights: View,
    window: Window2D,
    epilogue: Epilogue,
    direct_share: float = 1,
) -> bool:
    """Launch a Winograd kernel if the schedule selects one, and return whether it did.

    Weights are ``(1, filters, channels, rows, columns)``. ``direct_share`` is the share of the
    multiplications that direct convolution would do, if it skips the padding.
    """
    target, rank = lowering.host, lowering.schedule.winograd
    if rank is None or window_area(window) == 1:
        return False
    model_bytes = max(_window_weight_bytes(lowering), _SMALL_MODEL_BYTES)
    max_growth = 1 + max(_SPARE_BYTES / model_bytes, _SPARE_SHARE)
    plans = winograd_plans(target, source, epilogue.output, window, max_growth)
    if not plans:
        return _try_stem(lowering, source, weights, window, epilogue)
    known = lowering.array(weights)
    if known is None or needs_direct(known):
        return False
    direct = direct_share * direct_cost(target, source, epilogue.output, window)

    def cost_with_memory(plan: WinogradPlan) -> float:
        added_bytes = known.nbytes * (len(plan.filter_transform) / window_area(window) - 1)
        return plan.cost + added_bytes / model_bytes * _MEMORY_PRICE / plan.lanes

    candidates = sorted([None, *plans], key=lambda plan: cost_with_memory(plan) if plan else direct)
    plan = candidates[min(rank, len(candidates) - 1)]
    if plan is not None:
        matrix = plan.filter_transform
        packed = pack_panels(lowering, weights.transpose((1, 2, 3, 4)), plan.panel, None, matrix)
        packed = packed.split(1, (len(matrix), source.shape[-1]))
        lowering.launch(winograd_convolution(target, plan, source, packed, epilogue))
    return plan is not None


def _try_stem(
    lowering: Lowering, source: View, weights: View, window: Window2D, epilogue: Epilogue
) -> bool:
    """Launch the kernel for few channels or filters if it pays, and return whether it did."""
    plan = plan_stem(lowering.host, source, epilogue.output, window)
    known = lowering.array(weights) if plan else None
    if plan is None or known is None or needs_direct(known):
        return False
    # A blur of a mask or of squares is often compared with 0, or has its root taken. Winograd's
    # rounding would turn its exact zeros into small numbers of either sign.
    if (known >= 0).all():
        return False
    filters = weights.transpose((1, 2, 3, 4))
    packed = pack_panels(lowering, filters, plan.panel, None, plan.filter_transform)
    lowering.launch(winograd_stem(lowering.host, plan, source, packed, epilogue))
    return True


def _window_weight_bytes(lowering: Lowering) -> int:
    """Return the size of the weights of all the graph's convolutions but the pointwise ones."""
    graph = lowering.group.nodes[0].graph
    assert graph is not None
    weights = {operand(node, 1) for node in graph if kind_of(node) in ("Conv", "ConvTranspose")}
    tensors = (value.const_value for value in weights if value.const_value is not None)
    return sum(each.nbytes for each in tensors if set(each.shape[2:]) != {1})


def uses_winograd(program: Program) -> bool:
    """Return whether any layer uses Winograd's convolution or his inner-product identity."""
    return any(
        kernel.name in (WINOGRAD_KERNEL, STEM_KERNEL, PAIRED_KERNEL)
        for kernel in all_kernels(program.steps)
    )


def needs_direct(weights: NDArray[Any]) -> bool:
    """Return whether weights rule out Winograd: they are all integers, or not all finite.

    Models that hold integers in floats rely on exact sums.
    """
    return bool((weights == np.rint(weights)).all() or not np.isfinite(weights).all())
