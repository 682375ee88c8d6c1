"""Depthwise convolution of uint8 images with int8 weights, accumulated exactly in int32.

A dot-product instruction sums ``depth`` neighbours in memory, but channels must stay apart here.
So the band is packed as *words*: each holds one channel's inputs from ``depth`` rows of the window.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from compiler.graph.dims import ceil_div, round_up
from compiler.kernels.builder import Kernel, KernelBuilder, nested, product_of
from compiler.kernels.cpu.input_packing import Patch, expected_width, pack_pixels, plan_band
from compiler.kernels.cpu.integer_dot import Dot
from compiler.kernels.epilogue import Epilogue, EpilogueWriter
from compiler.kernels.expressions import (
    Expr,
    Index,
    cast,
    lanes_of,
    like,
    minimum,
    reinterpret,
    slice_vector,
    vector_type,
)
from compiler.kernels.views import View
from compiler.kernels.window import Window2D, window_area
from compiler.targets import Target

_MIN_BLOCK = 16
_MAX_TILE_PIXELS = 8


def block_channels(target: Target) -> int:
    """Return the number of channels that a tile computes."""
    return max(target.vector_bytes // 2, _MIN_BLOCK)


def pack_depthwise_weights(target: Target, dot: Dot, weights: NDArray[np.int8]) -> NDArray[Any]:
    """Pack ``(channels, rows, columns)`` as ``(words, columns, channels * depth)``.

    Rows of zeros come first, to fill the words. The channels are padded to at least one block.
    """
    channels, rows, columns = weights.shape
    spare = max(block_channels(target) - channels, 0), round_up(rows, dot.depth) - rows
    padded = np.pad(weights, ((0, spare[0]), (spare[1], 0), (0, 0)))
    words = padded.reshape(len(padded), -1, dot.depth, columns).transpose(1, 3, 0, 2)
    return words.reshape(*words.shape[:2], -1).astype(dot.weight_type)


def integer_depthwise(
    target: Target,
    dot: Dot,
    source: View,
    zero: View,
    packed: tuple[View, View],
    window: Window2D,
    epilogue: Epilogue,
) -> Kernel:
    """Build the kernel.

    Source and output are ``(batch, height, width, channels)``, and ``zero`` holds the source's zero
    point. ``packed`` is the weights and the initial sums, both padded to at least one block.
    """
    kernel = KernelBuilder("integer_depthwise", target)
    _IntegerDepthwise(kernel, dot, source, zero, packed, window, epilogue).write()
    return kernel.finish()


class _IntegerDepthwise:
    """Writes the loops. Outermost first: band, block of channels, tile, window position."""

    def __init__(
        self,
        kernel: KernelBuilder,
        dot: Dot,
        source: View,
        zero: View,
        packed: tuple[View, View],
        window: Window2D,
        epilogue: Epilogue,
    ) -> None:
        self.kernel, self.dot, target = kernel, dot, kernel.target
        self.source, self.zero, self.weights, self.starts = map(
            kernel.bind, (source, zero, *packed)
        )
        self.writer = EpilogueWriter(kernel, epilogue)
        self.lanes, self.block = kernel.lanes("int32"), block_channels(target)
        self.used_lanes = min(self.block, source.shape[-1])
        self.word_type = "int32" if dot.depth > 1 else dot.input_type
        self.work = epilogue.output.size * window_area(window) // 4

        width = expected_width(epilogue.output.shape[2])
        fitting = max(target.vector_registers * 5 // 8 // (self.block // self.lanes), 1)
        self.pixels = min(
            range(min(fitting, _MAX_TILE_PIXELS, width), 0, -1),
            key=lambda count: ceil_div(width, count) * (count + 1),
        )
        budget = target.l1_bytes * 3 // 4 // (self.block * np.dtype(self.word_type).itemsize)
        self.rows, self.columns = plan_band(window, epilogue.output.shape[1:3], self.pixels, budget)
        # The distance from a word to the one for the window's next row. The band has a margin of
        # this size, from which its first words take inputs that only meet weights of 0.
        self.row_step = self.rows.kernel_step * self.columns.extent * self.block

    def write(self) -> None:
        kernel, rows, columns, pixels = self.kernel, self.rows, self.columns, self.pixels
        batch, height, width, channels = self.writer.output.shape
        bands = [batch, ceil_div(height, rows.outputs), ceil_div(width, columns.outputs)]
        counts = [*bands, ceil_div(channels, self.block)]
        with kernel.share(product_of(counts), self.work) as (first_task, tasks):
            size = self.row_step + rows.extent * columns.extent * self.block
            self.band = kernel.scratch(self.word_type, size)
            self.sums = kernel.scratch("int32", columns.outputs * self.block)
            with kernel.loop(tasks, first_task) as task:
                image, band_row, band_column, block = kernel.unravel(task, counts)
                # The last block overlaps the one before it, so that it has the full width too.
                channel = kernel.let(minimum(block * self.block, channels - self.used_lanes))
                patch = Patch(
                    [image],
                    *kernel.even_block_of(band_row, rows.outputs, height),
                    *kernel.even_block_of(band_column, columns.outputs, width, pixels),
                )
                tiles = kernel.let(ceil_div(patch.width, pixels))
                self._pack_band(replace(patch, width=tiles * pixels), channel)
                with kernel.loop(patch.height) as row:
                    with kernel.loop(tiles) as tile:
                        self._accumulate(channel, row, kernel.let(tile * pixels))
                    self.writer.write_row(
                        [image, patch.top + row, patch.left, channel],
                        patch.width,
                        self.used_lanes,
                        lambda x, lane, count: self.sums.load(x * self.block + lane, count),
                    )

    def _pack_band(self, patch: Patch, channel: Index) -> None:
        """Make each word from the one above it: its oldest input shifts out, and a new one in."""
        dot, lanes = self.dot, self.used_lanes
        bits = 32 // dot.depth

        def copy_pixel(pixel: Index, index: list[Index] | None) -> None:
            if index is None:
                values = self.zero.load([0], lanes)
            else:
                values = self.source.load([*index, channel], lanes)
            words = cast(dot.as_input(values), self.word_type)
            if dot.depth > 1:
                above = reinterpret(self.band.load(pixel * self.block, lanes), "uint32")
                kept = reinterpret(above >> like(bits, above), "int32")
                words = kept | words << like(32 - bits, words)
            self.band.store(self.row_step + pixel * self.block, words)

        pack_pixels(self.kernel, self.source, (self.rows, self.columns), patch, copy_pixel)

    def _accumulate(self, channel: Index, row: Index, column: Index) -> None:
        kernel, dot, rows, columns, lanes = (
            self.kernel,
            self.dot,
            self.rows,
            self.columns,
            self.lanes,
        )
        parts = range(0, self.block, lanes)
        starts = [kernel.let(self.starts.load([channel + at], lanes)) for at in parts]
        tile = [[kernel.register(start) for start in starts] for _ in range(self.pixels)]
        words, side = self.weights.shape[:2]
        corner = row * rows.output_step * columns.extent + column * columns.output_step
        with nested(kernel, [words, side]) as (word, kx):
            # A word lies at the last of its rows, which is one row further on after the margin.
            last_row = rows.window.kernel_size - (words - 1 - word) * dot.depth
            start = (corner + kx * columns.kernel_step) * self.block + last_row * self.row_step
            start, size = kernel.let(start), self.block * dot.depth
            weights = self._split(self.weights.load([word, kx, channel * dot.depth], size))
            for pixel, accumulators in enumerate(tile):
                packed = self.band.load(
                    start + pixel * columns.output_step * self.block, self.block
                )
                inputs = self._split(tirx.reinterpret(vector_type(dot.input_type, size), packed))
                for acc, values, weight in zip(accumulators, inputs, weights, strict=True):
                    acc.set(dot.multiply_add(kernel, acc.get(), values, weight))
        for pixel, accumulators in enumerate(tile):
            for at, acc in zip(parts, accumulators, strict=True):
                self.sums.store((column + pixel) * self.block + at, acc.get())

    def _split(self, block: Expr) -> list[Expr]:
        """Return the parts of a block's inputs or weights that each accumulator takes."""
        block, width = self.kernel.let(block), self.lanes * self.dot.depth
        return [slice_vector(block, at, width) for at in range(0, lanes_of(block), width)]
