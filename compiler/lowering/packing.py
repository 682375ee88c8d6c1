"""Packs weights in the order in which the CPU's kernels read them.

Constant weights are packed once, while the model loads, and any others in every call.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from compiler.graph.dims import Dim, ceil_div, round_up
from compiler.kernels.views import View, collapse
from compiler.lowering.context import Lowering


def dense(lowering: Lowering, view: View) -> View:
    """Return a copy of the view in row-major order."""
    if (known := lowering.array(view)) is not None:
        return lowering.constant(known)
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
    *batch, filters, channels, rows, columns = weights.shape
    chunk = channels if chunk is None else chunk
    chunks: Dim = 1 if channels == chunk else channels // chunk
    if (known := lowering.array(weights)) is not None:
        panels = ceil_div(filters, panel)
        whole = np.zeros((*batch, panels * panel, channels, rows, columns), known.dtype)
        whole[..., :filters, :, :, :] = known
        blocked = whole.reshape(-1, panel, chunks, chunk, rows * columns)
        if transform is not None:
            mixed = blocked.reshape(-1, rows * columns) @ transform.T
            blocked = mixed.astype(known.dtype).reshape(*blocked.shape[:-1], -1)
        k = channels * blocked.shape[-1]
        return lowering.constant(blocked.transpose(0, 2, 4, 3, 1).reshape(*batch, panels, k, panel))
    assert transform is None
    first = len(batch)
    padded = round_up(filters, panel)
    steps = View.allocate(weights.dtype, (*batch, chunks, rows, columns, chunk, padded))
    order = (*range(first), *(first + axis for axis in (1, 3, 4, 2, 0)))
    chunked = weights.split(first + 1, (chunks, chunk)).transpose(order)
    lowering.copy(chunked, steps.slice(first + 4, 0, filters))
    lowering.clear(steps.slice(first + 4, filters, padded - filters))
    matrix = collapse([steps], first, first + 4)[0]
    split = matrix.split(first + 1, (ceil_div(filters, panel), panel))
    return split.transpose((*range(first), first + 1, first, first + 2))
