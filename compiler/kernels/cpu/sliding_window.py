"""Depthwise convolution and pooling, which slide a window over each channel separately.

Common float32 depthwise layers use `separable` instead. This kernel takes any type and window.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import tirx

from compiler.graph.dims import Dim, ceil_div, is_static, product
from compiler.kernels.builder import Kernel, KernelBuilder, nested, product_of
from compiler.kernels.cpu.input_packing import Patch, expected_width, pack_pixels, plan_band
from compiler.kernels.epilogue import Epilogue, EpilogueWriter
from compiler.kernels.expressions import (
    Expr,
    Index,
    all_of,
    as_index,
    at_least,
    constant,
    lowest,
    minimum,
    positions,
    select,
    splat,
)
from compiler.kernels.views import View
from compiler.kernels.window import Window2D, WindowAxis, average_divider, window_area
from compiler.targets import Target

_MAX_UNROLLED_KERNEL_SIZE = 7

# Takes a window row and column, the first channel and the lanes. Returns the function that updates
# an accumulator with the input at that position.
_Update = Callable[[Index, Index, Index, int], Callable[[Expr, Expr], Expr]]


def depthwise_convolution(
    target: Target, source: View, weights: View, window: Window2D, epilogue: Epilogue
) -> Kernel:
    """Build a depthwise convolution.

    Images are ``(batch, height, width, channels)``, and weights ``(rows, columns, channels)``.
    """
    kernel = KernelBuilder("depthwise_convolution", target)
    filters = kernel.bind(weights)

    def update_at(row: Index, column: Index, channel: Index, lanes: int) -> Callable[..., Expr]:
        weight = kernel.let(filters.load([row, column, channel], lanes))
        return lambda acc, value: value * weight + acc

    return _sliding_window(kernel, source, window, epilogue, 0, update_at)


def max_pool(target: Target, source: View, window: Window2D, epilogue: Epilogue) -> Kernel:
    """Build MaxPool over channels-last images."""
    kernel = KernelBuilder("max_pool", target)
    return _sliding_window(
        kernel, source, window, epilogue, lowest(source.dtype), lambda *_: at_least
    )


def average_pool(
    target: Target,
    source: View,
    window: Window2D,
    counted: tuple[tuple[Dim, Dim], tuple[Dim, Dim]],
    epilogue: Epilogue,
) -> Kernel:
    """Build AveragePool over channels-last images. `average_divider` explains ``counted``."""
    kernel = KernelBuilder("average_pool", target)
    divide = average_divider(kernel, window, counted)
    return _sliding_window(
        kernel, source, window, epilogue, 0, lambda *_: lambda a, b: a + b, divide
    )


def _sliding_window(
    kernel: KernelBuilder,
    view: View,
    window: Window2D,
    epilogue: Epilogue,
    identity: float,
    update_at: _Update,
    finish: Callable[[Expr, Index, Index, int], Expr] = lambda acc, *_: acc,
) -> Kernel:
    """Write the loops that the three kernels share.

    A row of accumulators for one block of channels stays in registers, and its band in L1.
    """
    source, writer = kernel.bind(view), EpilogueWriter(kernel, epilogue)
    batch, height, width, channels = writer.output.shape
    lanes, pixels = _choose_tile(kernel, view.dtype, epilogue.output.shape)
    budget = kernel.target.l1_bytes * 3 // 4 // (lanes * view.itemsize)
    rows, columns = plan_band(window, epilogue.output.shape[1:3], pixels, budget)
    counts = [
        batch,
        ceil_div(height, rows.outputs),
        ceil_div(width, columns.outputs),
        ceil_div(channels, lanes),
    ]
    fill = constant(identity, view.dtype, lanes)
    unrolled = window[1].kernel_size if window[1].kernel_size <= _MAX_UNROLLED_KERNEL_SIZE else 1

    def write_tile(patch: Patch, channel: Index, row: Index, column: Index) -> None:
        accumulators = [kernel.register(fill) for _ in range(pixels)]
        with (
            kernel.loop(window[0].kernel_size) as ky,
            kernel.loop(window[1].kernel_size // unrolled) as kx_start,
        ):
            line = (row * rows.output_step + ky * rows.kernel_step) * columns.extent
            start = kernel.let(line + column * columns.output_step + kx_start * columns.kernel_step)
            for kx in range(unrolled):
                update = update_at(ky, kx_start + kx, channel, lanes)
                for pixel, acc in enumerate(accumulators):
                    at = pixel * columns.output_step + kx * columns.kernel_step
                    value = kernel.let(band.load(start * lanes + at * lanes, lanes))
                    acc.set(update(acc.get(), value))
        for pixel, acc in enumerate(accumulators):
            results.store(pixel * lanes, acc.get())
        y, x = patch.top + row, patch.left + column

        def result(pixel: Index, start: int, count: int) -> Expr:
            return finish(results.load(pixel * lanes + start, count), y, x + pixel, count)

        count = kernel.let(minimum(patch.width - column, pixels))
        writer.write_row([*patch.batch, y, x, channel], count, lanes, result)

    work = epilogue.output.size * window_area(window) // 4
    with kernel.share(product_of(counts), work) as (first_task, tasks):
        band = kernel.scratch(view.dtype, rows.extent * columns.extent * lanes)
        results = kernel.scratch(view.dtype, pixels * lanes)
        with kernel.loop(tasks, first_task) as task:
            image, band_row, band_column, block = kernel.unravel(task, counts)
            # The last block overlaps the one before it, so that it is a full vector too.
            channel = kernel.let(minimum(block * lanes, channels - lanes))
            patch = Patch(
                [image],
                *kernel.even_block_of(band_row, rows.outputs, height),
                *kernel.even_block_of(band_column, columns.outputs, width, pixels),
            )
            tiles = kernel.let(ceil_div(patch.width, pixels))

            def copy(pixel: Index, index: list[Index] | None) -> None:
                value = fill if index is None else source.load([*index, channel], lanes)
                band.store(pixel * lanes, value)

            whole_tiles = replace(patch, width=tiles * pixels)
            pack_pixels(kernel, source, (rows, columns), whole_tiles, copy)
            with kernel.loop(patch.height) as row, kernel.loop(tiles) as tile:
                write_tile(patch, channel, row, kernel.let(tile * pixels))
    return kernel.finish()


def _choose_tile(kernel: KernelBuilder, dtype: str, shape: tuple[Dim, ...]) -> tuple[int, int]:
    """Return the lanes of a channel block and the pixels of a tile that waste the least work."""
    width, channels = expected_width(shape[2]), shape[3]
    if not is_static(channels):
        return 1, 8
    vector = kernel.lanes(dtype)
    vectors = min((2, 1), key=lambda count: ceil_div(channels, count * vector) * count)
    max_pixels = min(kernel.target.vector_registers * 5 // 8 // vectors, 10, width)
    pixels = min(
        range(max_pixels, max_pixels // 2, -1),
        key=lambda count: ceil_div(width, count) * (count + 1),
    )
    # LLVM keeps a vector in registers only if its length is a power of two.
    return min(vectors * vector, 1 << max(channels.bit_length() - 1, 0)), pixels


def max_pool_with_indices(
    target: Target,
    source: View,
    window: Sequence[WindowAxis],
    values: View,
    indices: View,
    column_major: bool,
) -> Kernel:
    """Build MaxPool with its Indices output, over any number of spatial axes.

    All views are channels-last, but an index counts through the source as if it were
    channels-first. Of equal maxima, the first wins.
    """
    kernel = KernelBuilder("max_pool_with_indices", target)
    data, maxima, places = map(kernel.bind, (source, values, indices))
    _, *sizes, channels = data.shape
    paddings = [kernel.size(window_axis.padding) for window_axis in window]
    axes = range(len(sizes))
    steps = [product_of(sizes[:axis] if column_major else sizes[axis + 1 :]) for axis in axes]
    work = values.size * product(window_axis.kernel_size for window_axis in window)

    with kernel.parallel(maxima.shape[:-1], work) as (image, *point):

        def pool(channel: Index, lanes: int) -> None:
            best = kernel.register(constant(lowest(source.dtype), source.dtype, lanes))
            where = kernel.register(constant(-1, "int64", lanes))
            with nested(kernel, [window_axis.kernel_size for window_axis in window]) as offsets:
                pixel = [
                    kernel.let(
                        as_index(at * window_axis.stride + offset * window_axis.dilation - padding)
                    )
                    for at, offset, window_axis, padding in zip(
                        point, offsets, window, paddings, strict=True
                    )
                ]
                inside = [tirx.And(pixel[axis] >= 0, pixel[axis] < sizes[axis]) for axis in axes]
                with kernel.when(all_of(*inside)):
                    value = kernel.let(data.load([image, *pixel, channel], lanes))
                    wins = kernel.let(tirx.Or(value > best.get(), where.get() < 0))
                    flat = sum(pixel[axis] * steps[axis] for axis in axes)
                    best.set(select(wins, value, best.get()))
                    where.set(select(wins, splat(flat, lanes), where.get()))
            plane = positions(image * channels + channel, lanes) * product_of(sizes)
            maxima.store([image, *point, channel], best.get())
            places.store([image, *point, channel], where.get() + plane)

        kernel.for_vectors(channels, channels, kernel.lanes(source.dtype), pool)
    return kernel.finish()
