"""The vm executor: sizes live in the VM's registers, and storages get their places at run time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compiler import dims
from compiler.dims import Dim
from compiler.executors.bytecode import Bytecode, Operand, Register
from compiler.executors.lifetimes import changed_by, lifetimes_in, storages_of
from compiler.executors.parts import Executable, Functions, TraceLayout, Weights
from compiler.executors.profiling import Profiling
from compiler.executors.size_registers import SizeRegisters
from compiler.kernels import failures
from compiler.kernels.builder import Address, Kernel
from compiler.kernels.cpu import heap, sizes
from compiler.lowering.program import Assign, Grow, Program, Read, Repeat, Step, blocks_of
from compiler.shapes import Requirement
from compiler.targets import Target
from compiler.views import Storage

# The SDK starts with twice the estimated need, within these bounds, and grows the arena from there.
_FIRST_ARENA_BYTES = (1 << 16, 1 << 28)


def vm_executable(program: Program, target: Target, exported: Sequence[Kernel] = ()) -> Executable:
    """``main(threads, arena, weights, *inputs, *open_dimensions, arena_bytes, keep_all)``.

    It returns each output's offset in the arena and its shape.
    """
    return _Writer(program, target, Functions(exported)).write()


class _Writer:
    def __init__(self, program: Program, target: Target, functions: Functions) -> None:
        self.program, self.target, self.functions = program, target, functions
        self.weights = Weights()
        open_dims = [size for view in program.inputs for size in view.shape if dims.is_symbol(size)]
        self.code = Bytecode(5 + len(program.inputs) + len(open_dims))
        self.threads, self.arena, self.constants, *given, self.capacity, self.keep_all = (
            self.code.parameters
        )
        self.inputs = dict(zip((view.storage for view in program.inputs), given, strict=False))
        self.sizes = SizeRegisters(self.code, self._compute)
        for symbol, register in zip(open_dims, given[len(program.inputs) :], strict=True):
            self.sizes.adopt(symbol, register)
        self.top_symbols = dict.fromkeys(open_dims)
        self.builtin_names: dict[object, str] = {}
        # Each storage's entry in the heap's table, and the symbol for its first block.
        self.entries: dict[Storage, tuple[int, Dim]] = {}
        self.placed = {*self.inputs, *program.constants}
        self.top_storages: list[Storage] = []
        self.live_bytes = self.peak_bytes = 0
        self.profiling = Profiling(program.steps, target, self.code, functions)

    def write(self) -> Executable:
        program, code = self.program, self.code
        used = {storage for step in program.steps for storage in storages_of(step)}
        table = heap.table_blocks(len(used - self.placed) + len(program.outputs))
        code.run(self._builtin(heap.start_heap), self.threads, self.arena, table)
        self._block(program.steps, top=True)

        described = [
            self.sizes.value(dim)
            for view in program.outputs
            for dim in (self._byte_offset(view.storage), *view.shape)
        ]
        answer = code.pack(described)
        layout = TraceLayout(list(self.top_symbols), self.top_storages)
        with code.when(self.keep_all):
            traced = [*layout.symbols, *map(self._byte_offset, layout.storages)]
            code.pack([*described, *map(self.sizes.value, traced)], into=answer)

        least, most = _FIRST_ARENA_BYTES
        arena_bytes = table * heap.BLOCK_BYTES + min(max(2 * self.peak_bytes, least), most)
        bytecode, kernels = code.finish(answer), self.functions.module()
        return Executable("vm", bytecode, kernels, self.weights.block(), arena_bytes, layout)

    def _block(self, steps: Sequence[Step], top: bool = False) -> None:
        results = [view.storage for view in self.program.outputs] if top else []
        born, dying = defaultdict(list), defaultdict(list)
        for storage, (first, last) in lifetimes_in(steps, self.placed, results).items():
            born[first].append(storage)
            dying[last].append(storage)
            self.top_storages += [storage] if top else []
        for position, step in enumerate([*steps, None]):
            for storage in born[position]:
                self._reserve(heap.allocate, storage, storage.size)
                self._count(storage, 1)
                self.placed.add(storage)
            if step is None:
                return
            self._step(step)
            if top:
                self._note_symbols(step)
            for storage in dying[position]:
                operands = self.arena, self.entries[storage][0], self.keep_all if top else 0
                self.code.run(self._builtin(heap.release), self.threads, *operands)
                self._count(storage, -1)
                self.placed.remove(storage)

    def _step(self, step: Step) -> None:
        code = self.code
        if isinstance(step, Kernel):
            operands = [each for argument in step.arguments for each in self._pass(argument)]
            code.run(self.functions.name_of(step), self.threads, *operands)
            with self.sizes.scope(()):  # `main` will not have what is evaluated here.
                self.profiling.after(step, self.sizes.value)
        elif isinstance(step, Requirement):
            self._check(step)
        elif isinstance(step, Read):
            place = self._pass(Address(step.view.storage, step.view.offset, step.view.itemsize))
            function = self._builtin(sizes.read_size, step.view.dtype)
            code.call(function, self.threads, *place, into=self.sizes.overwrite(step.symbol))
        elif isinstance(step, Assign):
            self.sizes.assign(step.values)
        elif isinstance(step, Grow):
            self._reserve(heap.grow, step.storage, step.size)
        else:
            # Every test is evaluated before a block can change what it depends on.
            conditions = [step.condition, dims.equal(step.condition, 0)][: len(blocks_of(step))]
            for test, block in list(zip(map(self.sizes.value, conditions), blocks_of(step))):
                with (
                    code.when(test, isinstance(step, Repeat)),
                    self.sizes.scope(self._changed(step)),
                ):
                    self._block(block)

    def _check(self, requirement: Requirement) -> None:
        text = failures.as_format(requirement.message).encode() + b"\0"
        failed = self.sizes.value(dims.equal(requirement.condition, 0))
        with self.code.when(failed), self.sizes.scope(()):
            values = [self.sizes.value(value) for value in requirement.values]
            values += [0] * (failures.MOST_VALUES - len(values))
            offset = self.weights.offset_of(text, np.frombuffer(text, np.uint8))
            self.code.run(self._builtin(sizes.fail), self.threads, self.constants, offset, *values)

    def _pass(self, argument: Address | Dim) -> list[Operand]:
        if not isinstance(argument, Address):
            return [self.sizes.value(argument)]
        storage = argument.storage
        if storage in self.inputs:
            array, start = self.inputs[storage], 0
        elif storage in self.program.constants:
            offset = self.weights.offset_of(storage, self.program.constants[storage])
            array, start = self.constants, offset // argument.itemsize
        else:
            array = self.arena
            start = self.entries[storage][1] * (heap.BLOCK_BYTES // argument.itemsize)
        return [array, self.sizes.value(start + argument.offset)]

    def _reserve(self, how: Callable[[Target], Kernel], storage: Storage, size: Dim) -> None:
        if storage not in self.entries:
            self.entries[storage] = len(self.entries) + 1, dims.symbol("block")
        entry, block = self.entries[storage]
        operands = self.threads, self.arena, entry, self.sizes.value(size), self.capacity
        self.code.call(self._builtin(how), *operands, into=self.sizes.overwrite(block))

    def _byte_offset(self, storage: Storage) -> Dim:
        return self.entries[storage][1] * heap.BLOCK_BYTES

    def _changed(self, step: Step) -> set[Dim]:
        return {
            self.entries[each][1] if each in self.entries else each for each in changed_by(step)
        }

    def _note_symbols(self, step: Step) -> None:
        """Keeps those that have a value whichever way the step went."""
        if isinstance(step, Read):
            self.top_symbols[step.symbol] = None
        elif isinstance(step, Assign):
            self.top_symbols |= dict.fromkeys(step.values)

    def _count(self, storage: Storage, sign: int) -> None:
        self.live_bytes += sign * dims.estimate(storage.size)
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _compute(self, name: str, *operands: Operand) -> Register:
        return self.code.call(self._builtin(sizes.arithmetic, name), self.threads, *operands)

    def _builtin(self, make: Callable[..., Kernel], *settings: Any) -> str:
        if (make, settings) not in self.builtin_names:
            kernel = make(self.target, *settings)
            self.builtin_names[make, settings] = self.functions.name_of(kernel)
        return self.builtin_names[make, settings]
