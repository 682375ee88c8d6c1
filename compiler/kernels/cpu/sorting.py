"""A binary heap inside a kernel, and integer keys that order any element type."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tvm import tirx

from compiler.dims import Dim
from compiler.kernels.builder import KernelBuilder
from compiler.kernels.expressions import (
    Expr,
    Index,
    as_index,
    cast,
    element_type,
    is_nan,
    like,
    minimum,
    reinterpret,
    select,
)
from compiler.kernels.memory import Tensor
from compiler.views import View


class Entry(NamedTuple):
    key: Expr
    position: Expr


def sort_key(kernel: KernelBuilder, value: Expr) -> Expr:
    """An int64 that orders as the value does. Both zeros are equal, and NaN is the largest."""
    dtype = element_type(value)
    value = kernel.let(value)
    if dtype == "uint64":
        return kernel.let(reinterpret(value, "int64") ^ as_index(-(2**63)))
    if not dtype.startswith("float"):
        return kernel.let(cast(value, "int64"))
    integer = dtype.replace("float", "int")
    largest = int(np.iinfo(integer).max)
    bits = kernel.let(reinterpret(value, integer))
    size = kernel.let(bits & like(largest, bits))
    return kernel.let(cast(select(is_nan(value), largest, select(bits < 0, -size, size)), "int64"))


def comes_later(a: Entry, b: Entry) -> Expr:
    """In a stable ascending sort."""
    return tirx.Or(a.key > b.key, tirx.And(tirx.EQ(a.key, b.key), a.position > b.position))


def comes_earlier(a: Entry, b: Entry) -> Expr:
    return comes_later(b, a)


def allocate_heaps(count: Dim, capacity: Dim) -> View:
    return View.allocate("int64", (count, capacity, len(Entry._fields)))


@dataclass(frozen=True)
class Heap:
    """One of `allocate_heaps`. Its root is the entry that is ``above`` all others."""

    kernel: KernelBuilder
    memory: Tensor
    slot: Index
    above: Callable[[Entry, Entry], Expr]

    def get(self, at: Index) -> Entry:
        return Entry(*(self.kernel.let(self.memory.load([self.slot, at, f])) for f in (0, 1)))

    def put(self, at: Index, entry: Entry) -> None:
        for field, value in enumerate(entry):
            self.memory.store([self.slot, at, field], as_index(value))

    def arrange(self, count: Index) -> None:
        """Makes a heap of the first entries, in linear time."""
        parents = self.kernel.let(count // 2)
        with self.kernel.loop(parents) as step:
            at = parents - 1 - step
            self.sink(self.get(at), at, count)

    def pop(self, count: Index) -> Entry:
        root = self.get(0)
        self.sink(self.get(count - 1), 0, count - 1)
        return root

    def sort(self, count: Index) -> None:
        """Leaves the root last, and the others in order before it."""
        with self.kernel.loop(count) as step:
            self.put(count - 1 - step, self.pop(count - step))

    def sink(self, entry: Entry, start: Index, count: Index) -> None:
        """Replaces the entry at ``start``, and lets the new one down to its place."""
        kernel = self.kernel
        hole, limit = kernel.register(start), kernel.register(count)
        with kernel.loop_while(hole.get() * 2 + 1 < limit.get()):
            left = kernel.let(hole.get() * 2 + 1)
            right = kernel.let(minimum(left + 1, count - 1))
            child = kernel.let(select(self.above(self.get(right), self.get(left)), right, left))
            rising = self.get(child)

            def descend() -> None:
                self.put(hole.get(), rising)
                hole.set(child)

            kernel.branch(self.above(rising, entry), descend, lambda: limit.set(0))
        self.put(hole.get(), entry)
