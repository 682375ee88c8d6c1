"""What both executors share: a thread pool, a VM, the weights and an arena."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from sdk import memory, metering, native
from sdk.accelerators import Accelerator, RegionCalls
from sdk.errors import InputError
from sdk.gpu.base import Program
from sdk.gpu.dlpack import DeviceArray
from sdk.gpu.queue import Queue
from sdk.manifest import TensorSpec
from sdk.memory import Bytes
from sdk.tensors import Input
from sdk.text import printable

Tensors = dict[str, NDArray[Any]]

_MOST_SLACK = 16


@dataclass(frozen=True)
class LoadedVariant:
    """What the sessions of a parent process and of its forked children share."""

    ffi: Any
    library: Any
    weights: Bytes
    arena_bytes: int
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    threads: int
    gpu: Program | None = None
    accelerator: Accelerator | None = None


class Session(ABC):
    """Only the thread that makes a session may use it."""

    def __init__(self, variant: LoadedVariant) -> None:
        configure = variant.ffi.get_global_func("runtime.config_threadpool")
        native.start_thread_pool(configure, variant.threads)
        self.variant = variant
        # First, as the VM looks up the function that they register.
        accelerator = variant.accelerator
        self._regions = None if accelerator is None else RegionCalls(accelerator, variant.ffi)
        self.machine = native.start_virtual_machine(variant.library)
        self._main = self.machine["main"]
        self._weights = variant.ffi.from_dlpack(memory.as_argument(variant.weights))
        self._picture_bytes = memory.allocate(0)
        self.gpu = None if variant.gpu is None else Queue(variant.gpu, variant.library)
        try:
            self._replace_arena(variant.arena_bytes)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Free the device's memory now, though a caller's traceback may keep the session."""
        if self.gpu is not None:
            self.gpu.close()
        if self._regions is not None:
            self._regions.close()

    @abstractmethod
    def run(self, inputs: Sequence[Input]) -> Tensors:
        """Return new arrays for all outputs. The inputs must be checked and contiguous."""

    def profile(self, inputs: Sequence[Input], table: NDArray[Any]) -> None:
        """Run once, adding each layer's nanoseconds and operations to its row of the table."""
        main, profiled = self._main, self.machine["profile"]
        self._main = lambda *arguments: profiled(*arguments, memory.as_bytes(table))
        try:
            with nullcontext() if self.gpu is None else self.gpu.without_replays():
                self.run(inputs)
        finally:
            self._main = main

    @cached_property
    def prepare(self) -> Any:
        """The compiled preprocessing of a package that has a recipe."""
        return self.variant.library.get_function("prepare", query_imports=True)

    def picture_bytes(self, size: int) -> Bytes:
        """Return room for a picture input, which the next call of this method reuses."""
        if not size <= self._picture_bytes.size <= size * _MOST_SLACK:
            # A network takes at least as much again. Saying so has too large an input refused
            # before it is filled.
            needed = max(self.working_bytes() - self._picture_bytes.size, size) + size
            metering.working_memory(needed, needed, needed)
            self._picture_bytes = memory.allocate_pages(size)
        return self._picture_bytes[:size]

    def on_host(self, array: Input) -> NDArray[Any]:
        """Return the array, downloaded if it is on the device."""
        if not isinstance(array, DeviceArray):
            return array
        assert self.gpu is not None
        return self.gpu.download(array)

    def working_bytes(self) -> int:
        """Return the memory that the last call needed besides the weights."""
        return self._arena.size + self._picture_bytes.size

    def free_working_memory(self) -> None:
        """Give back what a later call can allocate again."""
        self._picture_bytes = memory.allocate(0)

    def _replace_arena(self, size: int) -> None:
        if self.gpu is not None:
            self.gpu.drop("arena")
            self.gpu.buffer("arena", size)
        self._arena = memory.allocate_pages(size)
        self._arena_tensor = self.variant.ffi.from_dlpack(self._arena)

    def _call(self, inputs: Sequence[Input], *further: object) -> Any:
        tensors = map(self._host_bytes, inputs, self.variant.inputs)
        arguments = self.variant.threads, self._arena_tensor, self._weights, *tensors, *further
        try:
            if self._regions is not None:
                return self._regions.during(self._main, arguments)
            if self.gpu is None:
                return self._main(*arguments)
            return self._call_on_gpu(self.gpu, inputs, arguments)
        except ValueError as error:
            raise InputError(
                f"The model cannot run on this input. {printable(str(error))}"
            ) from None

    def _call_on_gpu(self, gpu: Queue, inputs: Sequence[Input], arguments: Sequence[object]) -> Any:
        given = [each.buffer if isinstance(each, DeviceArray) else 0 for each in inputs]
        device = gpu.address, gpu.buffer("arena", self._arena.size), gpu.program.weights
        try:
            answer = gpu.call(self._main, (*arguments, *device, *given))
        except BaseException:
            gpu.settle()
            raise
        # The caller may now change a lent tensor, and a kernel's fault belongs to this call.
        gpu.wait()
        return answer

    def _host_bytes(self, array: Input, spec: TensorSpec) -> Bytes:
        is_read = self.gpu is None or spec.name in self.gpu.program.plan.host_inputs
        if isinstance(array, DeviceArray) and not is_read:
            return memory.allocate(1)
        return memory.as_argument(memory.as_bytes(self.on_host(array)))
