"""Rounds a layer's weights to int8, in a form that the targets' kernels multiply quickly."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from compiler.graph import dims
from compiler.graph.values import Array, operand, shape_of, size_of
from compiler.kernels.cpu.integer_dot import (
    INT16_WEIGHT_SUM_LIMIT,
    accumulates_in_int16,
    as_chains,
    chain_lengths,
    chain_sums,
    chained_dot,
    from_chains,
)
from compiler.kernels.cpu.integer_winograd import plan_integer_winograd
from compiler.lowering.operators.windows import window_of
from compiler.quantize.layers import filters_of, is_depthwise
from compiler.targets import Target

_LARGEST_WEIGHT = 127
# A layer that uses each weight fewer times waits for memory, whatever its instruction.
_MIN_USES_FOR_CHAINS = 4
# A coarser scale can round a filter more finely, if its chains then need smaller factors.
_COARSENINGS = np.geomspace(1, 2, 8, endpoint=False, dtype=np.float32)
# The correlation that is assumed between neighbouring pixels, of an image and of a feature map.
_IMAGE_CORRELATION, _FEATURE_CORRELATION = 0.9, 0.5
_MAX_IMAGE_CHANNELS = 4


def round_weights(layer: ir.Node, weights: Array, targets: Sequence[Target]) -> tuple[Array, Array]:
    """Return whole numbers in int8's range, and the scale of each filter.

    The weights are laid out as `filters_of` gives them, and the scales broadcast to them.
    """
    scale = np.abs(weights).max((2, 3), keepdims=True) / _LARGEST_WEIGHT
    scale = np.where(scale > np.finfo(np.float32).tiny, scale, np.float32(1))
    channels = weights.shape[2]
    is_image = len(weights) * channels <= _MAX_IMAGE_CHANNELS
    correlation = _IMAGE_CORRELATION if is_image else _FEATURE_CORRELATION
    width = shape_of(operand(layer, 1))[-1] if layer.op_type == "Conv" else 1
    if not any(_gains_from_chains(layer, target) for target in targets):
        return _diffused(weights / scale, np.ones_like(scale), width, correlation), scale

    chains = as_chains(weights / scale, chain_lengths(channels)[0])
    # Rounding usually adds little to a sum. The loop below mends the cases in which it adds more.
    needed = np.maximum(chain_sums(chains) / (INT16_WEIGHT_SUM_LIMIT - 2), 1)
    errors = [((np.ceil(needed / c) * c) ** 2).sum((2, 3, 4), keepdims=True) for c in _COARSENINGS]
    coarsening = _COARSENINGS[np.argmin(errors, 0)]
    chains /= coarsening
    factors = np.ceil(needed / coarsening)
    steps = _diffused(chains, factors, width, correlation)
    while (overflows := chain_sums(steps) > factors * INT16_WEIGHT_SUM_LIMIT).any():
        factors[overflows] += 1
        steps[:, overflows] = _nearest(chains[:, overflows], factors[overflows])
    return from_chains(steps, channels), scale * coarsening[..., 0]


def _gains_from_chains(layer: ir.Node, target: Target) -> bool:
    """Return whether the target would sum the layer in int16, if its weights allowed that."""
    if not accumulates_in_int16(target) or is_depthwise(layer):
        return False
    groups, filters, channels, _ = filters_of(layer).shape
    size = size_of(layer.outputs[0])
    if dims.is_static(size) and size < _MIN_USES_FOR_CHAINS * groups * filters:
        return False
    if groups > 1 or len(shape := shape_of(operand(layer, 1))) != 4:
        return True
    batch, _, height, width = shape_of(layer.outputs[0])
    direct, window = chained_dot(chain_lengths(channels)[0], True), window_of(layer, shape[2:])
    output = batch, height, width, filters
    return plan_integer_winograd(target, direct, channels, output, window) is None


def _diffused(weights: Array, factors: Array, width: int, correlation: float) -> Array:
    """Round to multiples of the factors, and let later window positions make up for each error.

    The last axis is the window, in rows of ``width``. Neighbouring pixels are alike, so errors of
    opposite signs then largely cancel in the layer's result.
    """
    wanted, factors = (np.moveaxis(each, -1, 0) for each in (weights, factors))
    wanted, area = wanted.copy(), len(wanted)
    for at, numbers in enumerate(wanted):
        rounded = _nearest(numbers, factors[at % len(factors)])
        has_right, has_below = (at + 1) % width > 0, at + width < area
        if has_right or has_below:
            error = (numbers - rounded) * correlation
            if has_right:
                wanted[at + 1] += error
            if has_below:
                wanted[at + width] += error
            if has_right and has_below:
                wanted[at + width + 1] -= error * correlation
        wanted[at] = rounded
    return np.moveaxis(wanted, 0, -1)


def _nearest(weights: Array, factors: Array) -> Array:
    """Return the nearest multiples of the factors in int8's range."""
    largest = np.floor(_LARGEST_WEIGHT / factors)
    return np.asarray(np.clip(np.rint(weights / factors), -largest, largest) * factors)
