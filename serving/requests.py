"""A client's pictures and options, as requests."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sdk.depth import as_bits
from sdk.images import GIVEN_BYTES, as_pixels, open_file, open_picture, snapshot
from sdk.originals import Original
from sdk.picture_files import HEAD_BYTES, is_picture
from sdk.pixels import contiguous
from sdk.prediction import switch
from sdk.text import printable
from serving.vision_messages import options_message
from serving.wire.vision_pb2 import PredictRequest


class Requests:
    """Makes the requests of one call."""

    def __init__(self, name: str, version: str, options: Mapping[str, Any]) -> None:
        options = dict(options)
        self.bgr = bool(switch(options, "bgr"))
        # The server judges the option, which may be a decoder's own, and applies it to files.
        self.bits = as_bits(options.get("bits"))
        self.options = options_message(options)
        self._name, self._version = name, version

    def make(self, image: Any) -> tuple[bytes, Original]:
        request = PredictRequest(model=self._name, version=self._version, options=self.options)
        if isinstance(image, (str, os.PathLike)):
            with open_file(image) as file:
                # Of a file that is no picture, the server needs no more to say so.
                head = file.read(HEAD_BYTES)
                request.image = data = head + file.read() if is_picture(head) else head
                image = Path(image).absolute() if file.seekable() else data
        elif isinstance(image, (bytes, bytearray, memoryview)) or hasattr(image, "read"):
            request.image = image = snapshot(image)
        else:
            picture, _, image = open_picture(image, bgr=self.bgr, bits=self.bits)
            pixels = as_pixels(picture)
            request.pixels.height, request.pixels.width = pixels.shape[:2]
            request.pixels.rgb = contiguous(pixels).tobytes()
        return request.SerializeToString(), Original(image, self.bgr)


def naming_file(error: Exception, image: object) -> str:
    """The server saw only bytes, and the caller knows them as a file."""
    if not isinstance(image, (str, os.PathLike)):
        return str(error)
    return str(error).replace(GIVEN_BYTES, printable(os.fsdecode(image)))
