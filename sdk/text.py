"""Showing users' text (labels, names, addresses) so that it steers no terminal and leaks no key."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable

from sdk.addresses import without_secrets

# Controls, undecodable bytes of file names, and line and paragraph separators.
_UNSAFE_CATEGORIES = frozenset({"Cc", "Cs", "Zl", "Zp"})
_DIRECTION_OVERRIDES = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")
_LONGEST_NAME = 1000
# A server quotes names from requests, and searching megabytes of them would hold it up.
_LONGEST_ADDRESS = 16_000


def printable(text: str) -> str:
    """As ``escaped``, and of each network address in the text only the harmless parts remain."""
    return escaped(without_secrets(text, is_name=True))


def escaped(text: str) -> str:
    """Return the text on one line, with control characters written as escapes. For labels."""
    if text.isprintable():
        return text
    return "".join(ascii(letter)[1:-1] if _is_unsafe(letter) else letter for letter in text)


def quoted(names: Iterable[object]) -> str:
    """Return the names as ``'a', 'b'``, for error messages."""
    return ", ".join(f"'{printable(_shortened(str(name)))}'" for name in names)


def _shortened(name: str) -> str:
    # The last cut could take away the "@" that shows where a password ends, so it comes after.
    name = without_secrets(name[:_LONGEST_ADDRESS], is_name=True)
    return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}..."


def _is_unsafe(letter: str) -> bool:
    return letter in _DIRECTION_OVERRIDES or unicodedata.category(letter) in _UNSAFE_CATEGORIES
