"""Direct convolution in floats.

Grouped and transposed convolutions and matrix products run through this kernel too, as views.
`convolution_plan` explains its blocks: tiles, panels, chunks and bands.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from compiler.graph.dims import Dim, ceil_div, is_static
from compiler.kernels.builder import Kernel, KernelBuilder, nested, product_of
from compiler.kernels.cpu.convolution_plan import ConvolutionPlan
from compiler.kernels.cpu.convolution_prefetch import Prefetcher, TilePosition
from compiler.kernels.cpu.input_packing import Patch, pack_lines, pack_pixels
from compiler.kernels.cpu.microkernel import (
    multiply_add,
    unroll_factor,
    zeroed_tile,
)
from compiler.kernels.epilogue import Epilogue, EpilogueWriter
from compiler.kernels.expressions import (
    Expr,
    Index,
    as_index,
    constant,
    equal,
    maximum,
    minimum,
    select,
)
from compiler.kernels.memory import Tensor
from compiler.kernels.views import View
from compiler.targets import Target

# With this many tasks for each thread, an uneven split no longer matters.
_MANY_TASKS_PER_THREAD = 24


@dataclass(frozen=True)
class _Partition:
    """A split of an axis into nearly equal parts, so that threads finish together.

    Each part is a multiple of ``unit``, except at the end of the axis.
    """

    length: Index
    unit: int
    parts: Index

    @staticmethod
    def of(length: Index, longest: int, unit: int = 1) -> _Partition:
        return _Partition(length, unit, ceil_div(length, longest))

    def for_threads(self, kernel: KernelBuilder, tasks_per_part: Index) -> _Partition:
        """Return a split into more parts, if that lets the threads share the tasks evenly."""
        threads, units = kernel.threads, ceil_div(self.length, self.unit)
        if isinstance(units, int) and units == 1:
            return self
        parts, tasks = as_index(self.parts), as_index(self.parts * tasks_per_part)
        more = minimum((parts + threads - 1) // threads * threads, units)
        few = select(equal(tasks % threads, 0), parts, more)
        return replace(
            self, parts=kernel.let(select(tasks < threads * _MANY_TASKS_PER_THREAD, few, parts))
        )

    def part(self, kernel: KernelBuilder, number: Index) -> tuple[Index, Index]:
        """Return one part's start and length."""
        if isinstance(self.parts, int) and self.parts == 1:
            return 0, self.length
        units = ceil_div(self.length, self.unit)
        start, stop = (
            kernel.quotient(n * units, self.parts) * self.unit for n in (number, number + 1)
        )
        return start, kernel.let(minimum(stop, self.length) - start)


def convolution(
    target: Target, plan: ConvolutionPlan, source: View, weights: View, epilogue: Epilogue
) -> Kernel:
    """Build the kernel.

    Source and output are ``(*batch, height, width, channels)``, and the weights come from
    `compiler.lowering.packing.pack_panels`.
    """
    kernel = KernelBuilder("convolution", target)
    _Convolution(kernel, plan, source, weights, epilogue).write()
    return kernel.finish()


