"""Turning what people have (files, bytes, PIL images, arrays) into upright RGB pixels."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Union

import numpy as np
from numpy.typing import NDArray

from sdk.errors import InputError
from sdk.forking import no_fork
from sdk.text import printable

if TYPE_CHECKING:
    from PIL.Image import Image

# Above the 200 megapixels of the largest phone cameras.
MAX_PIXELS = 250_000_000
# Pillow's names. Formats that run other programs, such as EPS, are left out on purpose.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000", "HEIF")
_ORIENTATION_TAG = 0x0112
# EXIF orientation, and the member of Pillow's Transpose that undoes it.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}

Pixels = NDArray[np.uint8]
ImageSource = Union[
    str, "os.PathLike[str]", bytes, bytearray, memoryview, IO[bytes], "Image", NDArray[Any]
]


@cache
def pillow() -> Any:
    """Return ``PIL.Image``. It is imported on first use: arrays often need none of it."""
    with no_fork:
        import PIL.Image
        import PIL.TiffImagePlugin  # Reading EXIF would import it later, outside the lock.

        PIL.Image.preinit()
    return PIL.Image


def load_pixels(source: ImageSource) -> Pixels:
    """Return a picture as a contiguous RGB array, height x width x 3."""
    return as_pixels(load_picture(source))


def load_picture(source: ImageSource, rgbx: bool = False) -> Pixels | Image:
    """Return a picture upright and in RGB, as an array if it was one and else as a PIL image.

    With ``rgbx``, a JPEG may come as an array of four bytes a pixel, which saves three copies.
    """
    if isinstance(source, np.ndarray):
        return _from_array(source)
    if isinstance(source, (str, os.PathLike)):
        return _from_path(source, rgbx)
    if isinstance(source, (bytes, bytearray, memoryview)):
        return _decode(io.BytesIO(bytes(source)), "the given bytes", rgbx)
    if isinstance(source, pillow().Image):
        return _upright_rgb(source, "the PIL image")
    if hasattr(source, "read"):
        return _from_file_object(source, rgbx)
    raise InputError(
        "An image must be a path, bytes, a binary file, a PIL image or an RGB uint8 array; "
        f"got {type(source).__name__}."
    )


def as_pixels(picture: Pixels | Image) -> Pixels:
    return np.asarray(picture)


def as_image(picture: Pixels | Image) -> Image:
    image: Image = pillow().fromarray(picture) if isinstance(picture, np.ndarray) else picture
    return image


def _from_array(array: NDArray[Any]) -> Pixels:
    if array.dtype != np.uint8:
        raise InputError(
            f"An image array must be uint8 (RGB, 0 to 255), got {array.dtype}. "
            "To pass a tensor that is already prepared, use run()."
        )
    if array.ndim == 2:
        array = array[:, :, None]
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4):
        hint = ""
        if array.ndim == 4:
            hint = " Pass a batch as a list: list(array)."
        elif array.ndim == 3 and array.shape[0] in (1, 3, 4):
            hint = " Put the channels last: array.transpose(1, 2, 0)."
        raise InputError(
            f"An image array must be height x width x 3, got the shape {array.shape}.{hint}"
        )
    _check_size(array.shape[0], array.shape[1], "the array")
    return np.ascontiguousarray(array.repeat(3, axis=2) if array.shape[2] == 1 else array[:, :, :3])


def _from_path(path: str | os.PathLike[str], rgbx: bool) -> Pixels | Image:
    name = printable(os.fsdecode(path))
    try:
        file = Path(path).open("rb")  # noqa: SIM115
    except (OSError, ValueError) as error:
        hint = " Download it first: addresses are not fetched." if "://" in name else ""
        reason = getattr(error, "strerror", error)
        raise InputError(f"Cannot open the image {name}: {reason}.{hint}") from error
    with file:
        return _decode(file if file.seekable() else io.BytesIO(file.read()), name, rgbx)


def _from_file_object(file: Any, rgbx: bool) -> Pixels | Image:
    try:
        # From the start, as Pillow does: a buffer that was just written to stands at its end.
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0)
        data = bytes(memoryview(file.read()))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot read the image file: {error}. It must be open in binary mode ('rb')."
        ) from error
    return _decode(io.BytesIO(data), "the given file", rgbx)


def _decode(file: IO[bytes], name: str, rgbx: bool) -> Pixels | Image:
    # Not Image.open: it warns from 89 megapixels and refuses from 179, by a process-wide setting.
    try:
        head = file.read(16)
        file.seek(0)
        image = next((opener(file, "") for opener in _openers(head)), None)
    except Exception as error:
        raise _undecodable(name, error) from error
    if image is None:
        if head[4:10] == b"ftyphe":
            reason = "it is HEIC. Convert it to JPEG, or register the pillow-heif plug-in"
        elif head:
            reason = "it is not a JPEG, PNG, WebP, AVIF, TIFF, BMP, GIF, PNM or JPEG 2000 picture"
        else:
            reason = "it is empty"
        raise InputError(f"Cannot decode {name}: {reason}.")
    if rgbx and image.format in ("JPEG", "MPO") and image.mode == "RGB" and _turn(image) is None:
        _check_size(image.height, image.width, name)
        # After any failure, the ordinary way decodes the picture or says what is wrong with it.
        with contextlib.suppress(Exception):
            return _jpeg_as_rgbx(image, file)
    return _upright_rgb(image, name)


def _jpeg_as_rgbx(image: Any, file: IO[bytes]) -> Pixels:
    """Have Pillow's decoder write straight into an array."""
    ((decoder, _, start, arguments),) = image.tile
    pixels = np.empty((image.height, image.width, 4), np.uint8)
    pixels[-1, -1, 3] = 0
    file.seek(start)
    target = pillow().frombuffer("RGBX", image.size, pixels, "raw", "RGBX", 0, 1)
    target.frombytes(file.read(), decoder, arguments)
    if not pixels[-1, -1, 3]:
        raise ValueError("this Pillow decoded into a copy")
    return pixels


