"""How a result finds its picture again for drawing, without a list of results hoarding them."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from sdk.depth import Samples, UpperBits
from sdk.forking import in_forked_child
from sdk.images import AnySource
from sdk.pixels import rgb_view

HELD_BYTES = 128 << 20
# A small picture counts as this much, which bounds their number.
_LEAST_BYTES = 256 << 10


class Original:
    """Call it for the picture, or for None once that has been let go."""

    def __init__(self, source: AnySource | None, bgr: bool = False) -> None:
        self._get: Callable[[], Any] = lambda: source
        self._bgr = bgr

    def __call__(self) -> AnySource | None:
        source: AnySource | None = self._get()
        return rgb_view(source, self._bgr) if isinstance(source, np.ndarray) else source

    def __reduce__(self) -> tuple[Any, ...]:
        # A result that goes to another process must not drag its pixels along.
        source = self._get()
        return Original, (source if isinstance(source, os.PathLike) else None,)

    def __deepcopy__(self, memo: object) -> Original:
        return self

    def hand_over(self) -> None:
        """The result is the caller's now, so its picture counts against the limit."""
        source = self._get()
        if source is not None and not isinstance(source, os.PathLike):
            _held.add(self, max(_bytes_of(source), _LEAST_BYTES))

    def let_go(self) -> None:
        """An array or a PIL image stays within reach for as long as the caller keeps it."""
        source = self._get()
        self._get = (lambda: None) if isinstance(source, bytes) else weakref.ref(source)


def _bytes_of(source: Any) -> int:
    if isinstance(source, (np.ndarray, Samples, UpperBits)):
        return source.nbytes
    return len(source) if isinstance(source, bytes) else int(4 * source.width * source.height)


class _Held:
    """The pictures that living results hold, oldest first."""

    def __init__(self) -> None:
        self._entries: deque[tuple[weakref.ref[Original], int]] = deque()
        self._bytes = 0
        self.renew_lock()

    def renew_lock(self) -> None:
        self._lock = threading.RLock()

    def add(self, original: Original, size: int) -> None:
        with self._lock:
            self._entries.append((weakref.ref(original), size))
            self._bytes += size
            if self._bytes > HELD_BYTES:
                self._entries = deque(entry for entry in self._entries if entry[0]() is not None)
                self._bytes = sum(size for _, size in self._entries)
            while self._bytes > HELD_BYTES and len(self._entries) > 1:
                reference, size = self._entries.popleft()
                self._bytes -= size
                if (oldest := reference()) is not None:
                    oldest.let_go()


_held = _Held()
in_forked_child(_held.renew_lock)
