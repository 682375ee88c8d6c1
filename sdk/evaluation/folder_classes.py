"""Which of a model's classes each class folder holds."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from sdk.errors import InputError
from sdk.evaluation.common import PathLike, read_text, shown, some
from sdk.evaluation.label_index import SYNSET, LabelIndex, real_classes

_IMAGENET_CLASSES = 1000
_MAX_MAPPING_MEGABYTES = 16
_WAYS_OUT = (
    "Rename them, say what they hold with --mapping FILE, or leave them out with --skip-unmatched."
)

Candidates = dict[str, list[int]]


class FolderClasses(NamedTuple):
    class_ids: dict[str, int]
    matched_by: str


def match_folders(
    names: Sequence[str],
    labels: Sequence[str] | None,
    class_count: int,
    match: str | None,
    mapping: PathLike | None,
    skip_unmatched: bool,
) -> FolderClasses:
    """Return the class of each folder that has one. Nothing is guessed."""
    real = real_classes(labels) if labels else list(range(class_count))
    index = LabelIndex(labels or ())
    if mapping is not None:
        if match is not None:
            raise InputError("Give either --mapping or --match, not both.")
        match, found = "mapping", _from_mapping(mapping, names, labels, class_count, real)
    else:
        found = {name: index.find(name) for name in names}
        match = match or _evident_match(found, class_count, real)
        if match == "id":
            found = {name: _numbered(name, class_count) for name in names}
        elif match == "order":
            found = _in_order(names, class_count, real)
    if ambiguous := [name for name, ids in found.items() if len(ids) > 1]:
        raise InputError(
            f"The folders {some(ambiguous)} each fit more than one class; the first fits the "
            f"classes {some(found[ambiguous[0]])}. Give their class numbers with --mapping FILE."
        )
    class_ids = {name: ids[0] for name, ids in found.items() if ids}
    unmatched = [name for name in names if name not in class_ids]
    if unmatched and not (skip_unmatched and class_ids):
        known = f"Its labels are {some(labels)}" if labels else "It has no labels"
        raise InputError(
            f"The folders {some(unmatched)} match none of the model's {class_count:,} classes "
            f"(numbered from 0) by {match}. {known}. {_WAYS_OUT}"
        )
    uses = Counter(class_ids.values())
    shared = [name for name, class_id in class_ids.items() if uses[class_id] > 1]
    if shared and mapping is None:
        raise InputError(
            f"The folders {some(shared)} fit the same class. "
            "Merge them, or say what they hold with --mapping FILE."
        )
    return FolderClasses(class_ids, match)


def _evident_match(by_name: Candidates, class_count: int, real: list[int]) -> str:
    if any(by_name.values()):
        return "name"
    if all(name.isdecimal() for name in by_name):
        if len(real) < class_count:
            raise InputError(
                "The folders are numbered, but the model has a background class, which those "
                "numbers may or may not count. Pass --match id if they do, else --match order."
            )
        return "id"
    if all(SYNSET.fullmatch(name) for name in by_name):
        if len(by_name) == _IMAGENET_CLASSES:
            return "order"
        raise InputError(
            f"The folders {some(list(by_name))} are {len(by_name):,} of ImageNet's synsets, and "
            "only all 1,000 show which class each one is. Pass the list of all synsets, such as "
            "LOC_synset_mapping.txt, with --mapping FILE."
        )
    return "name"


def _numbered(text: str, class_count: int) -> list[int]:
    return [int(text)] if text.isdecimal() and int(text) < class_count else []


def _classes_for(count: int, class_count: int, real: list[int]) -> Sequence[int] | None:
    """The class ids that a complete list of this length stands for."""
    return range(count) if count == class_count else real if count == len(real) else None


def _in_order(names: Sequence[str], class_count: int, real: list[int]) -> Candidates:
    class_ids = _classes_for(len(names), class_count, real)
    if class_ids is None:
        raise InputError(
            f"Matching by order needs a folder for each of the model's {class_count:,} classes, "
            f"but there are {len(names):,}. Say what they hold with --mapping FILE."
        )
    ordered = sorted(names, key=int) if all(map(str.isdecimal, names)) else sorted(names)
    return {name: [class_id] for name, class_id in zip(ordered, class_ids)}


def _from_mapping(
    path: PathLike,
    names: Sequence[str],
    labels: Sequence[str] | None,
    class_count: int,
    real: list[int],
) -> Candidates:
    meanings = _read_mapping(path, names)
    index = LabelIndex(labels or ())
    found = {
        folder: index.find(meaning) or _numbered(meaning, class_count)
        for folder, meaning in meanings.items()
    }
    class_ids = _classes_for(len(meanings), class_count, real)
    if class_ids is not None and not all(map(str.isdecimal, meanings.values())):
        # The order settles names that two classes share, but only where the names bear it out.
        agreeing = sum(id_ in ids for id_, ids in zip(class_ids, found.values()))
        if not labels or not any(meanings.values()) or agreeing > 0.9 * len(meanings):
            found = {folder: [class_id] for folder, class_id in zip(meanings, class_ids)}
    elif not any(meanings.values()):
        raise InputError(
            f"{shown(path)} lists {len(meanings):,} folders for {class_count:,} classes. List one "
            "for every class, in the model's order, or put a label or number after each."
        )
    return {name: found.get(name, []) for name in names}


def _read_mapping(path: PathLike, names: Sequence[str]) -> dict[str, str]:
    """Each line is a folder's name, and perhaps a label or a class number after it."""
    text = read_text(path, _MAX_MAPPING_MEGABYTES)
    meanings: dict[str, str] = {}
    spaced = sorted((name for name in names if re.search(r"[\s,;]", name)), key=len, reverse=True)
    folder_pattern = "|".join([*map(re.escape, spaced), '"[^"]+"', r"[^\t]+?(?= *\t)", r"[^\s,;]+"])
    for line in text.splitlines():
        if parts := re.fullmatch(rf"({folder_pattern})(?:[\s,;]+(.*))?", line.strip().strip(",;")):
            folder, meaning = (_unquoted(part or "") for part in parts.groups())
            if folder in meanings:
                raise InputError(f"{shown(path)} lists {some([folder])} twice. Keep one line.")
            meanings[folder] = meaning
    return meanings


def _unquoted(cell: str) -> str:
    """Spreadsheets put cells in quotes."""
    return cell[1:-1] if re.fullmatch('"[^"]*"', cell) else cell
