"""Winograd's F(4x4, 3x3) for uint8 images and int8 weights, with exactly the direct kernel's sums.

Its matrices are scaled to integers, so that transformed inputs and weights fit int16. The results
are then 576 times too large, and may wrap around. That loses nothing while the true sums fit 26
bits: 576 is 9 * 64, and 9 has an inverse modulo 2 ** 32.

The words *tile*, *product*, *group*, *panel* and *block* mean what they do in `winograd`.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from compiler.graph.dims import Shape, ceil_div, estimate, is_static, round_up
from compiler.kernels.builder import Kernel, KernelBuilder, nested, product_of
from compiler.kernels.cpu.input_packing import expected_width
from compiler.kernels.cpu.integer_dot import Dot, int16_dot
from compiler.kernels.cpu.integer_microkernel import choose_tile, multiply_block
from compiler.kernels.cpu.microkernel import zeroed_tile
from compiler.kernels.epilogue import Epilogue, EpilogueWriter
from compiler.kernels.expressions import (
    Expr,
    Index,
    all_of,
    as_index,
    cast,
    clamp,
    constant,
    equal,
    like,
    minimum,
    splat,
)
from compiler.kernels.memory import Tensor
from compiler.kernels.views import View
from compiler.kernels.window import Window2D
from compiler.targets import Target

_OUTPUTS, _POINTS = 4, 6
_PRODUCTS = _POINTS**2
# 24 G for the points 0, 1, -1, 2, -2 and infinity. The last row leaves a factor of 4 to the output
# transform, because it would overflow int16.
_G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]], np.float64)
WEIGHT_TRANSFORM = np.kron(_G, _G)
_INVERSE_OF_9, _BITS_OF_64 = pow(9, -1, 2**32), 6
_MAX_SUM = 2 ** (31 - _BITS_OF_64) - 1

_CACHE_LINE = 64
_MAX_GROUP_TILES = 12
_MIN_CHANNELS = 8
# Costs are counted in simple vector instructions. These two are for one vector of one tile.
_INPUT_COST, _OUTPUT_COST = 330, 220
_WEIGHT_BYTES_PER_COST = 2
# A small gain is not worth weights that take eight times the memory.
_MIN_GAIN = 0.85


@dataclass(frozen=True)
class IntegerWinogradPlan:
    """The block sizes of one convolution. A group is ``tiles`` by ``vectors`` accumulators."""

    dot: Dot
    lanes: int
    vectors: int
    tiles: int
    groups: int
    streams_weights: bool

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors


def plan_integer_winograd(
    target: Target, direct: Dot, channels: int, output: Shape, window: Window2D
) -> IntegerWinogradPlan | None:
    """Return a plan if this kernel applies, and is faster than the direct one with ``direct``.

    ``output`` is ``(batch, height, width, filters)``.
    """
    is_plain = all((axis.kernel_size, axis.stride, axis.dilation) == (3, 1, 1) for axis in window)
    if not is_plain or channels < _MIN_CHANNELS:
        return None
    dot, lanes = int16_dot(target).for_channels(channels), target.vector_bytes // 4
    batch, filters = max(estimate(output[0]), 1), output[3]
    height, width = map(expected_width, output[1:3])
    count = batch * ceil_div(height, _OUTPUTS) * ceil_div(width, _OUTPUTS)

    def count_groups(tiles: int) -> float:
        # With a dynamic tile count, half of the last group is unused on average.
        return float(ceil_div(count, tiles) if is_static(*output) else count / tiles + 0.5)

    tiles, vectors = choose_tile(target, dot, filters, _MAX_GROUP_TILES, count_groups)
    filter_vectors = ceil_div(filters, lanes)
    steps = _PRODUCTS * ceil_div(channels, dot.depth) * round_up(filter_vectors, vectors)
    weight_bytes = 2 * _PRODUCTS * channels * filters
    costs = steps * dot.cost * tiles * count_groups(tiles), weight_bytes / _WEIGHT_BYTES_PER_COST
    transforms = ceil_div(channels, 2 * lanes) * _INPUT_COST + filter_vectors * _OUTPUT_COST
    direct_steps = batch * height * width * 9 * ceil_div(channels, direct.depth) * filter_vectors
    if max(costs) + 0.2 * min(costs) + count * transforms > _MIN_GAIN * direct_steps * direct.cost:
        return None
    # Weights that leave L2 are read once for each block, so then the blocks are large.
    streams = weight_bytes > target.l2_bytes // 2
    group_bytes = _PRODUCTS * tiles * (2 * channels + 4 * lanes * vectors)
    groups = max(target.l2_bytes * 3 // 4 // group_bytes, 2) if streams else 1
    groups = min(groups, ceil_div(count, tiles))
    return IntegerWinogradPlan(dot, lanes, vectors, tiles, groups, streams)


def is_exact(weights: NDArray[np.int8]) -> bool:
    """Return whether no input can give a sum that is too large. Filters are the first axis."""
    flat = weights.reshape(len(weights), -1)
    positive = np.maximum(flat, 0).sum(1, np.int64)
    return bool(255 * np.maximum(positive, positive - flat.sum(1, np.int64)).max() <= _MAX_SUM)


def integer_winograd(
    target: Target,
    plan: IntegerWinogradPlan,
    source: View,
    zero: View,
    weights: View,
    window: Window2D,
    epilogue: Epilogue,
) -> Kernel:
    """Build the kernel.

    Source and output are ``(batch, height, width, channels)``, and ``zero`` holds the source's zero
    point. The weights are ``(panels, products, blocks)``, packed and then transformed.
    """
    kernel = KernelBuilder("integer_winograd", target)
    _IntegerWinograd(kernel, plan, source, zero, weights, window, epilogue).write()
    return kernel.finish()


class _IntegerWinograd:
    """Writes the loops. Outermost first: block, panel, product, group, channel."""

    def __init__(
        self,
        kernel: KernelBuilder,
        plan: IntegerWinogradPlan,
        source: View,
        zero: View,
        weights: View,
        window: Window2D,
        epilogue: Epilogue,
    ) -> None:
        self.kernel, self.plan = kernel, plan
        self.source, self.zero, self.weights = map(kernel.bind, (source, zero, weights))
        self.writer = EpilogueWriter(kernel, epilogue)
        self.paddings = [kernel.size(axis.padding) for axis in window]
        self.channels: int = source.shape[-1]
        self.input_lanes = min(2 * plan.lanes, 1 << self.channels.bit_length() - 1)
        self.work = epilogue.output.size * self.channels // plan.lanes
        batch, *sides, self.filters = self.writer.output.shape
        self.grid = [batch, *(ceil_div(side, _OUTPUTS) for side in sides)]

    def write(self) -> None:
        kernel, plan = self.kernel, self.plan
        tiles = kernel.let(product_of(self.grid))
        groups = kernel.let(ceil_div(tiles, plan.tiles))
        blocks = kernel.let(ceil_div(groups, plan.groups))
        counts = [blocks, ceil_div(self.filters, plan.panel)]
        with kernel.share(product_of(counts), self.work) as (first_task, tasks):
            # The channels of padding and a group's unused tiles are never written. The first meet
            # weights of 0, and the sums of the second are never read.
            self.inputs = self._planes("int16", round_up(self.channels, 2 * plan.lanes))
            self.sums = self._planes("int32", plan.panel)
            self.results = kernel.scratch("int32", _OUTPUTS * plan.panel)
            with kernel.loop(tasks, first_task) as task:
                block, panel = kernel.unravel(task, counts)
                start, stop = (kernel.let(at * groups // blocks) for at in (block, block + 1))
                first = kernel.let(start * plan.tiles)
                slots = kernel.let(minimum(stop * plan.tiles, tiles) - first)
                # A thread's tasks are consecutive, so a block is transformed once for all panels.
                with (
                    kernel.when(equal(minimum(panel, task - first_task), 0)),
                    kernel.loop(slots) as slot,
                ):
                    self._transform_inputs(first + slot, slot)
                with nested(kernel, [_PRODUCTS, stop - start]) as (product, group):
                    self._multiply(panel, product, group)
                with kernel.loop(slots) as slot:
                    self._transform_sums(first + slot, slot, panel)

    def _planes(self, dtype: str, channels: int) -> Tensor:
        """Allocate a block's values, indexed by a product's row and column, tile and channel."""
        line = _CACHE_LINE // int(np.dtype(dtype).itemsize)
        # With an odd number of cache lines between them, tiles and planes use different sets.
        pitch = channels + line * (channels % (8 * line) == 0)
        plane = (ceil_div(self.plan.groups * self.plan.tiles * pitch, line) | 1) * line
        memory = self.kernel.scratch(dtype, _PRODUCTS * plane)
        return Tensor(memory, 0, (), (_POINTS * plane, plane, pitch, 1))

    def _locate(self, tile: Index) -> tuple[Index, Index, Index]:
        """Return the image, row and column of a tile's first output."""
        image, row, column = self.kernel.unravel(self.kernel.let(tile), self.grid)
        return image, self.kernel.let(row * _OUTPUTS), self.kernel.let(column * _OUTPUTS)

    def _transform_inputs(self, tile: Index, slot: Index) -> None:
        kernel, lanes = self.kernel, self.input_lanes
        height, width = self.source.shape[1:3]
        image, top, left = self._locate(tile)
        zero = kernel.let(splat(cast(self.zero.load([0]), "int16"), lanes))
        # Padding is read from the nearest pixel and masked to zero, so borders need no branch.
        reads = []
        for at in range(_POINTS):
            x = kernel.let(left - self.paddings[1] + at)
            inside = all_of(x >= 0, x < width)
            bit = cast(as_index(int(inside)) if isinstance(inside, bool) else inside, "int16")
            reads.append((kernel.let(clamp(x, 0, width - 1)), kernel.let(splat(-bit, lanes))))
        vectors = ceil_div(self.channels, lanes)

        def along_row(row: Index, y: Index | None) -> None:
            with kernel.loop(vectors) as vector:
                # The last vector overlaps the one before it, so that it has the full width too.
                channel = kernel.let(minimum(vector * lanes, self.channels - lanes))
                values = [constant(0, "int16", lanes)] * _POINTS
                if y is not None:
                    loaded = (self.source.load([image, y, x, channel], lanes) for x, _ in reads)
                    masked = [(cast(v, "int16") - zero) & r[1] for v, r in zip(loaded, reads)]
                    values = _transformed_inputs(kernel, masked)
                for column, value in enumerate(values):
                    self.inputs.store([row, column, slot, channel], value)

        with kernel.loop(_POINTS) as row:
            y = kernel.let(top - self.paddings[0] + row)
            kernel.branch(
                all_of(y >= 0, y < height, width > 0),
                lambda: along_row(row, y),
                lambda: along_row(row, None),
            )
        with nested(kernel, [_POINTS, vectors]) as (column, vector):
            places = [[row, column, slot, vector * lanes] for row in range(_POINTS)]
            values = _transformed_inputs(kernel, [self.inputs.load(at, lanes) for at in places])
            for place, value in zip(places, values, strict=True):
                self.inputs.store(place, value)

    def _multiply(self, panel: Index, product: Index, group: Index) -> None:
        """Accumulate one product of one group of tiles over all input channels."""
        kernel, plan, dot = self.kernel, self.plan, self.plan.dot
        tile = zeroed_tile(kernel, "int32", plan.tiles, plan.vectors, plan.lanes)
        first_input = kernel.let(self.inputs.offset_of([0, product, group * plan.tiles, 0]))
        first_weight = kernel.let(self.weights.offset_of([panel, product, 0]))
        blocks, size = ceil_div(self.channels, dot.block_channels), dot.block_channels * plan.panel
        with kernel.loop(blocks) as block:
            if plan.streams_weights:
                # The next product's weights are prefetched evenly over the groups of this block.
                share = ceil_div(size, plan.groups)
                ahead = first_weight + max(blocks * size, 4096) + (group * blocks + block) * share
                for at in range(0, share, _CACHE_LINE // 2):
                    self.weights.memory.prefetch(ahead + at)
            first = kernel.let(first_input + block * dot.block_channels)
            inputs = Tensor(self.inputs.memory, first, (), self.inputs.strides[2:])
            start = kernel.let(first_weight + block * size)
            multiply_block(kernel, dot, tile, inputs, self.weights.memory, start)
        for number, accumulators in enumerate(tile):
            for vector, acc in enumerate(accumulators):
                slot = group * plan.tiles + number
                self.sums.store([0, product, slot, vector * plan.lanes], acc.get())

    def _transform_sums(self, tile: Index, slot: Index, panel: Index) -> None:
        kernel, plan, lanes = self.kernel, self.plan, self.plan.lanes
        height, width = self.writer.output.shape[1:3]
        image, top, left = self._locate(tile)
        first, count = kernel.block_of(panel, plan.panel, self.filters)
        with nested(kernel, [_POINTS, plan.vectors]) as (column, vector):
            places = [[row, column, slot, vector * lanes] for row in range(_POINTS)]
            values = _transformed_sums(kernel, [self.sums.load(at, lanes) for at in places])
            for place, value in zip(places, values, strict=False):
                self.sums.store(place, value)

        rows, columns = (
            _OUTPUTS if is_static(size) and size % _OUTPUTS == 0 else minimum(size - at, _OUTPUTS)
            for size, at in ((height, top), (width, left))
        )
        with kernel.loop(rows) as row:
            with kernel.loop(plan.vectors) as vector:
                at = vector * lanes
                values = [self.sums.load([row, n, slot, at], lanes) for n in range(_POINTS)]
                for column, value in enumerate(_transformed_sums(kernel, values)):
                    ninth = kernel.wrapping(operator.mul)(value, like(_INVERSE_OF_9, value))
                    self.results.store(column * plan.panel + at, ninth >> like(_BITS_OF_64, value))

            def write(at: Index, lanes: int) -> None:
                self.writer.write_row(
                    [image, top + row, left, first + at],
                    columns,
                    lanes,
                    lambda x, lane, count: self.results.load(x * plan.panel + at + lane, count),
                )

            kernel.for_vectors(count, self.filters, plan.panel, write)


def _transformed_inputs(kernel: KernelBuilder, values: Sequence[Expr]) -> list[Expr]:
    """Apply B^T. It grows values at most tenfold, so two passes over bytes fit int16."""
    d = [kernel.let(value) for value in values]
    two, four = like(2, d[0]), like(4, d[0])
    even, odd = kernel.let(d[4] - d[2] * four), kernel.let(d[3] - d[1] * four)
    outer, inner = kernel.let(d[4] - d[2]), kernel.let((d[3] - d[1]) * two)
    first, last = (d[0] - d[2]) * four + outer, d[5] - d[3] - inner * two
    return [first, even + odd, even - odd, outer + inner, outer - inner, last]


def _transformed_sums(kernel: KernelBuilder, values: Sequence[Expr]) -> list[Expr]:
    """Apply A^T, modulo 2 ** 32."""
    m = [kernel.let(value) for value in values]

    def add(a: Expr, b: Expr, shift: int = 0) -> Expr:
        return kernel.let(kernel.wrapping(operator.add)(a, b << like(shift, b) if shift else b))

    near_sum, far_sum = add(m[1], m[2]), add(m[3], m[4])
    near, far = (kernel.let(kernel.wrapping(operator.sub)(*m[at : at + 2])) for at in (1, 3))
    return [
        add(add(near_sum, far_sum), m[0]),
        add(near, far, 1),
        add(near_sum, far_sum, 2),
        add(add(near, far, 3), m[5], 2),
    ]
