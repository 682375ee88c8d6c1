"""A folder as a model zoo ships it: one model in several forms, and perhaps its labels."""

import mmap
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from compiler.errors import CompileError
from compiler.frontends.formats import HEAD_BYTES, Format, first_text_field, identify
from compiler.frontends.imported import Imported, Request
from compiler.frontends.readers import WITH_SIGNATURES, read_path
from compiler.frontends.refusals import UNKNOWN
from compiler.recipes.label_formats import LABEL_KEYS, read_label_file
from compiler.recipes.label_numbers import TwoReadingsError
from sdk.text import printable
from sdk.text_files import NotUnicodeError, decode_text

MOST_FILES = 10_000
DEEPEST = 5
_SHOWN_OTHERS = 4
_LABEL_FILE = re.compile(r".*(label|class|synset).*\.(txt|pbtxt|json|ya?ml|csv)|.*\.names", re.I)
_BINARY_VARIABLES = (b"\x12\x0aVariableV2", b"\x12\x08Variable", b"\x12\x0bVarHandleOp")
_TEXT_VARIABLES = (b'op: "Variable', b'op: "VarHandleOp"')


def import_folder(folder: Path, request: Request, archive: str | None = None) -> Imported:
    """`archive` is the name of the file that the folder was unpacked from."""
    files = list(islice(_files_in(folder), MOST_FILES))
    models = _models_among(files, archive or str(folder))
    ranked = sorted(models, key=lambda path: _rank(path, models[path], request))
    chosen = ranked[0]
    is_evident = archive and len(files) == 1
    if not is_evident and (len(ranked) > 1 or models[chosen] is not Format.SAVED_MODEL):
        others = [_shown(p, folder) for p in ranked[1:] if models[p] is not Format.CHECKPOINT]
        listed = ", ".join(others[:_SHOWN_OTHERS]) + (", ..." if others[_SHOWN_OTHERS:] else "")
        request.say(
            f"Using {_shown(chosen, folder)}, {models[chosen].value}."
            + (f" To compile another ({listed}), name its file." if others else "")
        )
    imported = read_path(chosen, request)
    own = {entry.key for entry in imported.proto.metadata_props} | imported.metadata.keys()
    if own.isdisjoint(LABEL_KEYS) and (labels := _labels_beside(chosen, files, folder, request)):
        imported = replace(imported, metadata={**imported.metadata, "labels": labels})
    return imported


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        depth = len(Path(parent).relative_to(folder).parts)
        # A SavedModel's checkpoint is no model of its own.
        passed_over = ("__MACOSX", "variables" if "saved_model.pb" in names else "")
        kept = [name for name in folders if not name.startswith(".") and name not in passed_over]
        folders[:] = sorted(kept) if depth < DEEPEST else []
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(os.path.isfile, paths)


def _models_among(files: list[Path], name: str) -> dict[Path, Format]:
    models: dict[Path, Format] = {}
    refusals = []
    for path in files:
        try:
            found = identify(path)
        except CompileError as refusal:
            refusals.append((path, refusal))
            continue
        if found is not Format.ARCHIVE and not _only_starts_as_onnx(path):
            models[path] = found
    if models:
        return models
    # The largest file that was recognised as something is likely to be what the user meant.
    telling = [(p, e) for p, e in refusals if len(files) == 1 or _tells_of_a_model(p, str(e))]
    if telling:
        raise max(telling, key=lambda pair: pair[0].stat().st_size)[1]
    raise CompileError(
        f"{name!r} holds no model of a known format: name an ONNX, TensorFlow, Keras, TFLite or "
        ".pt2 file, or a folder that has one (archives inside are not opened)."
    )


def _tells_of_a_model(path: Path, refusal: str) -> bool:
    return path.stat().st_size > 0 and UNKNOWN not in refusal and "(HTML)" not in refusal


def _only_starts_as_onnx(path: Path) -> bool:
    """The ONNX model zoo's sample tensors, and a SavedModel's notes."""
    notes = ("fingerprint.pb", "keras_metadata.pb")
    return path.parent.name.startswith("test_data_set") or path.name in notes


def _rank(path: Path, found: Format, request: Request) -> tuple[object, ...]:
    """Lower is better: what --signature can mean, the readiest format, the plainest name."""
    order = float(list(Format).index(found))
    if found is Format.GRAPH_DEF and _needs_weights(path):
        order = list(Format).index(Format.META_GRAPH) + 0.5
    elif found is Format.ONNX and path.suffix.lower() != ".onnx":
        # Many protocol buffers start as ONNX does.
        order = len(Format)
    elif found is Format.KERAS_H5 and "weights" in path.name:
        order = len(Format) - 0.5
    step = re.search(r"-(\d+)\.(meta|index)$", path.name)
    return (
        request.signature is not None and found not in WITH_SIGNATURES,
        order,
        "frozen" not in path.name,
        len(path.parts),
        -int(step[1]) if step else 0,
        # TensorFlow Serving numbers a model's versions.
        -int(path.parent.name) if path.parent.name.isdecimal() else 0,
        len(path.name),
        path,
    )


def _needs_weights(graph: Path) -> bool:
    with graph.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        marks = _TEXT_VARIABLES if first_text_field(data[:HEAD_BYTES]) else _BINARY_VARIABLES
        return any(data.find(mark) >= 0 for mark in marks)


def _labels_beside(model: Path, files: list[Path], root: Path, request: Request) -> str | None:
    named = [path for path in files if _LABEL_FILE.fullmatch(path.name)]
    places = [model.parent, model.parent / "assets", *model.parents[1:]]
    nearest = next(filter(None, ([p for p in named if p.parent == place] for place in places)), [])
    if len(nearest) > 1:
        listed = ", ".join(_shown(path, root) for path in nearest[:_SHOWN_OTHERS])
        request.say(f"Several files may hold labels ({listed}); --labels FILE picks one.")
    if len(nearest) != 1:
        return None
    shown = _shown(nearest[0], root)
    try:
        read_label_file(nearest[0])
    except CompileError as error:
        # It does hold labels, and going on without them would give others or none.
        if request.needs_labels and isinstance(
            error.__cause__, (NotUnicodeError, TwoReadingsError)
        ):
            message = str(error).replace(printable(str(nearest[0])), shown)
            raise CompileError(f"{message} Or name another file with --labels.") from error
        request.say(f"Ignored {shown}, which cannot be read as labels; --labels would say why.")
        return None
    request.say(f"Took {shown} as the model's metadata entry 'labels'.")
    return decode_text(nearest[0].read_bytes())


def _shown(path: Path, root: Path) -> str:
    return printable(str(path.relative_to(root)))
