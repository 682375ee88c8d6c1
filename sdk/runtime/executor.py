"""Running a variant on a thread of its own, and sharing the cores between models."""

from __future__ import annotations

import copy
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, TypeVar
from weakref import WeakSet

from sdk.accelerators import Accelerator
from sdk.base import cpu, memory
from sdk.base.cpu import usable_cores
from sdk.base.errors import DeviceError, InputError
from sdk.base.forking import in_forked_child, no_fork
from sdk.base.memory import BytesLike
from sdk.base.worker import Worker
from sdk.gpu.base import GpuContext, GpuDevice
from sdk.package.contents import GpuCode
from sdk.package.manifest import TensorSpec
from sdk.runtime import native
from sdk.runtime.sessions import SESSIONS, Session, Tensors
from sdk.runtime.sessions.base import LoadedVariant
from sdk.runtime.tensors import Input, checked_inputs
from sdk.runtime.weights import StoredWeights, WeightLoader

# A call that has run this long no longer holds up others: it may be in an endless loop.
MAX_RESERVATION_SECONDS = 2.0


MAX_THREADS = 1024
# The steps that a GPU variant leaves to the host are small.
_MAX_THREADS_BESIDE_A_GPU = 4

Value = TypeVar("Value")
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


class Executor:
    """Runs one variant's compiled code. Calls from several threads run one after another.

    Args:
        kind: The variant's ``--executor``, "graph" or "vm".
        code: The shared library with the kernels and the bytecode.
        weights: The weights as they are stored. A package's member cannot be used again.
        arena_bytes: The size of the working memory; for "vm", its initial size.
        inputs: The model's inputs, in the order in which the code takes them.
        outputs: The model's outputs, likewise.
        threads: The size of the thread pool; by default, all usable cores.
        gpu: The kernels for the GPU, if the variant has any.
        device: The GPU that runs them.
        accelerator: What computes the variant's regions, if it has any.
    """

    def __init__(
        self,
        kind: str,
        code: BytesLike,
        weights: StoredWeights,
        arena_bytes: int,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        threads: int | None = None,
        gpu: GpuCode | None = None,
        device: GpuDevice | None = None,
        accelerator: Accelerator | None = None,
    ) -> None:
        self.threads = thread_count(threads)
        self.inputs = {spec.name: spec for spec in inputs}
        library = native.load_library(code)
        loader = WeightLoader(library, weights)
        variant = LoadedVariant(
            native.load_runtime(),
            library,
            loader.host,
            arena_bytes,
            inputs,
            outputs,
            self.threads,
            accelerator=accelerator,
        )
        self._demand = CoreDemand(self.threads)
        self._replicas: WeakSet[Executor] = WeakSet()
        self._around: Around = nullcontext
        # False if a GPU or an accelerator does a part of the work.
        self.on_cpu_alone = gpu is None and accelerator is None
        self.device = "cpu" if accelerator is None else accelerator.name
        if gpu is None:
            self._start(SESSIONS[kind], variant)
        else:
            gpu = gpu if loader.device is None else replace(gpu, weights=loader.device)
            self._start_on_gpu(SESSIONS[kind], variant, gpu, device)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            # This reserves no cores, so that loading a model never holds up those that are serving.
            self._worker.call(lambda session: loader.fill(session.variant.threads))
            if gpu is not None:
                self.call(partial(_upload_weights, gpu.weights))
            on_failure.pop_all()

    def _start_on_gpu(
        self, kind: type[Session], variant: LoadedVariant, gpu: GpuCode, device: GpuDevice | None
    ) -> None:
        if device is None:
            raise DeviceError(f"No {gpu.plan.backend} device here can run this code.")
        context = device.load(gpu)
        self.device = context.device.name
        try:
            self._start(kind, replace(variant, gpu=context))
        finally:
            context.release()

    def _start(self, kind: type[Session], variant: LoadedVariant) -> None:
        variant = replace(variant, threads=_pool_size(self.threads, variant.gpu))
        self._worker = Worker(partial(kind, variant), Session.close)
        self._queue = self._worker.call(lambda session: session.gpu)

    @property
    def on_gpu(self) -> bool:
        """Whether the kernels run on a GPU, so that the threads mostly wait."""
        return self._queue is not None

    def within(self, around: Around) -> Executor:
        """Return a view of this executor whose calls run inside ``around(session)``.

        The context is entered after the wait for the cores.
        """
        wrapped = copy.copy(self)
        wrapped._around = around
        return wrapped

    def replicate(self, threads: int) -> Executor:
        """Return an executor that shares this one's code and weights, and runs in parallel."""
        kind, variant = self.call(lambda session: (type(session), session.variant))
        replica = copy.copy(self)
        replica.threads, replica._demand, replica._replicas = (
            threads,
            CoreDemand(threads),
            WeakSet(),
        )
        replica._start(kind, variant)
        with no_fork:
            self._replicas.add(replica)
        return replica

    def __enter__(self) -> Executor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the threads and free the weights, the arena and the code."""
        self._worker.close()
        with no_fork:
            replicas = list(self._replicas)
        for replica in replicas:
            replica.close()

    def call(self, job: Callable[[Session], Value]) -> Value:
        """Run ``job(session)`` on the model's thread, as soon as enough cores are free."""
        # A model on a GPU mostly waits, so it does not reserve any cores.
        demand, around = None if self.on_gpu else self._demand, self._around

        def scheduled(session: Session) -> Value:
            with (
                nullcontext() if demand is None else core_scheduler.reserve(demand),
                around(session),
            ):
                return job(session)

        return self._worker.call(scheduled)

    def lend_queue(self) -> AbstractContextManager[int]:
        """Lend the handle of the GPU queue on which the model reads its inputs."""
        assert self._queue is not None
        return self._queue.lend()

    def checked(self, feeds: Mapping[str, Any]) -> list[Input]:
        """Check the caller's inputs, and return them in the form that a session takes."""
        return checked_inputs(feeds, self.inputs, self)

    def run(self, feeds: Mapping[str, Any]) -> Tensors:
        """Run the model, and return new arrays for all outputs."""
        inputs = self.checked(feeds)
        return self.call(lambda session: session.run(inputs))


