"""Packs the input that a band of outputs reads into contiguous, cache-sized scratch memory.

A *band* is a rectangle of output pixels that one task computes. Packing fills in the padding and
accepts any source layout, so the loops that follow need no border checks and have only constant
strides, whatever the image's size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from compiler.graph.dims import Dim, estimate, is_static
from compiler.kernels.builder import KernelBuilder
from compiler.kernels.expressions import (
    Expr,
    Index,
    all_of,
    as_index,
    clamp,
    constant,
    minimum,
    select,
    splat,
)
from compiler.kernels.memory import Memory, Tensor
from compiler.kernels.views import View
from compiler.kernels.window import Window2D, WindowAxis

_MIN_DYNAMIC_SIZE = 7


@dataclass(frozen=True)
class BandAxis:
    """One axis of a band of at most ``outputs`` outputs, and the layout of its packed input."""

    window: WindowAxis
    outputs: int

    @property
    def unfolded(self) -> bool:
        """Whether each output's inputs are packed separately, as in im2col.

        That takes less room if the stride or the dilation is large.
        """
        return bool(self.outputs * self.window.kernel_size < self.window.span(self.outputs))

    @property
    def output_step(self) -> int:
        """The distance in the packed input from one output's window to the next."""
        return self.window.kernel_size if self.unfolded else self.window.stride

    @property
    def kernel_step(self) -> int:
        """The distance in the packed input from one position in a window to the next."""
        return 1 if self.unfolded else self.window.dilation

    @property
    def extent(self) -> int:
        """The length of the packed input."""
        return int(self.extent_of(self.outputs))

    def extent_of(self, outputs: Index) -> Index:
        return outputs * self.window.kernel_size if self.unfolded else self.window.span(outputs)

    def source(self, kernel: KernelBuilder, first_output: Index, position: Index) -> Index:
        """Return the source coordinate of a position in the packed input."""
        window_axis = self.window
        if self.unfolded:
            output, offset = kernel.unravel(position, [self.outputs, window_axis.kernel_size])
            position = output * window_axis.stride + offset * window_axis.dilation
        return kernel.let(
            first_output * window_axis.stride - kernel.size(window_axis.padding) + position
        )


@dataclass(frozen=True)
class Patch:
    """The position and size of one band in the output."""

    batch: Sequence[Index]
    top: Index
    height: Index
    left: Index
    width: Index


def expected_width(size: Dim) -> int:
    """Return the size to plan tiles for.

    A dynamic dimension that is typically tiny may be larger at run time, so it gets a minimum.
    """
    return max(estimate(size), 1 if is_static(size) else _MIN_DYNAMIC_SIZE)


