"""What a TFLite file says about its pictures and classes, under the keys that recipes read."""

from __future__ import annotations

import ast
import io
import json
import struct
import zipfile
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from compiler.frontends.tflite.model import DETECTION, Model, Operator, Tensor, text
from compiler.frontends.tflite.operators.detection import detection_settings
from sdk.text import printable

_LARGEST_FILE = 8 * 2**20
_ULTRALYTICS_KEYS = ("names", "task", "imgsz", "end2end", "args")
# Numbers from TFLite's metadata schema: fields, kinds of process unit, and kinds of file.
_SUBGRAPHS, _INPUTS, _OUTPUTS, _UNITS, _FILES = 3, 2, 3, 4, 6
_NORMALIZATION, _CALIBRATION, _THRESHOLD = 1, 2, 3
_LABEL_FILES, _CALIBRATION_FILE = (2, 3), 4
_SCORE_TRANSFORMS = ("identity", "log", "logit")
_DAMAGE = (struct.error, zipfile.BadZipFile, zlib.error, ValueError, LookupError, RuntimeError)


def describe_tensors(ends: Sequence[Tensor], operators: Sequence[Operator]) -> dict[str, str]:
    """What the graph itself shows of its inputs and outputs."""
    found: dict[str, Any] = {}
    for tensor in ends:
        if (given := tensor.quantization) and not given.scale.ndim:
            pair = [float(given.scale), int(given.zero_point.flat[0])]
            found.setdefault("quantization", {})[tensor.name] = pair
    for operator in operators:
        if not set(operator.outputs) <= set(ends):
            continue
        if operator.kind == DETECTION:
            roles = ("boxes", "class_ids", "scores", "count")
            found["detections"] = {r: t.name for r, t in zip(roles, operator.outputs, strict=True)}
            found["class_count"] = detection_settings(operator)["num_classes"]
        shape = operator.inputs[0].shape if operator.inputs[0] else ()
        if operator.kind == "ARG_MAX" and shape[:-1] == operator.outputs[0].shape and shape[-1]:
            found["class_count"] = shape[-1]
    return {key: json.dumps(value) for key, value in found.items()}


def read_metadata(model: Model, data: bytes, say: Callable[[str], None]) -> dict[str, str]:
    try:
        files = _zipped_files(data)
        return _from_files(files) | _from_schema(model, files)
    except _DAMAGE as error:
        say(f"Ignored the model's metadata, which is damaged: {printable(str(error))}.")
        return {}


def _zipped_files(data: bytes) -> dict[str, str]:
    if not zipfile.is_zipfile(io.BytesIO(data)):
        return {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        small = [item for item in archive.infolist() if item.file_size <= _LARGEST_FILE]
        return {item.filename: text(archive.read(item)).lstrip("\ufeff") for item in small[:32]}


def _from_files(files: dict[str, str]) -> dict[str, str]:
    for content in files.values():
        settings = _as_dictionary(content)
        if "names" in settings:
            return {key: str(settings[key]) for key in _ULTRALYTICS_KEYS if key in settings}
    lists = [content for name, content in files.items() if "label" in name.lower()]
    return {"labels": lists[0]} if len(lists) == 1 else {}


def _as_dictionary(content: str) -> dict[str, Any]:
    """Ultralytics stores JSON, or the repr of a dict."""
    for parse in (json.loads, ast.literal_eval) if content.lstrip().startswith("{") else ():
        try:
            return dict(parse(content))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return {}


def _from_schema(model: Model, files: dict[str, str]) -> dict[str, str]:
    entries = [item for item in model.stored.metadata or () if item.name == b"TFLITE_METADATA"]
    buffer = model.buffer(entries[0].buffer) if entries else None
    if buffer is None:
        return {}
    found: dict[str, Any] = {}
    root = _Table(buffer.tobytes(), struct.unpack_from("<I", buffer.tobytes())[0])
    for subgraph in root.tables(_SUBGRAPHS)[:1]:
        for tensor in subgraph.tables(_INPUTS):
            if unit := _units(tensor).get(_NORMALIZATION):
                mean, std = ([value / 255 for value in unit.vector(i, "f")] for i in (0, 1))
                found["pretrained_cfg"] = {"mean": mean, "std": std}
        for tensor in subgraph.tables(_OUTPUTS):
            found = _from_output(tensor, files) | found
    return {key: json.dumps(value) for key, value in found.items()}


def _from_output(tensor: _Table, files: dict[str, str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    units = _units(tensor)
    for file in tensor.tables(_FILES):
        content, kind = files.get(text(bytes(file.vector(0, "B"))), ""), file.number(2, "b")
        lines = [line.strip() for line in content.removesuffix("\n").split("\n")]
        if kind in _LABEL_FILES and content and not _as_dictionary(content):
            # Further files are translations.
            found.setdefault("labels", lines)
        elif kind == _CALIBRATION_FILE and content and (unit := units.get(_CALIBRATION)):
            found["score_calibration"] = {
                "transform": _SCORE_TRANSFORMS[unit.number(0, "b")],
                "default": unit.number(1, "f"),
                "sigmoids": [[float(cell) for cell in line.split(",") if line] for line in lines],
            }
    if _THRESHOLD in units:
        found["score_threshold"] = round(units[_THRESHOLD].number(0, "f"), 6)
    return found


def _units(tensor: _Table) -> dict[int, _Table]:
    return {unit.number(0, "B"): unit.table(1) for unit in tensor.tables(_UNITS)}


class _Table:
    """A flatbuffer table, read by the numbers of its fields: LiteRT ships no code for these."""

    def __init__(self, data: bytes, position: int) -> None:
        self._data, self._position = data, position

    def number(self, field: int, code: str) -> Any:
        place = self._place(field)
        return self._read(code, place) if place else 0

    def vector(self, field: int, code: str) -> tuple[Any, ...]:
        if not self._place(field):
            return ()
        start = self._follow(self._place(field))
        return struct.unpack_from(f"<{self._read('I', start)}{code}", self._data, start + 4)

    def table(self, field: int) -> _Table:
        return _Table(self._data, self._follow(self._place(field)))

    def tables(self, field: int) -> list[_Table]:
        first = self._follow(self._place(field)) + 4
        offsets = enumerate(self.vector(field, "I"))
        return [_Table(self._data, first + 4 * index + offset) for index, offset in offsets]

    def _place(self, field: int) -> int:
        index, entry = self._position - self._read("i", self._position), 4 + 2 * field
        offset = self._read("H", index + entry) if entry < self._read("H", index) else 0
        return self._position + offset if offset else 0

    def _follow(self, place: int) -> int:
        return place + int(self._read("I", place))

    def _read(self, code: str, place: int) -> Any:
        return struct.unpack_from(f"<{code}", self._data, place)[0]
