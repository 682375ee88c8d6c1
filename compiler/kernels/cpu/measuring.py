"""What a profile is measured with: a stopwatch, and a loop that runs at the processor's peak."""

from __future__ import annotations

from tvm import tirx

from compiler.kernels.builder import Kernel, KernelBuilder
from compiler.kernels.expressions import constant
from compiler.targets import Target

_CLOCK_MONOTONIC = 1
# The factor, the addend, and room for the products of a target without fused multiply-adds.
_SPARE_REGISTERS = 4
_MUCH_WORK = 1 << 30


def tick(target: Target) -> Kernel:
    """Takes a table of nanoseconds and operations, a row, and operations to add to that row.

    The row also gets the time since the last tick, which the table's first number remembers.
    """
    kernel = KernelBuilder("tick", target)
    table = kernel.memory_parameter("int64")
    row, operations = kernel.scalar_parameter(), kernel.scalar_parameter()
    time = kernel.scratch("int64", 2)
    clock = constant(_CLOCK_MONOTONIC, "int32")
    kernel.emit(tirx.Evaluate(tirx.call_extern("int32", "clock_gettime", clock, time.address(0))))
    now = kernel.let(time.load(0) * 10**9 + time.load(1))
    table.store(2 * row, table.load(2 * row) + (now - table.load(0)))
    table.store(2 * row + 1, table.load(2 * row + 1) + operations)
    table.store(0, now)
    return kernel.finish()


def multiply_adds(target: Target) -> Kernel:
    """Takes 1,024 floats for each thread, their count and a number of turns.

    Returns the operations done. Every total stays in a register, and none waits for another.
    """
    kernel = KernelBuilder("multiply_adds", target)
    floats = kernel.memory_parameter("float32")
    threads, turns = kernel.scalar_parameter(), kernel.scalar_parameter()
    lanes, count = kernel.lanes("float32"), target.vector_registers - _SPARE_REGISTERS
    with kernel.parallel([threads], _MUCH_WORK) as (thread,):
        places = [thread * 1024 + number * lanes for number in range(count + 2)]
        factor, addend, *totals = (kernel.register(floats.load(at, lanes)) for at in places)
        with kernel.loop(turns):
            for total in totals:
                total.set(total.get() * factor.get() + addend.get())
        for at, total in zip(places[2:], totals, strict=True):
            floats.store(at, total.get())
    return kernel.finish(threads * turns * (2 * lanes * count))
