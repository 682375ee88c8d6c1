"""Winograd convolution: choosing a tile size by cost, and the kernel.

A *tile* is a small rectangle of outputs. The kernel transforms each tile's inputs, multiplies them
by the transformed weights, and transforms the sums back, all while they are in the cache. Each
point of the transformed tile, called a *product*, is a matrix product over the channels.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from compiler.graph.dims import Dim, ceil_div, estimate, is_static, round_up
from compiler.kernels.builder import Kernel, KernelBuilder, nested, product_of
from compiler.kernels.cpu.input_packing import expected_width
from compiler.kernels.cpu.microkernel import (
    fits_in_registers,
    multiply_add,
    unroll_factor,
    zeroed_tile,
)
from compiler.kernels.cpu.winograd_transforms import (
    MAX_POINTS,
    Algorithm,
    Matrix,
    algorithm,
    transform_inputs,
    transform_outputs,
)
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
    maximum,
    minimum,
    reinterpret,
    splat,
)
from compiler.kernels.views import View
from compiler.kernels.window import Window2D, WindowAxis, window_area
from compiler.targets import Target

# The largest `error_growth`, where F(4x4, 3x3) has 4.8. Sums over more than this many channels
# gather more error, and so are allowed less growth.
_MAX_ERROR_GROWTH, _MANY_CHANNELS = 25, 256
_MAX_OUTPUTS = 7
_MAX_STRIDE = 2
# Transformed weights may be this many times larger than the originals, or up to this many bytes.
_MAX_GROWTH, _SMALL_BYTES = 4, 4 << 20

# Costs are counted in vector multiply-adds. A transform loads and stores, and sums terms.
_MOVE_COST, _TERM_COST = 0.8, 0.6
# Direct convolution copies each vector of its input into a padded band.
_PACKING_COST = 8
# Storing a group's sums takes as long as multiplying this many channels.
_STORE_CHANNELS = 3
_WEIGHT_BYTES_PER_COST = {16: 3.0, 32: 3.0, 64: 5.0}
# Each unit of error growth must save this share of the time, so that small gains cost no accuracy.
_ERROR_PRICE = 0.005


@dataclass(frozen=True)
class TiledAxis:
    """One spatial axis, split into tiles of ``outputs`` outputs that lie a dilation apart."""

    window: WindowAxis
    outputs: int

    @property
    def algorithm(self) -> Algorithm:
        return algorithm(self.outputs, self.window.kernel_size, self.window.stride)

    def count_tiles(self, size: Dim) -> Dim:
        return ceil_div(size, self.outputs * self.window.dilation) * self.window.dilation


@dataclass(frozen=True)
class WinogradPlan:
    """The tile shape and block sizes of one convolution, with their estimated cost.

    A *group* of ``tiles`` tiles by a *panel* of ``vectors`` vectors of filters is accumulated in
    registers. A *block* of ``groups`` groups is transformed at a time, and reads the weights once.
    """

    axes: tuple[TiledAxis, TiledAxis]
    lanes: int
    vectors: int
    tiles: int
    groups: int
    cost: float

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors

    @property
    def products(self) -> int:
        return self.axes[0].algorithm.products * self.axes[1].algorithm.products

    @property
    def filter_transform(self) -> Matrix:
        """The matrix that turns a window's weights into those that the kernel reads."""
        rows, columns = (axis.algorithm for axis in self.axes)
        down, across = (way.filter_transform[: way.weights] for way in (rows, columns))
        return np.kron(down, across).astype(np.float64)


def winograd_plans(
    target: Target, source: View, output: View, window: Window2D, max_growth: float
) -> list[WinogradPlan]:
    """Return a plan for each usable tile shape, if any.

    Both views are ``(batch, height, width, channels)``. ``max_growth`` is how many times larger
    than the originals the model can afford its transformed weights to be.
    """
    lanes, channels = target.vector_bytes // source.itemsize, source.shape[-1]
    dense = source.strides[-1] == 1 and source.dtype == "float32"
    if not dense or min(channels, output.shape[-1]) < lanes:
        return []
    # Weights no larger than the layer's own tensors are few enough, whatever their growth.
    tensor_bytes = (estimate(source.size) + estimate(output.size)) * source.itemsize
    small = max(_SMALL_BYTES, tensor_bytes) // (channels * output.shape[-1] * source.itemsize)
    max_weights = max(min(_MAX_GROWTH, max_growth) * window_area(window), small)
    max_error = _MAX_ERROR_GROWTH * math.sqrt(min(_MANY_CHANNELS / channels, 1))
    return [
        _plan(target, channels, output, (rows, columns))
        for rows, columns in itertools.product(*map(_tilings, window))
        if rows.outputs * columns.outputs > 1
        and rows.algorithm.weights * columns.algorithm.weights <= max_weights
        and rows.algorithm.error_growth * columns.algorithm.error_growth <= max_error
    ]


