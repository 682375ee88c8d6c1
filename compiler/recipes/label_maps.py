"""The Object Detection API's label maps (.pbtxt): `item { id: 1 name: "cat" }`, and so on."""

from __future__ import annotations

import re
from collections.abc import Iterator

FIRST_ITEM = re.compile(r"^\s*item\s*:?\s*[{<]", re.MULTILINE)
UNUSED = "N/A"

_LARGEST_ID = 1_000_000
_STRING = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_FIELD = re.compile(
    rf"""(?P<skipped>[\s,;]+|\#.*) | (?P<closed>[}}>]) | (?P<opened>\w+)\s*:?\s*[{{<]
    | (?P<key>\w+)\s*:\s*(?P<value>{_STRING}|\[[^]]*]|[\w.+-]+)""",
    re.VERBOSE,
)
_ESCAPE = re.compile(rb"\\(?:([0-3]?[0-7]{1,2})|x([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{4})|(.))")
_CONTROLS = {b"n": b"\n", b"t": b"\t", b"r": b"\r"}


def parse_label_map(text: str) -> list[str]:
    """The name of id 1 comes first. Raises ValueError with what is wrong."""
    names: dict[int, str] = {}
    for line, item in _items(text):
        name = item.get("display_name") or item.get("name")
        if not name or not re.fullmatch("[0-9]{1,9}", item.get("id", "")):
            raise ValueError(f"the item on line {line} needs an id and a name")
        number = int(item["id"])
        if number == 0 and name.lower().strip("_") == "background":
            continue
        if not 0 < number <= _LARGEST_ID:
            raise ValueError(f"the id on line {line} is {number}, not from 1 to {_LARGEST_ID:,}")
        if names.setdefault(number, name) != name:
            raise ValueError(f"it gives the id {number} twice")
    return [names.get(number, UNUSED) for number in range(1, max(names, default=0) + 1)]


def _items(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each item's own fields: its keypoints have ids too."""
    position = depth = first_line = 0
    line = 1
    fields: dict[str, str] = {}
    while position < len(text):
        found = _FIELD.match(text, position)
        if found is None or not (depth or found["skipped"] or found["opened"] == "item"):
            rest = text[position : position + 40].partition("\n")[0]
            raise ValueError(f"line {line} is not part of a label map, from {rest!r} on")
        if found["opened"]:
            if depth and found["opened"] == "item":
                break
            first_line, fields = (first_line, fields) if depth else (line, {})
            depth += 1
        elif found["closed"]:
            depth -= 1
            if not depth:
                yield first_line, fields
        elif found["key"] and depth == 1:
            fields[found["key"]] = _unquoted(found["value"])
        position, line = found.end(), line + found[0].count("\n")
    if depth:
        raise ValueError(f"the item on line {first_line} is not closed")


def _unquoted(value: str) -> str:
    def meaning(escape: re.Match[bytes]) -> bytes:
        octal, hexadecimal, point, other = escape.groups()
        if point:
            return chr(int(point, 16)).encode("utf-8", "replace")
        if other:
            return _CONTROLS.get(other, bytes(other))
        return bytes([int(octal, 8) if octal else int(hexadecimal, 16)])

    if value[0] not in "\"'":
        return value
    try:
        return _ESCAPE.sub(meaning, value[1:-1].encode("utf-8", "replace")).decode()
    except UnicodeDecodeError:
        raise ValueError(f"the escapes in {value[:40]} are not UTF-8; save it as UTF-8") from None
