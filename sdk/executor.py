"""Running a variant on a thread of its own."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, TypeVar
from weakref import WeakSet

from sdk import memory, native
from sdk.accelerators import Accelerator
from sdk.cpu import usable_cores
from sdk.errors import DeviceError, InputError
from sdk.forking import no_fork
from sdk.gpu.base import Device, GpuCode, Program
from sdk.gpu.finding import find_device, why_no_device
from sdk.manifest import GpuPlan, TensorSpec
from sdk.memory import BytesLike
from sdk.sessions import SESSIONS, Session, Tensors
from sdk.sessions.base import LoadedVariant
from sdk.tensors import Input, checked_inputs
from sdk.turns import Claim, cores
from sdk.worker import Worker

MAX_THREADS = 1024
# The steps that a GPU variant leaves to the host are small.
_MOST_THREADS_BESIDE_A_GPU = 4

Answer = TypeVar("Answer")
Around = Callable[[Session], AbstractContextManager[object]]

__all__ = ["Executor", "Tensors", "thread_count"]


def thread_count(threads: object) -> int:
    """Check a ``threads`` argument; None means every core that this process may use."""
    if threads is None:
        return usable_cores()
    count = int(threads) if isinstance(threads, Integral) and not isinstance(threads, bool) else 0
    if not 1 <= count <= MAX_THREADS:
        raise InputError(
            f"threads must be a whole number from 1 to {MAX_THREADS}, or None for all cores; "
            f"got {threads!r}."
        )
    return count


def _widest_pixel(library: Any) -> int:
    """Return the most bytes a pixel that the library's ``prepare`` takes."""
    if not library.implements_function("widest_pixel", query_imports=True):
        return 3
    return int(library.get_function("widest_pixel", query_imports=True)(1))


def _pool_size(threads: int, gpu: Program | None) -> int:
    if gpu is None:
        return threads
    return min(threads, _MOST_THREADS_BESIDE_A_GPU) if gpu.plan.host_steps else 1


def _best_device(plan: GpuPlan) -> Device:
    device = find_device(plan.backend, plan.architecture)
    if device is None:
        reason = why_no_device(plan.backend, plan.architecture)
        raise DeviceError(f"No device can run this code: {reason}.")
    return device


def _upload_weights(weights: BytesLike, session: Session) -> None:
    assert session.gpu is not None
    session.gpu.upload(session.gpu.program.weights, memory.as_bytes(weights))
    session.gpu.wait()


class Executor:
    """Runs compiled code. Calls from several threads take turns."""

    def __init__(
        self,
        kind: str,
        code: BytesLike,
        weights: BytesLike,
        arena_bytes: int,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        threads: int | None = None,
        gpu: GpuCode | None = None,
        device: Device | None = None,
        accelerator: Accelerator | None = None,
    ) -> None:
        """``gpu`` runs on ``device``, which by default is the best one that can run it."""
        self.threads = thread_count(threads)
        self.inputs = {spec.name: spec for spec in inputs}
        variant = LoadedVariant(
            native.load_runtime(),
            native.load_library(code),
            memory.as_aligned_bytes(weights),
            arena_bytes,
            inputs,
            outputs,
            self.threads,
            accelerator=accelerator,
        )
        self.takes_rgbx = _widest_pixel(variant.library) == 4
        self._claim = Claim(self.threads)
        self._twins: WeakSet[Executor] = WeakSet()
        self._around: Around = nullcontext
        self.device = "cpu" if accelerator is None else accelerator.name
        if gpu is None:
            self._start(SESSIONS[kind], variant)
            return
        program = (device or _best_device(gpu.plan)).load(gpu)
        self.device = program.device.name
        try:
            self._start(SESSIONS[kind], replace(variant, gpu=program))
        finally:
            program.release()
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.call(partial(_upload_weights, gpu.weights))
            on_failure.pop_all()

    def _start(self, kind: type[Session], variant: LoadedVariant) -> None:
        variant = replace(variant, threads=_pool_size(self.threads, variant.gpu))
        self._worker = Worker(partial(kind, variant), Session.close)
        self._queue = self._worker.call(lambda session: session.gpu)

    def within(self, around: Around) -> Executor:
        """Return the same executor, whose calls run in this context once their turn has come."""
        wrapped = copy.copy(self)
        wrapped._around = around
        return wrapped

    def twin(self, threads: int) -> Executor:
        """Return an executor that shares this one's code and weights, and runs beside it."""
        kind, variant = self.call(lambda session: (type(session), session.variant))
        twin = copy.copy(self)
        twin.threads, twin._claim, twin._twins = threads, Claim(threads), WeakSet()
        twin._start(kind, variant)
        with no_fork:
            self._twins.add(twin)
        return twin

    def __enter__(self) -> Executor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the threads and free the weights, the arena and the code."""
        self._worker.close()
        with no_fork:
            twins = list(self._twins)
        for twin in twins:
            twin.close()

    def call(self, job: Callable[[Session], Answer]) -> Answer:
        """Run a function on the model's thread, once other models leave it the cores."""
        # A GPU's model mostly waits, so it neither takes a turn nor waits for one.
        claim, around = self._claim if self._queue is None else None, self._around

        def in_turn(session: Session) -> Answer:
            with nullcontext() if claim is None else cores.turn(claim), around(session):
                return job(session)

        return self._worker.call(in_turn)

    def stream(self) -> AbstractContextManager[int]:
        """Lend the handle of the queue on which a GPU's model reads its inputs."""
        assert self._queue is not None
        return self._queue.lent()

    def checked(self, feeds: Mapping[str, Any]) -> list[Input]:
        """Return the inputs as a session takes them."""
        return checked_inputs(feeds, self.inputs, self)

    def run(self, feeds: Mapping[str, Any]) -> Tensors:
        """Return new arrays for all outputs."""
        inputs = self.checked(feeds)
        return self.call(lambda session: session.run(inputs))
