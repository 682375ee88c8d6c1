"""Instance masks: from a model's coarse maps to the pixels of the original picture."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdk.geometry import Placement

Floats = NDArray[np.float32]
# x1 y1 x2 y2 in pixels of the model's input.
Rectangle = Sequence[float]


class SoftMask(NamedTuple):
    """An object is where its map, spread over ``extent``, exceeds the threshold within ``bounds``.

    With coefficients, the map has a third axis of prototypes, which they weigh.
    """

    values: Floats
    extent: Rectangle
    bounds: Rectangle
    threshold: float
    coefficients: Floats | None = None


class _Samples(NamedTuple):
    """Along one axis: a run of the picture's pixels, and the cells of the map that they mix."""

    pixels: slice
    cells: slice
    before: NDArray[np.intp]
    after: NDArray[np.intp]
    weights: Floats


def paint(masks: Sequence[SoftMask], placement: Placement) -> NDArray[np.bool_]:
    """Sample each map once, bilinearly, at the centres of the picture's pixels in its bounds."""
    painted = np.zeros((len(masks), placement.height, placement.width), bool)
    for mask, picture in zip(masks, painted):
        columns = samples_along(mask, 0, placement.width, placement.resized_width, placement.left)
        rows = samples_along(mask, 1, placement.height, placement.resized_height, placement.top)
        if columns is None or rows is None:
            continue
        values = mask.values[rows.cells, columns.cells]
        with np.errstate(invalid="ignore", over="ignore"):
            if mask.coefficients is not None:
                # Not matmul, whose BLAS threads would spin on the model's cores.
                values = np.einsum("yxc,c->yx", values, mask.coefficients)
            values = mixed(mixed(values.T, columns).T, rows)
            np.greater(values, mask.threshold, out=picture[rows.pixels, columns.pixels])
    return painted


def samples_along(
    mask: SoftMask, axis: int, size: int, resized: int, offset: int
) -> _Samples | None:
    """Axis 0 is x and 1 is y, as in a rectangle."""
    zoom, count = resized / size, mask.values.shape[1 - axis]
    first, stop = (
        min(max(math.ceil((edge - offset) / zoom - 0.5), 0), size) for edge in mask.bounds[axis::2]
    )
    start, end = mask.extent[axis::2]
    if first >= stop or not count:
        return None
    centres = (np.arange(first, stop) + 0.5) * zoom + offset
    at = np.clip((centres - start) * (count / (end - start)) - 0.5, 0, count - 1)
    before = at.astype(np.intp)
    after = np.minimum(before + 1, count - 1)
    weights = (at - before).astype(np.float32)
    cells = slice(before[0], after[-1] + 1)
    return _Samples(slice(first, stop), cells, before - before[0], after - before[0], weights)


def mixed(values: Floats, samples: _Samples) -> Floats:
    values = np.ascontiguousarray(values)
    low, blend = values[samples.before], values[samples.after]
    blend -= low
    blend *= samples.weights[:, None]
    blend += low
    return blend
