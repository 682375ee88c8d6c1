"""The kernel for Winograd convolution. `winograd_plan` chooses its tile size.

A *tile* is a small rectangle of outputs. The kernel transforms each tile's inputs, multiplies them
by the transformed weights, and transforms the sums back, all while they are in the cache. Each
point of the transformed tile, called a *product*, is a matrix product over the channels.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from compiler.graph.dims import ceil_div, round_up
from compiler.kernels.builder import Kernel, KernelBuilder, nested, product_of
from compiler.kernels.cpu.microkernel import (
    multiply_add,
    unroll_factor,
    zeroed_tile,
)
from compiler.kernels.cpu.winograd_plan import WinogradPlan
from compiler.kernels.cpu.winograd_transforms import (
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
from compiler.targets import Target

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
