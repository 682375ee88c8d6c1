"""Names for the tensors in a nested result: keys and field names, or else positions."""

import dataclasses
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

Place = tuple[str | int, ...]


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """What a module returned, item by item."""
    parts: Any
    if isinstance(value, Mapping):
        parts = value.items()
    elif dataclasses.is_dataclass(value):
        parts = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif isinstance(value, tuple | list):
        parts = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    else:
        yield place, value
        return
    for key, part in parts:
        yield from leaves(part, (*place, key))


def stored_places(
    spec: Mapping[str, Any], fields: Mapping[str, Sequence[str]], place: Place = ()
) -> Iterator[Place]:
    """The same for a structure that PyTorch wrote as JSON, without looking up its types."""
    if spec["type"] is None:
        yield place
        return
    children, context = spec["children_spec"], spec["context"]
    keys: Any = None
    if spec["type"] == "collections.namedtuple":
        keys = fields.get(context)
    elif isinstance(context, dict):
        keys = context.get("dict_context")
    elif isinstance(context, str):
        keys = json.loads(context)
        # A dataclass lists the fields that it has, then those that are None.
        keys = keys[0] if isinstance(keys, list) and keys and isinstance(keys[0], list) else keys
    if not isinstance(keys, list) or len(keys) != len(children):
        keys = range(len(children))
    for key, child in zip(keys, children, strict=True):
        yield from stored_places(child, fields, (*place, key))


def output_names(places: Sequence[Place], taken: Collection[str]) -> list[str]:
    names: list[str] = []
    for place in places:
        parts = place if place and isinstance(place[0], str) else ("output", *place)
        name = "_".join(map(str, parts)) or "output"
        while name in taken or name in names:
            name += "_out"
        names.append(name)
    return names
