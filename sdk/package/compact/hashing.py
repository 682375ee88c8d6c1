"""Random bytes and digests from standard hashes. numpy's generators may change between versions."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdk.base.memory import Bytes, as_bytes


def random_bytes(seed: str, count: int) -> Bytes:
    """Return the first ``count`` bytes of the seed's SHAKE128."""
    return as_bytes(hashlib.shake_128(seed.encode()).digest(count))


def random_indices(seed: str, count: int, size: int) -> NDArray[np.intp]:
    """Return ``count`` random numbers from 0 to ``size`` - 1."""
    return np.asarray(random_bytes(seed, 8 * count).view("<u8") % np.uint64(size), np.intp)


def digest_of(array: NDArray[Any]) -> Bytes:
    """Return the SHA-256 of an array's elements in row-major order."""
    return as_bytes(hashlib.sha256(as_bytes(array).data).digest())
