"""Emits the bytecode that drives a GPU, as calls into the plug-in in ``codegen/gpu/plugin``."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from compiler.codegen.bytecode.assembler import Assembler, Operand, Register
from compiler.codegen.bytecode.executable import DevicePart, KernelTable
from compiler.codegen.bytecode.weights import WeightBlock
from compiler.graph.dims import Dim
from compiler.kernels.builder import Address, Kernel
from compiler.kernels.gpu.builder import GpuKernel
from compiler.lowering.program import Location, Program, Transfer
from compiler.targets import Target


def device_parameters(program: Program, target: Target) -> int:
    """Return how many parameters a GPU adds to the end of ``main``.

    They are ``link, device_arena, device_weights, *device_inputs``.
    """
    return 3 + len(program.inputs) if target.gpu else 0


def on_host(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Return the kernels that run on the host."""
    return [kernel for kernel in kernels if not isinstance(kernel, GpuKernel)]


class GpuCalls:
    """Emits launches and copies. A storage has the same offset in both sides' arenas."""

    def __init__(
        self, program: Program, code: Assembler, weights: WeightBlock, exported: Sequence[Kernel]
    ) -> None:
        self._program, self._code = program, code
        own = code.parameters[-3 - len(program.inputs) :]
        self._link, self._arena, self._constants, *given = own
        self._given = dict(zip((view.storage for view in program.inputs), given, strict=True))
        on_device = [kernel for kernel in exported if isinstance(kernel, GpuKernel)]
        self._functions, self._weights = KernelTable(on_device), weights
        self._threads = {kernel.name: kernel.block_threads for kernel in on_device}
        self._segments = 0

    def launch(
        self, kernel: GpuKernel, start_of: Callable[[Address], Dim], value: Callable[[Dim], Operand]
    ) -> None:
        """Emit a launch.

        ``start_of`` returns a storage's offset in the arena in elements, and ``value`` evaluates a
        size.
        """
        operands: list[Operand] = []
        for argument in kernel.arguments:
            if not isinstance(argument, Address):
                operands.append(value(argument))
            elif argument.storage in self._program.constants:
                start = self._weights.offset_of(argument.storage) // argument.itemsize
                operands += [self._constants, value(start + argument.offset)]
            else:
                operands += [self._arena, value(start_of(argument) + argument.offset)]
        name = self._functions.name_of(kernel)
        self._threads[name] = kernel.block_threads
        number = list(self._threads).index(name)
        grid = value(kernel.blocks), kernel.block_threads
        self._code.run("gpu_launch", self._link, number, *grid, *operands)
        self._finish_in_profile()

    def transfer(
        self, step: Transfer, offset: Operand, host: tuple[Register, Operand], size: Operand
    ) -> None:
        """Emit an upload or a download between the device's arena and a host array."""
        operands = self._link, self._arena, offset, *host, size
        if step.to is Location.DEVICE:
            self._code.run("gpu_upload", *operands, self._given.get(step.storage, 0))
        else:
            self._code.run("gpu_download", *operands)

    def move(self, to_offset: Operand, from_offset: Operand, size: Operand) -> None:
        """Emit a copy within the device's arena."""
        self._code.run("gpu_move", self._link, self._arena, to_offset, from_offset, size)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Mark launches that are the same in every call, so that a CUDA graph can replay them."""
        with self._code.when(self._code.call("gpu_begin", self._link, self._segments)):
            yield
            self._code.run("gpu_end", self._link, self._segments)
        self._segments += 1

    def part(self) -> DevicePart:
        kernels = self._functions.module()
        return DevicePart(kernels, self._threads, self._segments)

    def _finish_in_profile(self) -> None:
        with self._code.only_in_profile():
            self._code.run("gpu_wait", self._link)
