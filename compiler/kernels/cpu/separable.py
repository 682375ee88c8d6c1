"""A depthwise convolution in one kernel with the pointwise ones before and after it.

The wide tensors between them never reach memory. The window's rows lie in a ring; each row of
outputs widens the source rows that are new to it, slides the window, and narrows the result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from compiler.dims import ceil_div, round_up
from compiler.kernels.builder import Kernel, KernelBuilder, count_all
from compiler.kernels.cpu.fetching import fetch_share, is_dense
from compiler.kernels.cpu.separable_plan import Layer, SeparablePlan, Tile
from compiler.kernels.cpu.staging import Patch
from compiler.kernels.cpu.tiles import multiply_add, unrolling, zeroed_tile
from compiler.kernels.epilogue import SIDE_BY_SIDE, Finisher, Writer
from compiler.kernels.expressions import (
    Expr,
    Index,
    all_of,
    as_index,
    clamp,
    constant,
    equal,
    minimum,
    select,
)
from compiler.kernels.memory import Memory, Tensor
from compiler.targets import Target

_DTYPE = "float32"


def separable_convolution(
    target: Target, plan: SeparablePlan, widen: Layer | None, slide: Layer, narrow: Layer | None
) -> Kernel:
    """The pointwise weights are packed for the plan's tiles."""
    kernel = KernelBuilder("separable_convolution", target)
    _Separable(kernel, plan, widen, slide, narrow).write()
    return kernel.finish()


