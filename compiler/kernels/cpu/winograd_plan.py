"""Chooses the tile size and register blocks of a Winograd convolution, by estimated cost."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from compiler.graph.dims import Dim, ceil_div, estimate, is_static
from compiler.kernels.cpu.input_packing import expected_width
from compiler.kernels.cpu.microkernel import (
    fits_in_registers,
)
from compiler.kernels.cpu.winograd_transforms import (
    MAX_POINTS,
    Algorithm,
    Matrix,
    algorithm,
)
from compiler.kernels.views import View
from compiler.kernels.window import Window2D, WindowAxis, window_area
from compiler.targets import Target

# The largest `error_growth`, where F(4x4, 3x3) has 4.8. Sums over more than this many channels
# gather more error, and so are allowed less growth.
_MAX_ERROR_GROWTH, _MANY_CHANNELS = 25, 256
_MAX_OUTPUTS = 7
_MAX_STRIDE = 2
# Transformed weights may be this many times larger than the originals, or up to this many bytes.
_MAX_GROWTH, _SMALL_BYTES = 4, 4 << 20

# Costs are counted in vector multiply-adds. A transform loads and stores, and sums terms.
_MOVE_COST, _TERM_COST = 0.8, 0.6
# Direct convolution copies each vector of its input into a padded band.
_PACKING_COST = 8
# Storing a group's sums takes as long as multiplying this many channels.
_STORE_CHANNELS = 3
_WEIGHT_BYTES_PER_COST = {16: 3.0, 32: 3.0, 64: 5.0}
# Each unit of error growth must save this share of the time, so that small gains cost no accuracy.
_ERROR_PRICE = 0.005


@dataclass(frozen=True)
class TiledAxis:
    """One spatial axis, split into tiles of ``outputs`` outputs that lie a dilation apart."""

    window: WindowAxis
    outputs: int

    @property
    def algorithm(self) -> Algorithm:
        return algorithm(self.outputs, self.window.kernel_size, self.window.stride)

    def count_tiles(self, size: Dim) -> Dim:
        return ceil_div(size, self.outputs * self.window.dilation) * self.window.dilation


@dataclass(frozen=True)
class WinogradPlan:
    """The tile shape and block sizes of one convolution, with their estimated cost.

    A *group* of ``tiles`` tiles by a *panel* of ``vectors`` vectors of filters is accumulated in
    registers. A *block* of ``groups`` groups is transformed at a time, and reads the weights once.
    """

    axes: tuple[TiledAxis, TiledAxis]
    lanes: int
    vectors: int
    tiles: int
    groups: int
    cost: float

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors

    @property
    def products(self) -> int:
        return self.axes[0].algorithm.products * self.axes[1].algorithm.products

    @property
    def filter_transform(self) -> Matrix:
        """The matrix that turns a window's weights into those that the kernel reads."""
        rows, columns = (axis.algorithm for axis in self.axes)
        down, across = (way.filter_transform[: way.weights] for way in (rows, columns))
        return np.kron(down, across).astype(np.float64)


def winograd_plans(
    target: Target, source: View, output: View, window: Window2D, max_growth: float
) -> list[WinogradPlan]:
    """Return a plan for each usable tile shape, if any.

    Both views are ``(batch, height, width, channels)``. ``max_growth`` is how many times larger
    than the originals the model can afford its transformed weights to be.
    """
    lanes, channels = target.vector_bytes // source.itemsize, source.shape[-1]
    dense = source.strides[-1] == 1 and source.dtype == "float32"
    if not dense or min(channels, output.shape[-1]) < lanes:
        return []
    # Weights no larger than the layer's own tensors are few enough, whatever their growth.
    tensor_bytes = (estimate(source.size) + estimate(output.size)) * source.itemsize
    small = max(_SMALL_BYTES, tensor_bytes) // (channels * output.shape[-1] * source.itemsize)
    max_weights = max(min(_MAX_GROWTH, max_growth) * window_area(window), small)
    max_error = _MAX_ERROR_GROWTH * math.sqrt(min(_MANY_CHANNELS / channels, 1))
    return [
        _plan(target, channels, output, (rows, columns))
        for rows, columns in itertools.product(*map(_tilings, window))
        if rows.outputs * columns.outputs > 1
        and rows.algorithm.weights * columns.algorithm.weights <= max_weights
        and rows.algorithm.error_growth * columns.algorithm.error_growth <= max_error
    ]


