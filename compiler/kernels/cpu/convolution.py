"""Direct convolution in floats: choosing its tiles, and the kernel.

Grouped and transposed convolutions and matrix products run through this kernel too, as views. The
work is blocked for each level of the memory hierarchy:

- A *tile* of pixels by vectors of filters is accumulated in registers.
- A *panel* is the filters (output channels) of one tile.
- A *chunk* is the input channels whose weights, for one panel, stay in L1.
- A *band* is the rectangle of output pixels whose input stays in L2.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from tvm import tirx

from compiler.graph.dims import Dim, ceil_div, estimate, is_static, product
from compiler.kernels.builder import Kernel, KernelBuilder, product_of
from compiler.kernels.cpu.input_packing import BandAxis, Patch, pack_pixels, pack_planes, plan_band
from compiler.kernels.cpu.microkernel import (
    cache_line_elements,
    is_dense,
    multiply_add,
    prefetch_share,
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
from compiler.kernels.window import POINTWISE, Window2D, WindowAxis, window_area
from compiler.targets import Target

# Two FMAs can start in each cycle, and each takes four or five cycles.
_FMA_PER_CYCLE = 2
_FMA_LATENCY = 4.5
_LOADS_PER_CYCLE = 2
_MAX_TILE_PIXELS = 16
_MAX_TILE_VECTORS = 8


@dataclass(frozen=True)
class ConvolutionPlan:
    """The block sizes of one convolution. A tile is ``pixels`` by ``vectors`` accumulators."""

    lanes: int
    vectors: int
    pixels: int
    chunk: int
    band: tuple[BandAxis, BandAxis]
    packs_input: bool
    # Whether the weights are small enough that more and smaller bands cost little.
    splits_bands: bool
    # Which operands are too large for L1, and are therefore prefetched.
    streams_weights: bool
    streams_source: bool
    streams_output: bool

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors


def plan_convolution(
    target: Target, source: View, output: View, window: Window2D
) -> ConvolutionPlan:
    """Choose the block sizes. Both views are ``(*batch, height, width, channels)``."""
    channels, filters = source.shape[-1], max(estimate(output.shape[-1]), 1)
    height, width = output.shape[-3:-1]
    kernel_area = window_area(window)
    itemsize = source.itemsize

    lanes = target.vector_bytes // itemsize
    while lanes * itemsize > 16 and lanes >= 2 * filters:
        lanes //= 2
    pixels, vectors = _choose_tile(target, width, -(-filters // lanes))
    panel_bytes = lanes * vectors * itemsize
    weight_bytes = kernel_area * estimate(channels) * filters * itemsize
    single_tile = estimate(height * width) <= pixels

    chunk = channels
    if not single_tile:
        chunk = _choose_chunk(channels, target.l1_bytes // 2 // (kernel_area * panel_bytes))

    # Small weights stay cached, so the band can be small too. Large ones are reread for each band.
    band_bytes = min(max(weight_bytes * 2, target.l1_bytes), target.l2_bytes // 4)
    pixel_budget = band_bytes // max(estimate(channels) * itemsize, 1)
    pixel_budget = min(pixel_budget, target.l2_bytes // 8 // panel_bytes)
    return ConvolutionPlan(
        lanes=lanes,
        vectors=vectors,
        pixels=pixels,
        chunk=chunk,
        band=plan_band(window, (height, width), pixels, pixel_budget),
        packs_input=_needs_packing(source, output, window, single_tile),
        splits_bands=weight_bytes <= target.l2_bytes // 2,
        streams_weights=weight_bytes > target.l1_bytes,
        streams_source=estimate(source.size) * itemsize > target.l1_bytes,
        streams_output=estimate(output.size) * itemsize > target.l1_bytes,
    )


def _choose_tile(target: Target, width: Dim, filter_vectors: int) -> tuple[int, int]:
    """Return the tile that fits the registers and covers a row in the fewest estimated cycles."""

    def step_cycles(pixels: int, vectors: int) -> float:
        loads = pixels + vectors
        busiest = max(pixels * vectors / _FMA_PER_CYCLE, loads / _LOADS_PER_CYCLE, _FMA_LATENCY)
        # Loads still cost a little, especially those of weights, which stream through the cache.
        return busiest + 0.08 * pixels + 0.25 * vectors + 0.2

    def row_cycles(tile: tuple[int, int]) -> float:
        pixels, vectors = tile
        whole, rest = divmod(width, pixels) if is_static(width) else (1 / pixels, 0)
        row = whole * step_cycles(pixels, vectors) + (step_cycles(rest, vectors) if rest else 0)
        return float(row * -(-filter_vectors // vectors))

    # One register holds the input value; without FMA another holds each product.
    free = target.vector_registers - (1 if target.has_fma else 2)
    max_pixels = min(max(width, 1), _MAX_TILE_PIXELS) if is_static(width) else 8
    tiles = [
        (pixels, vectors)
        for vectors in range(1, min(filter_vectors, _MAX_TILE_VECTORS) + 1)
        for pixels in range(1, max_pixels + 1)
        if (pixels + 1) * vectors <= free
    ]
    return min(tiles, key=row_cycles)


def _choose_chunk(channels: Dim, limit: int) -> Dim:
    if not is_static(channels) or channels <= max(limit, 16):
        return channels
    divisors = [size for size in range(8, max(limit, 16) + 1, 4) if channels % size == 0]
    return max(divisors, default=channels)


def _needs_packing(source: View, output: View, window: Window2D, single_tile: bool) -> bool:
    if window != POINTWISE or source.shape[-3:-1] != output.shape[-3:-1]:
        return True
    if single_tile or not is_static(source.shape[-1]):
        return False
    # Pixels a large power of two apart map to the same cache sets. Packing them pays off if many
    # filters read them.
    pitch = estimate(product([source.strides[-2], source.itemsize]))
    aliases = pitch % 512 == 0 or source.strides[-1] != 1
    return aliases and estimate(output.shape[-1]) >= 128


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
        # The register hides the quotients from TVM's analyzer, which would spend minutes on them.
        start, stop = (
            kernel.let(kernel.register(tirx.truncdiv(as_index(n * units), self.parts)).get())
            * self.unit
            for n in (number, number + 1)
        )
        return start, kernel.let(minimum(stop, self.length) - start)


@dataclass(frozen=True)
class _TilePosition:
    """The tile being computed: its band, panel and chunk, and its place and number in the band."""

    patch: Patch
    panel: Index
    chunk: Index
    row: Index
    column: Index
    tile: Index


@dataclass(frozen=True)
class _Prefetcher:
    """Prefetches what the next tiles need, a few cache lines in each innermost iteration.

    The hardware prefetcher cannot follow the tiled access pattern, and a burst of requests would
    stall the core.
    """

    kernel: KernelBuilder
    plan: ConvolutionPlan
    source: Tensor
    weights: Tensor
    writer: EpilogueWriter

    def prefetch(self, at: _TilePosition, pixels: int, iteration: Index, unroll: int) -> None:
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

    def prefetch_planes(self, at: _TilePosition) -> None:
        """Prefetch one tile's share of the next band's new rows, in a channels-first source."""
        (rows, columns), patch, source = self.plan.band, at.patch, self.source
        tiles = columns.outputs // self.plan.pixels
        new_rows = rows.output_step
        y = rows.source(self.kernel, patch.top + patch.height, rows.window.span(1) - new_rows)
        x = columns.source(self.kernel, patch.left, 0)
        for channel, row in itertools.product(range(source.shape[-1]), range(new_rows)):
            start = source.offset_of([*patch.batch, y + at.row * new_rows + row, x, channel])
            prefetch_share(source, start, columns.extent, at.tile - at.row * tiles, tiles)

    def _next_band(self, at: _TilePosition, done: Index, iterations: int) -> None:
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
        self, tensor: Tensor, at: _TilePosition, pixels: int, iteration: Index, iterations: int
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


_MAX_PLANES = 4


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
        self.planar = (
            plan.packs_input
            and source.strides[-2] == 1
            and channels <= _MAX_PLANES
            and not self.columns.unfolded
        )
        self.band_tiles = self.columns.outputs // plan.pixels
        self.prefetcher = _Prefetcher(kernel, plan, self.source, self.weights, self.writer)
        self.tile_sizes = _tile_sizes(epilogue.output.shape[-2], plan.pixels)

    def write(self) -> None:
        kernel, plan = self.kernel, self.plan
        *batch, height, width, filters = self.writer.output.shape
        panels = ceil_div(filters, plan.panel)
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
        if self.planar:
            pack_planes(kernel, self.source, self.plan.band, patch, self.band)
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
            if self.planar and plan.streams_source and not self.rows.unfolded:
                self.prefetcher.prefetch_planes(
                    _TilePosition(patch, panel, chunk, row, column, number)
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
                    at = _TilePosition(patch, panel, chunk, row, column, number)
                    self._accumulate(count, tile_inputs, at, place)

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
        pixel_step, channel_step = (1, self.band_pixels) if self.planar else (self.chunk, 1)
        pixel = row * (rows.output_step * columns.extent) + column * columns.output_step
        start = self.kernel.let((chunk * self.band_pixels + pixel) * pixel_step)
        steps = (columns.output_step, rows.kernel_step * columns.extent, columns.kernel_step)
        return Tensor(self.band, start, (), (*(s * pixel_step for s in steps), channel_step))

    def _accumulate(self, pixels: int, tile_inputs: Tensor, at: _TilePosition, sums: Index) -> None:
        """Add one chunk to a tile. Between chunks, the partial sums wait in scratch memory."""
        kernel, plan = self.kernel, self.plan
        tile = zeroed_tile(kernel, self.dtype, pixels, plan.vectors, plan.lanes)
        accumulators = [acc for pixel in tile for acc in pixel]
        if self.chunks > 1:
            with kernel.when(at.chunk > 0):
                for place, acc in enumerate(accumulators):
                    acc.set(self.sums.load(sums + place * plan.lanes, plan.lanes))

        kernel_height, kernel_width = (
            self.rows.window.kernel_size,
            self.columns.window.kernel_size,
        )
        first_step = at.chunk * (kernel_height * kernel_width * self.chunk)
        unroll = unroll_factor(self.chunk) if pixels in self.tile_sizes[:2] else 1
        with (
            kernel.loop(kernel_height) as ky,
            kernel.loop(kernel_width) as kx,
            kernel.loop(self.chunk // unroll) as channel_block,
        ):
            iteration = kernel.let(
                (ky * kernel_width + kx) * (self.chunk // unroll) + channel_block
            )
            first_input = kernel.let(tile_inputs.offset_of([0, ky, kx, channel_block * unroll]))
            index = [*at.patch.batch, at.panel, first_step + iteration * unroll, 0]
            weights = kernel.let(self.weights.offset_of(index))
            self.prefetcher.prefetch(at, pixels, iteration, unroll)
            for channel in range(unroll):
                moved = replace(tile_inputs, offset=first_input + channel * tile_inputs.strides[-1])
                values = [moved.load([pixel, 0, 0, 0]) for pixel in range(pixels)]
                row = weights + channel * self.weights.strides[-2]
                multiply_add(kernel, tile, values, self.weights.memory, row)
        for place, acc in enumerate(accumulators):
            self.sums.store(sums + place * plan.lanes, acc.get())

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
