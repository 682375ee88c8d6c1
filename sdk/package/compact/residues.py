"""Integers at five to a byte, for a reader who has each of them to within one step."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdk.base.memory import Bytes
from sdk.package.compact.hashing import digest_of

# The values of the five digits in base 3 that one byte holds.
_PLACES = np.array([1, 3, 9, 27, 81], np.uint8)


def packed_size(shape: tuple[int, ...]) -> int:
    """Return the number of bytes that a tensor's residues take."""
    return -(-math.prod(shape) // _PLACES.size)


@dataclass(frozen=True, eq=False)
class Residues:
    """Each element modulo 3, which tells it from the numbers next to it, and a digest of all."""

    shape: tuple[int, ...]
    digest: Bytes
    packed: Bytes

    def __post_init__(self) -> None:
        if self.packed.shape != (packed_size(self.shape),) or self.packed.dtype != np.uint8:
            raise ValueError("the residues do not fit their shape")

    @staticmethod
    def of(tensor: NDArray[Any]) -> Residues:
        """Return the residues of a tensor of int8 or int16."""
        digits = np.pad(tensor.reshape(-1) % 3, (0, -tensor.size % _PLACES.size))
        packed = digits.astype(np.uint8).reshape(-1, _PLACES.size) @ _PLACES
        return Residues(tensor.shape, digest_of(tensor), packed)

    def recovered(self, near: NDArray[Any]) -> NDArray[Any] | None:
        """Return the tensor, or None if an element of ``near`` is more than one step from it."""
        if near.shape != self.shape:
            return None
        digits = (self.packed[:, None] // _PLACES % 3).reshape(-1)[: near.size].reshape(near.shape)
        lowest = near.astype(np.int32) - 1
        wide = lowest + (digits - lowest) % 3
        limits = np.iinfo(near.dtype)
        tensor: NDArray[Any] = np.clip(wide, limits.min, limits.max).astype(near.dtype)
        return tensor if np.array_equal(digest_of(tensor), self.digest) else None
