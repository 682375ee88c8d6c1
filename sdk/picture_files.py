"""Decoding pictures with Pillow, to upright RGB, without touching its process-wide settings."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from sdk import deep_tiff
from sdk.decoding_memory import decoding_bytes, jpeg_decoding_bytes
from sdk.deep_files import deep_image
from sdk.depth import DeepImage
from sdk.errors import InputError
from sdk.forking import no_fork
from sdk.jpeg_endings import load_jpeg
from sdk.metering import scratch
from sdk.pillow_setup import load_tiff, orientation_of, pillow
from sdk.pixels import Pixels, check_size, turned
from sdk.reduction import Factor, reduced_array, reduced_image
from sdk.text import printable

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow's names. Formats that run other programs, such as EPS, are left out on purpose.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000", "HEIF")
_JPEG_FORMATS = ("JPEG", "MPO")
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


def is_picture(head: bytes) -> bool:
    """Whether a file that begins like this is a picture, even one that cannot be decoded here."""
    return _is_heic(head) or any(_openers(head))


def declared_size(file: IO[bytes], name: str) -> tuple[int, int]:
    """Return the height and width as stored, from the header alone."""
    image = open_header(file, name)
    return image.height, image.width


def decode(
    file: IO[bytes], name: str, rgbx: bool, factor_for: Factor, bits: int | None = None
) -> tuple[Pixels | Image, tuple[int, int]]:
    """Return the upright, reduced picture, and its height and width before the reduction.

    With ``rgbx``, a JPEG may come as a view of four bytes a pixel, which saves three copies.
    """
    image = open_header(file, name)
    check_size(image.height, image.width, name)
    if image.format not in _JPEG_FORMATS:
        with scratch(decoding_bytes(image)):
            deep = read_deep(image, name, bits)
            picture = upright_rgb(image, name) if deep is None else deep.pixels(bits, name)
            del image, deep  # Reducing needs room too.
            return reduced(picture, factor_for)
    orientation = orientation_of(image)
    size = image.size if orientation >= 5 else image.size[::-1]
    factor = factor_for(*size)
    with scratch(jpeg_decoding_bytes(image, factor)):
        return _decode_jpeg(image, name, rgbx, factor, orientation), size


def _decode_jpeg(
    image: Any, name: str, rgbx: bool, factor: int, orientation: int
) -> Pixels | Image:
    columns, rows, whole_blocks = image.width // factor, image.height // factor, None
    if factor > 1:
        image.draft(None, (columns, rows))
        whole_blocks = 0, 0, columns, rows
    if rgbx and image.mode == "RGB":
        # After any failure, the ordinary way decodes the picture or says what is wrong with it.
        with contextlib.suppress(Exception):
            return turned(_jpeg_as_rgbx(image, image.fp)[:rows, :columns], orientation)
    return upright_rgb(image, name, whole_blocks)


def reduced(picture: Pixels | Image, factor_for: Factor) -> tuple[Pixels | Image, tuple[int, int]]:
    """Return an upright picture reduced, and its height and width before that."""
    if isinstance(picture, np.ndarray):
        size = picture.shape[0], picture.shape[1]
        return reduced_array(picture, factor_for(*size)), size
    size = picture.height, picture.width
    return reduced_image(picture, factor_for(*size)), size


def open_header(file: IO[bytes], name: str) -> Any:
    """Return a PIL image of which no pixel is decoded yet."""
    # Not Image.open: it warns from 89 megapixels and refuses from 179, by a process-wide setting.
    try:
        head = file.read(HEAD_BYTES)
        file.seek(0)
        image = next((_opened(opener, file) for opener in _openers(head)), None)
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


def _opened(opener: Any, file: IO[bytes]) -> Any:
    try:
        return opener(file, "")
    except SyntaxError:
        if getattr(opener, "format", None) != "TIFF":
            raise
    file.seek(0)
    return deep_tiff.header_class()(file, "")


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


def read_deep(image: Any, name: str, bits: int | None) -> DeepImage | None:
    """As ``sdk.deep_files.deep_image``, with our limit and our errors."""
    check_size(image.height, image.width, name)
    try:
        return deep_image(image, bits)
    except Exception as error:  # Pillow's decoders raise many classes on bad data.
        raise _undecodable(name, error) from error


def upright_rgb(image: Any, name: str, crop: tuple[int, ...] | None = None) -> Image:
    """For an image of which ``read_deep`` has returned None."""
    check_size(image.height, image.width, name)
    try:
        if image.format in _JPEG_FORMATS:
            load_jpeg(image)
        elif image.format == "TIFF" and image.tile:
            load_tiff(image)
        image.load()
        turn = _TURNS.get(orientation_of(image))
        rgb = _to_rgb(image if crop is None else image.crop(crop))
        return rgb if turn is None else rgb.transpose(pillow().Transpose[turn])
    except Exception as error:  # Pillow's decoders raise many classes on bad data.
        raise _undecodable(name, error) from error


def _to_rgb(image: Image) -> Image:
    if image.mode == "RGB":
        return image
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers; scale them to 8 bits first")
    if "transparency" in image.info and image.mode == "P":
        image = image.convert("RGBA")
    return image.convert("RGB")


def _undecodable(name: str, error: Exception) -> InputError:
    return InputError(f"Cannot decode {name}: {printable(str(error) or repr(error)).rstrip('.')}.")
