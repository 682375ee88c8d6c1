"""The server's memory budget: who may allocate now, who waits, and who must give way.

Memory is claimed before it is allocated. A claim that waits holds nothing that another waiting
claim needs, and requests leave part of the budget to the work on them, so nothing deadlocks.
"""

from __future__ import annotations

import enum
import math
import threading
import time
from collections.abc import Callable
from functools import partial

from sdk.memory import available_bytes
from serving.errors import ServerError

# Shares of the budget. The rest of it is left to the allocator, which keeps some freed memory.
_USABLE = 15 / 16
# Only claims of up to this size may take the last such part, so that ordinary calls go on.
_SMALL = 1 / 16
# Requests take at most this together, each leaving its own size free, up to _SMALL, for others.
_REQUESTS = 5 / 8
_LARGEST_REQUEST = 3 / 4
# Larger work is served in order of arrival. Smaller work may overtake it.
_LARGE_WORK = 1 / 8
# Work waits this long for messages that are on their way, before it counts them as staying.
_PATIENCE_SECONDS = 5.0

# Gets None once the memory is granted, or else the refusal. It may be called on any thread.
Answer = Callable[["ServerError | None"], None]


class Use(enum.Enum):
    REQUEST = "uploads in progress, and queued requests"
    REPLY = "replies that are not yet read"
    WORK = "decoded images, outputs and results"
    KEPT = "connections, and working memory that an instance keeps between runs"


class Claim:
    """Part of the budget. Any thread may call it."""

    def __init__(self, budget: Budget, use: Use) -> None:
        self.budget, self.use, self.size = budget, use, 0
        # Its place in line, which it keeps however often it has to wait.
        self.since = time.monotonic()
        # Whether it may go over the budget when no other work runs, and whether it has.
        self.may_exceed = self.is_alone = False
        # While this is true it neither gets memory nor makes others wait.
        self.is_held_back: Callable[[], bool] = lambda: False
        # From this time on, the holder may be told to give the memory back.
        self.evictable_at = math.inf
        # What the holder's other claims would give back with this one.
        self.backlog: Callable[[], int] = lambda: 0
        self.is_closed = False

    @property
    def evictable_bytes(self) -> int:
        return self.size + self.backlog()

    def try_resize(self, size: int) -> bool:
        """Take this size, if that is possible at once."""
        if size <= self.size:
            self.set(size)
        return self.grow(size, size) is not None

    def grow(self, least: int, most: int) -> int | None:
        """Return the new size, as near to ``most`` as is free; None if ``least`` is not."""
        return self.budget.grow(self, least, most)

    def ask(self, size: int, answer: Answer) -> None:
        """Give up what is held, and wait for this size."""
        self.budget.ask(self, size, answer)

    def add(self, size: int) -> None:
        """Count memory that exists already; a negative size gives some back."""
        self.budget.add(self, size)

    def set(self, size: int) -> None:
        self.add(size - self.size)

    def give(self, other: Claim, size: int) -> None:
        """Pass memory on in one step, so that it never counts twice or not at all."""
        self.budget.give(self, other, size)

    def offer(self, evict: Callable[[], None] | None) -> None:
        """Name the function that makes the holder give way; None takes the offer back."""
        self.budget.offer(self, evict)

    def close(self) -> None:
        """Give everything back for good, and stop waiting."""
        self.budget.close(self)


