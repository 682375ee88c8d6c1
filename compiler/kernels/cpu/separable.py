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
    cache_line_elements,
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
    lanes_of,
    maximum,
    minimum,
    select,
    splat,
)
from compiler.kernels.memory import Tensor
from compiler.kernels.views import View
from compiler.kernels.window import window_area
from compiler.targets import Target

_DTYPE = "float32"
_MAX_PREFETCHED_FILTERS = 128
# This many vectors go through an activation together, to hide its latency.
_INTERLEAVED_VECTORS = 8


def separable_convolution(
    target: Target, plan: SeparablePlan, block: Block, row_means: View | None = None
) -> Kernel:
    """Build the kernel.

    Weights are packed as ``(panels, k, panel)``. A vector that would reach past the last filter
    ends at it instead, and so repeats some filters.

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
    """A panel's number among all panels, and within its group."""

    number: Index
    slot: Index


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
        self.channels, self.panels = depthwise.source.shape[-1], depthwise.weights.shape[0]
        self.vectors, self.lanes = plan.expand_tile.vectors, plan.expand_tile.lanes
        self.ring_rows = ring_rows(self.rows, plan.band, depthwise.source.shape[1])
        self.extent = self.columns.span(round_up(plan.strip, plan.depthwise_pixels))
        # An odd number of vectors from pixel to pixel spreads a tile over the cache's sets.
        self.pitch = (ceil_div(self.channels, self.lanes) | 1) * self.lanes
        self.zero = constant(0, _DTYPE, self.lanes)
        self.work = depthwise.epilogue.output.size * window_area(depthwise.window)

    def write(self) -> None:
        kernel, plan = self.kernel, self.plan
        batch, height, width, _ = self.writer.output.shape
        strips, groups = ceil_div(width, plan.strip), ceil_div(self.panels, plan.group)
        # With one strip and one group, consecutive tasks are consecutive rows anyway.
        is_one_pass = _is(strips * groups, 1)
        sections, section_rows = (1, height) if is_one_pass else self._sections(batch, height)
        counts = [batch, sections, strips, groups, section_rows]
        with kernel.share(product_of(counts), self.work) as (first_task, tasks):
            self._allocate()
            # A task is one row, and each iteration takes as many as fit into a band.
            next_task, stop = kernel.register(first_task), kernel.let(first_task + tasks)
            with kernel.loop_while(next_task.get() < stop):
                task = kernel.let(next_task.get())
                image, section, strip, group, row = kernel.unravel(task, counts)
                taken = kernel.let(minimum(minimum(section_rows - row, stop - task), plan.band))
                next_task.set(task + taken)
                top = kernel.let(section * section_rows + row)
                rows = kernel.let(minimum(height - top, taken))
                outputs = Patch([image], top, rows, *kernel.even_block_of(strip, plan.strip, width))
                is_first = equal(minimum(row, task - first_task), 0)
                band = self._band(strip, outputs, is_first)
                with kernel.when(equal(task, first_task) if _is(strips, 1) else is_first):
                    self._clear_margins(band)
                with kernel.when(rows > 0):
                    self._compute(band, group)

    def _sections(self, batch: Index, height: Index) -> tuple[Index, Index]:
        """Return the number of sections in an image, and their rows. The last may have fewer."""
        kernel, most = self.kernel, height // self.plan.section
        if isinstance(most, int) and most <= 1:
            return 1, height
        wanted = tirx.truncdiv(kernel.threads + batch - 1, as_index(maximum(batch, 1)))
        sections = kernel.let(maximum(minimum(wanted, most), 1))
        # The register hides the quotient from TVM's analyzer, which would spend minutes on it.
        rows = kernel.register(tirx.truncdiv(height + sections - 1, sections))
        return sections, kernel.let(rows.get())

    def _allocate(self) -> None:
        kernel, plan = self.kernel, self.plan
        pixels = self.ring_rows * self.extent
        self.ring = kernel.scratch(_DTYPE, plan.group * plan.expand_tile.panel * pixels)
        if self.expand:
            listed = pixels + plan.expand_tile.pixels
            self.origins, self.places = (kernel.scratch("int64", listed) for _ in range(2))
        if self.project:
            self.filtered = kernel.scratch(_DTYPE, plan.band * plan.strip * self.pitch)

    def _band(self, strip: Index, outputs: Patch, is_first: Expr) -> _Band:
        kernel, rows, columns = self.kernel, self.rows, self.columns
        height, width = self.source.shape[1:3]
        y = kernel.let(outputs.top * rows.stride - kernel.size(rows.padding))
        kept = kernel.let(select(is_first, as_index(0), rows.span(1) - rows.stride))
        top = kernel.let(clamp(y + kept, 0, height))
        bottom = kernel.let(clamp(y + rows.span(outputs.height), top, height))
        x = kernel.let(outputs.left * columns.stride - kernel.size(columns.padding))
        needed = columns.span(outputs.width)
        margin = kernel.let(clamp(0 - x, 0, needed))
        inside = kernel.let(clamp(width - x, margin, needed) - margin)
        inputs = Patch(outputs.batch, top, kernel.let(bottom - top), kernel.let(x + margin), inside)
        return _Band(strip, outputs, inputs, margin)

    def _compute(self, band: _Band, group: Index) -> None:
        kernel = self.kernel
        if self.expand:
            self._list_pixels(band)
        first, count = kernel.block_of(group, self.plan.group, self.panels)
        with kernel.loop(count) as slot:
            panel = _Panel(kernel.let(first + slot), slot)
            if self.expand:
                self._expand(*self.expand, band, panel)
            else:
                self._copy(band, panel)
            all_vectors = ceil_div(self.channels, self.lanes)
            _, vectors = kernel.block_of(panel.number, self.vectors, all_vectors)
            with kernel.loop(band.outputs.height) as row, kernel.loop(vectors) as vector:
                self._filter_row(band, panel, row, vector)
        if self.project:
            self._project(self.project, band.outputs)

    def _channel(self, panel: _Panel, vector: Index) -> Index:
        """Return the first channel of one vector of the depthwise layer."""
        return self._first_filter(self.plan.expand_tile, self.channels, panel.number, vector)

    def _first_filter(self, tile: Tile, filters: int, panel: Index, vector: Index) -> Index:
        first = panel * tile.panel + vector * tile.lanes
        is_ragged = filters % tile.panel
        return self.kernel.let(minimum(first, filters - tile.lanes) if is_ragged else first)

    def _prefetch_next(self, weights: Tensor, panel: _Panel, step: Index, row_steps: float) -> None:
        """Prefetch one step's share of the next panel's weights, if each is used only briefly."""
        plan = self.plan
        if plan.group == 1 < self.panels:
            steps = max(int(min(plan.band, plan.section) * row_steps), 1)
            start = weights.offset_of([panel.number + 1, 0, 0])
            prefetch_share(weights, start, weights.strides[0], step, steps)

    # The ring holds ``(slot, vector, row, column, lane)``. It has no rows of padding.

    def _plane(self, slot: Index, vector: Index) -> Index:
        return (slot * self.vectors + vector) * (self.ring_rows * self.extent * self.lanes)

    def _in_plane(self, y: Index, column: Index) -> Index:
        if not _is(self.source.shape[1], self.ring_rows):
            y = tirx.truncmod(as_index(y), self.ring_rows)
        return self.kernel.let((y * self.extent + column) * self.lanes)

    def _clear_margins(self, band: _Band) -> None:
        kernel, pixels = self.kernel, self.plan.depthwise_pixels
        end = self.columns.span(ceil_div(band.outputs.width, pixels) * pixels)
        with kernel.loop(self.plan.group * self.vectors * self.ring_rows) as line:
            for start, stop in ((0, band.margin), (band.margin + band.inputs.width, end)):
                with kernel.loop(stop - start, start) as column:
                    self.ring.store((line * self.extent + column) * self.lanes, self.zero)

    def _copy(self, band: _Band, panel: _Panel) -> None:
        kernel, lanes, inputs = self.kernel, self.lanes, band.inputs
        channels = [self._channel(panel, vector) for vector in range(self.vectors)]
        with kernel.loop(inputs.height, inputs.top) as y:
            line = self._in_plane(y, band.margin)
            with kernel.loop(inputs.width) as x:
                for vector, channel in enumerate(channels):
                    value = self.source.load([*inputs.batch, y, inputs.left + x, channel], lanes)
                    self.ring.store(self._plane(panel.slot, vector) + line + x * lanes, value)

    # The depthwise layer.

    def _filter_row(self, band: _Band, panel: _Panel, row: Index, vector: Index) -> None:
        """Compute one row of the depthwise layer, for one vector of channels."""
        kernel, outputs = self.kernel, band.outputs
        pixels, width = self.plan.depthwise_pixels, outputs.width
        y, channel = kernel.let(outputs.top + row), self._channel(panel, vector)
        self._prefetch_next(self.filters, panel, row * self.vectors + vector, self.vectors)
        always_inside = (width - 1) % pixels + 1 if isinstance(width, int) else 1
        total = kernel.register(self.zero)
        with kernel.loop(ceil_div(width, pixels)) as tile:
            first = kernel.let(tile * pixels)
            self._prefetch_output(outputs, panel, vector, y, first)
            results = self._filter_tile(band, panel, vector, y, first)
            # Pixels beyond the row's end are stored on its last pixel, which then overwrites them.
            order = range(pixels - 1, -1, -1)
            xs = [
                first + n if n < always_inside else kernel.let(minimum(first + n, width - 1))
                for n in order
            ]
            indices = [[*outputs.batch, y, outputs.left + x, channel] for x in xs]
            values = _activated(self.activation, indices, results[::-1])
            for n, x, index, value in zip(order, xs, indices, values, strict=True):
                if self.project:
                    self.filtered.store((row * width + x) * self.pitch + channel, value)
                else:
                    self.writer.output.store(index, value)
                if self.row_means:
                    with kernel.when(n < always_inside or as_index(first + n) < width):
                        total.set(total.get() + value)
        if self.row_means:
            strips, columns = self.row_means.shape[2], self.writer.output.shape[2]
            mean = total.get() * splat(cast(strips, _DTYPE) / cast(columns, _DTYPE), self.lanes)
            self.row_means.store([*outputs.batch, y, band.strip, channel], mean)

    def _prefetch_output(
        self, outputs: Patch, panel: _Panel, vector: Index, y: Index, first: Index
    ) -> None:
        """Prefetch one tile's share of the next outputs, which another core may still hold."""
        plan, output = self.plan, self.writer.output
        if not _is(output.strides[-1], 1):
            return
        part, parts, channels = vector, self.vectors, plan.expand_tile.panel
        channel = self._channel(panel, 0)
        if self.project:
            # The projection writes this band next, so all panels share its pixels.
            part, parts = panel.slot * parts + vector, plan.group * parts
            channel, channels = 0, min(output.shape[-1], _MAX_PREFETCHED_FILTERS)
        elif plan.group == 1 < self.panels:
            channel = channel + channels
        else:
            y = y + plan.band
        pixels = ceil_div(plan.depthwise_pixels, parts)
        x = outputs.left + first + part * pixels
        start = self.kernel.let(output.offset_of([*outputs.batch, y, x, channel]))
        for pixel in range(pixels):
            for ahead in range(0, channels, cache_line_elements(output)):
                output.memory.prefetch(start + (pixel * output.strides[-2] + ahead))

    def _filter_tile(
        self, band: _Band, panel: _Panel, vector: Index, y: Index, first: Index
    ) -> list[Expr]:
        """Return the sums of one tile. The window's rows that lie in the padding are skipped.

        The accumulators and a row of weights stay in registers, so each input is loaded once.
        """
        kernel, lanes, rows, columns = self.kernel, self.lanes, self.rows, self.columns
        pixels, height = self.plan.depthwise_pixels, self.source.shape[1]
        top = kernel.let(y * rows.stride - kernel.size(rows.padding))
        start, stop = (
            kernel.let(clamp(ceil_div(edge - top, rows.dilation), 0, rows.kernel_size))
            for edge in (0, height)
        )
        read = range(columns.span(pixels))
        if is_static(first, band.margin, band.inputs.width):
            # The tile is the whole row, so the columns of padding can be skipped too.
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

    # The pointwise layers. Both repeat their last pixel to fill their last tile.

    def _list_pixels(self, band: _Band) -> None:
        """List where each input pixel lies in the source and the ring, so tiles can span rows."""
        kernel, inputs = self.kernel, band.inputs
        with kernel.loop(inputs.height) as row:
            origin = self.source.offset_of([*inputs.batch, inputs.top + row, inputs.left, 0])
            place = self._in_plane(inputs.top + row, band.margin)
            with kernel.loop(inputs.width) as x:
                self.origins.store(row * inputs.width + x, origin + x * self.source.strides[2])
                self.places.store(row * inputs.width + x, as_index(place + x * self.lanes))
        pixels, tile = kernel.let(inputs.height * inputs.width), self.plan.expand_tile.pixels
        with kernel.loop(ceil_div(pixels, tile) * tile - pixels, pixels) as pixel:
            for table in (self.origins, self.places):
                table.store(pixel, table.load(pixels - 1))

    def _expand(
        self, weights: Tensor, activation: EpilogueEvaluator, band: _Band, panel: _Panel
    ) -> None:
        kernel, tile, inputs = self.kernel, self.plan.expand_tile, band.inputs
        # The epilogue is the same for every pixel.
        indices = [[*inputs.batch, 0, 0, self._channel(panel, n)] for n in range(tile.vectors)]
        planes = [self._plane(panel.slot, vector) for vector in range(tile.vectors)]
        with kernel.loop(ceil_div(inputs.height * inputs.width, tile.pixels)) as number:
            pixels = [number * tile.pixels + n for n in range(tile.pixels)]
            origins = [kernel.let(self.origins.load(pixel)) for pixel in pixels]

            def load(pixel: int, channel: Index) -> Expr:
                return self.source.memory.load(origins[pixel] + channel * self.source.strides[-1])

            def prefetch(iteration: Index, iterations: int) -> None:
                row_steps = self.plan.strip / tile.pixels * iterations
                self._prefetch_next(weights, panel, number * iterations + iteration, row_steps)

            sums = self._multiply(tile, load, weights, panel.number, prefetch)
            values = _activated(activation, indices * tile.pixels, sums)
            for pixel in pixels:
                place = kernel.let(self.places.load(pixel))
                for plane in planes:
                    self.ring.store(plane + place, next(values))

    def _project(self, weights: Tensor, outputs: Patch) -> None:
        kernel, tile, output = self.kernel, self.plan.project_tile, self.writer.output
        runs, length = outputs.height, outputs.width
        if self.plan.joins_rows:
            runs, length = 1, kernel.let(runs * length)
        with (
            kernel.loop(weights.shape[0]) as panel,
            kernel.loop(runs) as run,
            kernel.loop(ceil_div(length, tile.pixels)) as number,
        ):
            first = number * tile.pixels
            xs = [kernel.let(minimum(first + n, length - 1)) for n in range(tile.pixels)]

            def load(pixel: int, channel: Index) -> Expr:
                return self.filtered.load((run * length + xs[pixel]) * self.pitch + channel)

            sums = self._multiply(tile, load, weights, panel)
            filters = [
                self._first_filter(tile, output.shape[-1], panel, n) for n in range(tile.vectors)
            ]
            row = [*outputs.batch, outputs.top + run]
            indices = [[*row, outputs.left + x, at] for x in xs for at in filters]
            for index, value in zip(indices, _activated(self.writer, indices, sums), strict=True):
                output.store(index, value)

    def _multiply(
        self,
        tile: Tile,
        load: Callable[[int, Index], Expr],
        weights: Tensor,
        panel: Index,
        prefetch: Callable[[Index, int], None] = lambda *_: None,
    ) -> list[Expr]:
        """Multiply ``load(pixel, channel)`` by a panel. Return the sums by pixel and vector."""
        kernel, depth = self.kernel, weights.shape[1]
        unroll = unroll_factor(depth)
        accumulators = zeroed_tile(kernel, _DTYPE, tile.pixels, tile.vectors, tile.lanes)
        with kernel.loop(depth // unroll) as iteration:
            prefetch(iteration, depth // unroll)
            for step in range(unroll):
                channel = kernel.let(iteration * unroll + step)
                at = kernel.let(weights.offset_of([panel, channel, 0]))
                values = [load(pixel, channel) for pixel in range(tile.pixels)]
                multiply_add(kernel, accumulators, values, weights.memory, at)
        return [acc.get() for pixel in accumulators for acc in pixel]


def _activated(
    epilogue: EpilogueEvaluator, indices: Sequence[list[Index]], sums: Sequence[Expr]
) -> Iterator[Expr]:
    """Apply an epilogue to a tile, a few vectors at a time."""
    step = ceil_div(len(sums), ceil_div(len(sums), _INTERLEAVED_VECTORS))
    for start in range(0, len(sums), step):
        count = min(step, len(sums) - start)
        # LLVM compares a vector whose length is not a power of two one lane at a time, so the last
        # sum is repeated. It drops the unused repeats again.
        chosen = [start + min(n, count - 1) for n in range(1 << (count - 1).bit_length())]
        results = [sums[n] for n in chosen]
        yield from epilogue.values([indices[n] for n in chosen], results, lanes_of(sums[0]))[:count]


def _is(size: Index, number: int) -> bool:
    """Return whether a size is known at compile time to be this number."""
    return isinstance(size, int) and size == number