def _openers(head: bytes) -> Iterable[Any]:
    for name in FORMATS:
        if name not in pillow().OPEN:
            with no_fork:
                pillow().init()
        opener, accepts = pillow().OPEN.get(name, (None, None))
        # A plug-in that lacks its codec answers with a message instead of True.
        if accepts and accepts(head) is True:
            yield opener


def _upright_rgb(image: Any, name: str) -> Image:
    _check_size(image.height, image.width, name)
    try:
        image.load()
        turn = _turn(image)
        rgb = _to_rgb(image)
        return rgb if turn is None else rgb.transpose(pillow().Transpose[turn])
    except Exception as error:  # Pillow's decoders raise many classes on bad data.
        raise _undecodable(name, error) from error


def _turn(image: Image) -> str | None:
    try:
        return _TURNS.get(image.getexif().get(_ORIENTATION_TAG, 1))
    except Exception:  # Broken EXIF is common, and viewers show such pictures as they are.
        return None


def _to_rgb(image: Image) -> Image:
    if image.mode == "RGB":
        return image
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers; scale them to 8 bits first")
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey to white. Its 32-bit mode holds both 8 and 16-bit data.
        values = np.asarray(image)
        shift = 8 if image.mode != "I" or values.max() > 255 else 0
        image = as_image((values >> shift).clip(0, 255).astype(np.uint8))
    elif "transparency" in image.info and image.mode == "P":
        image = image.convert("RGBA")
    return image.convert("RGB")


def _check_size(height: int, width: int, name: str) -> None:
    if height * width == 0:
        raise InputError(f"Cannot use {name}: it is empty ({width} x {height} pixels).")
    if height * width > MAX_PIXELS:
        raise InputError(
            f"Cannot use {name}: its {width} x {height} pixels are over the limit of "
            f"{MAX_PIXELS // 10**6} megapixels. Scale it down first."
        )


def _undecodable(name: str, error: Exception) -> InputError:
    return InputError(f"Cannot decode {name}: {printable(str(error) or repr(error)).rstrip('.')}.")