class _Wish:
    def __init__(self, size: int, answer: Answer) -> None:
        self.size, self.answer, self.since = size, answer, time.monotonic()


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._lock = threading.Lock()
        self._request_bytes = 0
        self._work: set[Claim] = set()
        self._waiting: dict[Claim, _Wish] = {}
        self._offers: dict[Claim, Callable[[], None]] = {}
        self._leaving: set[Claim] = set()
        # Whether work waits for memory, and whether it waits for all other work to end.
        self._work_waits = self._is_draining = False
        self._excess = 0

    @property
    def largest_request(self) -> int:
        return int(self.limit * _LARGEST_REQUEST)

    @property
    def largest_reply(self) -> int:
        """For several images. One image's may be larger, as that can run alone."""
        return self.limit // 2

    @property
    def _usable(self) -> int:
        return int(self.limit * _USABLE)

    def claim(self, use: Use) -> Claim:
        return Claim(self, use)

    def grow(self, claim: Claim, least: int, most: int) -> int | None:
        with self._lock:
            for size in (max(least, min(most, claim.size + self._room(claim, most))), least):
                if size <= claim.size or self._may_take(claim, size):
                    self._set(claim, max(size, claim.size))
                    return claim.size
            return None

    def give(self, giver: Claim, taker: Claim, size: int) -> None:
        with self._lock:
            # Work that has gone over the budget stays alone until it ends.
            self._set(giver, max(giver.size - size, int(giver.is_alone)))
            self._set(taker, taker.size + size)

    def ask(self, claim: Claim, size: int, answer: Answer) -> None:
        with self._lock:
            self._set(claim, 0)
            if not claim.is_closed:
                self._waiting[claim] = _Wish(size, answer)
        self.reconsider()

    def add(self, claim: Claim, size: int) -> None:
        with self._lock:
            self._set(claim, claim.size + size)
        if size < 0:
            self.reconsider()

    def offer(self, claim: Claim, evict: Callable[[], None] | None) -> None:
        with self._lock:
            self._leaving.discard(claim)
            if evict is None or claim.is_closed:
                self._offers.pop(claim, None)
            else:
                self._offers[claim] = evict

    def close(self, claim: Claim) -> None:
        with self._lock:
            self._set(claim, 0)
            claim.is_closed = True
            self._waiting.pop(claim, None)
            self._offers.pop(claim, None)
            self._leaving.discard(claim)
        self.reconsider()

    def reconsider(self) -> None:
        """Serve those who wait. Call it now and then, since holders become evictable with time."""
        if not (self._waiting or self._work_waits or self.used > self._usable):
            return
        with self._lock:
            calls = self._settle()
        for call in calls:
            call()

    def _set(self, claim: Claim, size: int) -> None:
        if claim.is_closed:
            return
        self.used += size - claim.size
        if claim.use is Use.REQUEST:
            self._request_bytes += self._weight(size) - self._weight(claim.size)
        elif claim.use is Use.WORK:
            (self._work.add if size else self._work.discard)(claim)
        if claim.is_alone:
            self._excess, claim.is_alone = size, size > 0
        claim.size = size

    def _weight(self, size: int) -> int:
        """Even the largest request leaves room for small ones."""
        return min(size, self.limit // 2)

    def _room(self, claim: Claim, size: int) -> int:
        if claim.is_alone:
            return available_bytes()
        # Work that is over the budget stops other work, but neither uploads nor probes.
        used = self.used - self._excess * (claim.use is Use.REQUEST)
        return self._ceiling(size) - used

    def _ceiling(self, size: int) -> int:
        """Return how full the budget may be, once a claim of this size is in it."""
        small = int(self.limit * _SMALL)
        return self._usable - small * (size > small)

    def _missing(self, claim: Claim, size: int) -> int:
        """Return how many bytes others must give back for the claim to have this size."""
        over_budget = size - claim.size - self._room(claim, size)
        if claim.use is not Use.REQUEST:
            return over_budget
        others = self._request_bytes - self._weight(claim.size)
        wanted = self._weight(size) + min(size, int(self.limit * _SMALL))
        over_share = others + wanted - int(self.limit * _REQUESTS)
        return max(over_share, over_budget)

    def _may_take(self, claim: Claim, size: int) -> bool:
        if claim.use is Use.REQUEST:
            is_its_turn = size <= self.largest_request
        elif claim.is_alone:
            is_its_turn = True
        elif not claim.size and (self._is_draining or self._excess):
            is_its_turn = False
        else:
            is_its_turn = not self._work_waits or not claim.size <= self._large < size
        return is_its_turn and self._missing(claim, size) <= 0

    @property
    def _large(self) -> float:
        return self.limit * _LARGE_WORK

    def _settle(self) -> list[Callable[[], None]]:
        calls: list[Callable[[], None]] = []
        self._work_waits = self._is_draining = False
        missing: list[int] = []
        for claim, wish in sorted(self._waiting.items(), key=lambda item: item[0].since):
            if claim.is_held_back():
                continue
            refusal = None
            if self._can_never_have(claim, wish.size):
                refusal = self._too_large(claim, wish.size)
            elif self._may_take(claim, wish.size):
                self._set(claim, wish.size)
            elif claim.use is Use.WORK and not self._work_waits and self._is_stuck(claim, wish):
                refusal = self._run_alone(claim, wish.size)
            else:
                if claim.use is Use.REQUEST or not self._work_waits:
                    missing.append(self._missing(claim, wish.size))
                self._work_waits |= claim.use is Use.WORK
                continue
            del self._waiting[claim]
            calls.append(partial(wish.answer, refusal))
        return calls + self._evictions(missing)

    def _can_never_have(self, claim: Claim, size: int) -> bool:
        if claim.use is Use.REQUEST:
            return size > self.largest_request
        return size > self._ceiling(size) and not claim.may_exceed

    def _is_stuck(self, claim: Claim, wish: _Wish) -> bool:
        """Whether the first work in line has nothing left to wait for."""
        if any(other.size > self._large or other.is_alone for other in self._work):
            return False
        running = sum(other.size for other in self._work)
        passing = sum(other.evictable_bytes for other in self._offers)
        missing = self._missing(claim, wish.size) - running
        is_patient = missing <= passing and time.monotonic() - wish.since < _PATIENCE_SECONDS
        # Replies that are read slowly would pile up without end, if work went on above the budget.
        is_crowded = self.used - running > self.limit * _REQUESTS
        if passing and missing > 0 and (is_patient or is_crowded):
            return False
        # Small work ends soon, but under load there is always more of it.
        self._is_draining = True
        is_stuck = not (running or self._leaving or self._evictable())
        self._is_draining = not is_stuck
        return is_stuck

    def _run_alone(self, claim: Claim, size: int) -> ServerError | None:
        if not claim.may_exceed:
            return ServerError(
                "RESOURCE_EXHAUSTED",
                f"The request needs {_mib(size)} of memory to run, and messages hold too much of "
                f"the server's budget of {_mib(self.limit)}. Send less at once, or raise its "
                "--max-memory-mb.",
            )
        if size > (free := available_bytes()):
            return ServerError(
                "RESOURCE_EXHAUSTED",
                f"The image needs {_mib(size)} of memory, and the server has {_mib(free)} free. "
                "Scale it down first.",
            )
        claim.is_alone = True
        self._set(claim, size)
        return None

    def _too_large(self, claim: Claim, size: int) -> ServerError:
        way_out = (
            "a smaller image, batch or input_size" if claim.use is Use.WORK else "less at once"
        )
        return ServerError(
            "RESOURCE_EXHAUSTED",
            f"The request needs at least {_mib(size)} of memory, which is too much of the server's "
            f"budget of {_mib(self.limit)}. Send {way_out}, or raise its --max-memory-mb.",
        )

    def _evictable(self) -> list[Claim]:
        now = time.monotonic()
        return [claim for claim in self._offers if claim.size and claim.evictable_at <= now]

    def _evictions(self, missing: list[int]) -> list[Callable[[], None]]:
        """Idle working memory goes first, as nobody loses by that; then the largest stalled one."""
        over = self.used - self._excess - self._usable
        if not missing and over <= 0:
            return []
        offers = sorted(
            self._evictable(), key=lambda one: (one.use is not Use.KEPT, -one.evictable_bytes)
        )
        coming = sum(claim.evictable_bytes for claim in self._leaving)
        at_hand = coming + sum(claim.evictable_bytes for claim in offers)
        # A stalled caller is spared where only the end of some work can let the others go on.
        wanted = [size for size in missing if size <= at_hand or not self._work]
        short, calls = max([over, *wanted]) - coming, []
        for claim in offers:
            if short > 0:
                short -= claim.evictable_bytes
                self._leaving.add(claim)
                calls.append(self._offers.pop(claim))
        return calls


def _mib(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"
