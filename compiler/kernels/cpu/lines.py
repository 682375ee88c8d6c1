"""Loops over the lines of a tensor, for the kernels that reduce them.

A *line* is the set of elements that reduce to one result. Vectors run along the innermost axis in
memory. If that axis is kept, each lane reduces its own line. If it is reduced, the lanes hold
partial results of one line, which are combined at the end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from compiler.graph.dims import ceil_div, estimate
from compiler.kernels.builder import KernelBuilder, nested, product_of
from compiler.kernels.common.reduction import PARTIAL_SUM_LENGTH, REDUCERS, Combine
from compiler.kernels.expressions import Expr, Index, cast, constant, lanes_of, maximum, splat
from compiler.kernels.views import View


@dataclass(frozen=True)
class Lines:
    """The lines that reduce to one vector of results."""

    kernel: KernelBuilder
    kept: Sequence[Index]
    sizes: Sequence[Index]
    # The number of results. If `vectorizes_kept`, vectors run along the last kept axis.
    lanes: int
    vectorizes_kept: bool
    dtype: str

    @property
    def axis(self) -> int:
        return len(self.kept) - 1 if self.vectorizes_kept else -1

    def visit(self, body: Callable[[list[Index], int], None]) -> None:
        """Call ``body(index, lanes)`` on every element."""
        with nested(self.kernel, self.sizes[:-1]) as outer:
            lanes = self.kernel.lanes(self.dtype)
            self._visit_part([*self.kept, *outer], 0, self.sizes[-1], lanes, body)

    def reduce(self, kind: str, value: Callable[[list[Index], int], Expr]) -> Expr:
        """Return the reduction of ``value(index, lanes)`` over each line."""
        kernel = self.kernel
        combine = kernel.wrapping(REDUCERS[kind][0])
        identity = constant(REDUCERS[kind][1](self.dtype), self.dtype)
        acc = kernel.register(splat(identity, self.lanes))
        part_size = (
            PARTIAL_SUM_LENGTH if self.vectorizes_kept else PARTIAL_SUM_LENGTH * self._line_lanes()
        )
        parts = ceil_div(self.sizes[-1], part_size)
        with nested(kernel, self.sizes[:-1]) as outer, kernel.loop(parts) as part:
            start, count = kernel.block_of(part, part_size, self.sizes[-1])
            wide = kernel.register(splat(identity, self._line_lanes()))

            def add(index: list[Index], lanes: int) -> None:
                term = kernel.let(value(index, lanes))
                if lanes == self._line_lanes():
                    wide.set(combine(wide.get(), term))
                else:
                    acc.set(combine(acc.get(), self._reduce_lanes(combine, term)))

            self._visit_part([*self.kept, *outer], start, count, self._line_lanes(), add)
            partial = kernel.let(wide.get())
            acc.set(
                combine(
                    acc.get(),
                    partial if self.vectorizes_kept else self._reduce_lanes(combine, partial),
                )
            )
        if kind != "mean":
            return kernel.let(acc.get())
        length = product_of(self.sizes)
        # The processor traps on an integer division by 0.
        divisor = length if self.dtype.startswith("float") else maximum(length, 1)
        return kernel.let(tirx.div(acc.get(), splat(cast(divisor, self.dtype), self.lanes)))

    def _line_lanes(self) -> int:
        if self.vectorizes_kept:
            return self.lanes
        size, lanes = self.sizes[-1], self.kernel.lanes(self.dtype)
        if not isinstance(size, int):
            return lanes
        # Several registers of partial results hide the latency of each addition.
        return lanes * 4 if size >= lanes * 16 else max(min(lanes, size), 1)

    def _visit_part(
        self,
        outer: list[Index],
        start: Index,
        count: Index,
        lanes: int,
        body: Callable[[list[Index], int], None],
    ) -> None:
        if self.vectorizes_kept:
            with self.kernel.loop(count, start) as position:
                body([*outer, position], self.lanes)
            return
        self.kernel.for_vectors(
            count, self.sizes[-1], lanes, lambda at, n: body([*outer, start + at], n)
        )

    def _reduce_lanes(self, combine: Combine, vector: Expr) -> Expr:
        def lanes(start: int, stop: int) -> Expr:
            return self.kernel.let(tirx.Shuffle([vector], list(range(start, stop))))

        leftovers = []
        while (count := lanes_of(vector)) > 1:
            half = count // 2
            if count % 2:
                leftovers.append(lanes(count - 1, count))
            vector = self.kernel.let(combine(lanes(0, half), lanes(half, 2 * half)))
        return functools.reduce(lambda a, b: self.kernel.let(combine(a, b)), leftovers, vector)


def for_lines(
    kernel: KernelBuilder,
    source: View,
    kept: int,
    write: Callable[[Lines], None],
    vectorizes_kept: bool = False,
) -> None:
    """Call ``write`` for each vector of lines, in parallel."""
    shape = [kernel.size(dim) for dim in source.shape]
    *outer, inner = shape[:kept]
    vectorizes_kept = vectorizes_kept or source.order[-1] < kept or estimate(source.shape[-1]) < 4
    lanes = 1
    if vectorizes_kept:
        vector = kernel.lanes(source.dtype)
        lanes = vector * (4 if estimate(source.shape[kept - 1]) >= vector * 8 else 1)
    with kernel.parallel([*outer, ceil_div(inner, lanes)], source.size) as (*position, block):
        start, count = kernel.block_of(block, lanes, inner)

        def write_vector(at: Index, width: int) -> None:
            write(
                Lines(
                    kernel,
                    [*position, start + at],
                    shape[kept:],
                    width,
                    vectorizes_kept,
                    source.dtype,
                )
            )

        kernel.for_vectors(count, inner, lanes, write_vector)
