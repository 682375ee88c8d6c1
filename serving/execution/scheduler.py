"""One model's queue, and the threads that decode, batch and run what is in it.

A thread does whichever step is possible, running first. A lone request therefore stays on one
thread from decoding to its reply, and under load the next pictures are decoded during the network.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from sdk.executor import Executor
from sdk.metering import metered
from sdk.sessions import Session
from serving.budget import Budget, Claim
from serving.errors import ServerError, for_caller
from serving.execution.instances import Instances
from serving.execution.memory import JobMeter, Shortfall, Workspace
from serving.execution.statistics import Statistics
from serving.execution.work import Work
from serving.settings import Settings


class Job:
    """Work in a queue. ``deliver`` gets its answer or a ServerError, once, on any thread.

    Never the original error, whose traceback would hold the request until the next collection.
    """

    def __init__(
        self, work: Work, deadline: float, deliver: Callable[[Any], None], claim: Claim
    ) -> None:
        self.work, self.deadline, self.deliver = work, deadline, deliver
        self.meter = JobMeter(claim)
        self.arrival = time.monotonic()
        self.stage_seconds = 0.0


def expired() -> ServerError:
    return ServerError("DEADLINE_EXCEEDED", "The request's time ran out while it was in the queue.")


class Scheduler:
    def __init__(
        self, instances: Instances, settings: Settings, statistics: Statistics, budget: Budget
    ) -> None:
        self._instances, self._settings, self._statistics = instances, settings, statistics
        self._workspaces = {one: Workspace(one, budget) for one in instances.executors}
        self._changed = threading.Condition(threading.Lock())
        self._waiting: deque[Job] = deque()
        # Those that wait for memory.
        self._parked: list[Job] = []
        self._staging: list[Job] = []
        self._staged: list[Job] = []
        self._unanswered = 0
        self._closed = False
        self._threads = [
            threading.Thread(target=self._serve, name="sightpack-serve", daemon=True)
            for _ in range(instances.feeders + 1)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, jobs: Sequence[Job]) -> None:
        """Take all of the jobs, or none."""
        with self._changed:
            queued = len(self._waiting) + len(self._staging) + len(self._staged)
            # A caller that does not read its replies takes no places from the others.
            queued += sum(not job.meter.claim.is_held_back() for job in self._parked)
            # Those that an idle instance is about to take are not waiting for anything.
            room = self._settings.max_queue + self._instances.free_count
            if queued and queued + len(jobs) > room:
                raise ServerError(
                    "RESOURCE_EXHAUSTED",
                    f"The model's queue of {self._settings.max_queue} is full. Try again later.",
                )
            self._waiting.extend(jobs)
            self._unanswered += len(jobs)
            self._changed.notify(len(jobs))

    def withdraw(self, jobs: Sequence[Job]) -> None:
        """Free the places of jobs that have not begun to run. They are answered as expired."""
        removed = []
        with self._changed:
            for job in jobs:
                job.deadline = -math.inf
                for queue in (self._waiting, self._parked, self._staged):
                    if job in queue:
                        queue.remove(job)
                        removed.append(job)
            self._changed.notify()
        for job in removed:
            self._answer(job, expired())

    def close(self) -> None:
        """Return once every job is answered."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()
        for workspace in self._workspaces.values():
            workspace.close()

    def _serve(self) -> None:
        while step := self._next_step():
            step()
            del step  # Or an idle thread would keep its last picture.

    def _next_step(self) -> Callable[[], None] | None:
        with self._changed:
            while self._unanswered or not self._closed:
                step, patience = self._possible_step()
                if step is not None:
                    if self._waiting or self._staged:
                        self._changed.notify()
                    return step
                self._changed.wait(patience)
            self._changed.notify_all()
            return None

    def _possible_step(self) -> tuple[Callable[[], None] | None, float | None]:
        """Without a step, also returns how soon there will be one even if nothing happens."""
        now, patience = time.monotonic(), None
        for job in self._staged:
            if job.deadline <= now:
                self._staged.remove(job)
                return partial(self._answer, job, expired()), None
        has_room = len(self._staged) + len(self._staging) < self._lookahead()
        next_to_stage = [self._waiting[0]] if self._waiting and has_room else []
        if self._staged and self._instances.free_count:
            batch, is_full = self._first_batch()
            first, due = batch[0].arrival, batch[0].arrival + self._settings.batch_delay_ms / 1000
            patience = due - now
            # Those that came within the delay are decoded first: they may belong to the batch.
            may_grow = any(first < job.arrival < due for job in self._staging + next_to_stage)
            if is_full or (patience <= 0 and not may_grow):
                self._staged = [job for job in self._staged if job not in batch]
                instance = self._instances.take(is_alone=self._unanswered == len(batch))
                return partial(self._run, instance, batch), None
        if next_to_stage:
            self._staging += next_to_stage
            return partial(self._stage, self._waiting.popleft()), None
        return None, patience if patience is not None and patience > 0 else None

    def _lookahead(self) -> int:
        """Decoded pictures are large, so only those for the next batch are kept ready."""
        most_rows = self._most_rows(self._staged[0]) if self._staged else 1
        return max(most_rows, len(self._threads))

    def _most_rows(self, job: Job) -> int:
        return min(job.work.most_rows, self._settings.max_batch)

    def _first_batch(self) -> tuple[list[Job], bool]:
        first, *others = self._staged
        batch, room = [first], self._most_rows(first) - first.work.rows
        for job in others:
            if job.work.key == first.work.key and 0 < job.work.rows <= room:
                batch.append(job)
                room -= job.work.rows
        return batch, room <= 0 or first.work.key is None

    def _stage(self, job: Job) -> None:
        start, failure = time.monotonic(), None
        try:
            if job.deadline <= start:
                raise expired()
            with metered(job.meter):
                job.meter.begin()
                job.work.stage()
            job.meter.keep_only(job.work.staged_bytes)
        except (Exception, Shortfall) as error:
            failure = _outcome(error)
        job.stage_seconds = time.monotonic() - start
        with self._changed:
            self._staging.remove(job)
            if failure is None:
                self._staged.append(job)
        if failure is not None:
            self._answer(job, failure)

    def _run(self, instance: Executor, batch: list[Job]) -> None:
        try:
            runs = self._outputs(instance, batch)
        finally:
            with self._changed:
                self._instances.give_back(instance)
                if self._staged:
                    self._changed.notify()
        while runs:
            jobs, outputs = runs.pop(0)
            answers, seconds = [], []
            for job in jobs:
                start = time.monotonic()
                try:
                    with metered(job.meter):
                        answers.append(job.work.finish(outputs.pop(0)))
                except (Exception, Shortfall) as error:
                    answers.append(_outcome(error))
                seconds.append(time.monotonic() - start)
            self._statistics.add_outputs(sum(job.work.rows for job in jobs), seconds)
            for job in jobs:
                self._answer(job, answers.pop(0))

    def _outputs(self, instance: Executor, batch: list[Job]) -> list[tuple[list[Job], list[Any]]]:
        start, works, meter = time.monotonic(), [job.work for job in batch], batch[0].meter

        @contextmanager
        def in_turn(session: Session) -> Iterator[None]:
            # Other models may have held the cores for a while.
            if any(job.deadline <= time.monotonic() for job in batch):
                raise expired()
            with self._workspaces[instance].running(meter, session):
                yield

        outputs = failure = None
        try:
            with metered(meter):
                outputs = works[0].run(instance.within(in_turn), works)
        except (Exception, Shortfall) as error:
            failure = _outcome(error) if len(batch) == 1 else None
        if failure is not None:
            self._answer(batch[0], failure)
            return []
        if outputs is None:
            # What the model refuses must not take its batch with it. And one may fit in memory.
            meter.keep_only(works[0].staged_bytes)
            return [run for job in batch for run in self._outputs(instance, [job])]
        # The first has reserved for all of them, so it is the last to be corrected.
        for job, own in reversed(list(zip(batch, outputs))):
            job.meter.keep_only(job.work.staged_bytes + sum(one.nbytes for one in own.values()))
        self._statistics.add_batch(
            sum(work.rows for work in works),
            [start - job.arrival - job.stage_seconds for job in batch],
            [job.stage_seconds for job in batch],
            time.monotonic() - start,
        )
        return [(batch, list(outputs))]

    def _answer(self, job: Job, answer: Any) -> None:
        job.work.unstage()
        if isinstance(answer, Shortfall):
            self._park(job, answer.size)
            return
        job.work.close()
        with self._changed:
            self._unanswered -= 1
            if self._closed:
                self._changed.notify_all()
        job.deliver(answer)
        del answer
        job.meter.claim.close()

    def _park(self, job: Job, size: int) -> None:
        with self._changed:
            if is_wanted := job.deadline > time.monotonic():
                self._parked.append(job)
        if is_wanted:
            job.meter.wait_for(size, partial(self._resume, job))
        else:
            self._answer(job, expired())

    def _resume(self, job: Job, refusal: ServerError | None) -> None:
        with self._changed:
            if job not in self._parked:
                return
            self._parked.remove(job)
            if refusal is None:
                earlier = sum(other.arrival < job.arrival for other in self._waiting)
                self._waiting.insert(earlier, job)
                self._changed.notify()
        if refusal is not None:
            self._answer(job, refusal)


def _outcome(error: BaseException) -> ServerError | Shortfall:
    """A new error, without the traceback that holds the job's memory."""
    return Shortfall(error.size) if isinstance(error, Shortfall) else for_caller(error)
