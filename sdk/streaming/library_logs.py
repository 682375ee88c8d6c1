"""Keeping OpenCV and FFmpeg from printing a camera's address, which may hold its password."""

from __future__ import annotations

import ctypes
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sdk.cgroups import read_system_file
from sdk.forking import in_forked_child

_FFMPEG_QUIET, _OPENCV_SILENT = -8, 0


class _Openings:
    """Several threads may be opening cameras, and the last to finish restores OpenCV's level."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.count = self.level = 0


_openings = _Openings()
in_forked_child(_openings.reset)


def _silence_ffmpeg() -> None:
    # Some releases of OpenCV apply this at every opening, and others only at the first.
    os.environ["OPENCV_FFMPEG_LOGLEVEL"] = str(_FFMPEG_QUIET)
    mapped = read_system_file(Path("/proc/self/maps"))
    for library in set(re.findall(r"(?m)/.*/libavutil[^/\n]*$", mapped)):
        with suppress(OSError):  # Its file may have been removed since.
            ctypes.CDLL(library).av_log_set_level(_FFMPEG_QUIET)


@contextmanager
def silenced(cv2: Any) -> Iterator[None]:
    """OpenCV is silent within the block. FFmpeg stays so, since it also prints while it reads."""
    _silence_ffmpeg()
    # Older releases have these functions at the top level.
    logs = getattr(cv2.utils, "logging", cv2)
    with _openings.lock:
        if not _openings.count:
            _openings.level = logs.getLogLevel()
            logs.setLogLevel(_OPENCV_SILENT)
        _openings.count += 1
    try:
        yield
    finally:
        with _openings.lock:
            _openings.count -= 1
            if not _openings.count:
                logs.setLogLevel(_openings.level)
