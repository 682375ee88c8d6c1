"""The innermost loop of the integer products: a register tile, and the weights that it reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from compiler.graph.dims import ceil_div
from compiler.kernels.builder import Kernel, KernelBuilder, nested
from compiler.kernels.cpu.integer_dot import Dot, add_to_chain
from compiler.kernels.cpu.loading import generic_kernel
from compiler.kernels.expressions import (
    Expr,
    Index,
    all_of,
    cast,
    constant,
    element_type,
    lanes_of,
    minimum,
    select,
    slice_vector,
    splat,
    vector_type,
)
from compiler.kernels.memory import Memory, Register, Tensor
from compiler.kernels.views import View
from compiler.targets import Target

# With fewer accumulators than this, each instruction waits for the previous one's result.
_MIN_ACCUMULATORS = 8
_MAX_TILE_VECTORS = 4
_ENOUGH_WORK = 1 << 30


@dataclass(frozen=True)
class StoredSum:
    """An accumulator in memory, which is read at one offset and then written at another."""

    memory: Memory
    lanes: int
    source: Index
    destination: Index

    def get(self) -> Expr:
        return self.memory.load(self.source, self.lanes)

    def set(self, value: Expr) -> None:
        self.memory.store(self.destination, value)


Accumulators = Sequence[Sequence[Register | StoredSum]]


def choose_tile(
    target: Target, dot: Dot, filters: int, max_pixels: int, count_tiles: Callable[[int], float]
) -> tuple[int, int]:
    """Return the pixels and vectors of the tile that fits the registers and takes the least time.

    ``count_tiles`` gives the number of tiles that cover the output, from the pixels of one.
    """
    filter_vectors = ceil_div(filters, target.vector_bytes // 4)

    def registers(pixels: int, vectors: int) -> int:
        return (pixels + 1) * vectors + (pixels if dot.picks_lanes else 1) + dot.spare_registers

    def cycles(tile: tuple[int, int]) -> float:
        pixels, vectors = tile
        busiest = max(pixels * vectors, pixels + vectors, _MIN_ACCUMULATORS)
        # Loads still cost a little, especially those of weights, which stream through the cache.
        step = busiest + 0.15 * pixels + 0.4 * vectors + 0.3
        step += dot.depth == 1 and vectors % 2  # A lone vector's weights fill half a register.
        return float(step * count_tiles(pixels) * ceil_div(filter_vectors, vectors))

    tiles = [
        (pixels, vectors)
        for vectors in range(1, min(filter_vectors, _MAX_TILE_VECTORS) + 1)
        for pixels in range(1, max_pixels + 1)
        if registers(pixels, vectors) <= target.vector_registers or pixels == vectors == 1
    ]
    return min(tiles, key=cycles)


def multiply_block(
    kernel: KernelBuilder,
    dot: Dot,
    tile: Accumulators,
    inputs: Tensor,
    weights: Memory,
    start: Index,
) -> None:
    """Add one block to a tile. ``inputs`` is indexed by pixel and channel.

    The weights are packed by `pack_integer_weights`, and this block's are at ``start``.
    """
    lanes, vectors = lanes_of(tile[0][0].get()), len(tile[0])
    width = lanes * dot.depth

    def weight_row(step: Index) -> list[Expr]:
        # A register holds two vectors' weights if they are half as wide as the accumulators.
        together = 2 if dot.depth == 1 else 1
        row = []
        for vector in range(0, vectors, together):
            count = min(together, vectors - vector) * width
            loaded = weights.load(start + (step * vectors + vector) * width, count)
            loaded = kernel.let(cast(loaded, dot.weight_type))
            row += [slice_vector(loaded, at, width) for at in range(0, count, width)]
        return row

    def repeated(pixel: int, step: Index) -> Expr:
        return kernel.let(_repeat(inputs.load([pixel, step * dot.depth], dot.depth), lanes))

    if dot.is_chained:
        _add_chain(kernel, dot, tile, repeated, weight_row)
        return
    if dot.picks_lanes:
        blocks = [kernel.let(inputs.load([n, 0], dot.block_channels)) for n in range(len(tile))]
    for step in range(dot.steps):
        row = weight_row(step)
        for pixel, accumulators in enumerate(tile):
            if dot.picks_lanes:
                values = _repeat(slice_vector(blocks[pixel], step * dot.depth, dot.depth), lanes)
            else:
                values = repeated(pixel, step)
            for acc, weight in zip(accumulators, row, strict=True):
                acc.set(dot.multiply_add(kernel, acc.get(), values, weight))


def _add_chain(
    kernel: KernelBuilder,
    dot: Dot,
    tile: Accumulators,
    repeated: Callable[[int, Index], Expr],
    weight_row: Callable[[Index], list[Expr]],
) -> None:
    """Sum a block in int16, and widen the sums into the tile."""
    words = 2 * lanes_of(tile[0][0].get())
    sums: list[list[Register]] = []
    for step in range(dot.steps):
        row = weight_row(step)
        for pixel in range(len(tile)):
            values = repeated(pixel, step)
            if step == 0:
                sums.append([kernel.register(add_to_chain(None, values, each)) for each in row])
                continue
            for total, weight in zip(sums[pixel], row, strict=True):
                total.set(add_to_chain(total.get(), values, weight))
    factors: Sequence[Expr] = [constant(1, "int16", words)] * len(tile[0])
    if dot.has_factors:
        factors = [tirx.reinterpret(vector_type("int16", words), x) for x in weight_row(dot.steps)]
    for accumulators, totals in zip(tile, sums, strict=True):
        for acc, total, factor in zip(accumulators, totals, factors, strict=True):
            acc.set(dot.multiply_add(kernel, acc.get(), total.get(), factor))


def _repeat(inputs: Expr, lanes: int) -> Expr:
    """Broadcast one step's inputs to every lane of an accumulator."""
    if (depth := lanes_of(inputs)) == 1:
        return splat(inputs, lanes)
    words = splat(tirx.reinterpret("int32", inputs), lanes)
    return tirx.reinterpret(vector_type(element_type(inputs), lanes * depth), words)


