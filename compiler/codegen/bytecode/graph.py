"""Bytecode for ``--executor graph``: a fixed list of kernel calls, with memory planned ahead."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import groupby

from compiler.codegen.bytecode.assembler import Assembler, Operand, Register
from compiler.codegen.bytecode.executable import Executable, KernelTable, TraceLayout
from compiler.codegen.bytecode.gpu_calls import GpuCalls, device_parameters, on_host
from compiler.codegen.bytecode.memory_plan import lifetimes_in, plan_arena, surviving
from compiler.codegen.bytecode.profiling import Profiler
from compiler.codegen.bytecode.weights import WeightPlan
from compiler.kernels.builder import Address, Kernel
from compiler.kernels.gpu.builder import GpuKernel
from compiler.kernels.views import Storage
from compiler.lowering.program import Program, Step, Transfer
from compiler.targets import Target


def graph_executable(
    program: Program, target: Target, exported: Sequence[Kernel] = ()
) -> Executable:
    """Return the executable for a program with static shapes and no control flow.

    Its entry point is ``main(threads, arena, weights, *inputs, *outputs)``, and takes each tensor
    as bytes. ``exported`` are further kernels, which the SDK calls by name.
    """
    tensors = [view.storage for view in (*program.inputs, *program.outputs)]
    code = Assembler(3 + len(tensors) + device_parameters(program, target))
    functions, weights = KernelTable(on_host(exported)), WeightPlan(program)
    device = GpuCalls(program, code, weights.device, exported) if target.gpu else None
    threads, arena, constants, *arrays = code.parameters

    given = {storage: (array, 0) for storage, array in zip(tensors, arrays, strict=False)}
    # A GPU cannot access the caller's arrays, so it needs room for them in the arena.
    placed = {*program.constants, *(() if device else given)}
    lifetimes = lifetimes_in(program.steps, placed)
    offsets, arena_bytes = plan_arena(lifetimes)
    profiler = Profiler(program.steps, target.host, code, functions)

    def place_on_host(storage: Storage) -> tuple[Register, int]:
        if storage in program.constants:
            return constants, weights.host.offset_of(storage)
        return given.get(storage) or (arena, offsets[storage])

    def run(step: Step) -> None:
        if device and isinstance(step, Transfer):
            storage = step.storage
            device.transfer(step, offsets[storage], place_on_host(storage), storage.size)
            return
        assert isinstance(step, Kernel)
        if device and isinstance(step, GpuKernel):
            device.launch(step, lambda address: offsets[address.storage] // address.itemsize, int)
        else:
            operands: list[Operand] = [threads]
            for argument in step.arguments:
                if isinstance(argument, Address):
                    array, start = place_on_host(argument.storage)
                    operands += [array, start // argument.itemsize + argument.offset]
                else:
                    operands.append(argument)
            code.run(functions.name_of(step), *operands)
        profiler.after(step)

    for launches, steps in groupby(program.steps, lambda step: isinstance(step, GpuKernel)):
        with device.replayed() if device and launches else nullcontext():
            for step in steps:
                run(step)
    bytecode, part = code.finish(code.pack([])), device.part() if device else None
    kept = [] if device else surviving(lifetimes, offsets)
    layout = TraceLayout([], kept, [offsets[storage] for storage in kept]) if kept else None
    loaded = weights.finish(target.host, functions)
    return Executable("graph", bytecode, functions.module(), loaded, arena_bytes, layout, part)
