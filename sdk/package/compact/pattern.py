"""An input that is generated from a thumbnail, bit for bit alike on every machine."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdk.base.memory import Bytes
from sdk.package.compact.hashing import random_bytes

_LEVELS = 256
# A little noise gives the model fine detail, and leaves no flat areas in which scores would tie.
_GRAIN = 2


@dataclass(frozen=True, eq=False)
class Pattern:
    """A tensor whose values come from a palette, by levels that are enlarged from a thumbnail.

    Only integers are computed with, so no processor or numpy version rounds differently.
    """

    shape: tuple[int, ...]
    # As many axes as the tensor, each at most as long.
    thumbnail: Bytes
    # Each enlarged level moves up or down by a random number of at most this.
    noise: int
    # Tells apart the noise of a model's inputs, which could otherwise be swapped unnoticed.
    seed: int
    # The value for each level.
    palette: NDArray[Any]

    def __post_init__(self) -> None:
        sides = self.thumbnail.shape
        if not (
            len(sides) == len(self.shape) > 0
            and all(0 < side <= size for side, size in zip(sides, self.shape))
            and self.thumbnail.dtype == np.uint8
            and 0 <= self.noise <= _LEVELS // 2
            and self.palette.shape == (_LEVELS,)
        ):
            raise ValueError("the parts of a pattern do not fit together")

    @staticmethod
    def resembling(tensor: NDArray[Any], max_bytes: int, seed: int = 0) -> Pattern:
        """Return a blurred likeness of a tensor, made only of values that occur in it."""
        ranks = (2 * np.arange(_LEVELS) + 1) * tensor.size // (2 * _LEVELS)
        palette = np.sort(tensor, axis=None)[ranks]
        levels = np.searchsorted(palette[:-1], tensor).astype(np.float32)
        longest = max(tensor.shape)
        while longest > 1 and math.prod(min(n, longest) for n in tensor.shape) > max_bytes:
            longest = min(longest - 1, max_bytes)
        means = levels
        for axis, size in enumerate(tensor.shape):
            means = _shrunk(means, axis, min(size, longest))
        # Averaging turns noise into a flat grey, so noise is replaced by other noise.
        if means.var() <= levels.var() / 2:
            middle = np.full((1,) * tensor.ndim, _LEVELS // 2, np.uint8)
            return Pattern(tensor.shape, middle, _LEVELS // 2, seed, palette)
        return Pattern(tensor.shape, np.rint(means).astype(np.uint8), _GRAIN, seed, palette)

    def tensor(self) -> NDArray[Any]:
        """Generate the tensor."""
        levels: NDArray[Any] = self.thumbnail.astype(np.int32)
        for axis, size in enumerate(self.shape):
            levels = _enlarged(levels, axis, size)
        draws = random_bytes(f"noise {self.seed}", levels.size).reshape(self.shape)
        levels += (draws.astype(np.int32) * (2 * self.noise + 1) >> 8) - self.noise
        return np.ascontiguousarray(self.palette[np.clip(levels, 0, _LEVELS - 1)])


def _shrunk(levels: NDArray[Any], axis: int, size: int) -> NDArray[Any]:
    """Average neighbours along an axis, so that ``size`` are left."""
    edges = np.arange(size + 1) * levels.shape[axis] // size
    sums = np.add.reduceat(levels, edges[:-1], axis)
    return np.asarray(sums / _along(np.diff(edges), axis, levels.ndim), np.float32)


def _enlarged(levels: NDArray[Any], axis: int, size: int) -> NDArray[Any]:
    """Interpolate linearly along an axis, with positions in 256ths of a step."""
    last = levels.shape[axis] - 1
    centres = (2 * np.arange(size, dtype=np.int64) + 1) * (last + 1) * 128 // size - 128
    before, fraction = np.divmod(np.clip(centres, 0, last * 256), 256)
    one, other = (levels.take(at, axis) for at in (before, np.minimum(before + 1, last)))
    weights = _along(fraction.astype(np.int32), axis, levels.ndim)
    return np.asarray(one + ((other - one) * weights + 128 >> 8))


def _along(numbers: NDArray[Any], axis: int, rank: int) -> NDArray[Any]:
    return numbers.reshape(-1, *[1] * (rank - axis - 1))
