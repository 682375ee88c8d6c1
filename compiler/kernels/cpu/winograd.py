"""Dense convolution by Winograd's algorithms: transform, multiply and transform back, in cache."""

from __future__ import annotations

from compiler.dims import ceil_div, round_up
from compiler.kernels.builder import Kernel, KernelBuilder, count_all
from compiler.kernels.cpu.winograd_plan import WinogradPlan
from compiler.kernels.cpu.winograd_transforms import collect, spread
from compiler.kernels.epilogue import Epilogue, Writer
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
from compiler.targets import Target
from compiler.views import View

NAME = "winograd_convolution"

# In floats.
_CACHE_LINE = 16
_CHANNELS_AT_ONCE = 64


def winograd_convolution(
    target: Target, plan: WinogradPlan, source: View, weights: View, epilogue: Epilogue
) -> Kernel:
    """Source and output are ``(batch, height, width, channels)``; weights are packed."""
    kernel = KernelBuilder(NAME, target)
    _Winograd(kernel, plan, source, weights, epilogue).write()
    return kernel.finish()


class _Winograd:
    """Loops, outermost first: block, panel, product, group, channel.

    A block's transformed inputs and one panel's sums stay in the second-level cache, while the
    weights stream through once, from front to back.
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
        self.writer = Writer(kernel, epilogue)
        self.rows, self.columns = (axis.algorithm for axis in plan.axes)
        self.paddings = [kernel.size(axis.slide.padding) for axis in plan.axes]
        self.channels: int = source.shape[-1]
        self.work = epilogue.output.size * self.channels // plan.lanes
        batch, *sides, self.filters = self.writer.output.shape
        self.grid = [batch, *(axis.count_tiles(side) for axis, side in zip(plan.axes, sides))]

        block_tiles = plan.groups * plan.tiles
        self.input_pitch = _odd_lines(self.channels)
        self.input_plane = _odd_lines(block_tiles * self.input_pitch)
        self.sum_plane = _odd_lines(block_tiles * plan.panel)

    def write(self) -> None:
        kernel, plan = self.kernel, self.plan
        tiles = kernel.let(count_all(self.grid))
        groups = kernel.let(ceil_div(tiles, plan.tiles))
        blocks = kernel.let(ceil_div(groups, plan.groups))
        counts = [blocks, ceil_div(self.filters, plan.panel)]
        with kernel.share(count_all(counts), self.work) as (first_task, tasks):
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
                    # Spare slots repeat the last tile: stale numbers could be slow subnormals.
                    self._transform_inputs(minimum(first_tile + slot, tiles - 1), slot)
                with kernel.loop(plan.products) as product, kernel.loop(stop - start) as group:
                    self._multiply(panel, product, group)
                with kernel.loop(minimum(stop * plan.tiles, tiles) - first_tile) as slot:
                    self._transform_sums(first_tile + slot, slot, panel)

    def _allocate(self) -> None:
        kernel, plan = self.kernel, self.plan
        self.inputs = kernel.scratch("float32", plan.products * self.input_plane)
        self.sums = kernel.scratch("float32", plan.products * self.sum_plane)
        halves = max(self.rows.inputs, self.rows.outputs) * self.columns.products
        self.halfway = kernel.scratch("float32", halves * max(_CHANNELS_AT_ONCE, plan.panel))
        self.results = kernel.scratch("float32", self.columns.outputs * plan.panel)

    def _locate(self, tile: Index) -> tuple[Index, Index, Index]:
        """The image, row and column of a tile's first output."""
        image, *places = self.kernel.unravel(self.kernel.let(tile), self.grid)
        corner = []
        for axis, place in zip(self.plan.axes, places, strict=True):
            apart = axis.slide.dilation
            run, phase = (place, 0) if apart == 1 else (place // apart, place % apart)
            corner.append(self.kernel.let(run * (axis.outputs * apart) + phase))
        return image, corner[0], corner[1]

    def _transform_inputs(self, tile: Index, slot: Index) -> None:
        kernel, lanes = self.kernel, self.plan.lanes
        down, across = (axis.slide for axis in self.plan.axes)
        height, width = self.source.shape[1:3]
        image, top, left = self._locate(tile)
        # The padding is read from the nearest pixel and masked, so borders need no code.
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
                for column, value in enumerate(spread(kernel, self.columns.of_inputs, values)):
                    self.halfway.store(row * line + column * at_once + vector * lanes, value)

        def clear_row(row: Index) -> None:
            with kernel.loop(line // lanes) as vector:
                self.halfway.store(row * line + vector * lanes, constant(0, "float32", lanes))

        with kernel.loop(ceil_div(self.channels, at_once)) as part:
            # The last part steps back over its neighbour, so that it too is whole.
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
                for row, value in enumerate(spread(kernel, self.rows.of_inputs, values)):
                    self.inputs.store(place + row * self.columns.products * self.input_plane, value)

    def _mask(self, condition: Expr | bool) -> Expr:
        bit = as_index(int(condition)) if isinstance(condition, bool) else condition
        return self.kernel.let(splat(0 - cast(bit, "int32"), self.plan.lanes))

    def _multiply(self, panel: Index, product: Index, group: Index) -> None:
        """One group's sums over all channels: each input is broadcast against a row of weights."""
        kernel, plan = self.kernel, self.plan
        lanes = plan.lanes
        zero = constant(0, "float32", lanes)
        totals = [[kernel.register(zero) for _ in range(plan.vectors)] for _ in range(plan.tiles)]
        inputs = kernel.let(product * self.input_plane + group * (plan.tiles * self.input_pitch))
        weights = kernel.let(self.weights.offset_of([panel, product, 0, 0]))
        unroll = next(count for count in (4, 3, 2, 1) if self.channels % count == 0)
        with kernel.loop(self.channels // unroll) as turn:
            self._prefetch(weights, group * self.channels + turn * unroll, unroll)
            first_input = kernel.let(inputs + turn * unroll)
            first_weight = kernel.let(weights + turn * (unroll * plan.panel))
            for channel in range(unroll):
                row = [
                    kernel.let(self.weights.memory.load(first_weight + at, lanes))
                    for at in range(channel * plan.panel, (channel + 1) * plan.panel, lanes)
                ]
                for tile, registers in enumerate(totals):
                    value = self.inputs.load(first_input + (tile * self.input_pitch + channel))
                    value = kernel.let(splat(value, lanes))
                    for register, weight in zip(registers, row, strict=True):
                        register.set(value * weight + register.get())
        sums = kernel.let(product * self.sum_plane + group * (plan.tiles * plan.panel))
        for tile, registers in enumerate(totals):
            for vector, register in enumerate(registers):
                self.sums.store(sums + (tile * plan.panel + vector * lanes), register.get())

    def _prefetch(self, weights: Index, steps_done: Index, unroll: int) -> None:
        """Fetches the next product's weights at an even pace over the groups of this block."""
        plan = self.plan
        per_step = ceil_div(plan.panel, plan.groups)
        following = weights + max(self.channels * plan.panel, 2048)
        for ahead in range(0, per_step * unroll, _CACHE_LINE):
            self.weights.memory.prefetch(following + steps_done * per_step + ahead)

    def _transform_sums(self, tile: Index, slot: Index, panel: Index) -> None:
        kernel, plan = self.kernel, self.plan
        lanes, line = plan.lanes, self.columns.products * plan.panel
        down, across = (axis.slide.dilation for axis in plan.axes)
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
            for row, value in enumerate(collect(kernel, self.rows.of_products, values)):
                self.halfway.store(row * line + column * plan.panel + vector * lanes, value)

        columns = kernel.let(minimum(ceil_div(width - left, across), self.columns.outputs))
        with kernel.loop(minimum(ceil_div(height - top, down), self.rows.outputs)) as row:
            with kernel.loop(plan.vectors) as vector:
                values = [
                    kernel.let(self.halfway.load(row * line + at + vector * lanes, lanes))
                    for at in range(0, line, plan.panel)
                ]
                for column, value in enumerate(collect(kernel, self.columns.of_products, values)):
                    self.results.store(column * plan.panel + vector * lanes, value)

            def write(at: Index, width: int) -> None:
                with kernel.loop(columns) as column:
                    index = [image, top + row * down, left + column * across, first + at]
                    total = self.results.load(column * plan.panel + at, width)
                    self.writer.write(index, total, width)

            kernel.for_vectors(count, self.filters, plan.panel, write)


def _odd_lines(floats: int) -> int:
    """Rows an odd number of cache lines apart never crowd one set of the cache."""
    return int(round_up(floats, _CACHE_LINE) // _CACHE_LINE | 1) * _CACHE_LINE
