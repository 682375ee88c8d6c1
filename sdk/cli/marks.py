"""The mark by which a later run knows a drawing as Sightpack's own.

It is a comment with a checksum of the file's name and of all its other bytes. A drawing that was
edited or renamed therefore counts as the user's, even if the comment is still in it.
"""

from __future__ import annotations

import hashlib
import io
import os
import stat
import zlib
from pathlib import Path
from typing import BinaryIO

_LABEL = b"Sightpack drawing "
# After a JPEG's JFIF segment, and after a PNG's header chunk. A video has its mark at the end.
_JPEG_PLACE, _PNG_PLACE = 20, 33
_CHUNK = 1 << 20


def marked_image(path: Path, data: bytes) -> bytes:
    """Return a JPEG or PNG file that Pillow wrote, with its mark."""
    place = _place(path, len(data))
    return data[:place] + _mark(path, _checksum(path, io.BytesIO(data), len(data))) + data[place:]


def mark_video(path: Path, file: BinaryIO) -> None:
    """Add the mark to an MP4 file that is to be called ``path``."""
    size = file.seek(0, os.SEEK_END)
    file.write(_mark(path, _checksum(path, file, size)))


def is_drawing(path: Path) -> bool:
    """Whether the file is just as Sightpack wrote it. A symbolic link is always the user's."""
    blank = _mark(path, "0" * 64)
    try:
        status = path.lstat()
        size = status.st_size - len(blank)
        if not stat.S_ISREG(status.st_mode) or size < 0:
            return False
        with path.open("rb") as file:
            file.seek(_place(path, size))
            found = file.read(len(blank))
            return _LABEL in found and found == _mark(path, _checksum(path, file, size, len(blank)))
    except (OSError, ValueError):
        return False


def _place(path: Path, size: int) -> int:
    return {".mp4": size, ".png": _PNG_PLACE}.get(path.suffix, _JPEG_PLACE)


def _mark(path: Path, checksum: str) -> bytes:
    text = _LABEL + checksum.encode()
    if path.suffix == ".mp4":
        return (len(text) + 8).to_bytes(4, "big") + b"free" + text
    if path.suffix == ".png":
        chunk = b"tEXtComment\0" + text
        return (len(chunk) - 4).to_bytes(4, "big") + chunk + zlib.crc32(chunk).to_bytes(4, "big")
    return b"\xff\xfe" + (len(text) + 2).to_bytes(2, "big") + text


def _checksum(path: Path, file: BinaryIO, size: int, mark_bytes: int = 0) -> str:
    """``size`` is the file's without its mark."""
    digest = hashlib.sha256(os.fsencode(path.name) + b"\0")
    place = _place(path, size)
    for start, stop in ((0, place), (place + mark_bytes, size + mark_bytes)):
        file.seek(start)
        for at in range(start, stop, _CHUNK):
            digest.update(file.read(min(_CHUNK, stop - at)))
    return digest.hexdigest()
