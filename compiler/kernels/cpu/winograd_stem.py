"""Winograd convolution for a network's stem: a large window over an image's few channels.

So few channels cannot fill a vector, which `winograd` needs for its transforms. Here only the
vertical axis is transformed, with vectors along the image's lines, and the horizontal axis is
convolved directly. A strided window is a sum of unstrided ones, its *phases*. They are padded to
the same number of rows, so that they share their interpolation points and one output transform.

The kernel also takes the other layers whose channels or filters are too few for `winograd`.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

import numpy as np

from compiler.graph.dims import ceil_div
from compiler.kernels.builder import Kernel, KernelBuilder, nested, product_of
from compiler.kernels.cpu.convolution_plan import plan_convolution
from compiler.kernels.cpu.input_packing import (
    BandAxis,
    Patch,
    expected_width,
    line_planes,
    pack_lines,
)
from compiler.kernels.cpu.microkernel import (
    cache_line_elements,
    multiply_add,
    unroll_factor,
    zeroed_tile,
)
from compiler.kernels.cpu.winograd_transforms import (
    Algorithm,
    Matrix,
    algorithm,
    transform_inputs,
    transform_outputs,
)
from compiler.kernels.epilogue import Epilogue, EpilogueWriter
from compiler.kernels.expressions import Expr, Index, minimum
from compiler.kernels.memory import Tensor
from compiler.kernels.views import View
from compiler.kernels.window import Window2D, window_area
from compiler.targets import Target

STEM_KERNEL = "winograd_stem"
# More points would round too much, and more outputs would save little.
_MAX_POINTS, _MAX_OUTPUTS = 9, 6
# With more channels, the input of even one tile would overflow L1.
_MAX_CHANNELS = 64
# The filter transform is a dense matrix, which grows with the square of the window's area.
_MAX_WINDOW_AREA = 256
# What the transforms cost for each vector that they read, in vector multiply-adds.
_INPUT_COST, _OUTPUT_COST = 6, 6
# A smaller saving is not worth the rounding error.
_WORTHWHILE = 0.8


@dataclass(frozen=True)
class StemPlan:
    """The band that one task computes, and its register tile of ``pixels`` by ``vectors``."""

    window: Window2D
    band: tuple[BandAxis, BandAxis]
    planes: int
    lanes: int
    pixels: int
    vectors: int

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors

    @property
    def algorithm(self) -> Algorithm:
        """The algorithm for one phase."""
        rows = self.band[0]
        return algorithm(rows.outputs, rows.window.kernel_size // rows.window.stride)

    @property
    def filter_transform(self) -> Matrix:
        """The matrix that turns a window's weights into those of each point, phase and column."""
        (rows, columns), matrix = self.window, self.algorithm.filter_transform
        padded = np.eye(self.band[0].window.kernel_size, rows.kernel_size)
        phases = padded.reshape(-1, rows.stride, rows.kernel_size)
        whole = np.einsum("pt,tsy,cx->pscyx", matrix, phases, np.eye(columns.kernel_size))
        return np.asarray(whole.reshape(-1, window_area(self.window)))


