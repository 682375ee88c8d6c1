"""Decides where a model's class names come from: the user, the model, or a well-known list."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from compiler.errors import CompileError
from compiler.recipes.label_formats import (
    LABEL_KEYS,
    labels_from_data,
    parse_labels,
    read_label_file,
)
from compiler.recipes.label_numbers import LabelFormatError, TwoReadingsError
from compiler.recipes.label_tables import is_name_title
from compiler.recipes.match import Match
from sdk.text import printable

_COCO_CLASSES, _COCO_IDS = 80, 91
_VOC_CLASSES = 21
# Of models that give class ids, by their decoder.
_USUAL_COUNTS = {
    "torchvision": _COCO_IDS,
    "tensorflow": _COCO_IDS - 1,
    "segmentation": _VOC_CLASSES,
}
_BACKGROUNDS = ("???", "background", "__background__")
_UNUSED_COCO_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...]
    origin: str
    # Whether the first name is a line such as "label", which may be a column's title.
    may_have_title: bool = False


def _built_in(name: str) -> tuple[str, ...]:
    return tuple((Path(__file__).parent / "data" / name).read_text("utf-8").splitlines())


def imagenet_labels() -> tuple[str, ...]:
    """The 1,000 ImageNet class names, in their usual order."""
    return _built_in("imagenet.txt")


def _by_coco_id(names: Sequence[str]) -> tuple[str, ...]:
    by_id = dict(zip((i for i in range(1, _COCO_IDS) if i not in _UNUSED_COCO_IDS), names))
    return ("background", *(by_id.get(i, "N/A") for i in range(1, _COCO_IDS)))


def _well_known(decoder: str, classes: int) -> Labels | None:
    if decoder == "segmentation":
        return Labels(_built_in("voc.txt"), "Pascal VOC's") if classes == _VOC_CLASSES else None
    if decoder == "torchvision" or (decoder == "detr" and classes == _COCO_IDS):
        names = _by_coco_id(_built_in("coco.txt"))
        return Labels(names, "COCO's, by its 91 ids") if classes == _COCO_IDS else None
    if decoder == "tensorflow" and classes == _COCO_IDS - 1:
        return Labels(_by_coco_id(_built_in("coco.txt"))[1:], "COCO's, by its ids from 1 to 90")
    if decoder != "classification":
        return Labels(_built_in("coco.txt"), "COCO's") if classes == _COCO_CLASSES else None
    if classes == 1001:
        return Labels(("background", *imagenet_labels()), "a background class, then ImageNet's")
    return Labels(imagenet_labels(), "ImageNet's") if classes == 1000 else None


def labels_from_user(
    labels: str | os.PathLike[str] | Sequence[str] | Labels | None,
) -> Labels | None:
    if labels is None or isinstance(labels, Labels):
        return labels
    if isinstance(labels, (str, os.PathLike)):
        names = read_label_file(Path(labels))
        is_structured = Path(labels).suffix.lower() in (".json", ".yaml", ".yml", ".pbtxt")
        may_have_title = is_name_title(names[0]) and not is_structured
        return Labels(names, printable(os.fspath(labels)), may_have_title)
    try:
        return Labels(labels_from_data(labels), "the given list")
    except LabelFormatError as error:
        raise CompileError(
            f"Cannot use the given labels: {error}. Pass a file's path or a list of names."
        ) from error


def labels_from_metadata(metadata: Mapping[str, str], say: Callable[[str], None]) -> Labels | None:
    for key in LABEL_KEYS:
        if key in metadata:
            try:
                return Labels(parse_labels(metadata[key]), f"the model's metadata entry '{key}'")
            except TwoReadingsError as error:
                raise CompileError(
                    f"Cannot use the model's metadata entry '{key}': {printable(str(error))}. "
                    "Then pass that file with --labels."
                ) from error
            except LabelFormatError as error:
                say(f"Ignored the model's metadata entry '{key}': {printable(str(error))}.")
    return None


def _for_tensorflow(known: Labels, match: Match, say: Callable[[str], None]) -> Labels:
    """These models have no background class, though their label files often begin with one."""
    names = known.names
    fits = match.classes_are_counted and len(names) == match.classes
    if names[0].lower() in _BACKGROUNDS and not fits:
        say(f"Skipped '{names[0]}' at the start of {known.origin}: it is the background.")
        names = names[1:]
    if len(names) == _COCO_CLASSES < match.classes < _COCO_IDS:
        say(f"Assumed that the 80 labels of {known.origin} are COCO's, whose ids run to 90.")
        names = _by_coco_id(names)[1:]
    return Labels(names, known.origin)


def _without_title(given: Labels, match: Match, say: Callable[[str], None]) -> Labels:
    """Only the number of classes tells a title from a class of that name."""
    if not match.classes_are_counted:
        raise CompileError(
            f"Cannot use the label file {given.origin}: it has two readings: '{given.names[0]}' "
            "may be a header or the first class, and the model does not show how many classes it "
            "has. Remove a header; or, if it is a class, list the names in a .json file."
        )
    if len(given.names) != match.classes + 1:
        return given
    say(f"Skipped '{given.names[0]}' at the start of {given.origin}: it is a header.")
    return Labels(given.names[1:], given.origin)


def choose_labels(
    given: Labels | None, embedded: Labels | None, match: Match, say: Callable[[str], None]
) -> tuple[str, ...] | None:
    if given and given.may_have_title:
        given = _without_title(given, match, say)
    decoder, classes, known = match.recipe.decoder, match.classes, given or embedded
    if decoder == "torchvision" and known and len(known.names) == _COCO_CLASSES:
        say(f"Assumed that the 80 labels of {known.origin} are COCO's, whose ids run to 90.")
        return _by_coco_id(known.names)
    if decoder == "tensorflow" and known:
        known = _for_tensorflow(known, match, say)
        given = given and known
    if not match.classes_are_counted:
        usual = _USUAL_COUNTS.get(decoder, _COCO_CLASSES)
        classes = max(classes, len(known.names) if known else usual)
    if given and len(given.names) != classes:
        hint = {
            1: " If its first entry is a header or a background class, remove that.",
            -1: " If the model has a background class, add a line for it.",
        }.get(len(given.names) - classes, "")
        count = classes if match.classes_are_counted else f"at least {classes}"
        raise CompileError(
            f"The model has {count} classes, but {given.origin} has {len(given.names)} labels. "
            f"Give one label a class.{hint}"
        )
    if known and len(known.names) == classes:
        say(f"Labels: {classes}, from {known.origin}.")
        return known.names
    if known:
        say(f"Ignored {known.origin}: it has {len(known.names)} labels for {classes} classes.")
    elif match.names_are_usual and (assumed := _well_known(decoder, classes)):
        which = f"{classes} classes" if match.classes_are_counted else "classes"
        say(f"Assumed that the {which} are {assumed.origin}; --labels FILE settles it.")
        return assumed.names
    say("Classes will be known by number; --labels FILE names them.")
    return None
