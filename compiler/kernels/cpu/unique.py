"""Unique."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from compiler.dims import Dim
from compiler.kernels.builder import Kernel, KernelBuilder
from compiler.kernels.cpu.sorting import Entry, Heap, allocate_heaps, sort_key
from compiler.kernels.expressions import Expr, Index, as_index, cast, select
from compiler.targets import Target
from compiler.views import View


@dataclass(frozen=True)
class Groups:
    """The groups of equal rows. Only the first ``total`` of ``firsts`` and ``sizes`` are set."""

    total: View
    firsts: View
    sizes: View
    of_rows: View

    @staticmethod
    def allocate(rows: Dim) -> Groups:
        return Groups(*(View.allocate("int64", (size,)) for size in (1, rows, rows, rows)))


def group_rows(target: Target, matrix: View, groups: Groups, ascending: bool) -> Kernel:
    """Groups are numbered in ascending order, or else in that of their first rows."""
    kernel = KernelBuilder("group_rows", target)
    data = kernel.bind(matrix)
    total, firsts, sizes, of_rows = map(
        kernel.bind, (groups.total, groups.firsts, groups.sizes, groups.of_rows)
    )
    rows, columns = data.shape

    def compare(a: Index, b: Index) -> Expr:
        """Negative, zero or positive, by the first column in which two rows differ."""
        column, verdict = kernel.register(0), kernel.register(0)
        with kernel.loop_while(tirx.And(column.get() < columns, tirx.EQ(verdict.get(), zero))):
            first, second = (sort_key(kernel, data.load([row, column.get()])) for row in (a, b))
            verdict.set(cast(first > second, "int64") - cast(first < second, "int64"))
            column.set(column.get() + 1)
        return kernel.let(verdict.get())

    def comes_later(a: Entry, b: Entry) -> Expr:
        verdict = compare(a.position, b.position)
        return select(tirx.EQ(verdict, zero), a.position - b.position, verdict) > 0

    zero = as_index(0)
    heap = Heap(kernel, kernel.bind(allocate_heaps(1, matrix.shape[0])), 0, comes_later)
    with kernel.loop(rows) as row:
        heap.put(row, Entry(zero, row))
    heap.arrange(rows)
    heap.sort(rows)

    # The sort is stable, so each run of equal rows starts with the earliest: its leader.
    with kernel.when(as_index(rows) > 0):
        leader = kernel.register(heap.get(0).position)
        with kernel.loop(rows) as rank:
            row = heap.get(rank).position
            leader.set(select(tirx.EQ(compare(leader.get(), row), zero), leader.get(), row))
            of_rows.store([row], leader.get())

    # In either order a leader is met before its followers, who then find its number.
    count = kernel.register(0)
    with kernel.loop(rows) as rank:
        row = heap.get(rank).position if ascending else as_index(rank)
        first = kernel.let(of_rows.load([row]))
        with kernel.when(tirx.EQ(first, row)):
            of_rows.store([row], count.get())
            firsts.store([count.get()], row)
            sizes.store([count.get()], zero)
            count.set(count.get() + 1)
        group = kernel.let(of_rows.load([first]))
        of_rows.store([row], group)
        sizes.store([group], sizes.load([group]) + 1)
    total.store([0], count.get())
    return kernel.finish()