class _Separable:
    def __init__(
        self,
        kernel: KernelBuilder,
        plan: SeparablePlan,
        widen: Layer | None,
        slide: Layer,
        narrow: Layer | None,
    ) -> None:
        self.kernel, self.plan = kernel, plan
        self.rows, self.columns = slide.slides
        self.source = kernel.bind((widen or slide).source)
        self.taps = kernel.bind(slide.weights)
        self.widen = widen and (kernel.bind(widen.weights), Finisher(kernel, widen.epilogue))
        self.narrow = narrow and (kernel.bind(narrow.weights), Finisher(kernel, slide.epilogue))
        self.writer = Writer(kernel, (narrow or slide).epilogue)
        self.channels = slide.source.shape[-1]
        self.blocks = self.channels // plan.lanes
        self.extent = self.columns.span(round_up(plan.strip, plan.window_pixels))
        self.work = slide.epilogue.output.size * self.rows.taps * self.columns.taps
        # An odd number of vectors from pixel to pixel spreads a tile over the cache's sets.
        self.pitch = (self.blocks | 1) * plan.lanes
        self.zero = constant(0, _DTYPE, plan.lanes)
        # With few registers, vectors that go through an activation side by side are spilled.
        self.together = SIDE_BY_SIDE if kernel.target.vector_registers > 16 else 1

    def write(self) -> None:
        kernel, plan, rows = self.kernel, self.plan, self.rows
        batch, height, width, _ = self.writer.output.shape
        counts = [batch, ceil_div(width, plan.strip), height]
        with kernel.share(count_all(counts), self.work) as (first_task, tasks):
            self._allocate()
            with kernel.loop(tasks, first_task) as task:
                image, strip, row = kernel.unravel(task, counts)
                patch = Patch([image], row, 1, *kernel.even_block_of(strip, plan.strip, width))
                is_first = equal(as_index(minimum(row, task - first_task)), 0)
                kept = kernel.let(select(is_first, as_index(0), rows.taps - rows.stride))
                with kernel.loop(rows.taps - kept, kept) as tap:
                    self._fill_ring(patch, kernel.let(row * rows.stride + tap))
                self._slide(patch)
                self._write_out(patch)

    def _allocate(self) -> None:
        kernel, plan = self.kernel, self.plan
        self.ring = kernel.scratch(_DTYPE, self.rows.taps * self.extent * self.channels)
        tiles = (plan.widening, plan.narrowing)
        self.sums = kernel.scratch(_DTYPE, max(t.pixels * t.vectors for t in tiles) * plan.lanes)
        # Tiles are always whole, and what they read beyond a row must not be a slow subnormal.
        spare = max(plan.window_pixels, plan.narrowing.pixels)
        self.slid = self._zeroed((plan.strip + spare) * self.pitch)
        if self.widen:
            self.staged = self._zeroed((self.extent + plan.widening.pixels) * self.source.shape[-1])

    def _zeroed(self, count: int) -> Memory:
        vectors = ceil_div(count, self.plan.lanes)
        memory = self.kernel.scratch(_DTYPE, vectors * self.plan.lanes)
        with self.kernel.loop(vectors) as vector:
            memory.store(vector * self.plan.lanes, self.zero)
        return memory

    def _in_ring(self, padded_row: Index, block: Index, column: Index) -> Index:
        line = block * self.rows.taps + padded_row % self.rows.taps
        return self.kernel.let((line * self.extent + column) * self.plan.lanes)

    def _fill_ring(self, patch: Patch, padded_row: Index) -> None:
        """Puts one row of the window's input into the ring, with zeros for its padding."""
        kernel, lanes = self.kernel, self.plan.lanes
        height, width = self.source.shape[1:3]
        y = kernel.let(as_index(padded_row - kernel.size(self.rows.padding)))
        left = kernel.let(patch.left * self.columns.stride - kernel.size(self.columns.padding))
        needed = self.columns.span(patch.width)
        first = kernel.let(clamp(0 - left, 0, needed))
        inside = as_index(clamp(width - left, first, needed) - first)
        count = kernel.let(select(all_of(y >= 0, y < height), inside, 0))
        corner = [*patch.batch, y, kernel.let(left + first)]
        with kernel.loop(self.blocks) as block:
            line = self._in_ring(padded_row, block, 0)
            for start, stop in ((0, first), (first + count, self.extent)):
                with kernel.loop(stop - start, start) as column:
                    self.ring.store(line + column * lanes, self.zero)
        start = self._in_ring(padded_row, 0, first)

        def store(pixel: Index, block: Index, value: Expr) -> None:
            self.ring.store(start + (block * (self.rows.taps * self.extent) + pixel) * lanes, value)

        if self.widen:
            self._widen(*self.widen, corner, count, store)
            return
        with kernel.loop(count) as pixel, kernel.loop(self.blocks) as block:
            store(pixel, block, self.source.load([*_moved(corner, pixel), block * lanes], lanes))

    def _widen(
        self,
        weights: Tensor,
        finisher: Finisher,
        corner: list[Index],
        count: Index,
        store: Callable[[Index, Index, Expr], None],
    ) -> None:
        kernel, tile, lanes = self.kernel, self.plan.widening, self.plan.lanes
        depth = self.source.shape[-1]
        with kernel.loop(count) as pixel:

            def copy(at: Index, width: int) -> None:
                value = self.source.load([*_moved(corner, pixel), at], width)
                self.staged.store(pixel * depth + at, value)

            kernel.for_vectors(depth, depth, lanes, copy)

        def finish(column: Index, pixels: Index, panel: Index) -> None:
            first, blocks = kernel.block_of(panel, tile.vectors, self.blocks)
            with (
                kernel.loop(blocks) as vector,
                kernel.loop(ceil_div(pixels, self.together)) as turn,
            ):
                group = [
                    kernel.let(minimum(turn * self.together + n, pixels - 1))
                    for n in range(self.together)
                ]
                indices = [[*_moved(corner, column + n), (first + vector) * lanes] for n in group]
                sums = [self.sums.load((n * tile.vectors + vector) * lanes, lanes) for n in group]
                for n, value in zip(group, finisher.values(indices, sums, lanes), strict=True):
                    store(column + n, first + vector, value)

        self._multiply(tile, self.staged, depth, count, weights, finish)

    def _slide(self, patch: Patch) -> None:
        """A tile's totals and a row of taps stay in registers, so each input is loaded once."""
        kernel, lanes, pixels = self.kernel, self.plan.lanes, self.plan.window_pixels
        columns = self.columns
        tiles = kernel.let(ceil_div(patch.width, pixels))
        with kernel.loop(self.blocks) as block, kernel.loop(tiles) as tile:
            channel, column = kernel.let(block * lanes), kernel.let(tile * pixels)
            totals = [kernel.register(self.zero) for _ in range(pixels)]
            with kernel.loop(self.rows.taps) as tap_row:
                padded_row = patch.top * self.rows.stride + tap_row
                line = self._in_ring(padded_row, block, column * columns.stride)
                taps = [
                    kernel.let(self.taps.load([tap_row, tap, channel], lanes))
                    for tap in range(columns.taps)
                ]
                for at in range(columns.span(pixels)):
                    value = kernel.let(self.ring.load(line + at * lanes, lanes))
                    for pixel, total in enumerate(totals):
                        if 0 <= (tap := at - pixel * columns.stride) < columns.taps:
                            total.set(value * taps[tap] + total.get())
                self._fetch(patch, (block * tiles + tile) * self.rows.taps + tap_row)
            for first in range(0, pixels, self.together):
                values = [total.get() for total in totals[first : first + self.together]]
                group = [column + (first + n) for n in range(len(values))]
                if self.narrow:
                    xs = [patch.left + minimum(x, patch.width - 1) for x in group]
                    indices = [[*patch.batch, patch.top, x, channel] for x in xs]
                    values = self.narrow[1].values(indices, values, lanes)
                for x, value in zip(group, values, strict=True):
                    self.slid.store(x * self.pitch + channel, value)

    def _fetch(self, patch: Patch, turn: Index) -> None:
        """One turn's share of the next source rows, and of the row that is about to be written."""
        kernel, rows, columns = self.kernel, self.rows, self.columns
        turns = self.blocks * ceil_div(self.plan.strip, self.plan.window_pixels) * rows.taps
        below = patch.top * rows.stride + rows.taps - kernel.size(rows.padding)
        sources = [(self.source, below + row, columns.stride) for row in range(rows.stride)]
        for tensor, y, stride in (*sources, (self.writer.output, patch.top, 1)):
            if is_dense(tensor):
                start = tensor.offset_of([*patch.batch, y, patch.left * stride, 0])
                length = self.plan.strip * stride * tensor.strides[-2]
                fetch_share(tensor, start, length, turn, turns)

    def _write_out(self, patch: Patch) -> None:
        kernel, tile = self.kernel, self.plan.narrowing
        corner = [*patch.batch, patch.top, patch.left]
        if not self.narrow:
            with kernel.loop(self.blocks) as block:
                channel = block * self.plan.lanes
                self.writer.write_row(
                    [*corner, channel],
                    patch.width,
                    self.plan.lanes,
                    lambda pixel, _, lanes: self.slid.load(pixel * self.pitch + channel, lanes),
                )
            return
        filters, panel_lanes = self.writer.output.shape[-1], tile.vectors * self.plan.lanes

        def finish(column: Index, pixels: Index, panel: Index) -> None:
            first, count = kernel.block_of(panel, panel_lanes, filters)

            def write(at: Index, width: int) -> None:
                def total(pixel: Index, start: int, lanes: int) -> Expr:
                    return self.sums.load(pixel * panel_lanes + at + start, lanes)

                self.writer.write_row([*_moved(corner, column), first + at], pixels, width, total)

            kernel.for_vectors(count, filters, panel_lanes, write)

        self._multiply(tile, self.slid, self.pitch, patch.width, self.narrow[0], finish)

    def _multiply(
        self,
        tile: Tile,
        row: Memory,
        pitch: int,
        width: Index,
        weights: Tensor,
        finish: Callable[[Index, Index, Index], None],
    ) -> None:
        """Calls ``finish(first column, pixels, panel)`` with each tile of products in ``sums``."""
        kernel, lanes = self.kernel, self.plan.lanes
        panels, depth, _ = weights.shape
        unroll = unrolling(depth)
        with kernel.loop(panels) as panel, kernel.loop(ceil_div(width, tile.pixels)) as number:
            column = kernel.let(number * tile.pixels)
            totals = zeroed_tile(kernel, _DTYPE, tile.pixels, tile.vectors, lanes)
            with kernel.loop(depth // unroll) as turn:
                inputs = kernel.let(column * pitch + turn * unroll)
                for step in range(unroll):
                    at = kernel.let(weights.offset_of([panel, turn * unroll + step, 0]))
                    values = [row.load(inputs + (n * pitch + step)) for n in range(tile.pixels)]
                    multiply_add(kernel, totals, values, weights.memory, at)
            for place, total in enumerate(total for pixel in totals for total in pixel):
                self.sums.store(place * lanes, total.get())
            finish(column, kernel.let(minimum(width - column, tile.pixels)), panel)


def _moved(corner: Sequence[Index], pixels: Index) -> list[Index]:
    return [*corner[:-1], corner[-1] + pixels]
