"""The graph executor: a straight line of kernels, over an arena that is planned at compile time."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.executors.arena import Lifetime, plan_arena
from compiler.executors.bytecode import Bytecode, Operand
from compiler.executors.parts import Executable, Functions, Weights
from compiler.executors.profiling import Profiling
from compiler.kernels.builder import Address, Kernel
from compiler.lowering.program import Program
from compiler.targets import Target
from compiler.views import Storage


def graph_executable(
    program: Program, target: Target, exported: Sequence[Kernel] = ()
) -> Executable:
    """``main(threads, arena, weights, *inputs, *outputs)``; each tensor is passed as its bytes."""
    tensors = [view.storage for view in (*program.inputs, *program.outputs)]
    code, functions, weights = Bytecode(3 + len(tensors)), Functions(exported), Weights()
    threads, arena, constants, *arrays = code.parameters

    places = {storage: (array, 0) for storage, array in zip(tensors, arrays, strict=True)}
    lifetimes = _lifetimes(program.kernels)
    for storage in lifetimes:
        if storage in program.constants:
            places[storage] = constants, weights.offset_of(storage, program.constants[storage])
    offsets, arena_bytes = plan_arena({s: life for s, life in lifetimes.items() if s not in places})
    places |= {storage: (arena, offset) for storage, offset in offsets.items()}

    profiling = Profiling(program.steps, target, code, functions)
    for kernel in program.kernels:
        operands: list[Operand] = [threads]
        for address in kernel.arguments:
            array, start = places[address.storage]
            operands += [array, start // address.itemsize + address.offset]
        code.run(functions.name_of(kernel), *operands)
        profiling.after(kernel)
    bytecode = code.finish(code.pack([]))
    return Executable("graph", bytecode, functions.module(), weights.block(), arena_bytes)


def _lifetimes(kernels: Sequence[Kernel]) -> dict[Storage, Lifetime]:
    lifetimes: dict[Storage, Lifetime] = {}
    for step, kernel in enumerate(kernels):
        for argument in kernel.arguments:
            if isinstance(argument, Address):
                lifetimes[argument.storage] = (lifetimes.get(argument.storage, (step,))[0], step)
    return lifetimes
