"""The innermost step of a product: a tile of pixels by vectors of filters, held in registers."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.kernels.builder import KernelBuilder
from compiler.kernels.expressions import Expr, Index, constant, lanes_of, splat
from compiler.kernels.memory import Memory, Register

Totals = list[list[Register]]


def zeroed_tile(kernel: KernelBuilder, dtype: str, pixels: int, vectors: int, lanes: int) -> Totals:
    zero = constant(0, dtype, lanes)
    return [[kernel.register(zero) for _ in range(vectors)] for _ in range(pixels)]


def multiply_add(
    kernel: KernelBuilder, tile: Totals, values: Sequence[Expr], weights: Memory, start: Index
) -> None:
    """Each pixel's value is broadcast against one row of weights."""
    lanes = lanes_of(tile[0][0].get())
    row = [kernel.let(weights.load(start + n * lanes, lanes)) for n in range(len(tile[0]))]
    for value, totals in zip(values, tile, strict=True):
        spread = kernel.let(splat(value, lanes))
        for total, weight in zip(totals, row, strict=True):
            total.set(spread * weight + total.get())


def unrolling(steps: Index) -> int:
    """How many steps to write out in a turn of the loop."""
    return next(n for n in (4, 3, 2, 1) if steps % n == 0) if isinstance(steps, int) else 1
