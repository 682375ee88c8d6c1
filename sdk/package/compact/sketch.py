"""A summary of an expected output, against which every element of an actual one is still tested.

Integers, and the places of infinities and NaNs, must match exactly, so a digest is enough. Finite
floats are dealt into buckets, B to each, and added with random signs: a count sketch. The
difference between two tensors' sums is then the signed sum of their elements' errors:

- One wrong element moves its bucket by its whole error, and so does each element of a wrong row.
- Rounding errors with a root mean square of r mostly cancel. They move a bucket by about
  s = r * sqrt(B), and by Hoeffding's inequality by more than 7 s with a chance below 1e-10.

A random sample of the elements is stored as it is. It shows any error that is widespread, and it
measures r on the machine that checks, so one sketch serves float32, float16 and int8 alike.

At a tolerance T, a tensor passes if no sampled error exceeds T and no bucket's exceeds
max(T, T / 2 + 7 s). The T / 2 is for the few largest rounding errors, which the sample misses. So
the limit for a single element is T, as for a whole tensor, while 14 s <= T.

In float16 and int8, errors are near T everywhere, and the sums would hide a lone element that is
tens of T off. A sketch can therefore also hold *levels*: every element rounded to a step of T, as
deflated `residues`. A tensor within one step of the answer matches them, and none with an element
that is two steps off does.
"""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass, field, replace
from typing import Any, Union

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sdk.base.compare import relative_error
from sdk.base.memory import Bytes, as_bytes
from sdk.package.compact.hashing import digest_of, random_bytes, random_indices
from sdk.package.compact.residues import Residues, packed_size

_DEVIATIONS = 7
_BUCKETS_PER_SAMPLE = 4
_MAX_LEVEL = np.iinfo(np.int16).max
# Levels that do not match show an error above one step. This many steps are then reported.
_MISMATCH_STEPS = 1.5


