"""Winograd convolution: choosing a tile size by cost, and the kernel.

A *tile* is a small rectangle of outputs. The kernel transforms each tile's inputs, multiplies them
by the transformed weights, and transforms the sums back, all while they are in the cache. Each
point of the transformed tile, called a *product*, is a matrix product over the channels.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from compiler.graph.dims import Dim, ceil_div, estimate, is_static, round_up
from compiler.kernels.builder import Kernel, KernelBuilder, product_of
from compiler.kernels.cpu.input_packing import expected_width
from compiler.kernels.cpu.winograd_transforms import (
    MAX_POINTS,
    Algorithm,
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
    minimum,
    reinterpret,
    splat,
)
from compiler.kernels.views import View
from compiler.kernels.window import Window2D, WindowAxis, window_area
from compiler.targets import Target

# The rounding error allowed, as a multiple of direct convolution's. F(4x4, 3x3) has 4.8.
_MAX_ERROR_GROWTH = 7.2
_MAX_OUTPUTS = 6
_MAX_STRIDE = 2
# Transformed weights may be this many times larger than the originals, or up to this many bytes.
_MAX_GROWTH, _SMALL_BYTES = 4, 4 << 20

# Costs are counted in vector multiply-adds.
_INPUT_COST, _OUTPUT_COST = 3.5, 3.0
_WEIGHT_BYTES_PER_COST = {16: 3.0, 32: 3.0, 64: 5.0}
# This is under 1, because a small gain is not worth larger weights and rounding errors.
_DIRECT_COST = 0.92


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


def winograd_plans(
    target: Target, source: View, output: View, window: Window2D
) -> list[WinogradPlan]:
    """Return a plan for each usable tile shape, if any.

    Both views are ``(batch, height, width, channels)``.
    """
    lanes = target.vector_bytes // source.itemsize
    dense = source.strides[-1] == 1 and source.dtype == "float32"
    if not dense or min(source.shape[-1], output.shape[-1]) < lanes:
        return []
    bytes_per_product = source.shape[-1] * output.shape[-1] * source.itemsize
    limit = max(_MAX_GROWTH * window_area(window), _SMALL_BYTES // bytes_per_product)
    return [
        _plan(target, source.shape[-1], output, (rows, columns))
        for rows, columns in itertools.product(*map(_tilings, window))
        if rows.outputs * columns.outputs > 1
        and rows.algorithm.products * columns.algorithm.products <= limit
        and rows.algorithm.error_growth * columns.algorithm.error_growth <= _MAX_ERROR_GROWTH
    ]


def direct_cost(target: Target, source: View, output: View, window: Window2D) -> float:
    """Return the estimated cost of direct convolution, to compare with a plan's."""
    batch, height, width, filters = output.shape
    pixels = max(estimate(batch), 1) * expected_width(height) * expected_width(width)
    vectors = ceil_div(filters * source.itemsize, target.vector_bytes)
    weights = window_area(window) * source.shape[-1] * vectors
    return _cost_with_weight_traffic(target, weights * pixels * _DIRECT_COST, weights, 1)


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
        step = max(tiles * vectors, tiles + vectors, 9) + 0.16 * tiles + 0.5 * vectors + 0.4
        return float(groups * ceil_div(filter_vectors, vectors) * step)

    free = target.vector_registers - (1 if target.has_fma else 2)
    shapes = itertools.product(range(1, 15), range(1, 5))
    tiles, vectors = min(((t, v) for t, v in shapes if (t + 1) * v <= free), key=step_cost)

    weights = products * channels * ceil_div(filter_vectors, vectors) * vectors
    group_bytes = products * tiles * (channels + lanes * vectors) * output.itemsize
    stays_cached = weights * target.vector_bytes <= target.l2_bytes // 2
    groups = (
        1 if stays_cached else max(target.l2_bytes * 3 // 4 // group_bytes, ceil_div(14, tiles))
    )
    groups = min(groups, ceil_div(count, tiles))

    inputs = (rows.inputs + rows.products) * columns.products * ceil_div(channels, lanes)
    outputs = (rows.products + rows.outputs) * columns.products * filter_vectors
    work = products * channels * step_cost((tiles, vectors))
    cost = _cost_with_weight_traffic(target, work, weights, ceil_div(count, tiles * groups))
    cost += count * (inputs * _INPUT_COST + outputs * _OUTPUT_COST)
    return WinogradPlan(axes, lanes, vectors, tiles, groups, cost)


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
    ``(panels, products, channels, panel)``.
    """
    kernel = KernelBuilder(WINOGRAD_KERNEL, target)
    _Winograd(kernel, plan, source, weights, epilogue).write()
    return kernel.finish()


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
        blocks = kernel.let(ceil_div(groups, plan.groups))
        counts = [blocks, ceil_div(self.filters, plan.panel)]
        with kernel.share(product_of(counts), self.work) as (first_task, tasks):
            self._allocate()
            with kernel.loop(tasks, first_task) as task:
                block, panel = kernel.unravel(task, counts)
                start, stop = (kernel.let(at * groups // blocks) for at in (block, block + 1))
                first_tile = kernel.let(start * plan.tiles)
                # A thread's tasks are consecutive, so a block is transformed once for all panels.
                with (
                    kernel.when(equal(minimum(panel, task - first_task), 0)),
                    kernel.loop((stop - start) * plan.tiles) as slot,
                ):
                    # Unused slots repeat the last tile, as stale data could be slow subnormals.
                    self._transform_inputs(minimum(first_tile + slot, tiles - 1), slot)
                with kernel.loop(plan.products) as product, kernel.loop(stop - start) as group:
                    self._multiply(panel, product, group)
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

    def _multiply(self, panel: Index, product: Index, group: Index) -> None:
        """Accumulate one product of one group of tiles over all input channels."""
        kernel, plan = self.kernel, self.plan
        lanes = plan.lanes
        zero = constant(0, "float32", lanes)
        accumulators = [
            [kernel.register(zero) for _ in range(plan.vectors)] for _ in range(plan.tiles)
        ]
        inputs = kernel.let(product * self.input_plane + group * (plan.tiles * self.input_pitch))
        weights = kernel.let(self.weights.offset_of([panel, product, 0, 0]))
        unroll = next(count for count in (4, 3, 2, 1) if self.channels % count == 0)
        with kernel.loop(self.channels // unroll) as iteration:
            self._prefetch(weights, group * self.channels + iteration * unroll, unroll)
            first_input = kernel.let(inputs + iteration * unroll)
            first_weight = kernel.let(weights + iteration * (unroll * plan.panel))
            for channel in range(unroll):
                row = [
                    kernel.let(self.weights.memory.load(first_weight + at, lanes))
                    for at in range(channel * plan.panel, (channel + 1) * plan.panel, lanes)
                ]
                for tile, registers in enumerate(accumulators):
                    value = self.inputs.load(first_input + (tile * self.input_pitch + channel))
                    value = kernel.let(splat(value, lanes))
                    for register, weight in zip(registers, row, strict=True):
                        register.set(value * weight + register.get())
        sums = kernel.let(product * self.sum_plane + group * (plan.tiles * plan.panel))
        for tile, registers in enumerate(accumulators):
            for vector, register in enumerate(registers):
                self.sums.store(sums + (tile * plan.panel + vector * lanes), register.get())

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
