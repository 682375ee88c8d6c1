"""Measures how a layer's input channels and pixels are alike, so that rounding errors can cancel.

If two channels are alike, an error in one's weight can be made up for in the other's. Only channels
of the same *block* are compared, which keeps the time and memory linear in a layer's size.
"""

from __future__ import annotations

import numpy as np

from compiler.graph.dims import ceil_div
from compiler.graph.values import Array

_MAX_BLOCK = 128
_PIXELS_PER_INPUT = 512
# OpenBLAS shares larger products between threads, which spin for long on a busy machine.
_MAX_PRODUCT_WORK = 1 << 18
# Other inputs will differ, so each channel is assumed to have this share of independent noise too.
_MIN_DAMPING = 0.02


def as_blocks(numbers: Array) -> Array:
    """Split ``(groups, channels, ...)`` into ``(groups, blocks, block, ...)``, padding with 0."""
    groups, channels, *others = numbers.shape
    blocks = ceil_div(channels, _MAX_BLOCK)
    spare = -channels % blocks
    padded = np.pad(numbers, [(0, 0), (0, spare), *[(0, 0)] * len(others)])
    return padded.reshape(groups, blocks, -1, *others)


class Correlation:
    """Sums the products of every two channels of a block, over a sample of each input's pixels."""

    def __init__(self, groups: int, channels: int) -> None:
        self._shape = groups, channels
        *blocks, size = as_blocks(np.zeros(self._shape)).shape
        self._products, self._count = np.zeros((*blocks, size, size)), 0
        self._power = self._power_of_differences = 0.0

    def observe(self, tensor: Array, axis: int) -> None:
        """Record one input, whose channels lie along the axis."""
        image = np.moveaxis(tensor, axis, -1)[None]
        pixels, width = image[..., 0].size, image.shape[-2]
        count = min(pixels, _PIXELS_PER_INPUT)
        picked = np.sort(np.random.default_rng(self._count).choice(pixels, count, replace=False))
        *rows, columns = np.unravel_index(picked, image.shape[:-1])
        both = image[(*rows, np.stack([columns, np.abs(columns - 1) % width]))].astype(np.float64)
        both[~np.isfinite(both)] = 0
        self._power += np.square(both).sum()
        self._power_of_differences += np.square(both[0] - both[1]).sum()
        blocks = as_blocks(both[0].T.reshape(*self._shape, count))
        transposed = blocks.swapaxes(2, 3).copy()
        step = _MAX_PRODUCT_WORK // blocks.shape[2] ** 2
        for at in range(0, count, step):
            self._products += blocks[..., at : at + step] @ transposed[:, :, at : at + step]
        self._count += count

    @property
    def of_neighbours(self) -> float:
        """The correlation between a pixel and the next one in its row."""
        return float(1 - self._power_of_differences / self._power) if self._power else 0.0

    def feedback(self, scale: Array) -> Array:
        """Return how much of each channel's error a later channel's weight should take over.

        The result is ``(groups, blocks, later, earlier)``, for inputs in units of ``scale``, which
        is one number or one for each channel. This is the LDL form of GPTQ (Frantar et al., 2022).
        """
        per_unit = as_blocks(1 / np.resize(scale, self._shape))
        products = self._products * per_unit[..., None] * per_unit[..., None, :]
        size = products.shape[-1]
        power = np.trace(products, axis1=2, axis2=3)[..., None, None] / size
        # With few pixels, channels look alike by chance.
        damping = _MIN_DAMPING + size / max(self._count, 1)
        damped = products / np.where(power > 0, power, 1) + damping * np.eye(size)
        upper = np.linalg.cholesky(damped[..., ::-1, ::-1])[..., ::-1, ::-1]
        shares = upper / np.diagonal(upper, axis1=2, axis2=3)[..., None, :]
        return np.ascontiguousarray(shares.swapaxes(2, 3), np.float32)
