"""Convolution of uint8 images with int8 weights, accumulated exactly in int32.

It uses the tiles, panels and bands of `compiler.kernels.cpu.convolution`. It needs no chunks,
because bytes are small enough for a band and a panel's weights to share L2.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from compiler.graph.dims import ceil_div, is_static, round_up
from compiler.kernels.builder import Kernel, KernelBuilder, nested, product_of
from compiler.kernels.cpu.input_packing import (
    BandAxis,
    Patch,
    expected_width,
    pack_lines,
    pack_pixels,
    plan_band,
)
from compiler.kernels.cpu.integer_dot import Dot
from compiler.kernels.cpu.integer_microkernel import (
    Accumulators,
    StoredSum,
    choose_tile,
    multiply_block,
)
from compiler.kernels.epilogue import Epilogue, EpilogueWriter
from compiler.kernels.expressions import Index, equal, minimum
from compiler.kernels.memory import Tensor
from compiler.kernels.views import View
from compiler.kernels.window import POINTWISE, Window2D, window_area
from compiler.targets import Target

CACHE_LINE = 64
_MAX_JOINED_CHANNELS = 4
_MAX_TILE_PIXELS = 16
_MAX_DYNAMIC_TILE_PIXELS = 8


@dataclass(frozen=True)
class IntegerPlan:
    """The block sizes of one convolution. A tile is ``pixels`` by ``vectors`` accumulators."""

    dot: Dot
    lanes: int
    vectors: int
    pixels: int
    band: tuple[BandAxis, BandAxis]
    # A row of the window is read as ``runs`` runs of ``blocks`` blocks.
    runs: int
    blocks: int
    # The distance from one packed pixel to the next, in elements.
    pitch: int
    streams_weights: bool
    # If not, tiles read the source in place, and a row's last tile overlaps the one before it.
    packs_input: bool

    @property
    def panel(self) -> int:
        """The output channels of one tile."""
        return self.lanes * self.vectors


def joins_columns(channels: int, window: Window2D) -> bool:
    """Return whether a row of the window counts as one position with all the row's channels.

    Otherwise an image's few channels would make short blocks, padded with zeros.
    """
    return channels <= _MAX_JOINED_CHANNELS and window[1].kernel_size > 1 == window[1].dilation


def join_columns(weights: NDArray[Any], window: Window2D) -> NDArray[Any]:
    """Rearrange ``(groups, filters, channels, kernel_area)`` as `joins_columns` describes."""
    rows = weights.reshape(*weights.shape[:3], -1, window[1].kernel_size)
    return rows.transpose(0, 1, 4, 2, 3).reshape(*weights.shape[:2], -1, rows.shape[3])


def plan_integer_convolution(
    target: Target, dot: Dot, source: View, output: View, window: Window2D
) -> IntegerPlan:
    """Choose the block sizes. Both views are ``(*batch, height, width, channels)``."""
    lanes = target.vector_bytes // 4
    height, width, filters = output.shape[-3:]
    channels, runs = source.shape[-1], window[1].kernel_size
    if joins_columns(channels, window):
        runs, blocks = 1, ceil_div(runs * channels, dot.block_channels)
    else:
        channels = round_up(channels, dot.block_channels)
        blocks = channels // dot.block_channels
    itemsize, expected = np.dtype(dot.input_type).itemsize, expected_width(width)
    pixels, vectors = choose_tile(
        target,
        dot,
        filters,
        min(expected, _MAX_TILE_PIXELS if is_static(width) else _MAX_DYNAMIC_TILE_PIXELS),
        lambda pixels: ceil_div(expected, pixels) if is_static(width) else expected / pixels + 0.5,
    )

    # Pixels a large power of two apart would map to the same cache sets.
    aliases = channels * itemsize * window[1].stride % 512 == 0 and channels > _MAX_JOINED_CHANNELS
    pitch = channels + (CACHE_LINE // itemsize if aliases else 0)
    # Small weights stay cached, so the band can be small too. Large ones are reread for each band.
    weight_bytes = window_area(window) * channels * filters
    band_bytes = min(max(weight_bytes, target.l1_bytes // 2), target.l2_bytes // 4)
    pixel_budget = min(band_bytes // (pitch * itemsize), target.l2_bytes // 4 // filters)
    if weight_bytes > target.l2_bytes // 4:
        pixel_budget = band_bytes // (pitch * itemsize)
    return IntegerPlan(
        dot=dot,
        lanes=lanes,
        vectors=vectors,
        pixels=pixels,
        band=plan_band(window, (height, width), pixels, pixel_budget),
        runs=runs,
        blocks=blocks,
        pitch=pitch,
        streams_weights=weight_bytes > target.l1_bytes,
        packs_input=aliases or not _can_read_in_place(dot, source, output, window),
    )


def _can_read_in_place(dot: Dot, source: View, output: View, window: Window2D) -> bool:
    """Return whether the layer is pointwise and its source already suits the instruction."""
    return (
        window == POINTWISE
        and source.shape[:-1] == output.shape[:-1]
        and is_static(source.shape[-2], source.strides[-2])
        and (dot.input_type, source.strides[-1]) == ("uint8", 1)
        and source.shape[-1] % dot.block_channels == 0
    )


def integer_convolution(
    target: Target,
    plan: IntegerPlan,
    source: View,
    zero: View,
    packed: tuple[View, View],
    epilogue: Epilogue,
) -> Kernel:
    """Build the kernel.

    Source and output are ``(*batch, height, width, channels)``. ``zero`` holds the input's zero
    point, which is the padding value, and ``packed`` is the panels' weights and initial sums.
    """
    kernel = KernelBuilder("integer_convolution", target)
    _IntegerConvolution(kernel, plan, source, zero, packed, epilogue).write()
    return kernel.finish()


class _IntegerConvolution:
    """Writes the loops. Outermost first: band, panel, tile, window position, channel."""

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
        self.writer = EpilogueWriter(kernel, epilogue)
        self.rows, self.columns = plan.band
        self.panel_bytes = packed[0].shape[-1]
        self.block_bytes = plan.panel * plan.dot.depth * plan.dot.block_rows
        self.band_tiles = self.columns.outputs // plan.pixels
        width = epilogue.output.shape[-2]
        self.has_whole_tiles = not plan.packs_input or (
            is_static(width) and width % plan.pixels == 0
        )
        steps = self.panel_bytes // (plan.panel * plan.dot.depth)
        self.work = epilogue.output.size * (steps + 8) // plan.lanes

    def write(self) -> None:
        kernel, plan = self.kernel, self.plan
        *batch, height, width, filters = self.writer.output.shape
        bands = [*batch, ceil_div(height, self.rows.outputs), ceil_div(width, self.columns.outputs)]
        counts = [*bands, ceil_div(filters, plan.panel)]
        with kernel.share(product_of(counts), self.work) as (first_task, tasks):
            self.sums = kernel.scratch("int32", 2 * plan.pixels * plan.panel)
            # A last block may reach beyond the window, where its weights are 0.
            band_size = (
                self.rows.extent * self.columns.extent * plan.pitch + self.dot.block_channels
            )
            self.band = kernel.scratch(self.dot.input_type, band_size if plan.packs_input else 1)
            with kernel.loop(tasks, first_task) as task:
                *image, band_row, band_column, panel = kernel.unravel(task, counts)
                patch = Patch(
                    image,
                    *kernel.even_block_of(band_row, self.rows.outputs, height),
                    *kernel.even_block_of(band_column, self.columns.outputs, width, plan.pixels),
                )
                # A row's last tile is computed whole, and only its real pixels are written.
                tiles = kernel.let(ceil_div(patch.width, plan.pixels))
                # A thread's tasks are consecutive, so it packs a band once for all panels.
                with kernel.when(plan.packs_input and equal(minimum(panel, task - first_task), 0)):
                    self._pack_band(replace(patch, width=tiles * plan.pixels))
                with kernel.loop(patch.height) as row, kernel.loop(tiles) as tile:
                    column = kernel.let(tile * plan.pixels)
                    if not plan.packs_input:
                        column = kernel.let(minimum(column, patch.width - plan.pixels))
                    tile_inputs = self._tile_inputs(patch, row, column)
                    self._accumulate([*image, panel], tile_inputs, row * self.band_tiles + tile)
                    self._write_tile(patch, panel, row, column)

    def _tile_inputs(self, patch: Patch, row: Index, column: Index) -> Tensor:
        """Return a tile's inputs, indexed by pixel, window row and window column."""
        if not self.plan.packs_input:
            start = self.source.offset_of([*patch.batch, patch.top + row, patch.left + column, 0])
            steps = (self.source.strides[-2], 0, 0)
            return Tensor(self.source.memory, self.kernel.let(start), (), steps)
        rows, columns, pitch = self.rows, self.columns, self.plan.pitch
        pixel = row * (rows.output_step * columns.extent) + column * columns.output_step
        steps = (
            columns.output_step * pitch,
            rows.kernel_step * columns.extent * pitch,
            columns.kernel_step * pitch,
        )
        return Tensor(self.band, self.kernel.let(pixel * pitch), (), steps)

    def _pack_band(self, patch: Patch) -> None:
        """Pack a band's input. Padding channels may hold any value, because their weights are 0."""
        kernel, plan = self.kernel, self.plan
        channels = self.source.shape[-1]
        strides = self.source.strides[-2:]
        is_dense = is_static(*strides) and strides == (channels, 1)
        if is_dense and plan.pitch == channels and not self.columns.unfolded:
            zero, convert = kernel.let(self.zero.load([0])), self.dot.as_input
            pack_lines(kernel, self.source, plan.band, patch, self.band, 1, zero, convert)
            return
        lanes = kernel.target.vector_bytes if self.source.strides[-1] == 1 else 1

        def copy_pixel(pixel: Index, index: list[Index] | None) -> None:
            def put(at: Index, count: int) -> None:
                if index is None:
                    values = self.zero.load([0], count)
                else:
                    values = self.source.load([*index, at], count)
                self.band.store(pixel * plan.pitch + at, self.dot.as_input(values))

            kernel.for_vectors(channels, channels, lanes, put)

        pack_pixels(kernel, self.source, plan.band, patch, copy_pixel)

    def _accumulate(self, panel: list[Index], tile_inputs: Tensor, tile: Index) -> None:
        """Leave a tile's sums at the start of ``self.sums``."""
        kernel, plan, dot, columns = self.kernel, self.plan, self.dot, self.columns
        runs, blocks = plan.runs, plan.blocks
        if columns.kernel_step == 1 and plan.pitch == blocks * dot.block_channels:
            runs, blocks = 1, runs * blocks  # A row of the window is contiguous.
        counts = [self.rows.window.kernel_size, runs, blocks]
        parts = range(0, plan.panel, plan.lanes)
        starts = [kernel.let(self.starts.load([*panel, at], plan.lanes)) for at in parts]
        # A chain's int16 sums take all the registers, so its accumulators stay in memory.
        in_memory = dot.is_chained and dot.steps > 1
        registers = [[kernel.register(start) for start in starts] for _ in range(plan.pixels)]
        if in_memory:
            # They move between the halves of `self.sums` with each block, and end in the first.
            # At a fixed address, LLVM would move them to registers, and spill the int16 sums.
            size, first_half = plan.pixels * plan.panel, product_of(counts) % 2
            halves = [kernel.register(half * size) for half in (first_half, 1 - first_half)]
            _copy(registers, self._stored_sums(0, first_half * size))
        first_weight = kernel.let(self.weights.offset_of([*panel, 0]))
        with nested(kernel, counts) as (ky, run, block):
            first = kernel.let(tile_inputs.offset_of([0, ky, run]) + block * dot.block_channels)
            inputs = Tensor(tile_inputs.memory, first, (), (tile_inputs.strides[0], 1))
            number = kernel.let((ky * runs + run) * blocks + block)
            if plan.streams_weights:
                self._prefetch(first_weight, tile, number)
            sums: Accumulators = registers
            if in_memory:
                read, written = (kernel.let(half.get()) for half in halves)
                sums = self._stored_sums(read, written)
                halves[0].set(written)
                halves[1].set(read)
            start = kernel.let(first_weight + number * self.block_bytes)
            multiply_block(kernel, dot, sums, inputs, self.weights.memory, start)
        if not in_memory:
            _copy(registers, self._stored_sums(0, 0))

    def _stored_sums(self, read: Index, written: Index) -> Accumulators:
        plan, size = self.plan, self.plan.pixels * self.plan.panel
        return [
            [
                StoredSum(self.sums, plan.lanes, read + at, written + at)
                for at in range(first, first + plan.panel, plan.lanes)
            ]
            for first in range(0, size, plan.panel)
        ]

    def _prefetch(self, first_weight: Index, tile: Index, block: Index) -> None:
        """Prefetch the next panel's weights, spread evenly over the tiles of this band."""
        share = ceil_div(self.block_bytes, self.rows.outputs * self.band_tiles)
        done = (tile * (self.panel_bytes // self.block_bytes) + block) * share
        for ahead in range(0, share, CACHE_LINE):
            self.weights.memory.prefetch(first_weight + self.panel_bytes + done + ahead)

    def _write_tile(self, patch: Patch, panel: Index, row: Index, column: Index) -> None:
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


def _copy(source: Accumulators, destination: Accumulators) -> None:
    for source_row, row in zip(source, destination, strict=True):
        for value, acc in zip(source_row, row, strict=True):
            acc.set(value.get())
