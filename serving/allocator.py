"""Making the C allocator give freed memory back, which the budget counts on."""

from __future__ import annotations

import ctypes

# glibc's numbers for mallopt.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MOST_ARENAS = -1, -3, -8
# Below Pillow's blocks of 16 MiB, and above the outputs of common models, which reuse their pages.
_LARGEST_REUSED = 8 << 20


def limit_freed_memory(budget: int) -> None:
    """Left alone, glibc keeps up to 64 MiB for each thread that has decoded a large image.

    Call it before any model is loaded, since a thread keeps the heap that it began with.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MOST_ARENAS, 1)
        mallopt(_MMAP_THRESHOLD, min(budget // 128, _LARGEST_REUSED))
        mallopt(_TRIM_THRESHOLD, min(budget // 32, 4 * _LARGEST_REUSED))
