"""Decoding pictures with Pillow, to upright RGB, without touching its process-wide settings."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from functools import cache
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from sdk.errors import InputError
from sdk.forking import no_fork
from sdk.pixels import Pixels, check_size, turned
from sdk.reduction import Factor, reduced_image
from sdk.text import printable

if TYPE_CHECKING:
    from PIL.Image import Image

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
HEAD_BYTES = 16


@cache
def pillow() -> Any:
    """Return ``PIL.Image``. It is imported on first use: arrays often need none of it."""
    with no_fork:
        import PIL.Image
        import PIL.TiffImagePlugin  # Reading EXIF would import it later, outside the lock.

        PIL.Image.preinit()
    return PIL.Image


def is_picture(head: bytes) -> bool:
    """Whether a file that begins like this is a picture, even one that cannot be decoded here."""
    return _is_heic(head) or any(_openers(head))


def declared_size(file: IO[bytes], name: str) -> tuple[int, int]:
    """Return the height and width as stored, from the header alone."""
    image = open_header(file, name)
    return image.height, image.width


def decode(
    file: IO[bytes], name: str, rgbx: bool, factor_for: Factor
) -> tuple[Pixels | Image, tuple[int, int]]:
    """Return the upright, reduced picture, and its height and width before the reduction.

    With ``rgbx``, a JPEG may come as a view of four bytes a pixel, which saves three copies.
    """
    image = open_header(file, name)
    check_size(image.height, image.width, name)
    if image.format not in ("JPEG", "MPO"):
        picture = upright_rgb(image, name)
        size = picture.height, picture.width
        return reduced_image(picture, factor_for(*size)), size
    orientation = _orientation(image)
    size = image.size if orientation >= 5 else image.size[::-1]
    factor, whole_blocks = factor_for(*size), None
    columns, rows = image.width // factor, image.height // factor
    if factor > 1:
        image.draft(None, (columns, rows))
        whole_blocks = 0, 0, columns, rows
    if rgbx and image.mode == "RGB":
        # After any failure, the ordinary way decodes the picture or says what is wrong with it.
        with contextlib.suppress(Exception):
            return turned(_jpeg_as_rgbx(image, file)[:rows, :columns], orientation), size
    return upright_rgb(image, name, whole_blocks), size


def open_header(file: IO[bytes], name: str) -> Any:
    """Return a PIL image of which no pixel is decoded yet."""
    # Not Image.open: it warns from 89 megapixels and refuses from 179, by a process-wide setting.
    try:
        head = file.read(HEAD_BYTES)
        file.seek(0)
        image = next((opener(file, "") for opener in _openers(head)), None)
    except Exception as error:
        raise _undecodable(name, error) from error
    if image is None:
        if _is_heic(head):
            reason = "it is HEIC. Convert it to JPEG, or register the pillow-heif plug-in"
        elif head:
            reason = "it is not a JPEG, PNG, WebP, AVIF, TIFF, BMP, GIF, PNM or JPEG 2000 picture"
        else:
            reason = "it is empty"
        raise InputError(f"Cannot decode {name}: {reason}.")
    return image


def _is_heic(head: bytes) -> bool:
    return head[4:10] == b"ftyphe" or head[4:12] == b"ftypmif1"


def _jpeg_as_rgbx(image: Any, file: IO[bytes]) -> Pixels:
    """Have Pillow's decoder write straight into an array."""
    ((decoder, _, start, arguments),) = image.tile
    pixels = np.empty((image.height, image.width, 4), np.uint8)
    pixels[-1, -1, 3] = 0
    file.seek(start)
    target = pillow().frombuffer("RGBX", image.size, pixels, "raw", "RGBX", 0, 1)
    target.frombytes(file.read(), decoder, arguments + image.decoderconfig)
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


def upright_rgb(image: Any, name: str, crop: tuple[int, ...] | None = None) -> Image:
    check_size(image.height, image.width, name)
    try:
        if image.format == "TIFF" and image.tile:
            _load_tiff(image)
        image.load()
        turn = _TURNS.get(_orientation(image))
        rgb = _to_rgb(image if crop is None else image.crop(crop))
        return rgb if turn is None else rgb.transpose(pillow().Transpose[turn])
    except Exception as error:  # Pillow's decoders raise many classes on bad data.
        raise _undecodable(name, error) from error


def _load_tiff(image: Any) -> None:
    # Pillow applies its own, lower pixel limit to a TIFF if it has to allocate the room.
    limit = pillow().MAX_IMAGE_PIXELS
    if limit and image.width * image.height > limit:
        image.im = pillow().new(image.mode, getattr(image, "_tile_size", image.size), None).im
    # Given a name, it maps an uncompressed file, and scrambles one that is stored sideways.
    name, image.filename = image.filename, ""
    try:
        image.load()
    finally:
        image.filename = name


def _orientation(image: Image) -> int:
    try:
        stated = image.getexif().get(_ORIENTATION_TAG, 1)
        return int(stated) if stated in _TURNS else 1
    except Exception:  # Broken EXIF is common, and viewers show such pictures as they are.
        return 1


def _to_rgb(image: Image) -> Image:
    if image.mode == "RGB":
        return image
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers; scale them to 8 bits first")
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey to white. Its 32-bit mode holds both 8 and 16-bit data.
        values = np.asarray(image)
        shift = 8 if image.mode != "I" or values.max() > 255 else 0
        image = pillow().fromarray((values >> shift).clip(0, 255).astype(np.uint8))
    elif "transparency" in image.info and image.mode == "P":
        image = image.convert("RGBA")
    return image.convert("RGB")


def _undecodable(name: str, error: Exception) -> InputError:
    return InputError(f"Cannot decode {name}: {printable(str(error) or repr(error)).rstrip('.')}.")
