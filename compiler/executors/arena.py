"""Gives every intermediate tensor an offset in one arena, reusing memory once it is dead."""

from __future__ import annotations

from collections.abc import Mapping

from compiler.dims import round_up
from compiler.views import Storage

ALIGNMENT = 64

Lifetime = tuple[int, int]


def plan_arena(lifetimes: Mapping[Storage, Lifetime]) -> tuple[dict[Storage, int], int]:
    """Offsets and the arena's size, from the first and last step that uses each storage.

    Largest first, each goes in the lowest gap among those whose lives overlap its own.
    """
    offsets: dict[Storage, int] = {}
    placed: list[tuple[int, int, Lifetime]] = []
    for storage in sorted(lifetimes, key=lambda storage: -storage.size):
        first, last = lifetimes[storage]
        size, offset = round_up(storage.size, ALIGNMENT), 0
        for start, stop, (other_first, other_last) in sorted(placed):
            if other_first <= last and first <= other_last:
                if offset + size <= start:
                    break
                offset = max(offset, stop)
        offsets[storage] = offset
        placed.append((offset, offset + size, (first, last)))
    return offsets, max((stop for _, stop, _ in placed), default=ALIGNMENT)