def pack_integer_weights(
    target: Target, dot: Dot, source: View, factors: View | None, output: View
) -> Kernel:
    """Gather ``(groups, filters, channels, kernel_area)`` into blocks, padded with zeros.

    The output is ``(groups, panels, kernel_area, blocks, dot.block_rows, panel, dot.depth)``. With
    ``factors``, from `chain_factors`, the weights are divided by them and followed by them.
    """
    views = [output, source, *([factors] if factors else [])]
    return generic_kernel(_pack_integer_weights, target, views, dot.depth)


def _pack_integer_weights(
    kernel: KernelBuilder, output: Tensor, source: Tensor, *rest: Any
) -> None:
    *factors, depth = rest
    _, filters, channels, area = source.shape
    blocks, rows, width = output.shape[3:6]
    steps = rows - len(factors)
    with (
        kernel.parallel(output.shape[:2], _ENOUGH_WORK) as (group, panel),
        nested(kernel, [width, blocks, area]) as (column, block, position),
    ):
        wanted = kernel.let(panel * width + column)
        number = kernel.let(minimum(wanted, filters - 1))

        def put(row: Index, values: Sequence[Expr]) -> None:
            for at, value in enumerate(values):
                output.store([group, panel, position, block, row, column, at], cast(value, "int8"))

        divisors = [
            kernel.let(cast(tensor.load([group, number, block, half, position]), "int32"))
            for tensor in factors
            for half in range(2)
        ]
        with kernel.loop(steps) as step:
            values = []
            for at in range(depth):
                channel = kernel.let((block * steps + step) * depth + at)
                value = source.load([group, number, minimum(channel, channels - 1), position])
                value = cast(
                    select(all_of(wanted < filters, channel < channels), value, 0), "int32"
                )
                values.append(tirx.truncdiv(value, divisors[at // 2]) if factors else value)
            put(step, values)
        if factors:  # They are read as little-endian int16.
            put(steps, [divisors[0], 0, divisors[1], 0])


def initial_sums(weights: NDArray[np.int8], zero: int, dot: Dot) -> NDArray[np.int32]:
    """Return the value of each filter's accumulator that cancels the input's zero point."""
    sums = weights.reshape(*weights.shape[:2], -1).sum(2, np.int32)
    return np.asarray(sums * np.int32(dot.shift - zero))
