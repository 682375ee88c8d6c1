"""The part of preprocessing that runs in Python, before a package's ``prepare`` function."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sdk.decoding_memory import LINE_BYTES
from sdk.errors import PackageError
from sdk.geometry import Placement
from sdk.images import AnySource, Pixels, as_image, as_pixels, open_picture, pillow
from sdk.manifest import TensorSpec
from sdk.metering import reserve
from sdk.picture_input import fit
from sdk.pixels import contiguous_where_sampled
from sdk.recipe import Preprocess
from sdk.reduction import LARGE_PIXELS, largest_factor
from sdk.text import quoted

if TYPE_CHECKING:
    from PIL.Image import Image

_PILLOW_FILTERS = {
    "nearest": "NEAREST",
    "antialiased-bilinear": "BILINEAR",
    "antialiased-bicubic": "BICUBIC",
    "antialiased-lanczos": "LANCZOS",
}
# Beyond this many canvases, only the visible part of a long, thin picture is resized.
_MAX_RESIZED_CANVASES = 16
# For each pixel: in a PIL image, and while that or a view becomes a contiguous array.
_IMAGE_BYTES, _COPYING_BYTES = 4, 6


class _Staged(NamedTuple):
    pixels: Pixels
    sampling: Placement
    placement: Placement
    # The recipe, with the input size that this picture gets.
    preprocess: Preprocess


class StagedPicture(_Staged):
    """Pixels ready for ``prepare``, where they go, and where the original picture ends up."""

    # What gives the whole picture again. Not a field, since callers unpack the four.
    origin: AnySource | None = None


def stage(
    preprocess: Preprocess,
    spec: TensorSpec,
    source: AnySource,
    rgbx: bool = False,
    bgr: bool = False,
    reduce: bool | None = None,
    bits: int | None = None,
) -> StagedPicture:
    """Decode and place a picture; resize it too if the recipe wants one of Pillow's filters.

    With ``rgbx``, pixels may have a fourth byte that means nothing. ``reduce`` says whether to
    average blocks of pixels first; by default only a large picture's are.
    """
    is_linear = preprocess.interpolation == "linear"

    def factor_for(height: int, width: int) -> int:
        wanted = height * width >= LARGE_PIXELS if reduce is None else reduce
        # A model that was trained on single pixels gets no averages.
        if not wanted or preprocess.interpolation == "nearest":
            return 1
        placed = fit(preprocess, spec, height, width)[1]
        # With twice the pixels, an antialiasing filter gives nearly what it would from all.
        return largest_factor((height, width), placed[2:4], margin=1 if is_linear else 2)

    picture, size, origin = open_picture(source, rgbx and is_linear, bgr, factor_for, bits)
    fitted, placement = fit(preprocess, spec, *size)
    height, width = picture.shape[:2] if isinstance(picture, np.ndarray) else picture.size[::-1]
    sampling = Placement(height, width, *placement[2:])
    reserve(_IMAGE_BYTES * height * width + LINE_BYTES * (height + width))
    if not is_linear and sampling[:2] != sampling[2:4]:
        picture, top, left = _resize(fitted, picture, sampling)
        sampling = Placement(
            picture.height, picture.width, picture.height, picture.width, top, left
        )
    reserve(_COPYING_BYTES * sampling.height * sampling.width)
    pixels = contiguous_where_sampled(as_pixels(picture), *sampling[2:4])
    staged = StagedPicture(pixels, sampling, placement, fitted)
    staged.origin = origin
    return staged


def _resize(
    preprocess: Preprocess, picture: Pixels | Image, placement: Placement
) -> tuple[Image, int, int]:
    if preprocess.interpolation not in _PILLOW_FILTERS:
        raise PackageError(
            f"This release does not know the interpolation {quoted([preprocess.interpolation])}. "
            "Upgrade Sightpack."
        )
    resample = pillow().Resampling[_PILLOW_FILTERS[preprocess.interpolation]]
    height, width, rows, columns, top, left = placement
    visible = None
    if rows * columns > _MAX_RESIZED_CANVASES * preprocess.height * preprocess.width:
        canvas = np.array([[0, 0, preprocess.width, preprocess.height]], np.float32)
        visible = tuple(placement.to_picture(canvas)[0].tolist())
        rows, columns = min(rows, preprocess.height), min(columns, preprocess.width)
        top, left = max(top, 0), max(left, 0)
    if isinstance(picture, np.ndarray):
        reserve(_COPYING_BYTES * height * width)
    # Pillow resizes across and then down, with an image in between.
    reserve(_IMAGE_BYTES * columns * (height + rows))
    return as_image(picture).resize((columns, rows), resample, visible), top, left
