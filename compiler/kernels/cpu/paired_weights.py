"""Balances the weights of a `paired_product`: finds their scales, and applies them at load."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from compiler.kernels.builder import Kernel, KernelBuilder
from compiler.kernels.cpu.loading import ENOUGH_WORK, generic_kernel, with_dense_rows
from compiler.kernels.cpu.paired_product import STEP, VECTORS, PairedWeights
from compiler.kernels.expressions import Expr, constant, equal, like, select, slice_vector, splat
from compiler.kernels.memory import Tensor
from compiler.kernels.views import View
from compiler.targets import Target

Floats = NDArray[np.floating[Any]]

# Scales stay within this power of two, so that their inverses are ordinary floats too.
_MAX_EXPONENT = 100
_BLOCK_ELEMENTS = 1 << 18
# These signs make the terms cancel where inputs are all positive, which keeps the sums small.
_SIGNS = (1, 1, 1, 1, 1, -1, 1, -1)
# A balanced weight below this size counts as zero.
_NEGLIGIBLE = 2.0**-10
# The inputs that a filter ignores may outweigh the others about 30 times. Its error is then 1e-5.
_LEAST_SHARE = 2.0**-13


@dataclass(frozen=True)
class Balance:
    """The values for the fields of `PairedWeights` that have these names."""

    filter_scales: Floats
    channel_scales: Floats
    least_share: float


def find_balance(weights: Floats) -> Balance | None:
    """Balance ``(filters, channels, rows, columns)``, or return None if they are too sparse.

    They are if half of a filter or channel is negligible. One that is all zeros does no harm.
    """
    filter_scales, channel_scales = _balancing_scales(weights)
    live_filters, live_channels = filter_scales != 0, channel_scales != 0
    limits = np.abs(channel_scales) * np.float32(_NEGLIGIBLE)
    by_channel, has_zeros = np.zeros(len(limits), int), False
    for filters, block in _blocks(weights):
        # The comparison is strict, so it leaves out the filters and channels whose scale is zero.
        is_small = np.abs(block) < filter_scales[filters, None] * limits
        if 2 * is_small.sum(axis=1).max() >= live_channels.sum():
            return None
        by_channel += is_small.sum(axis=0)
        has_zeros = has_zeros or not block[is_small].all()
    if 2 * by_channel.max() >= live_filters.sum():
        return None
    # Without zeros no input is ignored, and plain sums would round a huge one just as badly.
    return Balance(filter_scales, channel_scales, _LEAST_SHARE * has_zeros)


def _balancing_scales(weights: Floats) -> tuple[Floats, Floats]:
    """Return the scales by filter and by k that the weights are made of.

    Dividing by both leaves every filter and every channel with a root mean square near 1. The
    channels' scales move to the inputs, so an input counts as large only if its products are.
    """
    channels = np.zeros(weights[0].size)
    for squares in _squares(weights):
        channels += _inverse(squares.mean(axis=1)) @ squares / len(weights)
    by_channel = _inverse(channels) / len(channels)
    filters = np.concatenate([squares @ by_channel for squares in _squares(weights)])
    # With no filter's scale above 1, the sums overflow no sooner than the largest results do.
    largest = filters.max()
    signs = np.tile(np.array(_SIGNS, np.float32), len(channels) // STEP)
    return _root(filters / largest), _root(channels * largest) * signs


def _blocks(weights: Floats) -> Iterator[tuple[slice, Floats]]:
    """Yield runs of filters, and their weights as ``(filters, k)``, to keep the memory small."""
    count = max(_BLOCK_ELEMENTS // weights[0].size, 16)
    for filters in (slice(start, start + count) for start in range(0, len(weights), count)):
        yield filters, weights[filters].transpose(0, 2, 3, 1).reshape(-1, weights[0].size)


def _squares(weights: Floats) -> Iterator[Floats]:
    return (np.square(block, dtype=np.float64) for _, block in _blocks(weights))


def _inverse(values: Any) -> Floats:
    return np.asarray(1 / np.where(values > 0, values, np.inf))


def _root(mean_squares: Any) -> Floats:
    """Return the power of two nearest to each square root, or zero for zero."""
    exponents = np.clip(np.frexp(mean_squares)[1] // 2, -_MAX_EXPONENT, _MAX_EXPONENT)
    return np.asarray(np.ldexp(1.0, exponents) * (mean_squares > 0), np.float32)


def balance_weights(target: Target, packed: View, weights: PairedWeights) -> Kernel:
    """Divide ``packed`` by the scales in ``weights``, and write the panels and terms there."""
    scales = weights.channel_scales, weights.filter_scales
    views = [weights.panels, weights.filter_terms, packed, *scales]
    written = frozenset(view.storage for view in views[:2])
    return replace(generic_kernel(_balance_weights, target, views), writes=written)


def _balance_weights(kernel: KernelBuilder, *tensors: Tensor) -> None:
    output, terms, packed, channel_scales, filter_scales = map(with_dense_rows, tensors)
    panels, depth, _ = output.shape
    lanes = kernel.lanes("float32")
    width = VECTORS * lanes

    def inverse(scale: Expr) -> Expr:
        return kernel.let(select(equal(scale, like(0, scale)), 0, like(1, scale) / scale))

    with kernel.parallel([panels], ENOUGH_WORK) as (panel,):
        by_filter = inverse(kernel.let(filter_scales.load([panel * width], width)))
        sums = [kernel.register(constant(0, "float32", width)) for _ in range(2)]
        with kernel.loop(depth // STEP) as step:
            by_channel = inverse(kernel.let(channel_scales.load([step * STEP], STEP)))
            rows = []
            for k in range(STEP):
                index = [panel, step * STEP + k, 0]
                factor = splat(slice_vector(by_channel, k, 1), width)
                rows.append(kernel.let(kernel.let(packed.load(index, width) * factor) * by_filter))
                output.store(index, rows[-1])
            for pair in range(STEP // 2):
                sums[pair % 2].set(sums[pair % 2].get() - rows[2 * pair] * rows[2 * pair + 1])
        for parity, total in enumerate(sums):
            terms.store([panel, parity, 0], total.get())
