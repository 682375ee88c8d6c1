"""Convolution of uint8 images with int8 weights, summed exactly in int32."""

from __future__ import annotations

from dataclasses import replace

from compiler.dims import ceil_div, is_static
from compiler.kernels.builder import Kernel, KernelBuilder, count_all
from compiler.kernels.cpu.integer_plan import CACHE_LINE, IntegerPlan
from compiler.kernels.cpu.staging import Patch, stage_pixels
from compiler.kernels.epilogue import Epilogue, Writer
from compiler.kernels.expressions import Index, cast, constant, equal, minimum
from compiler.kernels.memory import Register, Tensor
from compiler.targets import Target
from compiler.views import View


def integer_convolution(
    target: Target,
    plan: IntegerPlan,
    source: View,
    zero: View,
    packed: tuple[View, View],
    epilogue: Epilogue,
) -> Kernel:
    """Images are ``(*batch, height, width, channels)``, and the one byte ``zero`` pads them."""
    kernel = KernelBuilder("integer_convolution", target)
    _IntegerConvolution(kernel, plan, source, zero, packed, epilogue).write()
    return kernel.finish()


class _IntegerConvolution:
    """Loops, outermost first: band, panel, tile, taps, channels.

    Bytes are small enough for a band and a panel's weights to share the second-level cache.
    """

    def __init__(
        self,
        kernel: KernelBuilder,
        plan: IntegerPlan,
        source: View,
        zero: View,
        packed: tuple[View, View],
        epilogue: Epilogue,
    ) -> None:
        self.kernel, self.plan, self.dot = kernel, plan, plan.dot
        self.source, self.zero = kernel.bind(source), kernel.bind(zero)
        self.weights, self.starts = map(kernel.bind, packed)
        self.writer = Writer(kernel, epilogue)
        self.rows, self.columns = plan.band
        self.panel_bytes = packed[0].shape[-1]
        self.step_bytes = plan.panel * plan.dot.depth
        self.band_tiles = self.columns.outputs // plan.pixels
        width = epilogue.output.shape[-2]
        self.has_whole_tiles = not plan.staged or (is_static(width) and width % plan.pixels == 0)
        self.work = epilogue.output.size * (self.panel_bytes // self.step_bytes + 8) // plan.lanes

    def write(self) -> None:
        kernel, plan = self.kernel, self.plan
        *batch, height, width, filters = self.writer.output.shape
        bands = [*batch, ceil_div(height, self.rows.outputs), ceil_div(width, self.columns.outputs)]
        counts = [*bands, ceil_div(filters, plan.panel)]
        with kernel.share(count_all(counts), self.work) as (first_task, tasks):
            self.sums = kernel.scratch("int32", plan.pixels * plan.panel)
            staged = self.rows.extent * self.columns.extent * plan.pitch
            self.band = kernel.scratch(self.dot.input_type, staged if plan.staged else 1)
            with kernel.loop(tasks, first_task) as task:
                *image, band_row, band_column, panel = kernel.unravel(task, counts)
                patch = Patch(
                    image,
                    *kernel.even_block_of(band_row, self.rows.outputs, height),
                    *kernel.even_block_of(band_column, self.columns.outputs, width, plan.pixels),
                )
                # A row's last tile is computed whole, and only its real pixels are written.
                tiles = kernel.let(ceil_div(patch.width, plan.pixels))
                # A thread's tasks are consecutive, so a band is staged once for all panels.
                with kernel.when(plan.staged and equal(minimum(panel, task - first_task), 0)):
                    self._stage(replace(patch, width=tiles * plan.pixels))
                with kernel.loop(patch.height) as row, kernel.loop(tiles) as tile:
                    column = kernel.let(tile * plan.pixels)
                    if not plan.staged:
                        column = kernel.let(minimum(column, patch.width - plan.pixels))
                    window = self._window(patch, row, column)
                    self._sum_tile([*image, panel], window, row * self.band_tiles + tile)
                    self._finish(patch, panel, row, column)

    def _window(self, patch: Patch, row: Index, column: Index) -> Tensor:
        """A tile's inputs, indexed by pixel, tap row and tap column."""
        if not self.plan.staged:
            start = self.source.offset_of([*patch.batch, patch.top + row, patch.left + column, 0])
            steps = (self.source.strides[-2], 0, 0)
            return Tensor(self.source.memory, self.kernel.let(start), (), steps)
        rows, columns, pitch = self.rows, self.columns, self.plan.pitch
        pixel = row * (rows.output_step * columns.extent) + column * columns.output_step
        steps = (
            columns.output_step * pitch,
            rows.tap_step * columns.extent * pitch,
            columns.tap_step * pitch,
        )
        return Tensor(self.band, self.kernel.let(pixel * pitch), (), steps)

    def _stage(self, patch: Patch) -> None:
        """Channels that only fill a dot's depth get any number: their weights are 0."""
        kernel, plan = self.kernel, self.plan
        channels = self.source.shape[-1]
        lanes = kernel.target.vector_bytes
        if self.source.strides[-1] != 1 or channels < 4:
            lanes = 1

        def copy_pixel(pixel: Index, index: list[Index] | None) -> None:
            def put(at: Index, count: int) -> None:
                if index is None:
                    values = self.zero.load([0], count)
                else:
                    values = self.source.load([*index, at], count)
                self.band.store(pixel * plan.pitch + at, self.dot.as_input(values))

            kernel.for_vectors(channels, channels, lanes, put)
            if spare := plan.channels - channels:
                nothing = constant(0, self.dot.input_type, spare)
                self.band.store(pixel * plan.pitch + channels, nothing)

        stage_pixels(kernel, self.source, plan.band, patch, copy_pixel)

    def _sum_tile(self, panel: list[Index], window: Tensor, tile: Index) -> None:
        kernel, plan, rows, columns = self.kernel, self.plan, self.rows, self.columns
        starts = [
            kernel.let(self.starts.load([*panel, vector * plan.lanes], plan.lanes))
            for vector in range(plan.vectors)
        ]
        totals = [[kernel.register(start) for start in starts] for _ in range(plan.pixels)]
        first_weight = kernel.let(self.weights.offset_of([*panel, 0]))

        runs, steps = columns.slide.taps, plan.channels // self.dot.depth
        if columns.tap_step == 1 and plan.pitch == plan.channels:
            runs, steps = 1, runs * steps  # A row of taps lies in one piece.
        unrolled = (count * self.dot.steps for count in range(1, plan.most_unrolled + 1))
        unroll = max(count for count in unrolled if steps % count == 0)
        with (
            kernel.loop(rows.slide.taps) as tap_row,
            kernel.loop(runs) as run,
            kernel.loop(steps // unroll) as turn,
        ):
            inputs = window.offset_of([0, tap_row, run]) + turn * (unroll * self.dot.depth)
            inputs = kernel.let(inputs)
            step = kernel.let((tap_row * runs + run) * steps + turn * unroll)
            if plan.streams_weights:
                self._prefetch(first_weight, tile, step, unroll)
            for later in range(0, unroll, self.dot.steps):
                weights = first_weight + (step + later) * self.step_bytes
                self._multiply(
                    totals, replace(window, offset=inputs + later * self.dot.depth), weights
                )
        for pixel, registers in enumerate(totals):
            for vector, total in enumerate(registers):
                self.sums.store(pixel * plan.panel + vector * plan.lanes, total.get())

    def _multiply(self, totals: list[list[Register]], window: Tensor, weights: Index) -> None:
        kernel, plan, dot = self.kernel, self.plan, self.dot
        width = plan.lanes * dot.depth
        loaded = [
            kernel.let(cast(self.weights.memory.load(weights + at, width), dot.weight_type))
            for at in range(0, self.step_bytes * dot.steps, width)
        ]
        for pixel, registers in enumerate(totals):
            starts = (window.offset_of([pixel, 0, 0]) + n * dot.depth for n in range(dot.steps))
            inputs = (window.memory.load(start, dot.depth) for start in starts)
            values = [kernel.let(dot.repeat(each, plan.lanes)) for each in inputs]
            for vector, total in enumerate(registers):
                total.set(dot.add_products(total.get(), values, loaded[vector :: plan.vectors]))

    def _prefetch(self, first_weight: Index, tile: Index, step: Index, unroll: int) -> None:
        """Fetches the next panel's weights at an even pace over the tiles of this band."""
        per_step = ceil_div(self.step_bytes, self.rows.outputs * self.band_tiles)
        done = (tile * (self.panel_bytes // self.step_bytes) + step) * per_step
        for ahead in range(0, per_step * unroll, CACHE_LINE):
            self.weights.memory.prefetch(first_weight + self.panel_bytes + done + ahead)

    def _finish(self, patch: Patch, panel: Index, row: Index, column: Index) -> None:
        kernel, plan = self.kernel, self.plan
        filters = self.writer.output.shape[-1]
        first, count = kernel.block_of(panel, plan.panel, filters)

        def write(at: Index, lanes: int) -> None:
            self.writer.write_row(
                [*patch.batch, patch.top + row, patch.left + column, first + at],
                plan.pixels if self.has_whole_tiles else minimum(patch.width - column, plan.pixels),
                lanes,
                lambda pixel, lane, count: self.sums.load(pixel * plan.panel + at + lane, count),
            )

        kernel.for_vectors(count, filters, plan.panel, write)
