"""Balances the weights of a `paired_product`: finds their scales, and applies them at load."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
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


def balancing_scales(weights: Floats) -> tuple[Floats, Floats]:
    """Return the scales by filter and by k that ``(filters, channels, rows, columns)`` is made of.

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


def _squares(weights: Floats) -> Iterator[Floats]:
    """Yield the squares as ``(filters, k)``, in blocks that keep the memory small."""
    count = max(_BLOCK_ELEMENTS // weights[0].size, 16)
    for start in range(0, len(weights), count):
        block = weights[start : start + count].transpose(0, 2, 3, 1)
        yield np.square(block, dtype=np.float64).reshape(len(block), -1)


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
