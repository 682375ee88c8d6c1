"""Accepting or refusing a request, and accounting for it until it is answered."""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from serving import logs
from serving.budget import Budget, Claim, Use
from serving.errors import ServerError, for_caller, too_large
from serving.execution.scheduler import Job
from serving.execution.work import Work
from serving.models.repository import Repository
from serving.models.served import ServedModel
from serving.settings import Settings
from serving.transport.call import Pieces


class Plan(NamedTuple):
    """What a request asks of its model."""

    works: Sequence[Work]
    # From the works' answers to the serialised reply.
    reply: Callable[[list[Any]], Pieces]
    # Seconds that it may wait, besides the call's deadline.
    timeout: float | None = None
    # The bytes that a work's answer holds.
    size_of: Callable[[Any], int] = len


class Arrival(NamedTuple):
    size: int
    seconds_left: float
    # It covers the request and the message that it came in. Accepting the request takes it over.
    claim: Claim
    # It gets the answers, as they are made.
    reply_claim: Claim
    # Whether the work should wait, since its caller is behind with reading.
    is_held_back: Callable[[], bool] = lambda: False


class Address(NamedTuple):
    model: str
    version: str
    id: str


class Dispatcher:
    def __init__(self, repository: Repository, settings: Settings, budget: Budget) -> None:
        self._repository, self._settings, self.budget = repository, settings, budget
        self.queued_bytes = 0

    def start(
        self, address: Address, arrival: Arrival, plan_for: Callable[[ServedModel], Plan]
    ) -> asyncio.Future[Pieces]:
        """Return the coming reply, or ServerError. Cancelling it withdraws the request."""
        reply: asyncio.Future[Pieces] = asyncio.get_running_loop().create_future()
        start, model = time.monotonic(), None
        try:
            model = self._repository.find(address.model, address.version)
            self._enqueue(model, plan_for(model), arrival, reply)
        except Exception as error:
            reply.set_exception(for_caller(error))
        reply.add_done_callback(partial(self._record, model, address, start))
        return reply

    def _enqueue(
        self, model: ServedModel, plan: Plan, arrival: Arrival, reply: asyncio.Future[Pieces]
    ) -> None:
        if self.queued_bytes and self.queued_bytes + arrival.size > self._settings.queue_bytes:
            raise ServerError(
                "RESOURCE_EXHAUSTED",
                f"The server's queue of {self._settings.max_queue_mb} MiB is full. "
                "Try again later.",
            )
        deadline = time.monotonic() + min(arrival.seconds_left, plan.timeout or math.inf)
        # A job may run on after its call is cancelled, so the request's claim is not the call's.
        held, size = self.budget.claim(Use.REQUEST), arrival.size
        arrival.claim.give(held, arrival.claim.size - size)
        arrival.claim.close()
        parts = _Parts(plan, self._settings.message_bytes, reply, held, arrival.reply_claim)
        jobs = [
            Job(work, deadline, partial(parts.add, place), self._work_claim(work, arrival))
            for place, work in enumerate(plan.works)
        ]
        try:
            model.scheduler.submit(jobs)
        except ServerError:
            held.close()
            raise
        self.queued_bytes += size
        model.statistics.pending += 1
        withdraw = partial(model.scheduler.withdraw, jobs)
        timer = plan.timeout and reply.get_loop().call_later(plan.timeout, withdraw)

        def release(reply: asyncio.Future[Pieces]) -> None:
            self.queued_bytes -= size
            model.statistics.pending -= 1
            if timer:
                timer.cancel()
            if _code(reply) != "OK":
                withdraw()

        reply.add_done_callback(release)

    def _work_claim(self, work: Work, arrival: Arrival) -> Claim:
        claim = self.budget.claim(Use.WORK)
        claim.may_exceed, claim.is_held_back = work.may_exceed_budget, arrival.is_held_back
        return claim

    def _record(
        self,
        model: ServedModel | None,
        address: Address,
        start: float,
        reply: asyncio.Future[Pieces],
    ) -> None:
        code, seconds = _code(reply), time.monotonic() - start
        if model is not None:
            model.statistics.add_request(code, seconds)
        if self._settings.log_requests:
            logs.info(
                "request",
                model=address.model[:200],
                version=model.version if model else address.version[:200],
                id=address.id[:200],
                code=code,
                milliseconds=round(seconds * 1000, 2),
            )


class _Parts:
    """Gathers a request's answers on the model's threads, and builds the reply there."""

    def __init__(
        self, plan: Plan, limit: int, reply: asyncio.Future[Pieces], held: Claim, for_reply: Claim
    ) -> None:
        self._answers: dict[int, Any] = {}
        self._count = self._outstanding = len(plan.works)
        self._build, self._size_of, self._limit = plan.reply, plan.size_of, limit
        self._reply, self._held, self._for_reply = reply, held, for_reply
        self._lock = threading.Lock()

    def add(self, place: int, answer: Any) -> None:
        has_failed = isinstance(answer, ServerError)
        with self._lock:
            self._outstanding -= 1
            is_last = not self._outstanding
            if not has_failed:
                self._answers[place] = answer
                self._for_reply.add(self._size_of(answer))
        if is_last:
            self._held.close()
        if has_failed:
            if self._count > 1 and answer.code == "INVALID_ARGUMENT":
                answer = ServerError(answer.code, f"Picture {place} of the request: {answer}")
            self._send(answer)
        elif is_last and len(self._answers) == self._count:
            self._send(self._whole())

    def _whole(self) -> Pieces | ServerError:
        try:
            pieces = self._build([self._answers.pop(number) for number in range(self._count)])
        except Exception as error:
            return for_caller(error)
        if (size := sum(map(len, pieces))) > self._limit:
            return too_large("The reply", size, self._limit, "Ask for fewer outputs")
        return pieces

    def _send(self, outcome: Pieces | ServerError) -> None:
        with suppress(RuntimeError):  # The server has stopped.
            self._reply.get_loop().call_soon_threadsafe(self._settle, outcome)

    def _settle(self, outcome: Pieces | ServerError) -> None:
        if self._reply.done():
            return
        if isinstance(outcome, ServerError):
            self._reply.set_exception(outcome)
        else:
            self._reply.set_result(outcome)


def _code(reply: asyncio.Future[Pieces]) -> str:
    return "CANCELLED" if reply.cancelled() else getattr(reply.exception(), "code", "OK")