def plan_stem(target: Target, source: View, output: View, window: Window2D) -> StemPlan | None:
    """Return a plan, unless direct convolution is about as fast or the input's lines have gaps.

    Both views are ``(batch, height, width, channels)``.
    """
    down, across = window
    planes, channels = line_planes(source), source.shape[-1]
    if not planes or channels > _MAX_CHANNELS or source.dtype != "float32" or down.dilation > 1:
        return None
    if window_area(window) > _MAX_WINDOW_AREA:
        return None
    direct = plan_convolution(target, source, output, window)
    taps = ceil_div(down.kernel_size, down.stride)
    height, width = map(expected_width, output.shape[1:3])
    vectors = ceil_div(output.shape[-1], direct.lanes)

    def cost(outputs: int) -> float:
        points = outputs + taps - 1
        # The products of the rows that pad the phases are left out at the last point.
        lines = (outputs - 1) * down.stride + down.kernel_size
        sums = (lines * across.kernel_size * channels + _OUTPUT_COST * points) * vectors
        inputs = points * down.stride * across.stride * channels / direct.lanes
        return float(ceil_div(height, outputs) * (sums + _INPUT_COST * inputs))

    outputs = min(range(2, min(_MAX_OUTPUTS, _MAX_POINTS + 1 - taps) + 1), key=cost, default=0)
    limit = _WORTHWHILE * height * window_area(window) * channels * vectors
    if taps == 1 or not outputs or cost(outputs) >= limit:
        return None
    rows = BandAxis(replace(down, kernel_size=taps * down.stride), outputs)
    tile_bytes = rows.extent * direct.pixels * across.stride * channels * source.itemsize
    tiles = ceil_div(width, direct.pixels)
    strips = ceil_div(tiles * tile_bytes, target.l2_bytes // 4)
    columns = BandAxis(across, ceil_div(tiles, strips) * direct.pixels)
    if columns.unfolded:
        return None
    return StemPlan(window, (rows, columns), planes, direct.lanes, direct.pixels, direct.vectors)


def winograd_stem(
    target: Target, plan: StemPlan, source: View, weights: View, epilogue: Epilogue
) -> Kernel:
    """Build the kernel. The weights are ``(panels, k, panel)``, made by the filter transform."""
    kernel = KernelBuilder(STEM_KERNEL, target)
    _Stem(kernel, plan, source, weights, epilogue).write()
    return kernel.finish()


class _Stem:
    """Writes the loops. Outermost first: band, panel, tile, point, phase, column, channel."""

    def __init__(
        self, kernel: KernelBuilder, plan: StemPlan, source: View, weights: View, epilogue: Epilogue
    ) -> None:
        self.kernel, self.plan = kernel, plan
        self.source = kernel.bind(source)
        self.weights = kernel.bind(weights)
        self.writer = EpilogueWriter(kernel, epilogue)
        self.work = epilogue.output.size * weights.shape[-2] // plan.lanes
        self.rows, self.columns = plan.band
        self.points, self.phases = plan.algorithm.products, self.rows.window.stride
        self.channels: int = source.shape[-1]
        self.pixel_floats = self.channels // plan.planes
        self.line = self.columns.extent * self.pixel_floats

    def write(self) -> None:
        kernel, plan, rows, columns = self.kernel, self.plan, self.rows, self.columns
        batch, height, width, filters = self.writer.output.shape
        counts = [batch, ceil_div(height, rows.outputs), ceil_div(width, columns.outputs)]
        with kernel.share(product_of(counts), self.work) as (first_task, tasks):
            self.band = kernel.scratch("float32", plan.planes * rows.extent * self.line)
            self.sums = kernel.scratch("float32", self.points * plan.pixels * plan.panel)
            with kernel.loop(tasks, first_task) as task:
                image, down, across = kernel.unravel(task, counts)
                patch = Patch(
                    [image],
                    *kernel.block_of(down, rows.outputs, height),
                    *kernel.block_of(across, columns.outputs, width),
                )
                self._transform_inputs(patch)
                tiles = kernel.let(ceil_div(patch.width, plan.pixels))
                with nested(kernel, [ceil_div(filters, plan.panel), tiles]) as (panel, tile):
                    with kernel.loop(self.points) as point:
                        self._prefetch(patch, panel, tile, point)
                        self._multiply(panel, tile, point)
                    self._write_tile(patch, panel, tile)

    def _transform_inputs(self, patch: Patch) -> None:
        """Pack the band's input, padded to its full size, and transform it in place."""
        kernel, plan = self.kernel, self.plan
        whole = replace(patch, height=self.rows.outputs, width=self.columns.outputs)
        pack_lines(kernel, self.source, plan.band, whole, self.band, plan.planes)
        run = self.phases * self.line
        with kernel.loop(plan.planes) as plane:

            def transform(at: Index, lanes: int) -> None:
                first = kernel.let(plane * (self.points * run) + at)
                places = [first + point * run for point in range(self.points)]
                values = [kernel.let(self.band.load(place, lanes)) for place in places]
                results = transform_inputs(kernel, plan.algorithm.input_transform, values)
                for place, value in zip(places, results, strict=True):
                    self.band.store(place, value)

            kernel.for_vectors(run, run, kernel.lanes("float32"), transform)

    def _prefetch(self, patch: Patch, panel: Index, tile: Index, point: Index) -> None:
        """Prefetch one row of the tile's outputs for each point."""
        plan, output = self.plan, self.writer.output
        y, x = patch.top + minimum(point, self.rows.outputs - 1), patch.left + tile * plan.pixels
        first = self.kernel.let(output.offset_of([*patch.batch, y, x, panel * plan.panel]))
        lines = range(0, plan.panel, cache_line_elements(output))
        for pixel, ahead in itertools.product(range(plan.pixels), lines):
            output.memory.prefetch(first + pixel * output.strides[-2] + ahead)

    def _multiply(self, panel: Index, tile: Index, point: Index) -> None:
        """Sum one point of a tile over the phases, the window's columns and the channels."""
        kernel, plan, columns = self.kernel, self.plan, self.columns
        sums = zeroed_tile(kernel, "float32", plan.pixels, plan.vectors, plan.lanes)
        channel_step = self.rows.extent * self.line if plan.planes > 1 else 1
        strides = (columns.output_step * self.pixel_floats, channel_step)
        width, unroll = columns.window.kernel_size, unroll_factor(self.channels)
        # The last point has the weights of each phase's last row, and so those of padding are 0.
        padding = self.rows.window.kernel_size - plan.window[0].kernel_size
        phases = self.phases - padding * (point // (self.points - 1))
        with nested(kernel, [phases, width, self.channels // unroll]) as (phase, column, block):
            line = point * self.phases + phase
            x = tile * (plan.pixels * columns.output_step) + column * columns.kernel_step
            start = line * self.line + x * self.pixel_floats + block * (unroll * channel_step)
            inputs = Tensor(self.band, kernel.let(start), (), strides)
            step = (line * width + column) * self.channels + block * unroll
            weights = kernel.let(self.weights.offset_of([panel, step, 0]))
            # This keeps LLVM from holding inputs for later columns, which would spill the sums.
            self.weights.memory.prefetch(weights)
            for channel in range(unroll):
                values = [inputs.load([pixel, channel]) for pixel in range(plan.pixels)]
                row = weights + channel * plan.panel
                multiply_add(kernel, sums, values, self.weights.memory, row)
        first = kernel.let(point * (plan.pixels * plan.panel))
        for number, register in enumerate(itertools.chain(*sums)):
            self.sums.store(first + number * plan.lanes, register.get())

    def _write_tile(self, patch: Patch, panel: Index, tile: Index) -> None:
        """Transform a tile's sums into its rows of outputs, in place, and write those."""
        kernel, plan = self.kernel, self.plan
        size, filters = plan.pixels * plan.panel, self.writer.output.shape[-1]
        with kernel.loop(plan.pixels * plan.vectors) as vector:
            places = [vector * plan.lanes + point * size for point in range(self.points)]
            values = [kernel.let(self.sums.load(place, plan.lanes)) for place in places]
            results = transform_outputs(kernel, plan.algorithm.output_transform, values)
            for place, value in zip(places, results, strict=False):
                self.sums.store(place, value)

        column, pixels = kernel.block_of(tile, plan.pixels, patch.width)
        first, count = kernel.block_of(panel, plan.panel, filters)
        with kernel.loop(patch.height) as row:

            def write(at: Index, lanes: int) -> None:
                def result(pixel: Index, start: int, count: int) -> Expr:
                    return self.sums.load(row * size + pixel * plan.panel + at + start, count)

                corner = [*patch.batch, patch.top + row, patch.left + column, first + at]
                self.writer.write_row(corner, pixels, lanes, result)

            kernel.for_vectors(count, filters, plan.panel, write)
