"""Packs weights in the order in which kernels read them.

Constant weights are packed once, while the model loads, and any others in every call.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from compiler.graph.dims import Dim, ceil_div, product, round_up
from compiler.kernels.cpu.loading import pack_weights, transform_weights
from compiler.kernels.gpu.convolution import VECTOR_WORDS
from compiler.kernels.views import View, collapse
from compiler.lowering.context import Lowering


def dense(lowering: Lowering, view: View) -> View:
    """Return a copy of the view in row-major order."""
    with lowering.at_load(view):
        return lowering.dense_copy(view)


def pack_panels(
    lowering: Lowering,
    weights: View,
    panel: int,
    chunk: Dim | None = None,
    transform: NDArray[np.float64] | None = None,
) -> View:
    """Pack ``(*batch, filters, channels, rows, columns)`` as ``(*batch, panels, k, panel)``.

    The filters are padded with zeros to whole panels. The reduction axis k is ordered by chunk,
    window position and channel. By default, all channels form one chunk.

    ``transform`` is a matrix with a column for each window position, and needs constant weights.
    Its rows then take the positions' place. They are computed in float64, and rounded once.
    """
    first, channels = weights.rank - 4, weights.shape[-3]
    sizes = (1, channels) if chunk is None or chunk == channels else (channels // chunk, chunk)
    order = (*range(first), *(first + axis for axis in (0, 1, 3, 4, 2)))
    chunked = weights.split(first + 1, sizes).transpose(order)
    if not lowering.is_constant(weights):
        assert transform is None
        return _pack_in_every_call(lowering, chunked, panel)
    key = chunked, panel, None if transform is None else transform.tobytes()
    if key not in lowering.packed:
        with lowering.at_load():
            lowering.packed[key] = _pack_at_load(lowering, chunked, panel, transform)
    return lowering.packed[key]


def _pack_at_load(
    lowering: Lowering, weights: View, panel: int, transform: NDArray[np.float64] | None
) -> View:
    """Pack ``(*batch, filters, chunks, rows, columns, channels)`` with the shared kernels."""
    *batch, filters, chunks, rows, columns, channels = weights.shape
    if (source := collapse([weights], 0, len(batch))[0]).rank > 6:
        source = collapse([lowering.dense_copy(weights)], 0, len(batch))[0]
    target, panels, positions = lowering.target.host, ceil_div(filters, panel), rows * columns
    packed = View.allocate(source.dtype, (product(batch), panels, *source.shape[2:], panel))
    lowering.launch(pack_weights(target, source, packed))
    if transform is not None:
        blocks, length = product([*batch, panels, chunks]), channels * panel
        given, positions = _as_shape(packed, blocks, positions, length), len(transform)
        packed = View.allocate(source.dtype, (blocks, positions, length))
        lowering.launch(transform_weights(target, lowering.constant(transform), given, packed))
    return _as_shape(packed, *batch, panels, chunks * positions * channels, panel)


def _as_shape(whole: View, *shape: Dim) -> View:
    return replace(View.allocate(whole.dtype, shape), storage=whole.storage)


def _pack_in_every_call(lowering: Lowering, weights: View, panel: int) -> View:
    """Pack like `_pack_at_load`, with kernels that are specialized and allow dynamic sizes."""
    first = weights.rank - 5
    filters, padded = weights.shape[first], round_up(weights.shape[first], panel)
    moved = weights.transpose((*range(first), *range(first + 1, first + 5), first))
    steps = View.allocate(weights.dtype, (*moved.shape[:-1], padded))
    lowering.copy(moved, steps.slice(first + 4, 0, filters))
    lowering.clear(steps.slice(first + 4, filters, padded - filters))
    matrix = collapse([steps], first, first + 4)[0]
    split = matrix.split(first + 1, (ceil_div(filters, panel), panel))
    return split.transpose((*range(first), first + 1, first, first + 2))


def pack_for_gpu(lowering: Lowering, weights: View) -> View:
    """Pack constant ``(*batch, filters, channels, rows, columns)`` as ``(*batch, filters, words)``.

    A word is a float32, or two float16 in a uint32. K is ordered by row, column and channel, and
    padded with zeros to a whole vector load.
    """
    if weights not in lowering.packed:
        axis, per_word = weights.rank - 3, 4 // weights.itemsize
        source = weights.transpose((*range(axis), axis + 1, axis + 2, axis))
        k = product(source.shape[axis:])
        words = round_up(ceil_div(k, per_word), VECTOR_WORDS)
        rows = View.allocate(weights.dtype, (*source.shape[:axis], words * per_word))
        with lowering.at_load():
            lowering.copy(source, rows.slice(axis, 0, k).split(axis, source.shape[axis:]))
            lowering.clear(rows.slice(axis, k, words * per_word - k))
        typed = replace(rows, dtype="uint32" if per_word == 2 else rows.dtype)
        lowering.packed[weights] = _as_shape(typed, *rows.shape[:axis], words)
    return lowering.packed[weights]