@dataclass(frozen=True, eq=False)
class Sketch:
    """The summary of one tensor. For integers and booleans, ``sample`` and ``sums`` are empty."""

    shape: tuple[int, ...]
    digest: Bytes
    # The largest finite magnitude, in units of which the sample and the sums are given.
    scale: float
    sample: NDArray[np.float32]
    sums: NDArray[np.float32]
    # The levels, with their step in units of the scale. The step is zero if there are none.
    step: float = 0.0
    levels_digest: Bytes = field(default_factory=lambda: as_bytes(b""))
    levels: Bytes = field(default_factory=lambda: as_bytes(b""))

    def __post_init__(self) -> None:
        if not (
            self.sample.ndim == self.sums.ndim == 1
            and self.sums.size == self.sample.size * _BUCKETS_PER_SAMPLE
            and math.prod(self.shape) > 0
            and 0 < self.scale < math.inf
            and (self.step == 0 or 1 / _MAX_LEVEL < self.step < math.inf)
        ):
            raise ValueError("the parts of a sketch do not fit together")

    @staticmethod
    def of(tensor: NDArray[Any], max_bytes: int) -> Sketch:
        """Summarise a tensor that is not empty."""
        if tensor.dtype.kind != "f":
            return _sketch(tensor, 1.0, 0)
        scale = float(np.abs(tensor).max(where=np.isfinite(tensor), initial=0.0)) or 1.0
        return _sketch(tensor, scale, max(max_bytes // (4 * (1 + _BUCKETS_PER_SAMPLE)), 1))

    def with_levels(self, tensor: NDArray[Any], step: float) -> Sketch:
        """Add the levels of the summarised floats. No tolerance may then be above ``step``."""
        residues = Residues.of(_levels(tensor, self.scale, step))
        deflated = as_bytes(zlib.compress(residues.packed.data))
        return replace(self, step=step, levels_digest=residues.digest, levels=deflated)

    def error(self, actual: ArrayLike) -> float:
        """Estimate ``relative_error``: return the lowest tolerance at which a tensor passes."""
        tensor = np.asarray(actual)
        if tensor.shape != self.shape:
            return math.inf
        found = _sketch(tensor, self.scale, self.sample.size)
        if not np.array_equal(found.digest, self.digest):
            return math.inf
        if not self.sample.size:
            return 0.0
        if not (np.isfinite(found.sums).all() and np.isfinite(found.sample).all()):
            return math.inf
        sampled = float(np.abs(found.sample - self.sample).max())
        summed = float(np.abs(found.sums - self.sums).max())
        lone = 0.0 if self._matches_levels(tensor) else _MISMATCH_STEPS * self.step
        return max(sampled, lone, min(summed, 2 * (summed - self._allowance(found.sample))))

    def is_sharp(self, actual: NDArray[Any], tolerance: float) -> bool:
        """Return whether a tensor's rounding errors leave the limit for one element unchanged."""
        if not self.sample.size:
            return True
        return 2 * self._allowance(_sample(actual, self.scale, self.sample.size)) <= tolerance

    def _matches_levels(self, tensor: NDArray[Any]) -> bool:
        if not self.step:
            return True
        try:
            packed = zlib.decompressobj().decompress(self.levels.data, packed_size(self.shape))
            residues = Residues(self.shape, self.levels_digest, as_bytes(packed))
        except (ValueError, zlib.error):
            return False
        return residues.recovered(_levels(tensor, self.scale, self.step)) is not None

    def _allowance(self, sample: NDArray[np.float32]) -> float:
        """Return how far errors like the sample's can move a bucket."""
        variance = float(np.square(sample - self.sample, dtype=np.float64).mean())
        return _DEVIATIONS * math.sqrt(variance * math.ceil(math.prod(self.shape) / self.sums.size))


Expected = Union[NDArray[Any], Sketch]


def error_against(actual: ArrayLike, expected: Expected) -> float:
    """Return a tensor's relative error from an answer that is stored whole or as a sketch."""
    if isinstance(expected, Sketch):
        return expected.error(actual)
    return relative_error(actual, expected)


def _sketch(tensor: NDArray[Any], scale: float, samples: int) -> Sketch:
    if not samples:
        empty = np.empty(0, np.float32)
        return Sketch(tensor.shape, digest_of(tensor.astype("<i8")), scale, empty, empty)
    flags = [np.packbits(test(tensor)) for test in (np.isnan, np.isposinf, np.isneginf)]
    # A wrong tensor may be far out of scale.
    with np.errstate(over="ignore", invalid="ignore"):
        sample = _sample(tensor, scale, samples)
        sums = _signed_sums(tensor.reshape(-1), scale, samples * _BUCKETS_PER_SAMPLE)
    return Sketch(tensor.shape, digest_of(np.stack(flags)), scale, sample, sums)


def _sample(tensor: NDArray[Any], scale: float, count: int) -> NDArray[np.float32]:
    chosen = tensor.flat[random_indices("sample", count, tensor.size)]
    return _scaled(chosen, scale).astype(np.float32)


def _levels(tensor: NDArray[Any], scale: float, step: float) -> NDArray[np.int16]:
    with np.errstate(over="ignore"):
        levels = np.floor(_scaled(tensor, scale) / step + 0.5)
    return np.asarray(np.clip(levels, -_MAX_LEVEL, _MAX_LEVEL), np.int16)


def _signed_sums(flat: NDArray[Any], scale: float, buckets: int) -> NDArray[np.float32]:
    """Deal each run of elements round the buckets, from a random one.

    Neighbours thus fall into different buckets, and no bucket collects one channel or column.
    """
    sums, starts = np.zeros(buckets), range(0, flat.size, buckets)
    for start, shift in zip(starts, random_indices("shifts", len(starts), buckets)):
        run = np.zeros(buckets)
        run[: flat.size - start] = _scaled(flat[start : start + buckets], scale)
        bits = np.unpackbits(random_bytes(f"signs {start}", -(-buckets // 8)))[:buckets]
        sums += np.roll(run * (1.0 - 2.0 * bits), shift)
    return sums.astype(np.float32)


def _scaled(values: NDArray[Any], scale: float) -> NDArray[np.float64]:
    return np.asarray(np.where(np.isfinite(values), values, 0).astype(np.float64) / scale)