def direct_cost(target: Target, source: View, output: View, window: Window2D) -> float:
    """Return the estimated cost of direct convolution, to compare with a plan's."""
    batch, height, width, filters = output.shape
    pixels = max(estimate(batch), 1) * expected_width(height) * expected_width(width)
    vectors = ceil_div(filters * source.itemsize, target.vector_bytes)
    weights = window_area(window) * source.shape[-1] * vectors
    inputs = pixels * window[0].stride * window[1].stride * source.shape[-1] * source.itemsize
    packing = _PACKING_COST * inputs / target.vector_bytes
    return _cost_with_weight_traffic(target, weights * pixels + packing, weights, 1)


def _tilings(window_axis: WindowAxis) -> list[TiledAxis]:
    if window_axis.stride > _MAX_STRIDE or (window_axis.stride > 1 and window_axis.dilation > 1):
        return []
    longest = ceil_div(window_axis.kernel_size, window_axis.stride)
    limit = 1 if longest == 1 else min(_MAX_OUTPUTS, MAX_POINTS + 1 - longest)
    return [TiledAxis(window_axis, outputs) for outputs in range(1, limit + 1)]


def _plan(
    target: Target, channels: int, output: View, axes: tuple[TiledAxis, TiledAxis]
) -> WinogradPlan:
    batch, height, width, filters = output.shape
    lanes = target.vector_bytes // output.itemsize
    rows, columns = (axis.algorithm for axis in axes)
    products = rows.products * columns.products
    count = max(estimate(batch), 1)
    for axis, size in zip(axes, (height, width), strict=True):
        count *= axis.count_tiles(expected_width(size))
    filter_vectors = ceil_div(filters, lanes)

    def step_cost(shape: tuple[int, int]) -> float:
        tiles, vectors = shape
        # With a dynamic tile count, half of the last group is unused on average.
        groups = ceil_div(count, tiles) if is_static(output.size) else count / tiles + 0.5
        step = max(tiles * vectors, 1.2 * (tiles + vectors), 9) + 0.16 * tiles + 0.5 * vectors + 0.4
        return float(groups * ceil_div(filter_vectors, vectors) * step)

    shapes = itertools.product(range(1, 15), range(1, 5))
    tiles, vectors = min(
        (shape for shape in shapes if fits_in_registers(target, *shape)), key=step_cost
    )

    weights = (
        rows.weights * columns.weights * channels * ceil_div(filter_vectors, vectors) * vectors
    )
    group_bytes = products * tiles * (channels + lanes * vectors) * output.itemsize
    stays_cached = weights * target.vector_bytes <= target.l2_bytes // 2
    groups = (
        1 if stays_cached else max(target.l2_bytes * 3 // 4 // group_bytes, ceil_div(14, tiles))
    )
    groups = min(groups, ceil_div(count, tiles))

    inputs = _transform_cost(columns.input_transform, rows.input_transform)
    outputs = _transform_cost(rows.output_transform, columns.output_transform)
    work = products * (channels + _STORE_CHANNELS) * step_cost((tiles, vectors))
    cost = _cost_with_weight_traffic(target, work, weights, ceil_div(count, tiles * groups))
    cost += count * (inputs * ceil_div(channels, lanes) + outputs * filter_vectors)
    cost *= 1 + _ERROR_PRICE * rows.error_growth * columns.error_growth
    return WinogradPlan(axes, lanes, vectors, tiles, groups, cost)


def _transform_cost(first: Matrix, second: Matrix) -> float:
    """Return the cost of transforming a tile of vectors along one axis, and then the other."""

    def one_line(matrix: Matrix) -> float:
        return _MOVE_COST * sum(matrix.shape) + _TERM_COST * int(np.count_nonzero(matrix.round(9)))

    return float(one_line(first) * second.shape[1] + one_line(second) * first.shape[0])


def _cost_with_weight_traffic(target: Target, work: float, vectors: int, passes: int) -> float:
    """Add the cost of reading weights from main memory, which the first pass mostly hides."""
    memory_cost = vectors * target.vector_bytes / _WEIGHT_BYTES_PER_COST[target.vector_bytes]
    return work + max(memory_cost - work / passes, 0) + 0.2 * min(memory_cost, work / passes)


WINOGRAD_KERNEL = "winograd_convolution"

_FLOATS_PER_LINE = 16
_CHANNELS_AT_ONCE = 64


def winograd_convolution(
    target: Target, plan: WinogradPlan, source: View, weights: View, epilogue: Epilogue
) -> Kernel:
    """Build the kernel.

    Source and output are ``(batch, height, width, channels)``, and the transformed weights are
    ``(panels, rows of the plan's filter transform, channels, panel)``.
    """
    kernel = KernelBuilder(WINOGRAD_KERNEL, target)
    _Winograd(kernel, plan, source, weights, epilogue).write()
    return kernel.finish()


@dataclass(frozen=True)
class _Tasks:
    """The tasks that threads share: each block with each panel.

    Blocks may differ by a group, so the threads split the groups evenly, not the tasks.
    """

    kernel: KernelBuilder
    # Both are at least 1, as they are divisors.
    groups: Index
    blocks: Index
    panels: int

    @staticmethod
    def of(kernel: KernelBuilder, groups: Index, max_groups: int, panels: int) -> _Tasks:
        groups = kernel.let(maximum(groups, 1))
        return _Tasks(kernel, groups, kernel.let(ceil_div(groups, max_groups)), panels)

    def groups_of(self, block: Index) -> tuple[Index, Index]:
        """Return a block's first group and the next block's."""
        start, stop = (
            self.kernel.quotient(at * self.groups, self.blocks) for at in (block, block + 1)
        )
        return start, stop

    def nearest(self, position: Index) -> Index:
        """Return the task that starts nearest to a position, counted in groups times panels."""
        group = self.kernel.quotient(position, self.panels)
        block = self.kernel.quotient((group + 1) * self.blocks - 1, self.groups)
        start, stop = self.groups_of(block)
        into = position - start * self.panels + (stop - start) // 2
        return self.kernel.let(block * self.panels + self.kernel.quotient(into, stop - start))


class _Winograd:
    """Writes the loops. Outermost first: block, panel, product, group, channel.

    A block's transformed inputs and one panel's sums stay in L2, while the weights stream through
    once, in order.
    """

    def __init__(
        self,
        kernel: KernelBuilder,
        plan: WinogradPlan,
        source: View,
        weights: View,
        epilogue: Epilogue,
    ) -> None:
        self.kernel, self.plan = kernel, plan
        self.source = kernel.bind(source)
        self.weights = kernel.bind(weights)
        self.writer = EpilogueWriter(kernel, epilogue)
        self.rows, self.columns = (axis.algorithm for axis in plan.axes)
        self.paddings = [kernel.size(axis.window.padding) for axis in plan.axes]
        self.channels: int = source.shape[-1]
        self.work = epilogue.output.size * self.channels // plan.lanes
        batch, *sides, self.filters = self.writer.output.shape
        self.grid = [batch, *(axis.count_tiles(side) for axis, side in zip(plan.axes, sides))]

        block_tiles = plan.groups * plan.tiles
        self.input_pitch = _round_to_odd_lines(self.channels)
        self.input_plane = _round_to_odd_lines(block_tiles * self.input_pitch)
        self.sum_plane = _round_to_odd_lines(block_tiles * plan.panel)

    def write(self) -> None:
        kernel, plan = self.kernel, self.plan
        tiles = kernel.let(product_of(self.grid))
        groups = kernel.let(ceil_div(tiles, plan.tiles))
        tasks = _Tasks.of(kernel, groups, plan.groups, ceil_div(self.filters, plan.panel))
        with kernel.share(groups * tasks.panels, self.work) as (position, length):
            self._allocate()
            first_task = tasks.nearest(position)
            with kernel.loop(tasks.nearest(position + length) - first_task, first_task) as task:
                block, panel = kernel.unravel(task, [tasks.blocks, tasks.panels])
                start, stop = tasks.groups_of(block)
                first_tile = kernel.let(start * plan.tiles)
                # A thread's tasks are consecutive, so a block is transformed once for all panels.
                with (
                    kernel.when(equal(minimum(panel, task - first_task), 0)),
                    kernel.loop((stop - start) * plan.tiles) as slot,
                ):
                    # Unused slots repeat the last tile, as stale data could be slow subnormals.
                    self._transform_inputs(minimum(first_tile + slot, tiles - 1), slot)
                counts = self.rows.products, self.columns.products, stop - start
                with nested(kernel, counts) as (row, column, group):
                    self._multiply(panel, row, column, group)
                with kernel.loop(minimum(stop * plan.tiles, tiles) - first_tile) as slot:
                    self._transform_sums(first_tile + slot, slot, panel)

    def _allocate(self) -> None:
        kernel, plan = self.kernel, self.plan
        self.inputs = kernel.scratch("float32", plan.products * self.input_plane)
        self.sums = kernel.scratch("float32", plan.products * self.sum_plane)
        halfway_rows = max(self.rows.inputs, self.rows.outputs) * self.columns.products
        self.halfway = kernel.scratch("float32", halfway_rows * max(_CHANNELS_AT_ONCE, plan.panel))
        self.results = kernel.scratch("float32", self.columns.outputs * plan.panel)

    def _locate(self, tile: Index) -> tuple[Index, Index, Index]:
        """Return the image, row and column of a tile's first output."""
        image, *places = self.kernel.unravel(self.kernel.let(tile), self.grid)
        corner = []
        for axis, place in zip(self.plan.axes, places, strict=True):
            apart = axis.window.dilation
            run, phase = (place, 0) if apart == 1 else (place // apart, place % apart)
            corner.append(self.kernel.let(run * (axis.outputs * apart) + phase))
        return image, corner[0], corner[1]

    def _transform_inputs(self, tile: Index, slot: Index) -> None:
        kernel, lanes = self.kernel, self.plan.lanes
        down, across = (axis.window for axis in self.plan.axes)
        height, width = self.source.shape[1:3]
        image, top, left = self._locate(tile)
        # Padding is read from the nearest pixel and masked to zero, so borders need no branch.
        xs = [
            kernel.let(left * across.stride - self.paddings[1] + at * across.dilation)
            for at in range(self.columns.inputs)
        ]
        reads = [
            (kernel.let(clamp(x, 0, width - 1)), self._mask(all_of(x >= 0, x < width))) for x in xs
        ]
        at_once = min(_CHANNELS_AT_ONCE, self.channels // lanes * lanes)
        line = self.columns.products * at_once

        def along_row(row: Index, y: Index, channel: Index) -> None:
            with kernel.loop(at_once // lanes) as vector:
                values = []
                for x, mask in reads:
                    value = self.source.load([image, y, x, channel + vector * lanes], lanes)
                    values.append(
                        kernel.let(reinterpret(reinterpret(value, "int32") & mask, "float32"))
                    )
                for column, value in enumerate(
                    transform_inputs(kernel, self.columns.input_transform, values)
                ):
                    self.halfway.store(row * line + column * at_once + vector * lanes, value)

        def clear_row(row: Index) -> None:
            with kernel.loop(line // lanes) as vector:
                self.halfway.store(row * line + vector * lanes, constant(0, "float32", lanes))

        with kernel.loop(ceil_div(self.channels, at_once)) as part:
            # The last part overlaps the one before it, so that it has the full width too.
            channel = kernel.let(minimum(part * at_once, self.channels - at_once))
            with kernel.loop(self.rows.inputs) as row:
                y = kernel.let(top * down.stride - self.paddings[0] + row * down.dilation)
                kernel.branch(
                    all_of(y >= 0, y < height, width > 0),
                    lambda: along_row(row, y, channel),
                    lambda: clear_row(row),
                )
            with (
                kernel.loop(self.columns.products) as column,
                kernel.loop(at_once // lanes) as vector,
            ):
                at = kernel.let(column * at_once + vector * lanes)
                values = [
                    kernel.let(self.halfway.load(at + row * line, lanes))
                    for row in range(self.rows.inputs)
                ]
                place = kernel.let(
                    column * self.input_plane + slot * self.input_pitch + channel + vector * lanes
                )
                for row, value in enumerate(
                    transform_inputs(kernel, self.rows.input_transform, values)
                ):
                    self.inputs.store(place + row * self.columns.products * self.input_plane, value)

    def _mask(self, condition: Expr | bool) -> Expr:
        bit = as_index(int(condition)) if isinstance(condition, bool) else condition
        return self.kernel.let(splat(0 - cast(bit, "int32"), self.plan.lanes))

    def _multiply(self, panel: Index, row: Index, column: Index, group: Index) -> None:
        """Accumulate one product of one group of tiles over all input channels."""
        kernel, plan, unroll = self.kernel, self.plan, unroll_factor(self.channels)
        product = kernel.let(row * self.columns.products + column)
        inputs = kernel.let(product * self.input_plane + group * (plan.tiles * self.input_pitch))
        row, column = minimum(row, self.rows.weights - 1), minimum(column, self.columns.weights - 1)
        matrix = kernel.let(row * self.columns.weights + column)
        weights = kernel.let(self.weights.offset_of([panel, matrix, 0, 0]))
        accumulators = zeroed_tile(kernel, "float32", plan.tiles, plan.vectors, plan.lanes)
        with kernel.loop(self.channels // unroll) as iteration:
            self._prefetch(weights, group * self.channels + iteration * unroll, unroll)
            first_input = kernel.let(inputs + iteration * unroll)
            first_weight = kernel.let(weights + iteration * (unroll * plan.panel))
            for channel in range(unroll):
                places = range(channel, plan.tiles * self.input_pitch, self.input_pitch)
                values = [self.inputs.load(first_input + at) for at in places]
                start = first_weight + channel * plan.panel
                multiply_add(kernel, accumulators, values, self.weights.memory, start)
        sums = kernel.let(product * self.sum_plane + group * (plan.tiles * plan.panel))
        for number, register in enumerate(itertools.chain(*accumulators)):
            self.sums.store(sums + number * plan.lanes, register.get())

    def _prefetch(self, weights: Index, steps_done: Index, unroll: int) -> None:
        """Prefetch the next product's weights, spread evenly over the groups of this block."""
        plan = self.plan
        per_step = ceil_div(plan.panel, plan.groups)
        following = weights + max(self.channels * plan.panel, 2048)
        for ahead in range(0, per_step * unroll, _FLOATS_PER_LINE):
            self.weights.memory.prefetch(following + steps_done * per_step + ahead)

    def _transform_sums(self, tile: Index, slot: Index, panel: Index) -> None:
        kernel, plan = self.kernel, self.plan
        lanes, line = plan.lanes, self.columns.products * plan.panel
        down, across = (axis.window.dilation for axis in plan.axes)
        height, width = self.writer.output.shape[1:3]
        image, top, left = self._locate(tile)
        first, count = kernel.block_of(panel, plan.panel, self.filters)

        with kernel.loop(self.columns.products) as column, kernel.loop(plan.vectors) as vector:
            place = kernel.let(column * self.sum_plane + slot * plan.panel + vector * lanes)
            step = self.columns.products * self.sum_plane
            values = [
                kernel.let(self.sums.load(place + row * step, lanes))
                for row in range(self.rows.products)
            ]
            for row, value in enumerate(
                transform_outputs(kernel, self.rows.output_transform, values)
            ):
                self.halfway.store(row * line + column * plan.panel + vector * lanes, value)

        columns = kernel.let(minimum(ceil_div(width - left, across), self.columns.outputs))
        with kernel.loop(minimum(ceil_div(height - top, down), self.rows.outputs)) as row:
            with kernel.loop(plan.vectors) as vector:
                values = [
                    kernel.let(self.halfway.load(row * line + at + vector * lanes, lanes))
                    for at in range(0, line, plan.panel)
                ]
                for column, value in enumerate(
                    transform_outputs(kernel, self.columns.output_transform, values)
                ):
                    self.results.store(column * plan.panel + vector * lanes, value)

            def write(at: Index, width: int) -> None:
                with kernel.loop(columns) as column:
                    index = [image, top + row * down, left + column * across, first + at]
                    total = self.results.load(column * plan.panel + at, width)
                    self.writer.write(index, total, width)

            kernel.for_vectors(count, self.filters, plan.panel, write)


def _round_to_odd_lines(floats: int) -> int:
    """Round a pitch up to an odd number of cache lines, so that rows use different sets."""
    return int(round_up(floats, _FLOATS_PER_LINE) // _FLOATS_PER_LINE | 1) * _FLOATS_PER_LINE
