"""Turning what people have (files, bytes, PIL images, arrays) into upright RGB pixels."""

from __future__ import annotations

import io
import os
import threading
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, Union

import numpy as np
from numpy.typing import NDArray

from sdk.depth import DeepImage, Samples, UpperBits, array_pixels, refuse_lost_bits
from sdk.errors import InputError
from sdk.forking import in_forked_child
from sdk.picture_files import FORMATS, decode, read_deep, reduced, upright_rgb
from sdk.pillow_setup import pillow
from sdk.pixels import MAX_PIXELS, Pixels, contiguous, rgb_view
from sdk.reduction import Factor
from sdk.text import printable

if TYPE_CHECKING:
    from PIL.Image import Image

__all__ = [
    "FORMATS",
    "GIVEN_BYTES",
    "MAX_PIXELS",
    "AnySource",
    "ImageSource",
    "OpenedPicture",
    "Pixels",
    "as_image",
    "as_pixels",
    "load_picture",
    "load_pixels",
    "open_file",
    "open_picture",
    "pillow",
    "snapshot",
]

ImageSource = Union[
    str, "os.PathLike[str]", bytes, bytearray, memoryview, IO[bytes], "Image", NDArray[Any]
]

# What ``snapshot`` makes of a PIL image of more than 8 bits serves as a source too.
AnySource = Union[ImageSource, DeepImage]

GIVEN_BYTES = "the given bytes"
_PIL_IMAGE = "the PIL image"

# An open file, and a PIL image that is not loaded yet, serve one thread at a time.
_locks = [threading.Lock() for _ in range(31)]


def _renew_locks() -> None:
    _locks[:] = [threading.Lock() for _ in _locks]


in_forked_child(_renew_locks)


class OpenedPicture(NamedTuple):
    """An upright RGB picture. An array may be a view with any strides."""

    picture: Pixels | Image
    # The height and width, before any reduction.
    size: tuple[int, int]
    # What gives the same picture again: the source, or its content if it can be read only once.
    origin: AnySource


def load_pixels(source: AnySource, bits: int | None = None) -> Pixels:
    """Return a picture as a contiguous RGB array, height x width x 3."""
    return as_pixels(load_picture(source, bits=bits))


def load_picture(source: AnySource, rgbx: bool = False, bits: int | None = None) -> Pixels | Image:
    """Return a picture upright and in 8-bit RGB, as an array or as a PIL image.

    With ``rgbx``, it may come as an array of four bytes a pixel.
    """
    picture = open_picture(source, rgbx, bits=bits).picture
    return contiguous(picture) if isinstance(picture, np.ndarray) else picture


def open_picture(
    source: AnySource,
    rgbx: bool = False,
    bgr: bool = False,
    factor_for: Factor = lambda *_: 1,
    bits: int | None = None,
) -> OpenedPicture:
    """``rgbx`` and ``factor_for`` are as in ``sdk.picture_files.decode``.

    ``bgr`` is for arrays, and ``bits`` for images of more than 8 bits a sample.
    """
    if isinstance(source, np.ndarray):
        view = rgb_view(source, bgr, rgbx and source.itemsize == 1)
        pixels = view if view.itemsize == 1 else array_pixels(view, bits)
        return OpenedPicture(*reduced(pixels, factor_for), source)
    if isinstance(source, (str, os.PathLike)):
        return _from_path(source, rgbx, factor_for, bits)
    if isinstance(source, (bytes, bytearray, memoryview)):
        return _from_bytes(bytes(source), GIVEN_BYTES, rgbx, factor_for, bits)
    if isinstance(source, (Samples, UpperBits)):
        return OpenedPicture(*reduced(source.pixels(bits, _PIL_IMAGE), factor_for), source)
    if isinstance(source, pillow().Image):
        return _from_pil(source, factor_for, bits)
    if hasattr(source, "read"):
        return _from_bytes(_read_whole(source), "the given file", rgbx, factor_for, bits)
    raise InputError(
        "An image must be a path, bytes, a binary file, a PIL image or an RGB uint8 array; "
        f"got {type(source).__name__}."
    )


def snapshot(source: Any) -> Any:
    """Return the picture as it is now. Iterators often refill or close what they yielded last."""
    if isinstance(source, (str, os.PathLike, Samples, UpperBits)):
        return source
    if isinstance(source, np.ndarray):
        return source.copy(order="K")
    if isinstance(source, (bytes, bytearray, memoryview)):
        return bytes(source)
    if hasattr(source, "read"):
        return _read_whole(source)
    if isinstance(source, pillow().Image):
        with _lock_for(source):
            deep = read_deep(source, _PIL_IMAGE, bits=8)
        if deep is not None:
            return deep
    image = as_image(load_picture(source)).copy()
    image.info.clear()  # It is upright now.
    return image


def as_pixels(picture: Pixels | Image) -> Pixels:
    return np.asarray(picture)


def as_image(picture: Pixels | Image) -> Image:
    if not isinstance(picture, np.ndarray):
        return picture
    image: Image = pillow().fromarray(contiguous(picture))
    return image


def open_file(path: str | os.PathLike[str]) -> IO[bytes]:
    try:
        return Path(path).open("rb")
    except (OSError, ValueError) as error:
        name = printable(os.fsdecode(path))
        hint = " Download it first: addresses are not fetched." if "://" in name else ""
        reason = getattr(error, "strerror", error)
        raise InputError(f"Cannot open the image {name}: {reason}.{hint}") from error


def _from_path(
    path: str | os.PathLike[str], rgbx: bool, factor_for: Factor, bits: int | None
) -> OpenedPicture:
    name = printable(os.fsdecode(path))
    with open_file(path) as file:
        if not file.seekable():
            return _from_bytes(file.read(), name, rgbx, factor_for, bits)
        return OpenedPicture(*decode(file, name, rgbx, factor_for, bits), Path(path).absolute())


def _from_bytes(
    data: bytes, name: str, rgbx: bool, factor_for: Factor, bits: int | None
) -> OpenedPicture:
    return OpenedPicture(*decode(io.BytesIO(data), name, rgbx, factor_for, bits), data)


def _from_pil(image: Any, factor_for: Factor, bits: int | None) -> OpenedPicture:
    with _lock_for(image):
        deep = read_deep(image, _PIL_IMAGE, bits)
        if deep is None:
            rgb = upright_rgb(image, _PIL_IMAGE)
    if deep is None:
        if image.format in (None, "PNG"):
            refuse_lost_bits(rgb, bits, _PIL_IMAGE)
        return OpenedPicture(*reduced(rgb, factor_for), image)
    # One that is still not loaded may have its file closed before the result is drawn.
    origin = deep if getattr(image, "tile", None) else image
    return OpenedPicture(*reduced(deep.pixels(bits, _PIL_IMAGE), factor_for), origin)


def _read_whole(file: Any) -> bytes:
    try:
        if not (hasattr(file, "seekable") and file.seekable()):
            return bytes(memoryview(file.read()))
        with _lock_for(file):
            # From the start, as Pillow does: a buffer that was just written to stands at its end.
            file.seek(0)
            return bytes(memoryview(file.read()))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot read the image file: {error}. It must be open in binary mode ('rb')."
        ) from error


def _lock_for(source: object) -> threading.Lock:
    return _locks[id(source) % len(_locks)]
