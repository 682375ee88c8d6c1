"""Bytecode for ``--executor vm``: sizes are computed, and memory is allocated, at run time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from compiler.codegen.bytecode.assembler import Assembler, Operand, Register
from compiler.codegen.bytecode.executable import Executable, KernelTable, TraceLayout
from compiler.codegen.bytecode.gpu_calls import GpuCalls, device_parameters, on_host
from compiler.codegen.bytecode.memory_plan import changed_by, lifetimes_in
from compiler.codegen.bytecode.profiling import Profiler
from compiler.codegen.bytecode.size_registers import SizeRegisters
from compiler.codegen.bytecode.weights import WeightPlan
from compiler.graph import dims
from compiler.graph.dims import Dim
from compiler.graph.shapes import Requirement
from compiler.kernels import runtime_errors
from compiler.kernels.builder import Address, Kernel
from compiler.kernels.cpu import allocator, shape_arithmetic
from compiler.kernels.gpu.builder import GpuKernel
from compiler.kernels.views import Storage
from compiler.lowering.program import (
    Assign,
    Grow,
    Location,
    Program,
    Read,
    Repeat,
    Step,
    Transfer,
    blocks_of,
    storages_of,
)
from compiler.targets import Target

# The SDK starts with twice the estimated need, within these bounds, and grows the arena from there.
_FIRST_ARENA_BYTES = (1 << 16, 1 << 28)


def vm_executable(program: Program, target: Target, exported: Sequence[Kernel] = ()) -> Executable:
    """Return the executable for any program, including dynamic shapes and control flow.

    Its entry point is ``main(threads, arena, weights, *inputs, *dynamic_dims, arena_bytes,
    keep_all)``, and returns each output's offset in the arena and its shape. With ``keep_all`` it
    frees no top-level storage, and also returns what `TraceLayout` describes. ``exported`` are
    further kernels, which the SDK calls by name.
    """
    return _Writer(program, target, exported).write()


class _Writer:
    def __init__(self, program: Program, target: Target, exported: Sequence[Kernel]) -> None:
        self.program, self.target = program, target.host
        self.functions = KernelTable(on_host(exported))
        self.weights = WeightPlan(program)
        dynamic_dims = [
            size for view in program.inputs for size in view.shape if dims.is_symbol(size)
        ]
        host_parameters = 5 + len(program.inputs) + len(dynamic_dims)
        self.code = Assembler(host_parameters + device_parameters(program, target))
        self.device = (
            GpuCalls(program, self.code, self.weights.device, exported) if target.gpu else None
        )
        self.threads, self.arena, self.constants, *given, self.capacity, self.keep_all = (
            self.code.parameters[:host_parameters]
        )
        self.inputs = dict(zip((view.storage for view in program.inputs), given, strict=False))
        self.sizes = SizeRegisters(self.code, self._compute)
        for symbol, register in zip(dynamic_dims, given[len(program.inputs) :], strict=True):
            self.sizes.adopt(symbol, register)
        self.top_symbols = dict.fromkeys(dynamic_dims)
        self.builtin_names: dict[object, str] = {}
        # Each storage's entry in the allocator's table, and the symbol for its first block.
        self.entries: dict[Storage, tuple[int, Dim]] = {}
        # A GPU cannot access the caller's arrays, so it needs room for them in the arena.
        self.placed = {*program.constants, *(() if self.device else self.inputs)}
        self.top_storages: list[Storage] = []
        self.live_bytes = self.peak_bytes = 0
        self.profiler = Profiler(program.steps, self.target, self.code, self.functions)

    def write(self) -> Executable:
        program, code = self.program, self.code
        used = {storage for step in program.steps for storage in storages_of(step)}
        table = allocator.table_blocks(len(used - self.placed) + len(program.outputs))
        code.run(self._builtin(allocator.start_heap), self.threads, self.arena, table)
        self._block(program.steps, top=True)

        described = [
            self.sizes.value(dim)
            for view in program.outputs
            for dim in (self._byte_offset(view.storage), *view.shape)
        ]
        answer = code.pack(described)
        computed = [storage for storage in self.top_storages if storage not in self.inputs]
        layout = TraceLayout(list(self.top_symbols), computed)
        with code.when(self.keep_all):
            for storage in filter(program.left_on_device.__contains__, computed):
                self._transfer(Transfer(storage, Location.HOST))
            traced = [*layout.symbols, *map(self._byte_offset, layout.storages)]
            code.pack([*described, *map(self.sizes.value, traced)], into=answer)

        minimum, maximum = _FIRST_ARENA_BYTES
        arena_bytes = table * allocator.BLOCK_BYTES + min(
            max(2 * self.peak_bytes, minimum), maximum
        )
        weights = self.weights.finish(self.target, self.functions)
        bytecode, kernels = code.finish(answer), self.functions.module()
        part = self.device.part() if self.device else None
        return Executable("vm", bytecode, kernels, weights, arena_bytes, layout, part)

    def _block(self, steps: Sequence[Step], top: bool = False) -> None:
        results = [view.storage for view in self.program.outputs] if top else []
        first_used, last_used = defaultdict(list), defaultdict(list)
        for storage, (first, last) in lifetimes_in(steps, self.placed, results).items():
            first_used[first].append(storage)
            last_used[last].append(storage)
            if top:
                self.top_storages.append(storage)
        for position, step in enumerate([*steps, None]):
            for storage in first_used[position]:
                self._reserve(allocator.allocate, storage, storage.size)
                self._count(storage, 1)
                self.placed.add(storage)
            if step is None:
                return
            self._step(step)
            if top:
                self._note_symbols(step)
            for storage in last_used[position]:
                operands = self.arena, self.entries[storage][0], self.keep_all if top else 0
                self.code.run(self._builtin(allocator.release), self.threads, *operands)
                self._count(storage, -1)
                self.placed.remove(storage)

    def _step(self, step: Step) -> None:
        code = self.code
        if isinstance(step, Kernel):
            self._launch(step)
            with self.sizes.block(()):  # Sizes evaluated here exist only in `profile`.
                self.profiler.after(step, self.sizes.value)
        elif isinstance(step, Requirement):
            self._check(step)
        elif isinstance(step, Read):
            place = self._pass(Address(step.view.storage, step.view.offset, step.view.itemsize))
            function = self._builtin(shape_arithmetic.read_size, step.view.dtype)
            code.call(function, self.threads, *place, into=self.sizes.overwrite(step.symbol))
        elif isinstance(step, Assign):
            self.sizes.assign(step.values)
        elif isinstance(step, Grow):
            self._grow(step)
        elif isinstance(step, Transfer):
            self._transfer(step)
        else:
            # Every test is evaluated before a block can change what it depends on.
            conditions = [step.condition, dims.equal(step.condition, 0)][: len(blocks_of(step))]
            for test, block in list(zip(map(self.sizes.value, conditions), blocks_of(step))):
                with (
                    code.when(test, isinstance(step, Repeat)),
                    self.sizes.block(self._changed(step)),
                ):
                    self._block(block)

    def _launch(self, kernel: Kernel) -> None:
        if self.device and isinstance(kernel, GpuKernel):
            self.device.launch(kernel, self._start_of, self.sizes.value)
        else:
            operands = [each for argument in kernel.arguments for each in self._pass(argument)]
            self.code.run(self.functions.name_of(kernel), self.threads, *operands)

    def _grow(self, step: Grow) -> None:
        if not (self.device and step.on_device):
            self._reserve(allocator.grow, step.storage, step.size)
            return
        offset = self._byte_offset(step.storage)
        before = self.sizes.value(offset), self._length(step.storage)
        self._reserve(allocator.grow, step.storage, step.size)
        self.device.move(self.sizes.value(offset), *before)

    def _transfer(self, step: Transfer) -> None:
        assert self.device is not None
        storage, offset = step.storage, self.sizes.value(self._byte_offset(step.storage))
        if storage in self.inputs:
            size = self.sizes.value(storage.size)
            self.device.transfer(step, offset, (self.inputs[storage], 0), size)
        else:
            self.device.transfer(step, offset, (self.arena, offset), self._length(storage))

    def _length(self, storage: Storage) -> Register:
        """Ask the allocator for a storage's size, which may have grown or changed its symbols."""
        entry = self.entries[storage][0]
        return self.code.call(self._builtin(allocator.length), self.threads, self.arena, entry)

    def _start_of(self, address: Address) -> Dim:
        return self.entries[address.storage][1] * (allocator.BLOCK_BYTES // address.itemsize)

    def _check(self, requirement: Requirement) -> None:
        text = runtime_errors.as_format(requirement.message).encode() + b"\0"
        failed = self.sizes.value(dims.equal(requirement.condition, 0))
        with self.code.when(failed), self.sizes.block(()):
            values = [self.sizes.value(value) for value in requirement.values]
            values += [0] * (runtime_errors.MAX_VALUES - len(values))
            offset = self.weights.offset_of_text(text)
            self.code.run(
                self._builtin(shape_arithmetic.fail), self.threads, self.constants, offset, *values
            )

    def _pass(self, argument: Address | Dim) -> list[Operand]:
        """Return the operands that pass one argument to a kernel."""
        if not isinstance(argument, Address):
            return [self.sizes.value(argument)]
        storage = argument.storage
        if storage in self.inputs:
            array, start = self.inputs[storage], 0
        elif storage in self.program.constants:
            offset = self.weights.host.offset_of(storage)
            array, start = self.constants, offset // argument.itemsize
        else:
            array, start = self.arena, self._start_of(argument)
        return [array, self.sizes.value(start + argument.offset)]

    def _reserve(self, how: Callable[[Target], Kernel], storage: Storage, size: Dim) -> None:
        if storage not in self.entries:
            self.entries[storage] = len(self.entries) + 1, dims.symbol("block")
        entry, block = self.entries[storage]
        operands = self.threads, self.arena, entry, self.sizes.value(size), self.capacity
        self.code.call(self._builtin(how), *operands, into=self.sizes.overwrite(block))

    def _byte_offset(self, storage: Storage) -> Dim:
        return self.entries[storage][1] * allocator.BLOCK_BYTES

    def _changed(self, step: Step) -> set[Dim]:
        return {
            self.entries[each][1] if each in self.entries else each for each in changed_by(step)
        }

    def _note_symbols(self, step: Step) -> None:
        """Record the symbols that a trace can report: those that are set on every path."""
        if isinstance(step, Read):
            self.top_symbols[step.symbol] = None
        elif isinstance(step, Assign):
            self.top_symbols |= dict.fromkeys(step.values)

    def _count(self, storage: Storage, sign: int) -> None:
        self.live_bytes += sign * dims.estimate(storage.size)
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _compute(self, name: str, *operands: Operand) -> Register:
        return self.code.call(
            self._builtin(shape_arithmetic.arithmetic, name), self.threads, *operands
        )

    def _builtin(self, make: Callable[..., Kernel], *settings: Any) -> str:
        """Return the name of a helper kernel, which is built on first use."""
        if (make, settings) not in self.builtin_names:
            kernel = make(self.target, *settings)
            self.builtin_names[make, settings] = self.functions.name_of(kernel)
        return self.builtin_names[make, settings]
