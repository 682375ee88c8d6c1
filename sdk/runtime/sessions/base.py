"""What the sessions of both executors share: a thread pool, a VM, the weights and an arena."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from sdk.accelerators import Accelerator, RegionCalls
from sdk.base import memory, metering
from sdk.base.errors import InputError
from sdk.base.memory import Bytes
from sdk.base.text import printable
from sdk.gpu.base import GpuContext
from sdk.gpu.dlpack import DeviceArray
from sdk.gpu.queue import Queue
from sdk.package.manifest import TensorSpec
from sdk.runtime import native
from sdk.runtime.tensors import Input

Tensors = dict[str, NDArray[Any]]

# A buffer is reused for a smaller request, unless it is more than this many times too large.
_MAX_OVERSIZE_FACTOR = 16


@dataclass(frozen=True)
class LoadedVariant:
    """The code and weights that all sessions of a model share, also in forked children."""

    ffi: Any
    library: Any
    weights: Bytes
    arena_bytes: int
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    threads: int
    gpu: GpuContext | None = None
    accelerator: Accelerator | None = None


class Session(ABC):
    """One thread's VM, thread pool and working memory. Only the thread that made it may use it."""

    def __init__(self, variant: LoadedVariant) -> None:
        native.start_thread_pool(variant.threads)
        self.variant = variant
        # This comes before the VM, which looks up the function that it registers.
        accelerator = variant.accelerator
        self._regions = None if accelerator is None else RegionCalls(accelerator, variant.ffi)
        self.machine = native.start_virtual_machine(variant.library)
        self._main = self.machine["main"]
        self._weights = variant.ffi.from_dlpack(memory.as_argument(variant.weights))
        self._image_bytes = memory.allocate(0)
        self.gpu = None if variant.gpu is None else Queue(variant.gpu, variant.library)
        try:
            self._replace_arena(variant.arena_bytes)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Free the device's memory now, even if a caller's traceback keeps the session alive."""
        if self.gpu is not None:
            self.gpu.close()
        if self._regions is not None:
            self._regions.close()

    @abstractmethod
    def run(self, inputs: Sequence[Input]) -> Tensors:
        """Return new arrays for all outputs. The inputs must be checked and contiguous."""

    def trace(self, inputs: Sequence[Input]) -> tuple[Tensors, Bytes, list[int]]:
        """Run once, and return the outputs, the arena and any numbers that locate tensors in it."""
        outputs, arena = self.run(inputs), self._arena
        self._replace_arena(self.variant.arena_bytes)
        return outputs, arena, []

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

    def image_bytes(self, size: int) -> Bytes:
        """Return a buffer for a preprocessed image. The next call of this method reuses it."""
        if not size <= self._image_bytes.size <= size * _MAX_OVERSIZE_FACTOR:
            # The network needs at least as much again. Reporting that now lets a server refuse an
            # oversized input before the buffer is filled.
            needed = max(self.working_bytes() - self._image_bytes.size, size) + size
            metering.working_memory(needed, needed, needed)
            self._image_bytes = memory.allocate_pages(size)
        return self._image_bytes[:size]

    def on_host(self, array: Input) -> NDArray[Any]:
        """Return the array, downloaded if it is on the device."""
        if not isinstance(array, DeviceArray):
            return array
        assert self.gpu is not None
        return self.gpu.download(array)

    def working_bytes(self) -> int:
        """Return the memory that the last call needed besides the weights."""
        return self._arena.size + self._image_bytes.size

    def free_working_memory(self) -> None:
        """Give back what a later call can allocate again."""
        self._image_bytes = memory.allocate(0)

    def _replace_arena(self, size: int) -> None:
        if self.gpu is not None:
            self.gpu.drop("arena")
            self.gpu.buffer("arena", size)
        self._arena = memory.allocate_pages(size)
        self._arena_tensor = self.variant.ffi.from_dlpack(self._arena)

    def _call(self, inputs: Sequence[Input], *extra: object) -> Any:
        """Call the code's ``main``, with ``extra`` as the arguments that follow the inputs."""
        tensors = map(self._host_bytes, inputs, self.variant.inputs)
        arguments = self.variant.threads, self._arena_tensor, self._weights, *tensors, *extra
        try:
            if self._regions is not None:
                return self._regions.call(self._main, arguments)
            if self.gpu is None:
                return self._main(*arguments)
            return self._call_on_gpu(self.gpu, inputs, arguments)
        except ValueError as error:
            raise InputError(
                f"The model cannot run on this input. {printable(str(error))}"
            ) from None

    def _call_on_gpu(self, gpu: Queue, inputs: Sequence[Input], arguments: Sequence[object]) -> Any:
        given = [each.buffer if isinstance(each, DeviceArray) else 0 for each in inputs]
        device = gpu.address, gpu.buffer("arena", self._arena.size), gpu.context.weights
        try:
            returned = gpu.call(self._main, (*arguments, *device, *given))
        except BaseException:
            gpu.drain()
            raise
        # The caller may now change a lent tensor, and a kernel's fault belongs to this call.
        gpu.wait()
        return returned

    def _host_bytes(self, array: Input, spec: TensorSpec) -> Bytes:
        """Return an input for the host's code; a dummy if it is on the GPU and only read there."""
        is_read = self.gpu is None or spec.name in self.gpu.context.plan.host_inputs
        if isinstance(array, DeviceArray) and not is_read:
            return memory.allocate(1)
        return memory.as_argument(memory.as_bytes(self.on_host(array)))
