"""The innermost loop of a matrix product: a register tile of accumulators, and prefetching."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

from compiler.graph.dims import ceil_div, is_static
from compiler.kernels.builder import KernelBuilder
from compiler.kernels.expressions import Expr, Index, constant, lanes_of, splat
from compiler.kernels.memory import Memory, Register, Tensor
from compiler.targets import Target

_CACHE_LINE = 64
# The most cache lines to prefetch in one iteration. Beyond it, memory bandwidth is the limit.
_MAX_LINES = 16

Accumulators = list[list[Register]]


def fits_in_registers(target: Target, pixels: int, vectors: int) -> bool:
    """Return whether `multiply_add` runs on a tile of this shape without spilling."""
    registers = target.vector_registers
    # One register holds the input value; without FMA another holds each product. With more than
    # 16 registers, LLVM loads several steps ahead, and spills accumulators to make room for that.
    spare = 4 if registers > 16 else 1 if target.has_fma else 2
    return (pixels + 1) * vectors <= registers - spare and pixels * vectors <= registers * 3 // 4


def zeroed_tile(
    kernel: KernelBuilder, dtype: str, pixels: int, vectors: int, lanes: int
) -> Accumulators:
    """Return accumulators for ``pixels`` by ``vectors`` vectors of filters, set to zero."""
    zero = constant(0, dtype, lanes)
    return [[kernel.register(zero) for _ in range(vectors)] for _ in range(pixels)]


def multiply_add(
    kernel: KernelBuilder, tile: Accumulators, values: Sequence[Expr], weights: Memory, start: Index
) -> None:
    """Add the outer product of one value per pixel and one row of weights to the tile."""
    lanes = lanes_of(tile[0][0].get())
    row = [kernel.let(weights.load(start + n * lanes, lanes)) for n in range(len(tile[0]))]
    add, multiply = kernel.wrapping(operator.add), kernel.wrapping(operator.mul)
    for value, accumulators in zip(values, tile, strict=True):
        broadcast = kernel.let(splat(value, lanes))
        for acc, weight in zip(accumulators, row, strict=True):
            acc.set(add(multiply(broadcast, weight), acc.get()))


def unroll_factor(steps: Index) -> int:
    """Return the largest unroll factor up to 4 that divides the number of steps."""
    return next(n for n in (4, 3, 2, 1) if steps % n == 0) if isinstance(steps, int) else 1


def is_dense(tensor: Tensor) -> bool:
    """Return whether a row of pixels fills at least half of a contiguous range of memory."""
    channels, (pitch, step) = tensor.shape[-1], tensor.strides[-2:]
    return is_static(channels, pitch, step) and step == 1 and 0 < pitch <= 2 * channels


def prefetch_share(
    tensor: Tensor, start: Index, length: int, iteration: Index, iterations: int
) -> None:
    """Prefetch one iteration's share of ``length`` contiguous elements."""
    share, line = ceil_div(length, iterations), cache_line_elements(tensor)
    for ahead in range(0, min(share, _MAX_LINES * line), line):
        tensor.memory.prefetch(start + iteration * share + ahead)


def cache_line_elements(tensor: Tensor) -> int:
    return _CACHE_LINE // int(np.dtype(tensor.memory.dtype).itemsize)
