"""Keeping OpenCV and FFmpeg from printing a camera's address, which may hold its password."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sdk.forking import in_forked_child

_FFMPEG_QUIET, _OPENCV_SILENT = "-8", 0


class _Openings:
    """Several threads may be opening cameras, and the last to finish restores OpenCV's level."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.count = self.level = 0


_openings = _Openings()
in_forked_child(_openings.reset)


@contextmanager
def silenced(cv2: Any) -> Iterator[None]:
    """OpenCV is silent within the block. FFmpeg stays so, since it also prints while it reads."""
    # OpenCV applies this whenever it opens a video.
    os.environ["OPENCV_FFMPEG_LOGLEVEL"] = _FFMPEG_QUIET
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
