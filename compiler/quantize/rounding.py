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
from compiler.quantize.correlation import as_blocks
from compiler.quantize.layers import filters_of, is_depthwise
from compiler.targets import Target

_LARGEST_WEIGHT = 127
# A layer that uses each weight fewer times waits for memory, whatever its instruction.
_MIN_USES_FOR_CHAINS = 4
# A coarser scale can round a filter more finely, if its chains then need smaller factors.
_COARSENINGS = np.geomspace(1, 2, 8, endpoint=False, dtype=np.float32)
# Rounding seldom adds more to a chain's sum. Where it would, the chain's last weights are clipped.
_ROOM_FOR_ROUNDING = 3
# The most correlation that is relied on between neighbouring pixels of an image and a feature map.
_IMAGE_CORRELATION, _FEATURE_CORRELATION = 0.9, 0.5
_MAX_IMAGE_CHANNELS = 4


def round_weights(
    layer: ir.Node, weights: Array, feedback: Array, correlation: float, targets: Sequence[Target]
) -> tuple[Array, Array]:
    """Return whole numbers in int8's range, and the scale of each filter.

    The weights are laid out as `filters_of` gives them, and the scales broadcast to them.
    ``feedback`` and the neighbouring pixels' ``correlation`` are from the input's `Correlation`.
    """
    scale = np.abs(weights).max((2, 3), keepdims=True) / _LARGEST_WEIGHT
    scale = np.where(scale > np.finfo(np.float32).tiny, scale, np.float32(1))
    window = POINTWISE
    if layer.op_type == "Conv":
        window = window_of(layer, shape_of(operand(layer, 1))[2:])
    is_image = len(weights) * weights.shape[2] <= _MAX_IMAGE_CHANNELS
    correlation = min(max(correlation, 0), _IMAGE_CORRELATION if is_image else _FEATURE_CORRELATION)
    chains = None
    if any(_gains_from_chains(layer, window, target) for target in targets):
        coarsening, chains = _plan_chains(weights / scale, window)
        scale = scale * coarsening
    return _diffused(weights / scale, chains, feedback, window, correlation), scale


class _Chains:
    """Rounds weights to multiples of their chain's factor, and keeps each chain's sums in int16."""

    def __init__(self, chain_of: Array, factors: Array) -> None:
        """Take ``(channels, kernel_area)`` and ``(groups, filters, chains)``."""
        # The channels that pad a block share one more chain, in which nothing else lies.
        self._chain_of = as_blocks(chain_of[None] + 1)[0]
        self._factors = np.insert(factors, 0, 1, axis=2).swapaxes(1, 2).copy()
        self._largest = np.floor(_LARGEST_WEIGHT / self._factors)
        self._room_above = np.full_like(self._factors, INT16_WEIGHT_SUM_LIMIT)
        self._room_below = self._room_above.copy()

    def nearest(self, wanted: Array, channel: int, position: int) -> Array:
        """Round one channel of each block, as ``(groups, blocks, filters)``."""
        at = slice(None), self._chain_of[:, channel, position]
        factors, largest = self._factors[at], self._largest[at]
        above, below = self._room_above[at], self._room_below[at]
        steps = np.rint(wanted / factors)
        steps = np.clip(steps, -np.minimum(below, largest), np.minimum(above, largest))
        self._room_above[at] = above - np.maximum(steps, 0)
        self._room_below[at] = below + np.minimum(steps, 0)
        return np.asarray(steps * factors)


def _plan_chains(weights: Array, window: Window2D) -> tuple[Array, _Chains]:
    """Return by how much each filter's scale grows, and the chains of the weights on that scale."""
    # Each weight's number in the filter, laid out as the kernel reads them. Padding has number 0.
    numbers = np.arange(1, weights[0, 0].size + 1).reshape(1, 1, *weights.shape[2:])
    if joins_columns(weights.shape[2], window):
        numbers = join_columns(numbers, window)
    members = as_chains(numbers, steps := chain_lengths(numbers.shape[2])[0]).reshape(2 * steps, -1)
    chain_of = np.zeros(numbers.size + 1, int)
    chain_of[members] = np.arange(members.shape[1])

    flat = np.insert(weights.reshape(*weights.shape[:2], -1), 0, 0, axis=-1)
    sums = chain_sums(np.moveaxis(flat.take(members, -1), -2, 0))
    needed = np.maximum(sums / (INT16_WEIGHT_SUM_LIMIT - _ROOM_FOR_ROUNDING), 1)
    errors = [((np.ceil(needed / c) * c) ** 2).sum(2, keepdims=True) for c in _COARSENINGS]
    coarsening = _COARSENINGS[np.argmin(errors, 0)]
    chains = _Chains(chain_of[1:].reshape(weights.shape[2:]), np.ceil(needed / coarsening))
    return coarsening[..., None], chains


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


def _diffused(
    weights: Array, chains: _Chains | None, feedback: Array, window: Window2D, correlation: float
) -> Array:
    """Round the window's positions in turn, and let later ones make up for each error.

    Neighbouring pixels are alike, so errors of opposite signs then largely cancel in the result.
    """
    groups, filters, channels, area = weights.shape
    wanted = np.moveaxis(as_blocks(np.moveaxis(weights, 1, -1)), 3, 0).astype(np.float32, "C")
    width = window[1].kernel_size
    for at, numbers in enumerate(wanted):
        rounded = _rounded_channels(numbers, chains, feedback, at)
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
    return wanted.reshape(area, groups, -1, filters)[:, :, :channels].transpose(1, 3, 2, 0)


def _rounded_channels(
    weights: Array, chains: _Chains | None, feedback: Array, position: int
) -> Array:
    """Round ``(groups, blocks, block, filters)``, and let later channels make up for each error."""
    rounded, errors = np.empty_like(weights), np.empty_like(weights)
    for at in range(weights.shape[2]):
        wanted = weights[:, :, at] + (feedback[:, :, at, None, :at] @ errors[:, :, :at])[:, :, 0]
        if chains is None:
            rounded[:, :, at] = np.clip(np.rint(wanted), -_LARGEST_WEIGHT, _LARGEST_WEIGHT)
        else:
            rounded[:, :, at] = chains.nearest(wanted, at, position)
        errors[:, :, at] = weights[:, :, at] - rounded[:, :, at]
    return rounded
