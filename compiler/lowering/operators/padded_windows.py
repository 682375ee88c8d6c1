"""Skips the positions of a convolution's window that lie in the padding.

A dilated window may be about as large as the image, and then mostly multiplies zeros. Positions
that no output needs are *cropped*. If much padding remains, the convolution is *split* into a sum
with one pointwise *term* for each position, which covers only the outputs that it adds to.

Images are ``(batch, height, width, channels)``, and weights are ``(groups, filters, channels, rows,
columns)``.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from compiler.graph.dims import ceil_div, estimate, is_static
from compiler.kernels.builder import KernelBuilder
from compiler.kernels.epilogue import Epilogue
from compiler.kernels.expressions import Expr, constant
from compiler.kernels.views import View
from compiler.kernels.window import POINTWISE, Window2D, WindowAxis, window_area
from compiler.lowering.context import Lowering

# Storing a term and adding it takes as long as multiplying this many more channels.
_TERM_CHANNELS = 24
# Every term is a kernel, so each must save this many multiply-adds, and all of them this share.
_MIN_SAVED, _MIN_SAVED_SHARE = 4e6, 0.2


def crop_window(
    lowering: Lowering, source: View, weights: View, window: Window2D, output: View
) -> tuple[View, Window2D]:
    """Return the weights and the window without the outer positions that only meet padding."""
    cropped, axes = weights, list(window)
    for axis, reach in enumerate(_reaches(source, window, output)):
        if reach:
            old, first, count = window[axis], min(reach), max(reach) - min(reach) + 1
            cropped = cropped.slice(axis + 3, first, count)
            padding = old.padding - first * old.dilation
            axes[axis] = WindowAxis(count, old.stride, old.dilation if count > 1 else 1, padding)
    if cropped.shape == weights.shape or not _are_finite(lowering, weights):
        return weights, window
    return cropped, (axes[0], axes[1])


def split_share(
    lowering: Lowering, source: View, weights: View, window: Window2D, output: View
) -> float:
    """Return the share of the work that `launch_split` would leave, or 1 if it does not pay."""
    rows, columns = _reaches(source, window, output)
    if not rows or not columns or lowering.target.gpu is not None:
        return 1
    batch, height, width, filters = map(estimate, output.shape)
    channels = weights.shape[2]
    whole = height * width * window_area(window) * channels
    inside = sum(map(len, rows.values())) * sum(map(len, columns.values()))
    saved = whole - inside * (channels + _TERM_CHANNELS)
    pays = saved * batch * filters >= _MIN_SAVED * len(rows) * len(columns)
    if pays and saved >= _MIN_SAVED_SHARE * whole and _are_finite(lowering, weights):
        return float(1 - saved / whole)
    return 1


def launch_split(
    lowering: Lowering,
    source: View,
    weights: View,
    window: Window2D,
    epilogue: Epilogue,
    convolve: Callable[[View, View, Window2D, Epilogue], None],
) -> None:
    """Launch ``convolve`` for each term, and then a sum for each region that has the same terms."""
    output, terms = epilogue.output, []
    rows, columns = _reaches(source, window, output)
    for (row, ys), (column, xs) in itertools.product(rows.items(), columns.items()):
        inputs = _part(source, _inputs(window[0], row, ys), _inputs(window[1], column, xs))
        term = View.allocate(source.dtype, _part(output, ys, xs).shape)
        convolve(inputs, weights.slice(3, row, 1).slice(4, column, 1), POINTWISE, Epilogue(term))
        terms.append((ys, xs, term))

    regions = _segments(rows, output.shape[1]), _segments(columns, output.shape[2])
    for down, across in itertools.product(*regions):
        addends = [
            term.slice(1, down.start - ys.start, len(down)).slice(
                2, across.start - xs.start, len(across)
            )
            for ys, xs, term in terms
            if down.start in ys and across.start in xs
        ]
        region = epilogue.map(partial(_part, ys=down, xs=across))
        lowering.write(_of_sum(region, addends, source.dtype))


def _reaches(source: View, window: Window2D, output: View) -> list[dict[int, range]]:
    """Return, for each axis and window position, the outputs for which it lies inside the image.

    Positions with no such outputs are left out, and so are all those of a dynamic axis.
    """
    reaches: list[dict[int, range]] = [{}, {}]
    for reach, axis, size, outputs in zip(
        reaches, window, source.shape[1:3], output.shape[1:3], strict=True
    ):
        for position in range(axis.kernel_size if is_static(size, outputs, axis.padding) else 0):
            before = axis.padding - position * axis.dilation
            start, stop = (ceil_div(edge + before, axis.stride) for edge in (0, size))
            if inside := range(max(start, 0), min(stop, outputs)):
                reach[position] = inside
    return reaches


def _are_finite(lowering: Lowering, weights: View) -> bool:
    """Return whether weights are known to be finite. Any other weight turns padding into NaN."""
    known = lowering.array(weights)
    return known is not None and bool(np.isfinite(known).all())


def _inputs(axis: WindowAxis, position: int, outputs: range) -> range:
    """Return the inputs that one window position meets for these outputs."""
    first = outputs.start * axis.stride + position * axis.dilation - axis.padding
    return range(first, first + len(outputs) * axis.stride, axis.stride)


def _segments(reach: dict[int, range], outputs: int) -> list[range]:
    """Cut an axis of the output wherever a window position enters or leaves the image."""
    cuts = {0, outputs}.union(*((each.start, each.stop) for each in reach.values()))
    return [range(start, stop) for start, stop in itertools.pairwise(sorted(cuts))]


def _part(image: View, ys: range, xs: range) -> View:
    return image.slice(1, ys.start, len(ys), ys.step).slice(2, xs.start, len(xs), xs.step)


def _of_sum(epilogue: Epilogue, addends: Sequence[View], dtype: str) -> Epilogue:
    """Return the epilogue that takes the sum of these views in place of a kernel's result."""
    own = len(epilogue.operands)

    def formula(kernel: KernelBuilder, _: Expr, operands: Sequence[Expr], lanes: int) -> Expr:
        total = reduce(operator.add, operands[own:], constant(0, dtype, lanes))
        return epilogue.formula(kernel, kernel.let(total), operands[:own], lanes)

    return Epilogue(epilogue.output, (*epilogue.operands, *addends), formula)
