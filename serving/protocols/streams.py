"""Answering a stream of requests in order, several at a time."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from sdk.errors import InputError
from serving.budget import Claim, Use
from serving.drain import Drain
from serving.errors import ServerError, for_caller
from serving.execution.dispatch import Arrival
from serving.settings import Settings
from serving.transport.call import Call, Pieces, Reading

# A stream waits at this many unanswered pictures or requests, or at these shares of the queue's
# bytes and of the memory budget. A sender that is too fast is slowed down instead of refused.
_WINDOW, _SHARE_OF_QUEUE, _SHARE_OF_BUDGET = 16, 1 / 8, 1 / 16
# A stopping server ends a stream that has been silent for this long.
_QUIET_SECONDS = 0.25

Start = Callable[[Arrival], "asyncio.Future[Pieces]"]


class Taken(NamedTuple):
    """A request that has been read."""

    # May raise InputError or ServerError.
    start: Start
    # Makes the message that takes the place of the reply.
    on_error: Callable[[ServerError], bytes]
    places: int = 1


Take = Callable[[bytes, Claim, Call], Taken]


class _Pending(NamedTuple):
    reply: asyncio.Future[Pieces]
    on_error: Callable[[ServerError], bytes]
    places: int
    size: int
    # For the reply.
    claim: Claim


async def answer_stream(
    call: Call, take: Take, rules: Reading, settings: Settings, drain: Drain
) -> None:
    stream = _Stream(call, settings)
    reader = asyncio.ensure_future(stream.read(take, rules))
    reader.add_done_callback(lambda _: stream.arrived.set())
    stopper = asyncio.ensure_future(stream.stop_reading(reader, drain))
    try:
        await stream.write(reader)
        if reader.cancelled():
            raise ServerError("UNAVAILABLE", "The server is stopping. Send the rest again.")
        reader.result()
    finally:
        reader.cancel()
        stopper.cancel()
        stream.abandon()


class _Stream:
    def __init__(self, call: Call, settings: Settings) -> None:
        self._call, self._budget = call, call.budget
        self._window = min(_WINDOW, settings.max_queue)
        self._own_share = self._budget.limit * _SHARE_OF_BUDGET
        self._window_bytes = min(settings.queue_bytes * _SHARE_OF_QUEUE, self._own_share)
        self._count = 0
        self._unanswered: deque[_Pending] = deque()
        self.arrived, self._answered = asyncio.Event(), asyncio.Event()

    async def read(self, take: Take, rules: Reading) -> None:
        while await self._read_one(take, rules):
            self.arrived.set()

    async def _read_one(self, take: Take, rules: Reading) -> bool:
        with self._call.claim(Use.REQUEST) as claim:
            claim.is_held_back = self._is_backed_up
            if (data := await self._call.read(claim, rules)) is None:
                return False
            taken, size = take(data, claim, self._call), len(data)
            del data
            self._count += 1
            while self._unanswered and not self._has_room(taken.places, size):
                self._answered.clear()
                await self._answered.wait()
            for_reply = self._budget.claim(Use.REPLY)
            seconds = self._call.seconds_left
            try:
                reply = taken.start(Arrival(size, seconds, claim, for_reply, self._is_backed_up))
            except (InputError, ServerError) as error:
                reply = asyncio.get_running_loop().create_future()
                reply.set_exception(for_caller(error))
            self._unanswered.append(_Pending(reply, taken.on_error, taken.places, size, for_reply))
            return True

    def _has_room(self, places: int, size: int) -> bool:
        return (
            places + sum(pending.places for pending in self._unanswered) <= self._window
            and size + sum(pending.size for pending in self._unanswered) <= self._window_bytes
        )

    def _backlog(self) -> int:
        """What waits behind the first reply: the later ones, or else their requests."""
        return sum(one.claim.size or one.size for one in list(self._unanswered)[1:])

    def _is_backed_up(self) -> bool:
        """Whether more replies would only pile up behind one that the caller has yet to read."""
        return self._call.is_writing and (
            sum(pending.claim.size for pending in self._unanswered.copy()) > self._own_share / 2
        )

    async def write(self, reader: asyncio.Future[None]) -> None:
        while self._unanswered or not reader.done():
            if not self._unanswered:
                self.arrived.clear()
                await self.arrived.wait()
                continue
            self._unanswered[0].claim.backlog = self._backlog
            await self._call.write(await _outcome(self._unanswered[0]), self._unanswered[0].claim)
            self._unanswered.popleft().claim.close()
            self._answered.set()

    async def stop_reading(self, reader: asyncio.Future[None], drain: Drain) -> None:
        await drain.begun.wait()
        while drain.streams_may_go_on:
            count, was_idle = self._count, not self._unanswered
            await asyncio.sleep(_QUIET_SECONDS)
            if was_idle and count == self._count:
                break
        reader.cancel()

    def abandon(self) -> None:
        while self._unanswered:
            pending = self._unanswered.pop()
            pending.reply.cancel()
            pending.claim.close()


async def _outcome(pending: _Pending) -> Pieces:
    try:
        return await pending.reply
    except ServerError as error:
        return [pending.on_error(error)]


def refusing(error: Exception) -> Start:
    """The ``start`` of a request that cannot be parsed."""
    refusal = for_caller(error)

    def start(_: Arrival) -> asyncio.Future[Pieces]:
        raise refusal

    return start
