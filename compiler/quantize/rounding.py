"""Rounds a layer's weights to int8, in a form that the targets' kernels multiply quickly."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from compiler.graph import dims
from compiler.graph.values import Array, operand, rank_of, shape_of, size_of
from compiler.kernels.cpu.integer_convolution import join_columns, joins_columns
from compiler.kernels.cpu.integer_dot import (
    INT16_WEIGHT_SUM_LIMIT,
    accumulates_in_int16,
    as_chains,
    chain_lengths,
    chain_sums,
    chained_dot,
)
from compiler.kernels.cpu.integer_winograd import plan_integer_winograd
from compiler.kernels.window import POINTWISE, Window2D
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
    window = POINTWISE
    if layer.op_type == "Conv":
        window = window_of(layer, shape_of(operand(layer, 1))[2:])
    is_image = len(weights) * weights.shape[2] <= _MAX_IMAGE_CHANNELS
    correlation = _IMAGE_CORRELATION if is_image else _FEATURE_CORRELATION
    if not any(_gains_from_chains(layer, window, target) for target in targets):
        return _diffused(weights / scale, np.ones_like(weights), window, correlation), scale

    # Each weight's number in the filter, laid out as the kernel reads them. Padding has number 0.
    numbers = np.arange(1, weights[0, 0].size + 1).reshape(1, 1, *weights.shape[2:])
    if joins_columns(weights.shape[2], window):
        numbers = join_columns(numbers, window)
    members = as_chains(numbers, steps := chain_lengths(numbers.shape[2])[0]).reshape(2 * steps, -1)
    chain_of = np.zeros(numbers.size + 1, int)
    chain_of[members] = np.arange(members.shape[1])

    def sums(values: Array) -> Array:
        flat = np.insert(values.reshape(*values.shape[:-2], -1), 0, 0, axis=-1)
        return chain_sums(np.moveaxis(flat.take(members, -1), -2, 0))

    # Rounding usually adds little to a sum. The loop below mends the cases in which it adds more.
    needed = np.maximum(sums(weights / scale) / (INT16_WEIGHT_SUM_LIMIT - 2), 1)
    errors = [((np.ceil(needed / c) * c) ** 2).sum(2, keepdims=True) for c in _COARSENINGS]
    coarsening = _COARSENINGS[np.argmin(errors, 0)]
    scale, factors = scale * coarsening[..., None], np.ceil(needed / coarsening)
    rounded, pending = weights / scale, np.ones(weights.shape[:2], bool)
    while pending.any():
        wanted = weights[pending] / scale[pending]
        each = factors[pending].take(chain_of[1:], 1).reshape(wanted.shape)
        rounded[pending] = _diffused(wanted, each, window, correlation)
        overflows = sums(rounded[pending]) > factors[pending] * INT16_WEIGHT_SUM_LIMIT
        factors[pending] += overflows
        pending[pending.copy()] = overflows.any(1)
    return rounded, scale


def _gains_from_chains(layer: ir.Node, window: Window2D, target: Target) -> bool:
    """Return whether the target would sum the layer in int16, if its weights allowed that."""
    if not accumulates_in_int16(target) or is_depthwise(layer):
        return False
    groups, filters, channels, _ = filters_of(layer).shape
    size = size_of(layer.outputs[0])
    if dims.is_static(size) and size < _MIN_USES_FOR_CHAINS * groups * filters:
        return False
    if groups > 1 or rank_of(operand(layer, 1)) != 4:
        return True
    batch, _, height, width = shape_of(layer.outputs[0])
    direct, output = chained_dot(chain_lengths(channels)[0], True), (batch, height, width, filters)
    return plan_integer_winograd(target, direct, channels, output, window) is None


def _diffused(weights: Array, factors: Array, window: Window2D, correlation: float) -> Array:
    """Round to multiples of the factors, and let later window positions make up for each error.

    Neighbouring pixels are alike, so errors of opposite signs then largely cancel in the result.
    """
    wanted, factors = (np.moveaxis(each, -1, 0) for each in (weights, factors))
    wanted, area, width = wanted.copy(), len(wanted), window[1].kernel_size
    for at, numbers in enumerate(wanted):
        rounded = _nearest(numbers, factors[at])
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
