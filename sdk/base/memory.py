"""Allocating aligned byte buffers for compiled code, and finding how much memory is free."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import re
from pathlib import Path
from typing import Any, Union

import numpy as np
from numpy.typing import NDArray

from sdk.base import cgroups
from sdk.base.cgroups import read_system_file
from sdk.base.errors import DeviceError

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
_C_LIBRARY = ctypes.CDLL(None)

Bytes = NDArray[np.uint8]
BytesLike = Union[bytes, bytearray, memoryview, NDArray[Any]]


def allocate(size: int) -> Bytes:
    """Return uninitialised, aligned bytes for short-lived use."""
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


def allocate_pages(size: int) -> Bytes:
    """Return zeroed, aligned bytes that go straight back to the system when dropped.

    Large buffers ask for huge pages: they fill several times faster and spare the kernels most
    TLB misses.
    """
    boundary = HUGE_PAGE if size >= HUGE_PAGE // 2 else ALIGNMENT
    try:
        pages = mmap.mmap(-1, size + 2 * boundary, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise DeviceError(
            f"Not enough memory: the model needs a block of {size / 1e6:,.0f} MB."
        ) from error
    if boundary == HUGE_PAGE:
        with contextlib.suppress(AttributeError, OSError):  # The system may have no huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(pages, np.uint8)
    start = -block.ctypes.data % boundary
    return block[start : start + size]


def discard(data: Bytes) -> None:
    """Give the whole pages in an array back to the system. Nothing may read them afterwards."""
    skipped = -data.ctypes.data % mmap.PAGESIZE
    size = max(data.size - skipped, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    start = ctypes.c_void_p(data.ctypes.data + skipped)
    _C_LIBRARY.madvise(start, ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def available_bytes() -> int:
    """Return how much more memory this process can use, within its cgroups' limits."""
    found = re.search(r"MemAvailable:\s*(\d+)", read_system_file(Path("/proc/meminfo")))
    free = int(found[1]) << 10 if found else os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    return min([free, *cgroups.free_memory(cgroups.membership(), cgroups.MOUNT)])


def as_bytes(data: BytesLike) -> Bytes:
    """View data as flat bytes; only a non-contiguous array is copied."""
    if isinstance(data, np.ndarray):
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    return np.frombuffer(data, np.uint8)


def as_aligned_bytes(data: BytesLike) -> Bytes:
    """View data as flat, aligned bytes, copying only if it is not aligned already."""
    flat = as_bytes(data)
    if flat.ctypes.data % ALIGNMENT == 0:
        return flat
    copy = allocate_pages(flat.size)
    copy[:] = flat
    return copy


def as_argument(flat: Bytes) -> Bytes:
    """Return flat bytes in the form that DLPack can pass to compiled code, without a copy."""
    if not flat.size:
        return allocate(1)
    return flat if flat.flags.writeable else np.asarray(_WritableAlias(flat))


class _WritableAlias:
    """Presents read-only memory as writable, because numpy exports only that through DLPack.

    This is safe, since kernels never write their inputs.
    """

    def __init__(self, flat: Bytes) -> None:
        self._owner = flat
        self.__array_interface__ = {**flat.__array_interface__, "data": (flat.ctypes.data, False)}