class _Convolution:
    """Writes the loops. Outermost first: band, panel, chunk, tile, window position, channel."""

    def __init__(
        self,
        kernel: KernelBuilder,
        plan: ConvolutionPlan,
        source: View,
        weights: View,
        epilogue: Epilogue,
    ) -> None:
        self.kernel = kernel
        self.plan = plan
        self.dtype = source.dtype
        self.source = kernel.bind(source)
        self.weights = kernel.bind(weights)
        self.writer = EpilogueWriter(kernel, epilogue)
        self.rows, self.columns = plan.band
        self.chunk = kernel.size(plan.chunk)
        channels = source.shape[-1]
        self.chunks = 1 if channels == plan.chunk else channels // plan.chunk
        self.work = epilogue.output.size * weights.shape[-2] // plan.lanes
        self.panels = ceil_div(self.writer.output.shape[-1], plan.panel)
        self.band_tiles = self.columns.outputs // plan.pixels
        self.prefetcher = Prefetcher(kernel, plan, self.source, self.weights, self.writer)
        self.tile_sizes = _tile_sizes(epilogue.output.shape[-2], plan.pixels)

    def write(self) -> None:
        kernel, plan = self.kernel, self.plan
        *batch, height, width, _ = self.writer.output.shape
        panels = self.panels
        down = _Partition.of(height, self.rows.outputs)
        across = _Partition.of(width, self.columns.outputs, plan.pixels if is_static(width) else 1)
        if plan.splits_bands and isinstance(height, int) and height == 1:
            across = across.for_threads(kernel, product_of([*batch, panels]))
        elif plan.splits_bands:
            down = down.for_threads(kernel, product_of([*batch, across.parts, panels]))
        counts = [*batch, down.parts, across.parts, panels]
        with kernel.share(product_of(counts), self.work) as (first_task, tasks):
            self._allocate()
            with kernel.loop(tasks, first_task) as task:
                *image, band_row, band_column, panel = kernel.unravel(task, counts)
                patch = Patch(
                    image, *down.part(kernel, band_row), *across.part(kernel, band_column)
                )
                if plan.packs_input:
                    # A thread's tasks are consecutive, so it packs a band once for all panels.
                    with kernel.when(equal(minimum(panel, task - first_task), 0)):
                        self._pack_band(patch)
                with kernel.loop(self.chunks) as chunk, kernel.loop(patch.height) as row:
                    self._row(patch, panel, chunk, row)

    def _allocate(self) -> None:
        plan = self.plan
        unfinished_tiles = 1 if self.chunks == 1 else self.rows.outputs * self.band_tiles
        self.sums = self.kernel.scratch(self.dtype, unfinished_tiles * plan.pixels * plan.panel)
        if plan.packs_input:
            self.band_pixels = self.rows.extent * self.columns.extent
            self.band = self.kernel.scratch(self.dtype, self.band_pixels * self.source.shape[-1])

    def _pack_band(self, patch: Patch) -> None:
        kernel = self.kernel
        if self.plan.planes:
            pack_lines(kernel, self.source, self.plan.band, patch, self.band, self.plan.planes)
            return

        def copy_pixel(pixel: Index, index: list[Index] | None) -> None:
            with kernel.loop(self.chunks) as chunk:

                def copy_vector(at: Index, lanes: int) -> None:
                    if index is None:
                        value = constant(0, self.dtype, lanes)
                    else:
                        value = self.source.load([*index, chunk * self.chunk + at], lanes)
                    self.band.store((chunk * self.band_pixels + pixel) * self.chunk + at, value)

                kernel.for_vectors(self.chunk, self.chunk, kernel.lanes(self.dtype), copy_vector)

        pack_pixels(kernel, self.source, self.plan.band, patch, copy_pixel)

    def _row(self, patch: Patch, panel: Index, chunk: Index, row: Index) -> None:
        """Add one chunk to every tile in one row of the band."""
        kernel, plan = self.kernel, self.plan
        tiles = kernel.let(ceil_div(patch.width, plan.pixels))
        moved_pixels = self._moved_to_last_tile(patch.width, tiles)
        with kernel.loop(tiles) as tile:
            column, stop = (
                kernel.let(at * plan.pixels - _only_if(equal(at, tiles - 1), moved_pixels))
                for at in (tile, tile + 1)
            )
            pixels = kernel.let(minimum(stop, patch.width) - column)
            number = kernel.let(row * self.band_tiles + tile)
            sums = 0 if self.chunks == 1 else kernel.let(number * (plan.pixels * plan.panel))
            if plan.planes and plan.streams_source and not self.rows.unfolded:
                self.prefetcher.prefetch_lines(
                    TilePosition(patch, panel, chunk, row, column, number)
                )

            def accumulate(counts: Sequence[int]) -> None:
                """Emit code for tiles of each of these widths.

                Width 1 loops, so it fits any tile.
                """
                count, *smaller = counts
                if smaller:
                    rest = partial(accumulate, smaller)
                    kernel.branch(equal(pixels, count), partial(accumulate, [count]), rest)
                    return
                with kernel.loop(pixels if count == 1 < plan.pixels else 1) as first:
                    tile_inputs = self._tile_inputs(patch, chunk, row, column + first)
                    place = sums + first * plan.panel
                    at = TilePosition(patch, panel, chunk, row, column, number)
                    add = partial(self._accumulate, count, tile_inputs, at, place)
                    kernel.branch(
                        plan.last_vectors < plan.vectors and equal(panel, self.panels - 1),
                        partial(add, plan.last_vectors),
                        partial(add, plan.vectors),
                    )

            accumulate(self.tile_sizes)
            with kernel.when(equal(chunk, self.chunks - 1)):
                corner = [*patch.batch, patch.top + row, patch.left + column]
                self._write_tile(corner, pixels, panel, sums)

    def _moved_to_last_tile(self, width: Index, tiles: Index) -> Index:
        """Return how many pixels move from the second-to-last tile of a row to the last.

        A very narrow tile is slow, so a row of dynamic width evens out its last two tiles.
        """
        if is_static(self.writer.output.shape[-2]):
            return 0
        last = width - (tiles - 1) * self.plan.pixels
        short_by = maximum(ceil_div(self.plan.pixels, 2) - last, 0)
        return self.kernel.let(_only_if(tiles > 1, short_by))

    def _tile_inputs(self, patch: Patch, chunk: Index, row: Index, column: Index) -> Tensor:
        """Return a tile's inputs, indexed by pixel, window row, window column and channel."""
        if not self.plan.packs_input:
            index = [*patch.batch, patch.top + row, patch.left + column, chunk * self.chunk]
            start = self.kernel.let(self.source.offset_of(index))
            pixel_step, channel_step = self.source.strides[-2:]
            return Tensor(self.source.memory, start, (), (pixel_step, 0, 0, channel_step))
        rows, columns = self.rows, self.columns
        pixel_step, channel_step = (
            (1, self.band_pixels) if self.plan.planes > 1 else (self.chunk, 1)
        )
        pixel = row * (rows.output_step * columns.extent) + column * columns.output_step
        start = self.kernel.let((chunk * self.band_pixels + pixel) * pixel_step)
        steps = (columns.output_step, rows.kernel_step * columns.extent, columns.kernel_step)
        return Tensor(self.band, start, (), (*(s * pixel_step for s in steps), channel_step))

    def _accumulate(
        self, pixels: int, tile_inputs: Tensor, at: TilePosition, sums: Index, vectors: int
    ) -> None:
        """Add one chunk to a tile. Between chunks, the partial sums wait in scratch memory."""
        kernel, plan = self.kernel, self.plan
        tile = zeroed_tile(kernel, self.dtype, pixels, vectors, plan.lanes)
        places = [
            (sums + pixel * plan.panel + vector * plan.lanes, tile[pixel][vector])
            for pixel, vector in itertools.product(range(pixels), range(vectors))
        ]
        if self.chunks > 1:
            with kernel.when(at.chunk > 0):
                for place, acc in places:
                    acc.set(self.sums.load(place, plan.lanes))

        height, width = self.rows.window.kernel_size, self.columns.window.kernel_size
        unroll = unroll_factor(self.chunk) if pixels in self.tile_sizes[:2] else 1
        blocks = self.chunk // unroll
        # The distances in channels between two iterations, and between two steps of one.
        advance, spacing = (1, blocks) if plan.spreads_weights else (unroll, 1)
        with nested(kernel, [height, width, blocks]) as (ky, kx, block):
            position = ky * width + kx
            first_input = kernel.let(tile_inputs.offset_of([0, ky, kx, block * advance]))
            inputs = replace(tile_inputs, offset=first_input)
            step = (at.chunk * (height * width) + position) * self.chunk + block * advance
            weights = kernel.let(self.weights.offset_of([*at.patch.batch, at.panel, step, 0]))
            self.prefetcher.prefetch(at, pixels, kernel.let(position * blocks + block), unroll)
            for channel in (number * spacing for number in range(unroll)):
                values = [inputs.load([pixel, 0, 0, channel]) for pixel in range(pixels)]
                row = weights + channel * self.weights.strides[-2]
                multiply_add(kernel, tile, values, self.weights.memory, row)
        for place, acc in places:
            self.sums.store(place, acc.get())

    def _write_tile(self, corner: list[Index], pixels: Index, panel: Index, sums: Index) -> None:
        kernel, plan = self.kernel, self.plan
        filters = self.writer.output.shape[-1]
        first, count = kernel.block_of(panel, plan.panel, filters)

        def write(at: Index, lanes: int) -> None:
            def result(pixel: Index, start: int, count: int) -> Expr:
                return self.sums.load(sums + pixel * plan.panel + at + start, count)

            self.writer.write_row([*corner, first + at], pixels, lanes, result)

        kernel.for_vectors(count, filters, plan.panel, write)


def _tile_sizes(width: Dim, pixels: int) -> list[int]:
    """Return the tile widths that a row may need, widest first."""
    if is_static(width):
        return [pixels, width % pixels] if width % pixels else [pixels]
    return [*range(pixels, max(ceil_div(pixels, 2), 2) - 1, -1), 1]


def _only_if(condition: Expr | bool, amount: Index) -> Index:
    if isinstance(condition, bool) or (isinstance(amount, int) and amount == 0):
        return amount if condition is True else 0
    return select(condition, amount, 0)
