"""Charging what a request's work allocates to the memory budget.

Work that cannot have what it needs drops all that it holds, waits for the whole amount, and
starts again. That wastes a little time under pressure, and no job waits while it holds memory.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sdk.errors import SightpackError
from sdk.executor import Executor
from sdk.metering import metered
from sdk.sessions import Session
from serving.budget import Answer, Budget, Claim, Use

# For all that is too small to be reported.
_LEAST_BYTES = 256 << 10


class Shortfall(BaseException):
    """The job needs ``size`` bytes in all, and cannot have them now.

    Like a cancellation it is no Exception, which decoders would take for a fault of the input.
    """

    def __init__(self, size: int) -> None:
        self.size = size


class JobMeter:
    """The SDK's meter for one job."""

    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self._used = 0
        # What it has waited for stays its own until it ends.
        self._promised = 0
        # The working memory of the session that runs it, and the part of that which is free.
        self._working = self._resting = 0

    def begin(self) -> None:
        if self.claim.is_held_back():
            raise Shortfall(max(self._promised, _LEAST_BYTES))
        self.reserve(_LEAST_BYTES)

    def reserve(self, size: int) -> None:
        self._reserve_between(size, size)

    def release(self, size: int) -> None:
        self._used -= size

    def working_memory(self, needed: int, wanted: int) -> int:
        covered = self._resting + self._working
        if wanted > covered:
            self._working += self._reserve_between(max(needed - covered, 0), wanted - covered)
        return min(self._resting + self._working, wanted)

    def keep_only(self, size: int) -> None:
        """A step has ended, and this is what it left."""
        self._used = size + _LEAST_BYTES
        self.claim.set(max(self._used, self._promised))

    def wait_for(self, size: int, answer: Answer) -> None:
        self._used, self._promised = 0, size
        self.claim.ask(size, answer)

    @contextmanager
    def borrowing(self, kept: Claim, resting: int, session: Session) -> Iterator[None]:
        """Take over the session's working memory for a run, and leave it what it then holds."""
        borrowed = self._working = kept.size
        self._resting = resting
        self._used += borrowed
        kept.give(self.claim, borrowed)
        try:
            yield
        finally:
            left = max(session.working_bytes() - resting, 0)
            self._used -= self._working
            self._promised -= min(max(left - borrowed, 0), self._promised)
            self.claim.give(kept, left)

    def _reserve_between(self, least: int, most: int) -> int:
        if self._used + most > self.claim.size:
            size = self.claim.grow(self._used + least, self._used + most)
            if size is None:
                raise Shortfall(self._used + least)
            most = size - self._used
        self._used += most
        return most


class Workspace:
    """An instance's working memory. What it held after warming up counts as part of the model.

    It keeps any more for the next run, which saves page faults, until someone needs the room.
    """

    def __init__(self, instance: Executor, budget: Budget) -> None:
        self._instance, self._claim = instance, budget.claim(Use.KEPT)
        self._claim.evictable_at = 0
        self._resting = instance.call(lambda session: session.working_bytes())

    @contextmanager
    def running(self, meter: JobMeter, session: Session) -> Iterator[None]:
        """For the instance's own thread, as is all that changes the claim."""
        self._claim.offer(None)
        try:
            with meter.borrowing(self._claim, self._resting, session), metered(meter):
                try:
                    yield
                except Shortfall:
                    session.free_working_memory()
                    raise
        finally:
            if self._claim.size:
                self._claim.offer(self._evict)
                self._claim.budget.reconsider()

    def close(self) -> None:
        self._claim.close()

    def _evict(self) -> None:
        threading.Thread(target=self._free, name="sightpack-evict", daemon=True).start()

    def _free(self) -> None:
        def free(session: Session) -> None:
            session.free_working_memory()
            self._claim.offer(None)
            self._claim.set(0)

        with suppress(SightpackError):  # The model has been closed.
            self._instance.call(free)
