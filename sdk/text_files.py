"""Turning the bytes of a user's text file into text."""

from __future__ import annotations

import json


class NotUnicodeError(ValueError):
    """The message is a clause about the file, which the caller names."""


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32. Nothing in a file tells one legacy code page from another."""
    problem = NotUnicodeError("it is not text in UTF-8, UTF-16 or UTF-32; save it as UTF-8")
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        raise problem from None
    # Without a byte order mark, other bytes can pass for UTF-16, but their line ends vanish.
    is_garbled = encoding.endswith(("-le", "-be")) and b"\n" in data and "\n" not in text
    if "\0" in text or is_garbled:
        raise problem
    return text
