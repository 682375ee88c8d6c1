"""Cuts an axis into parts of nearly equal length, so that no thread waits for another."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tvm import tirx

from compiler.dims import ceil_div
from compiler.kernels.builder import KernelBuilder
from compiler.kernels.expressions import Index, as_index, equal, minimum, select

# With this many tasks a thread, one more or less does not matter.
_MANY_TASKS = 24


@dataclass(frozen=True)
class Cuts:
    """Each part is whole units, but for the axis's own end."""

    length: Index
    unit: int
    parts: Index

    @staticmethod
    def of(length: Index, longest: int, unit: int = 1) -> Cuts:
        return Cuts(length, unit, ceil_div(length, longest))

    def for_threads(self, kernel: KernelBuilder, tasks_per_part: Index) -> Cuts:
        """More parts, where that lets the threads share the tasks evenly."""
        threads, units = kernel.threads, ceil_div(self.length, self.unit)
        if isinstance(units, int) and units == 1:
            return self
        parts, tasks = as_index(self.parts), as_index(self.parts * tasks_per_part)
        more = minimum((parts + threads - 1) // threads * threads, units)
        few = select(equal(tasks % threads, 0), parts, more)
        return replace(self, parts=kernel.let(select(tasks < threads * _MANY_TASKS, few, parts)))

    def part(self, kernel: KernelBuilder, number: Index) -> tuple[Index, Index]:
        """Its start and length."""
        if isinstance(self.parts, int) and self.parts == 1:
            return 0, self.length
        units = ceil_div(self.length, self.unit)
        # In a register, where TVM's analyzer cannot spend minutes on proofs about the quotients.
        start, stop = (
            kernel.let(kernel.register(tirx.truncdiv(as_index(n * units), self.parts)).get())
            * self.unit
            for n in (number, number + 1)
        )
        return start, kernel.let(minimum(stop, self.length) - start)