def plan_band(
    window: Window2D, size: tuple[Dim, Dim], tile: int, pixel_budget: int
) -> tuple[BandAxis, BandAxis]:
    """Return the largest band that splits the output evenly and whose input fits the budget.

    Its width is a multiple of ``tile``.
    """
    height, width = map(expected_width, size)
    if size[0] == 1 and not is_static(size[1]):
        width = max(width, pixel_budget)

    def packed_pixels(rows: int, tiles: int) -> int:
        return BandAxis(window[0], rows).extent * BandAxis(window[1], tiles * tile).extent

    # A band that is much flatter than the window would pack every source row several times.
    min_rows = min(height, 1 if window[0].span(1) <= window[0].stride else 4)
    tiles = _even_part(-(-width // tile), lambda n: packed_pixels(min_rows, n) <= pixel_budget)
    rows = _even_part(height, lambda n: packed_pixels(n, tiles) <= pixel_budget)
    return BandAxis(window[0], rows), BandAxis(window[1], tiles * tile)


def _even_part(total: int, fits: Callable[[int], bool]) -> int:
    """Return the largest size that fits, among those that split ``total`` into even parts."""
    for parts in range(1, total):
        size = -(-total // parts)
        if fits(size):
            return size
    return 1


def pack_pixels(
    kernel: KernelBuilder,
    source: Tensor,
    axes: tuple[BandAxis, BandAxis],
    patch: Patch,
    copy: Callable[[Index, list[Index] | None], None],
) -> None:
    """Call ``copy(packed_pixel, source_index)`` for each pixel. In padding, the index is None."""
    rows, columns = axes
    height, width = source.shape[-3:-1]
    with kernel.loop(rows.extent_of(patch.height)) as row:
        y = rows.source(kernel, patch.top, row)
        with kernel.loop(columns.extent_of(patch.width)) as column:
            x = columns.source(kernel, patch.left, column)
            pixel = kernel.let(row * columns.extent + column)
            kernel.branch(
                _inside(y, height, x, width),
                lambda: copy(pixel, [*patch.batch, y, x]),
                lambda: copy(pixel, None),
            )


def line_planes(source: View) -> int:
    """Return the ``planes`` for `pack_lines`, or 0 if the source's lines are not contiguous."""
    channels, (pitch, step) = source.shape[-1], source.strides[-2:]
    if not is_static(channels):
        return 0
    if pitch == 1:
        return int(channels)
    return 1 if pitch == channels and step == 1 else 0


def pack_lines(
    kernel: KernelBuilder,
    source: Tensor,
    axes: tuple[BandAxis, BandAxis],
    patch: Patch,
    scratch: Memory,
    planes: int,
    padding: Expr | None = None,
    convert: Callable[[Expr], Expr] = lambda values: values,
) -> None:
    """Pack a source whose rows are contiguous, in its own layout, copying vectors along them.

    ``planes`` is the number of channels if those come first, and 1 if they come last. ``padding``
    is 0 by default. It and the source pass through ``convert``.
    """
    rows, columns = axes
    height, width, channels = source.shape[-3:]
    lanes, pixel = kernel.lanes(scratch.dtype), channels // planes
    padding = constant(0, source.memory.dtype) if padding is None else padding
    left = columns.source(kernel, patch.left, 0)
    needed = kernel.let(columns.extent_of(patch.width))
    first = kernel.let(clamp(0 - left, 0, needed) * pixel)
    stop = kernel.let(clamp((width - left) * pixel, first, needed * pixel))
    with kernel.loop(planes) as plane, kernel.loop(rows.extent_of(patch.height)) as row:
        y = rows.source(kernel, patch.top, row)
        line = kernel.let((plane * rows.extent + row) * columns.extent * pixel)
        start = kernel.let(source.offset_of([*patch.batch, y, left, plane]))
        is_inside = all_of(as_index(y) >= 0, as_index(y) < height)
        end = kernel.let(select(is_inside, as_index(stop), as_index(first)))

        def clear(at: Index, width: int) -> None:
            scratch.store(line + at, convert(splat(padding, width)))

        def copy(at: Index, width: int) -> None:
            scratch.store(line + at, convert(source.memory.load(start + at, width)))

        _cover(kernel, 0, first, lanes, clear)
        _cover(kernel, first, end, lanes, copy)
        _cover(kernel, end, needed * pixel, lanes, clear)


def _cover(
    kernel: KernelBuilder, start: Index, stop: Index, lanes: int, body: Callable[[Index, int], None]
) -> None:
    """Call ``body(position, lanes)`` for vectors that cover a range. The last two may overlap."""
    count = kernel.let(stop - start)

    def vectors() -> None:
        with kernel.loop((count + (lanes - 1)) // lanes) as vector:
            body(kernel.let(minimum(start + vector * lanes, stop - lanes)), lanes)

    def elements() -> None:
        with kernel.loop(count, start) as position:
            body(position, 1)

    kernel.branch(count >= lanes, vectors, elements)


def _inside(y: Index, height: Index, x: Index, width: Index) -> Expr | bool:
    return all_of(y >= 0, y < height, x >= 0, x < width)
