"""Shrinking a large picture by averaging square blocks, which a JPEG decoder does for free."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from sdk.metering import reserve
from sdk.pixels import Pixels

if TYPE_CHECKING:
    from PIL.Image import Image

# Above 4K video, whose frames would only lose time, and below the photos of today's phones.
LARGE_PIXELS = 10_000_000
# Incomplete blocks are dropped, which may shift things by this many pixels of the model's input.
_LARGEST_SHIFT = 1 / 3
_STRIP_BYTES = 1 << 20

# From an upright picture's height and width to the side of the blocks.
Factor = Callable[[int, int], int]


def largest_factor(size: tuple[int, int], resized: tuple[int, int], margin: int) -> int:
    """Return the factor that leaves ``margin`` times the pixels that each side is resized to."""
    for factor in (8, 4, 2):
        if all(
            side // factor >= margin * wanted and side % factor * wanted <= _LARGEST_SHIFT * side
            for side, wanted in zip(size, resized)
        ):
            return factor
    return 1


def reduced_image(image: Image, factor: int) -> Image:
    if factor == 1:
        return image
    width, height = (side - side % factor for side in image.size)
    return image.reduce(factor, (0, 0, width, height))


def reduced_array(pixels: Pixels, factor: int) -> Pixels:
    """The same numbers as ``reduced_image``, without the cost of making a PIL image."""
    if factor == 1:
        return pixels
    if pixels.strides[2] < 0:
        return reduced_array(pixels[:, :, ::-1], factor)[:, :, ::-1]
    rows, columns, channels = pixels.shape[0] // factor, pixels.shape[1] // factor, pixels.shape[2]
    reserve(rows * columns * channels + 8 * _STRIP_BYTES)
    reduced = np.empty((rows, columns, channels), np.uint8)
    step = max(_STRIP_BYTES // pixels[:factor].size, 1)
    for top in range(0, rows, step):
        strip = pixels[top * factor : min(top + step, rows) * factor, : columns * factor]
        lines = strip.reshape(-1, factor, columns * factor * channels).sum(axis=1, dtype=np.uint16)
        # Each pixel gains its neighbours in long runs, which numpy adds far faster than triples.
        sums, reach = lines.ravel(), channels
        while reach < factor * channels:
            sums, reach = sums[:-reach] + sums[reach:], 2 * reach
        for channel in range(channels):
            means = (sums[channel::reach] + factor**2 // 2) // factor**2
            reduced[top : top + step, :, channel] = means.reshape(-1, columns)
    return reduced
