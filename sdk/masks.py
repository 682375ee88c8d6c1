"""Instance masks: from a model's coarse maps to the pixels of the original picture."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdk.geometry import Placement
from sdk.metering import reserve, scratch

Bools = NDArray[np.bool_]
Floats = NDArray[np.float32]
# x1 y1 x2 y2 in pixels of the model's input.
Rectangle = Sequence[float]

# Maps are enlarged a strip at a time, so that a large image takes no floats for each pixel.
STRIP_PIXELS = 1 << 18


class SoftMask(NamedTuple):
    """An object is where its map, spread over ``extent``, exceeds the threshold within ``bounds``.

    With coefficients, the map has a third axis of prototypes, which they weigh.
    """

    values: Floats
    extent: Rectangle
    bounds: Rectangle
    threshold: float
    coefficients: Floats | None = None


class Samples(NamedTuple):
    """Along one axis: a run of the picture's pixels, and the cells of the map that they mix."""

    pixels: slice
    cells: slice
    before: NDArray[np.intp]
    after: NDArray[np.intp]
    weights: Floats


class Patch(NamedTuple):
    """The part of a picture outside which a mask is blank."""

    top: int
    left: int
    pixels: Bools

    @property
    def window(self) -> tuple[slice, slice]:
        height, width = self.pixels.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)


_BLANK = Patch(0, 0, np.zeros((0, 0), bool))


def trimmed(mask: Bools) -> Patch:
    """Return the smallest patch that holds a whole picture's mask."""
    rows = np.flatnonzero(mask.any(axis=1))
    if not len(rows):
        return _BLANK
    band = mask[rows[0] : rows[-1] + 1]
    columns = np.flatnonzero(band.any(axis=0))
    return Patch(int(rows[0]), int(columns[0]), band[:, columns[0] : columns[-1] + 1])


class LazyMasks(ABC):
    """Masks that are built when asked for: one at a time, or all of them by a call."""

    def __init__(self, count: int, height: int, width: int) -> None:
        self.shape = count, height, width

    @abstractmethod
    def patch(self, index: int) -> Patch:
        """Build one mask, without the blank space around it."""

    @abstractmethod
    def select(self, indices: Sequence[int]) -> LazyMasks:
        """Return some of the masks, still unbuilt."""

    def mask(self, index: int) -> Bools:
        """Build one mask at the picture's size."""
        return np.asarray(self.select([index])()[0])

    def __call__(self) -> Bools:
        reserve(math.prod(self.shape))
        painted = np.zeros(self.shape, bool)
        for index, picture in enumerate(painted):
            patch = self.patch(index)
            picture[patch.window] = patch.pixels
        return painted


class SoftMasks(LazyMasks):
    """Each map is sampled once, bilinearly, at the centres of the pixels in its bounds."""

    def __init__(self, masks: Sequence[SoftMask], placement: Placement) -> None:
        super().__init__(len(masks), placement.height, placement.width)
        self._masks, self._placement = masks, placement

    def select(self, indices: Sequence[int]) -> SoftMasks:
        return SoftMasks([self._masks[index] for index in indices], self._placement)

    def patch(self, index: int) -> Patch:
        mask, placement = self._masks[index], self._placement
        columns = samples_along(mask, 0, placement.width, placement.resized_width, placement.left)
        rows = samples_along(mask, 1, placement.height, placement.resized_height, placement.top)
        if columns is None or rows is None:
            return _BLANK
        values = mask.values[rows.cells, columns.cells]
        with np.errstate(invalid="ignore", over="ignore"):
            if mask.coefficients is not None:
                # Not matmul, whose BLAS threads would spin on the model's cores.
                values = np.einsum("yxc,c->yx", values, mask.coefficients)
            pixels = np.empty((len(rows.weights), len(columns.weights)), bool)
            with scratch(pixels.size + strip_bytes(rows, columns)):
                for place, strip in strips(rows, len(columns.weights)):
                    own = mixed(mixed(values[strip.cells].T, columns).T, strip)
                    np.greater(own, mask.threshold, out=pixels[place])
        return Patch(rows.pixels.start, columns.pixels.start, pixels)


class BuildOnce:
    """Keeps what a function built, for a result and for those filtered from it."""

    def __init__(self, masks: Callable[[], Bools] | Bools) -> None:
        self._masks = masks

    def __call__(self) -> Bools:
        masks = self._masks
        if callable(masks):
            masks = self._masks = masks()  # This frees the model's outputs that it held.
        return masks


class BuiltMasks(LazyMasks):
    """Some rows of an array that exists already, or that a function builds all at once."""

    def __init__(self, build: BuildOnce, rows: Sequence[int], height: int, width: int) -> None:
        super().__init__(len(rows), height, width)
        self._build, self._rows = build, list(rows)

    def select(self, indices: Sequence[int]) -> BuiltMasks:
        return BuiltMasks(self._build, [self._rows[index] for index in indices], *self.shape[1:])

    def patch(self, index: int) -> Patch:
        return trimmed(np.asarray(self._build()[self._rows[index]], bool))

    def __call__(self) -> Bools:
        masks = self._build()
        return masks if self._rows == list(range(len(masks))) else masks[self._rows]


def paint(masks: Sequence[SoftMask], placement: Placement) -> Bools:
    """Return all of the masks at the picture's size."""
    return SoftMasks(masks, placement)()


def samples_along(
    mask: SoftMask, axis: int, size: int, resized: int, offset: int
) -> Samples | None:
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
    return Samples(slice(first, stop), cells, before - before[0], after - before[0], weights)


def strips(rows: Samples, width: int) -> Iterator[tuple[slice, Samples]]:
    """Yield each strip's place among the rows, and its samples, with cells counted among theirs."""
    # Where the map has more rows than the image, each of the image's spans several.
    cells_a_row = int(rows.after[-1]) // len(rows.weights) + 1
    step = max(STRIP_PIXELS // (width * cells_a_row), 1)
    for top in range(0, len(rows.weights), step):
        place = slice(top, top + step)
        before, after = rows.before[place], rows.after[place]
        cells = slice(before[0], after[-1] + 1)
        yield (
            place,
            Samples(place, cells, before - before[0], after - before[0], rows.weights[place]),
        )


def strip_bytes(rows: Samples, columns: Samples) -> int:
    """Return the most that enlarging one strip takes."""
    height = len(rows.weights) + int(rows.after[-1])
    return 32 * min(height * len(columns.weights), STRIP_PIXELS)


def mixed(values: Floats, samples: Samples) -> Floats:
    values = np.ascontiguousarray(values)
    low, blend = values[samples.before], values[samples.after]
    blend -= low
    blend *= samples.weights[:, None]
    blend += low
    return blend
