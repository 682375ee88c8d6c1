"""Software prefetching for the direct convolution."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from compiler.graph.dims import ceil_div, is_static
from compiler.kernels.builder import KernelBuilder
from compiler.kernels.cpu.convolution_plan import ConvolutionPlan
from compiler.kernels.cpu.input_packing import Patch
from compiler.kernels.cpu.microkernel import (
    cache_line_elements,
    is_dense,
    prefetch_share,
)
from compiler.kernels.epilogue import EpilogueWriter
from compiler.kernels.expressions import (
    Index,
    minimum,
)
from compiler.kernels.memory import Tensor
from compiler.kernels.window import WindowAxis


@dataclass(frozen=True)
class TilePosition:
    """The tile being computed: its band, panel and chunk, and its place and number in the band."""

    patch: Patch
    panel: Index
    chunk: Index
    row: Index
    column: Index
    tile: Index


@dataclass(frozen=True)
class Prefetcher:
    """Prefetches what the next tiles need, a few cache lines in each innermost iteration.

    The hardware prefetcher cannot follow the tiled access pattern, and a burst of requests would
    stall the core.
    """

    kernel: KernelBuilder
    plan: ConvolutionPlan
    source: Tensor
    weights: Tensor
    writer: EpilogueWriter

    def prefetch(self, at: TilePosition, pixels: int, iteration: Index, unroll: int) -> None:
        """Emit the prefetches of one iteration of a tile's loop, which does ``unroll`` steps."""
        plan = self.plan
        rows, columns = plan.band
        if not is_static(plan.chunk):
            return
        steps = rows.window.kernel_size * columns.window.kernel_size * plan.chunk
        iterations = max(steps // unroll, 1)
        tiles = rows.outputs * columns.outputs // plan.pixels
        done = at.tile * iterations + iteration
        if plan.streams_weights:
            start = self.weights.offset_of([*at.patch.batch, at.panel, (at.chunk + 1) * steps, 0])
            # Bands differ in size by one tile, and the shorter ones must prefetch everything too.
            prefetch_share(
                self.weights, start, steps * plan.panel, done, max(tiles - 1, 1) * iterations
            )
        if plan.streams_source:
            self._next_band(at, done, tiles * iterations)
        if plan.streams_output:
            for tensor in (self.writer.output, *self.writer.operands):
                self._epilogue_lines(tensor, at, pixels, iteration, iterations)

    def prefetch_lines(self, at: TilePosition) -> None:
        """Prefetch one tile's share of the next band's new rows, if it is packed by lines."""
        (rows, columns), patch, source = self.plan.band, at.patch, self.source
        tiles = columns.outputs // self.plan.pixels
        new_rows = rows.output_step
        y = rows.source(self.kernel, patch.top + patch.height, rows.window.span(1) - new_rows)
        x = columns.source(self.kernel, patch.left, 0)
        length = columns.extent * source.strides[-2]
        for channel, row in itertools.product(range(self.plan.planes), range(new_rows)):
            start = source.offset_of([*patch.batch, y + at.row * new_rows + row, x, channel])
            prefetch_share(source, start, length, at.tile - at.row * tiles, tiles)

    def _next_band(self, at: TilePosition, done: Index, iterations: int) -> None:
        """Prefetch the next band of a pointwise convolution, which follows this one in memory."""
        plan, patch, source = self.plan, at.patch, self.source
        channels, filters = source.shape[-1], self.writer.output.shape[-1]
        if any(axis.window != WindowAxis() for axis in plan.band) or plan.band[0].outputs > 1:
            return
        if not is_dense(source) or not is_static(filters):
            return
        chunks, panels = channels // plan.chunk, ceil_div(filters, plan.panel)
        start = source.offset_of([*patch.batch, patch.top, patch.left + patch.width, 0])
        done = (at.panel * chunks + at.chunk) * iterations + done
        length = plan.band[1].outputs * source.strides[-2]
        prefetch_share(source, start, length, done, panels * chunks * iterations)

    def _epilogue_lines(
        self, tensor: Tensor, at: TilePosition, pixels: int, iteration: Index, iterations: int
    ) -> None:
        """Prefetch the cache lines that the tile's epilogue will read or write."""
        pitch, step = tensor.strides[-2:]
        if not is_static(step) or step != 1 or (is_static(pitch) and pitch == 0):
            return
        patch, each = at.patch, min(ceil_div(pixels, iterations), 2)
        for number in range(each):
            x = (
                patch.left
                + at.column
                + self.kernel.let(minimum(iteration * each + number, pixels - 1))
            )
            index = [*patch.batch, patch.top + at.row, x, at.panel * self.plan.panel]
            for ahead in range(0, self.plan.panel, cache_line_elements(tensor)):
                tensor.memory.prefetch(tensor.offset_of(index) + ahead)