def direct_cost(target: Target, source: View, output: View, window: Window2D) -> float:
    """Return the estimated cost of direct convolution, to compare with a plan's."""
    batch, height, width, filters = output.shape
    pixels = max(estimate(batch), 1) * expected_width(height) * expected_width(width)
    vectors = ceil_div(filters * source.itemsize, target.vector_bytes)
    weights = window_area(window) * source.shape[-1] * vectors
    inputs = pixels * window[0].stride * window[1].stride * source.shape[-1] * source.itemsize
    packing = _PACKING_COST * inputs / target.vector_bytes
    return _cost_with_weight_traffic(target, weights * pixels + packing, weights, 1)


def _tilings(window_axis: WindowAxis) -> list[TiledAxis]:
    if window_axis.stride > _MAX_STRIDE or (window_axis.stride > 1 and window_axis.dilation > 1):
        return []
    longest = ceil_div(window_axis.kernel_size, window_axis.stride)
    limit = 1 if longest == 1 else min(_MAX_OUTPUTS, MAX_POINTS + 1 - longest)
    return [TiledAxis(window_axis, outputs) for outputs in range(1, limit + 1)]


def _plan(
    target: Target, channels: int, output: View, axes: tuple[TiledAxis, TiledAxis]
) -> WinogradPlan:
    batch, height, width, filters = output.shape
    lanes = target.vector_bytes // output.itemsize
    rows, columns = (axis.algorithm for axis in axes)
    products = rows.products * columns.products
    count = max(estimate(batch), 1)
    for axis, size in zip(axes, (height, width), strict=True):
        count *= axis.count_tiles(expected_width(size))
    filter_vectors = ceil_div(filters, lanes)

    def step_cost(shape: tuple[int, int]) -> float:
        tiles, vectors = shape
        # With a dynamic tile count, half of the last group is unused on average.
        groups = ceil_div(count, tiles) if is_static(output.size) else count / tiles + 0.5
        step = max(tiles * vectors, 1.2 * (tiles + vectors), 9) + 0.16 * tiles + 0.5 * vectors + 0.4
        return float(groups * ceil_div(filter_vectors, vectors) * step)

    shapes = itertools.product(range(1, 15), range(1, 5))
    tiles, vectors = min(
        (shape for shape in shapes if fits_in_registers(target, *shape)), key=step_cost
    )

    weights = (
        rows.weights * columns.weights * channels * ceil_div(filter_vectors, vectors) * vectors
    )
    group_bytes = products * tiles * (channels + lanes * vectors) * output.itemsize
    stays_cached = weights * target.vector_bytes <= target.l2_bytes // 2
    groups = (
        1 if stays_cached else max(target.l2_bytes * 3 // 4 // group_bytes, ceil_div(14, tiles))
    )
    groups = min(groups, ceil_div(count, tiles))

    inputs = _transform_cost(columns.input_transform, rows.input_transform)
    outputs = _transform_cost(rows.output_transform, columns.output_transform)
    work = products * (channels + _STORE_CHANNELS) * step_cost((tiles, vectors))
    cost = _cost_with_weight_traffic(target, work, weights, ceil_div(count, tiles * groups))
    cost += count * (inputs * ceil_div(channels, lanes) + outputs * filter_vectors)
    cost *= 1 + _ERROR_PRICE * rows.error_growth * columns.error_growth
    return WinogradPlan(axes, lanes, vectors, tiles, groups, cost)


def _transform_cost(first: Matrix, second: Matrix) -> float:
    """Return the cost of transforming a tile of vectors along one axis, and then the other."""

    def one_line(matrix: Matrix) -> float:
        return _MOVE_COST * sum(matrix.shape) + _TERM_COST * int(np.count_nonzero(matrix.round(9)))

    return float(one_line(first) * second.shape[1] + one_line(second) * first.shape[0])


def _cost_with_weight_traffic(target: Target, work: float, vectors: int, passes: int) -> float:
    """Add the cost of reading weights from main memory, which the first pass mostly hides."""
    memory_cost = vectors * target.vector_bytes / _WEIGHT_BYTES_PER_COST[target.vector_bytes]
    return work + max(memory_cost - work / passes, 0) + 0.2 * min(memory_cost, work / passes)
