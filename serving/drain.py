"""Stopping without losing a call."""

from __future__ import annotations

import asyncio
import time

from serving.transport.listener import Listener

# For probes on open connections to learn that the server is stopping.
_NOTICE_SECONDS = 0.3


class Drain:
    def __init__(self, seconds: float) -> None:
        self.begun = asyncio.Event()
        self._seconds, self._start = seconds, 0.0

    def begin(self) -> None:
        self._start = time.monotonic()
        self.begun.set()

    @property
    def streams_may_go_on(self) -> bool:
        """A stream may never end by itself. The second half of the time is for its last replies."""
        return not self.begun.is_set() or time.monotonic() < self._start + self._seconds / 2

    async def stop(self, listener: Listener) -> None:
        listener.close_port()
        await asyncio.sleep(_NOTICE_SECONDS)
        await listener.stop(self._start + self._seconds - time.monotonic())
