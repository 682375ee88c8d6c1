"""Telling a message that has stalled from one that is slow, or waits behind others."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from serving.budget import Claim
from serving.errors import ServerError

# A message has stalled once it has not advanced by this much for a while.
_PROGRESS_BYTES = 32 << 10
# After this share of --stall-seconds, it gives way to anyone who needs its memory.
_GRACE = 1 / 10
# However busy its connection is, it times out after this many times --stall-seconds.
_LONGEST_TURN = 10


class Flow:
    """When a large message last advanced in one direction of a connection."""

    moved_at = -math.inf


class Transfer:
    """The progress of one message."""

    def __init__(
        self,
        claim: Claim,
        seconds: float,
        failure: str,
        abort: Callable[[ServerError], None],
        flow: Flow,
        waits_its_turn: Callable[[], bool],
    ) -> None:
        """``waits_its_turn`` says whether others of ``flow`` may be what holds it up."""
        self._claim, self._seconds, self._failure, self._abort = claim, seconds, failure, abort
        self._flow, self._waits_its_turn = flow, waits_its_turn
        self._moved, self._moved_at, self.is_over = 0, time.monotonic(), False
        self._alive_at(self._moved_at)

    def advance(self, size: int) -> None:
        self._moved += size
        if self._moved >= _PROGRESS_BYTES:
            self._moved = 0
            self._moved_at = self._flow.moved_at = time.monotonic()
            self._alive_at(self._moved_at)

    def check_progress(self, now: float) -> None:
        may_wait = now - self._moved_at < _LONGEST_TURN * self._seconds
        if may_wait and self._flow.moved_at > self._stalled_since and self._waits_its_turn():
            self._alive_at(self._flow.moved_at)
        if now - self._stalled_since > self._seconds:
            message = f"{self._failure} for {self._seconds:g} s, the server's --stall-seconds."
            self._abort(ServerError("DEADLINE_EXCEEDED", message))

    def evict(self) -> None:
        if not self.is_over:
            message = f"{self._failure}, and others needed its memory. Try again."
            self._abort(ServerError("RESOURCE_EXHAUSTED", message))

    def _alive_at(self, moment: float) -> None:
        self._stalled_since = moment
        self._claim.evictable_at = moment + _GRACE * self._seconds
