"""A depthwise convolution, alone or fused with the pointwise convolutions before and after it.

As in MobileNet's inverted residual block, the first pointwise layer *expands* and the second
*projects*. The wide tensors between the layers never leave the cache. For each band of output rows
and each panel of channels, the kernel expands or copies the new input rows into a ring buffer, and
applies the depthwise filter to them at once. It then projects the band. `separable_plan` defines
these blocks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from compiler.graph.dims import ceil_div, is_static, round_up
from compiler.kernels.builder import Kernel, KernelBuilder, product_of
from compiler.kernels.cpu.input_packing import Patch
from compiler.kernels.cpu.microkernel import (
    Accumulators,
    multiply_add,
    prefetch_share,
    unroll_factor,
    zeroed_tile,
)
from compiler.kernels.cpu.separable_plan import Block, SeparablePlan, Tile, ring_rows
from compiler.kernels.epilogue import EpilogueEvaluator, EpilogueWriter
from compiler.kernels.expressions import (
    Expr,
    Index,
    as_index,
    cast,
    clamp,
    constant,
    equal,
    maximum,
    minimum,
    splat,
)
from compiler.kernels.memory import Memory, Tensor
from compiler.kernels.views import View
from compiler.kernels.window import window_area
from compiler.targets import Target

# This many vectors go through an activation together, to hide its latency.
_INTERLEAVED_VECTORS = 8
_DTYPE = "float32"


def separable_convolution(
    target: Target, plan: SeparablePlan, block: Block, row_means: View | None = None
) -> Kernel:
    """Build the kernel.

    Weights are packed as ``(panels, k, panel)``. The projection's last panel is padded with zeros.
    That of the other layers ends at the last channel, and so may overlap the panel before it.

    ``row_means`` is ``(batch, height, strips, channels)``. It receives the sum of the depthwise
    layer's results in each row of each strip, divided by the mean width of a strip.
    """
    is_fused = block.expand or block.project
    kernel = KernelBuilder("separable_convolution" if is_fused else "depthwise_convolution", target)
    _Separable(kernel, plan, block, row_means).write()
    return kernel.finish()


@dataclass(frozen=True)
class _Band:
    """One step down a strip: its outputs, and the input that the ring still lacks for them."""

    strip: Index
    outputs: Patch
    inputs: Patch
    # The ring's columns of padding before the input.
    margin: Index


@dataclass(frozen=True)
class _Panel:
    """A panel's number among all panels and within its group, and its first channel."""

    number: Index
    slot: Index
    channel: Index


