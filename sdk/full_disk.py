"""Recognizing a full disk, and saying what to do about it."""

from __future__ import annotations

import errno

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_disk_full(error: BaseException | None) -> bool:
    """Whether this error, or one that caused it, is a write that found no room."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            return True
        error = error.__cause__
    return False


def write_failure(error: Exception, way_out: str = "Free some space, or write elsewhere.") -> str:
    """Return why a write failed, to follow "Cannot write X: ". ``way_out`` is for a full disk."""
    reason = f"{getattr(error, 'strerror', None) or error}."
    return f"{reason} {way_out}" if is_disk_full(error) else reason


def temporary_failure(error: Exception) -> str:
    """As ``write_failure``, for a temporary file."""
    return write_failure(error, "Set TMPDIR to a folder that has room.")