def _pool_size(threads: int, gpu: GpuContext | None) -> int:
    """Return how many threads the host code gets."""
    if gpu is None:
        return threads
    return min(threads, _MAX_THREADS_BESIDE_A_GPU) if gpu.plan.host_steps else 1


def _upload_weights(weights: BytesLike, session: Session) -> None:
    assert session.gpu is not None
    session.gpu.upload(session.gpu.context.weights, memory.as_bytes(weights))
    session.gpu.wait()


class CoreDemand:
    """What each call of one model needs: a number of threads among the caller's processors."""

    def __init__(self, threads: int) -> None:
        self.cpus = frozenset(cpu.allowed_cpus())
        self.quota = cpu.quota()
        self.threads = min(threads, len(self.cpus))


class CoreScheduler:
    """Shares the cores between the models of one process.

    Every kernel ends in a barrier, so one thread without a core holds up all the others of its
    model. Calls that do not fit side by side therefore wait: first come, first served.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all calls, as a forked child must."""
        self._changed = threading.Condition(threading.Lock())
        self._waiting: deque[CoreDemand] = deque()
        # Each running call, with the time at which its reservation expires.
        self._running: dict[CoreDemand, float] = {}

    @contextmanager
    def reserve(self, demand: CoreDemand) -> Iterator[None]:
        """Wait until the demand fits, and hold its cores for the block.

        Only a model's own thread may call this, because a signal's exception would break the queue.
        """
        with self._changed:
            self._waiting.append(demand)
            while self._waiting[0] is not demand:
                self._changed.wait()
            while (seconds := self._seconds_to_wait(demand)) > 0:
                self._changed.wait(seconds)
            self._waiting.popleft()
            self._running[demand] = time.monotonic() + MAX_RESERVATION_SECONDS
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                del self._running[demand]
                self._changed.notify_all()

    def _seconds_to_wait(self, demand: CoreDemand) -> float:
        now = time.monotonic()
        others = {other: end - now for other, end in self._running.items() if end > now}
        available = min(len(demand.cpus.union(*(other.cpus for other in others))), demand.quota)
        if demand.threads + sum(other.threads for other in others) <= available:
            return 0
        return min(others.values(), default=0)


core_scheduler = CoreScheduler()
in_forked_child(core_scheduler.reset)