class _Separable:
    """Writes the loops. Outermost first: image, section, strip, group, band, panel, row."""

    def __init__(
        self, kernel: KernelBuilder, plan: SeparablePlan, block: Block, row_means: View | None
    ) -> None:
        self.kernel, self.plan = kernel, plan
        expand, depthwise, project = block.expand, block.depthwise, block.project
        self.rows, self.columns = depthwise.window
        self.source = kernel.bind((expand or depthwise).source)
        self.filters = kernel.bind(depthwise.weights)
        self.writer = EpilogueWriter(kernel, (project or depthwise).epilogue)
        self.activation = EpilogueEvaluator(kernel, depthwise.epilogue) if project else self.writer
        self.expand = expand and (
            kernel.bind(expand.weights),
            EpilogueEvaluator(kernel, expand.epilogue),
        )
        self.project = project and kernel.bind(project.weights)
        self.row_means = row_means and kernel.bind(row_means)
        self.channels = depthwise.source.shape[-1]
        self.panels = ceil_div(self.channels, plan.panel)
        self.vectors = plan.expand_tile.vectors
        self.ring_rows = ring_rows(self.rows, plan.band, depthwise.source.shape[1])
        self.extent = self.columns.span(round_up(plan.strip, plan.depthwise_pixels))
        # An odd number of vectors from pixel to pixel spreads a tile over the cache's sets.
        self.pitch = (ceil_div(self.channels, plan.lanes) | 1) * plan.lanes
        self.zero = constant(0, _DTYPE, plan.lanes)
        self.work = depthwise.epilogue.output.size * window_area(depthwise.window)

    def write(self) -> None:
        kernel, plan = self.kernel, self.plan
        batch, height, width, _ = self.writer.output.shape
        strips, groups = ceil_div(width, plan.strip), ceil_div(self.panels, plan.group)
        sections, tall = self._sections(batch, height) if groups > 1 else (1, height)
        counts = [batch, sections, strips, groups, tall]
        with kernel.share(product_of(counts), self.work) as (first_task, tasks):
            self._allocate()
            next_task, stop = kernel.register(first_task), kernel.let(first_task + tasks)
            with kernel.loop_while(next_task.get() < stop):
                task = kernel.let(next_task.get())
                image, section, strip, group, row = kernel.unravel(task, counts)
                top = kernel.let(section * tall + row)
                rows = kernel.let(minimum(minimum(tall - row, stop - task), plan.band))
                next_task.set(task + rows)
                rows = kernel.let(clamp(height - top, 0, rows))
                outputs = Patch([image], top, rows, *kernel.even_block_of(strip, plan.strip, width))
                is_first = equal(minimum(row, task - first_task), 0)
                band = self._band(strip, outputs, is_first)
                with kernel.when(equal(task, first_task) if _is(strips, 1) else is_first):
                    self._clear_margins(band)
                with kernel.when(rows > 0):
                    self._compute(band, group)

    def _sections(self, batch: Index, height: Index) -> tuple[Index, Index]:
        """Return the number of sections in an image, and the rows of each."""
        kernel, most = self.kernel, height // self.plan.section
        if isinstance(most, int) and most <= 1:
            return 1, height
        wanted = tirx.truncdiv(kernel.threads + batch - 1, as_index(maximum(batch, 1)))
        sections = kernel.let(maximum(minimum(wanted, most), 1))
        # The register hides the quotient from TVM's analyzer, which would spend minutes on it.
        return sections, kernel.let(kernel.register(tirx.truncdiv(height + sections - 1, sections)).get())

    def _allocate(self) -> None:
        kernel, plan = self.kernel, self.plan
        self.ring = kernel.scratch(_DTYPE, plan.group * plan.panel * self.ring_rows * self.extent)
        if self.expand:
            pixels = self.ring_rows * self.extent + plan.expand_tile.pixels
            self.origins, self.places = (kernel.scratch("int64", pixels) for _ in range(2))
        if self.project:
            tile = plan.project_tile
            vectors = (plan.band * plan.strip + tile.pixels) * self.pitch // plan.lanes
            self.filtered = kernel.scratch(_DTYPE, vectors * plan.lanes)
            self.sums = kernel.scratch(_DTYPE, tile.pixels * tile.vectors * plan.lanes)
            # Tiles read past a band's end. Zeros there avoid garbage that may be slow subnormals.
            with kernel.loop(vectors) as vector:
                self.filtered.store(vector * plan.lanes, self.zero)

    def _band(self, strip: Index, outputs: Patch, is_first: Expr | bool) -> _Band:
        kernel, rows, columns = self.kernel, self.rows, self.columns
        height, width = self.source.shape[1:3]
        y = kernel.let(outputs.top * rows.stride - kernel.size(rows.padding))
        kept = kernel.register(rows.span(1) - rows.stride)
        with kernel.when(is_first):
            kept.set(0)
        top = kernel.let(clamp(y + kept.get(), 0, height))
        bottom = kernel.let(clamp(y + rows.span(outputs.height), top, height))
        x = kernel.let(outputs.left * columns.stride - kernel.size(columns.padding))
        needed = columns.span(outputs.width)
        margin = kernel.let(clamp(0 - x, 0, needed))
        inside = kernel.let(clamp(width - x, margin, needed) - margin)
        inputs = Patch(outputs.batch, top, kernel.let(bottom - top), kernel.let(x + margin), inside)
        return _Band(strip, outputs, inputs, margin)

    def _compute(self, band: _Band, group: Index) -> None:
        kernel, plan = self.kernel, self.plan
        if self.expand:
            self._list_pixels(band)
        first, count = kernel.block_of(group, plan.group, self.panels)
        with kernel.loop(count) as slot:
            number = kernel.let(first + slot)
            channel = kernel.let(minimum(number * plan.panel, self.channels - plan.panel))
            panel = _Panel(number, slot, channel)
            if self.expand:
                self._expand(*self.expand, band, panel)
            else:
                self._copy(band, panel)
            with kernel.loop(band.outputs.height) as row, kernel.loop(self.vectors) as vector:
                self._filter_row(band, panel, row, vector)
        if self.project:
            self._project(self.project, band.outputs)

    def _prefetch_next(self, weights: Tensor, panel: _Panel, step: Index, steps: int) -> None:
        """Prefetch one step's share of the next panel's weights, if each is used only briefly."""
        if self.plan.group == 1 < self.panels:
            start = weights.offset_of([panel.number + 1, 0, 0])
            prefetch_share(weights, start, weights.strides[0], step, steps)

    # The ring holds ``(slot, vector, row, column, lane)``. It has no rows of padding.

    def _plane(self, slot: Index, vector: Index) -> Index:
        return (slot * self.vectors + vector) * (self.ring_rows * self.extent * self.plan.lanes)

    def _in_plane(self, y: Index, column: Index) -> Index:
        if not _is(self.source.shape[1], self.ring_rows):
            y = tirx.truncmod(as_index(y), self.ring_rows)
        return self.kernel.let((y * self.extent + column) * self.plan.lanes)

    def _clear_margins(self, band: _Band) -> None:
        kernel, pixels = self.kernel, self.plan.depthwise_pixels
        end = self.columns.span(ceil_div(band.outputs.width, pixels) * pixels)
        with kernel.loop(self.plan.group * self.vectors * self.ring_rows) as line:
            for start, stop in ((0, band.margin), (band.margin + band.inputs.width, end)):
                with kernel.loop(stop - start, start) as column:
                    self.ring.store((line * self.extent + column) * self.plan.lanes, self.zero)

    def _copy(self, band: _Band, panel: _Panel) -> None:
        kernel, lanes, inputs = self.kernel, self.plan.lanes, band.inputs
        with kernel.loop(inputs.height, inputs.top) as y:
            line = self._in_plane(y, band.margin)
            with kernel.loop(inputs.width) as x:
                for vector in range(self.vectors):
                    index = [*inputs.batch, y, inputs.left + x, panel.channel + vector * lanes]
                    at = self._plane(panel.slot, vector) + line + x * lanes
                    self.ring.store(at, self.source.load(index, lanes))

    # The expansion.

    def _list_pixels(self, band: _Band) -> None:
        """List where each input pixel lies in the source and in the ring, so tiles can span rows.

        The last pixel is repeated to fill the last tile.
        """
        kernel, inputs = self.kernel, band.inputs
        with kernel.loop(inputs.height) as row:
            origin = self.source.offset_of([*inputs.batch, inputs.top + row, inputs.left, 0])
            place = self._in_plane(inputs.top + row, band.margin)
            with kernel.loop(inputs.width) as x:
                self.origins.store(row * inputs.width + x, origin + x * self.source.strides[2])
                self.places.store(row * inputs.width + x, as_index(place + x * self.plan.lanes))
        pixels, tile = kernel.let(inputs.height * inputs.width), self.plan.expand_tile.pixels
        with kernel.loop(ceil_div(pixels, tile) * tile - pixels, pixels) as pixel:
            for table in (self.origins, self.places):
                table.store(pixel, table.load(pixels - 1))

    def _expand(
        self, weights: Tensor, activation: EpilogueEvaluator, band: _Band, panel: _Panel
    ) -> None:
        kernel, tile, lanes = self.kernel, self.plan.expand_tile, self.plan.lanes
        inputs = band.inputs
        tiles = kernel.let(ceil_div(inputs.height * inputs.width, tile.pixels))
        typical_tiles = max(min(self.plan.band, self.plan.section) * self.plan.strip // tile.pixels, 1)
        with kernel.loop(tiles) as number:
            first = kernel.let(number * tile.pixels)

            def prefetch(iteration: Index, iterations: int) -> None:
                done = number * iterations + iteration
                self._prefetch_next(weights, panel, done, typical_tiles * iterations)

            origins = [kernel.let(self.origins.load(first + n)) for n in range(tile.pixels)]
            sums = self._multiply(
                tile,
                self.source.memory,
                origins,
                self.source.strides[-1],
                weights,
                panel.number,
                prefetch,
            )
            indices, places = [], []
            for pixel in range(tile.pixels):
                place = kernel.let(self.places.load(first + pixel))
                for vector in range(tile.vectors):
                    indices.append([*inputs.batch, 0, 0, panel.channel + vector * lanes])
                    places.append(self._plane(panel.slot, vector) + place)
            results = [acc.get() for pixel_sums in sums for acc in pixel_sums]
            values = self._activated(activation, indices, results)
            for place, value in zip(places, values, strict=True):
                self.ring.store(place, value)

    def _multiply(
        self,
        tile: Tile,
        pixels: Memory,
        origins: Sequence[Index],
        channel_step: Index,
        weights: Tensor,
        panel: Index,
        prefetch: Callable[[Index, int], None] = lambda *_: None,
    ) -> Accumulators:
        """Multiply the pixels that start at these offsets by one panel of pointwise weights."""
        kernel, depth = self.kernel, weights.shape[1]
        unroll = unroll_factor(depth)
        accumulators = zeroed_tile(kernel, _DTYPE, tile.pixels, tile.vectors, self.plan.lanes)
        with kernel.loop(depth // unroll) as iteration:
            prefetch(iteration, depth // unroll)
            for step in range(unroll):
                at = kernel.let(weights.offset_of([panel, iteration * unroll + step, 0]))
                channel = kernel.let((iteration * unroll + step) * channel_step)
                values = [pixels.load(origin + channel) for origin in origins]
                multiply_add(kernel, accumulators, values, weights.memory, at)
        return accumulators

    def _activated(
        self, epilogue: EpilogueEvaluator, indices: Sequence[list[Index]], results: Sequence[Expr]
    ) -> Iterator[Expr]:
        """Apply an epilogue to a tile, a few vectors at a time."""
        count = len(results)
        step = ceil_div(count, ceil_div(count, _INTERLEAVED_VECTORS))
        for start in range(0, count, step):
            chosen = range(start, min(start + step, count))
            # LLVM compares a vector whose length is not a power of two one lane at a time, so the
            # last result is repeated. It drops the unused repeats again.
            padded = [
                *chosen,
                *[chosen[-1]] * ((1 << (len(chosen) - 1).bit_length()) - len(chosen)),
            ]
            values = epilogue.values(
                [indices[n] for n in padded], [results[n] for n in padded], self.plan.lanes
            )
            yield from values[: len(chosen)]

    # The depthwise layer.

    def _filter_row(self, band: _Band, panel: _Panel, row: Index, vector: Index) -> None:
        """Compute one row of the depthwise layer, for one vector of channels."""
        kernel, plan, outputs = self.kernel, self.plan, band.outputs
        pixels, width = plan.depthwise_pixels, outputs.width
        y, channel = kernel.let(outputs.top + row), kernel.let(panel.channel + vector * plan.lanes)
        done, steps = row * self.vectors + vector, min(plan.band, plan.section) * self.vectors
        self._prefetch_next(self.filters, panel, done, steps)
        # Only the pixels from here on can lie beyond the row's end.
        always_inside = (width - 1) % pixels + 1 if isinstance(width, int) else 1
        total = kernel.register(self.zero)
        with kernel.loop(ceil_div(width, pixels)) as tile:
            first = kernel.let(tile * pixels)
            results = self._filter_tile(band, panel, vector, y, first)
            # Those pixels are stored on the last one, which then overwrites them.
            order = range(pixels - 1, -1, -1)
            xs = [
                first + n if n < always_inside else kernel.let(minimum(first + n, width - 1))
                for n in order
            ]
            indices = [[*outputs.batch, y, outputs.left + x, channel] for x in xs]
            values = self._activated(self.activation, indices, results[::-1])
            for n, x, index, value in zip(order, xs, indices, values, strict=True):
                if self.project:
                    self.filtered.store((row * width + x) * self.pitch + channel, value)
                else:
                    self.writer.output.store(index, value)
                if self.row_means:
                    is_inside = n < always_inside or as_index(first + n) < width
                    with kernel.when(is_inside):
                        total.set(total.get() + value)
        if self.row_means:
            strips, columns = (
                cast(t.shape[2], _DTYPE) for t in (self.row_means, self.writer.output)
            )
            mean = total.get() * splat(strips / columns, plan.lanes)
            self.row_means.store([*outputs.batch, y, band.strip, channel], mean)

    def _filter_tile(
        self, band: _Band, panel: _Panel, vector: Index, y: Index, first: Index
    ) -> list[Expr]:
        """Return the sums of one tile. The window's rows that lie in the padding are skipped.

        The accumulators and a row of weights stay in registers, so each input is loaded once.
        """
        kernel, lanes, rows, columns = self.kernel, self.plan.lanes, self.rows, self.columns
        pixels, height = self.plan.depthwise_pixels, self.source.shape[1]
        top = kernel.let(y * rows.stride - kernel.size(rows.padding))
        start, stop = (
            kernel.let(clamp(ceil_div(edge - top, rows.dilation), 0, rows.kernel_size))
            for edge in (0, height)
        )
        read = range(columns.span(pixels))
        if is_static(first, band.margin, band.inputs.width):
            read = range(band.margin, band.margin + band.inputs.width)
        accumulators = [kernel.register(self.zero) for _ in range(pixels)]
        plane = kernel.let(self._plane(panel.slot, vector))
        with kernel.loop(stop - start, start) as ky:
            line = plane + self._in_plane(top + ky * rows.dilation, first * columns.stride)
            weights = [
                kernel.let(self.filters.load([panel.number, tap, vector * lanes], lanes))
                for tap in (ky * columns.kernel_size + kx for kx in range(columns.kernel_size))
            ]
            for at in read:
                value = kernel.let(self.ring.load(line + at * lanes, lanes))
                for kx, weight in enumerate(weights):
                    pixel, between = divmod(at - kx * columns.dilation, columns.stride)
                    if not between and 0 <= pixel < pixels:
                        accumulators[pixel].set(value * weight + accumulators[pixel].get())
        return [acc.get() for acc in accumulators]

    # The projection.

    def _project(self, weights: Tensor, outputs: Patch) -> None:
        kernel, tile, lanes = self.kernel, self.plan.project_tile, self.plan.lanes
        filters, panel_lanes = self.writer.output.shape[-1], tile.vectors * lanes
        # If the rows follow one another in every tensor, tiles can span them.
        runs, length = (
            (1, kernel.let(outputs.height * outputs.width))
            if self.plan.joins_rows
            else (outputs.height, outputs.width)
        )
        with (
            kernel.loop(weights.shape[0]) as panel,
            kernel.loop(runs) as run,
            kernel.loop(ceil_div(length, tile.pixels)) as number,
        ):
            x = kernel.let(number * tile.pixels)
            first = kernel.let((run * length + x) * self.pitch)
            origins = [first + n * self.pitch for n in range(tile.pixels)]
            sums = self._multiply(tile, self.filtered, origins, 1, weights, panel)
            for place, acc in enumerate(acc for pixel_sums in sums for acc in pixel_sums):
                self.sums.store(place * lanes, acc.get())
            channel, count = kernel.block_of(panel, panel_lanes, filters)
            pixels = kernel.let(minimum(length - x, tile.pixels))

            def write(at: Index, width: int) -> None:
                def result(pixel: Index, start: int, lanes: int) -> Expr:
                    return self.sums.load(pixel * panel_lanes + at + start, lanes)

                corner = [*outputs.batch, outputs.top + run, outputs.left + x, channel + at]
                self.writer.write_row(corner, pixels, width, result)

            kernel.for_vectors(count, filters, panel_lanes, write)


def _is(size: Index, number: int) -> bool:
    """Return whether a size is known at compile time to be this number."""
    return isinstance(size, int) and size == number
