"""Telling by its content what a model file is, with no framework's help."""

import hashlib
import re
import zipfile
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from compiler.errors import CompileError
from compiler.frontends import refusals

# Protocol Buffers cannot hold more; larger models keep their weights in external data.
LARGEST_FILE = 2**31 - 1
HEAD_BYTES = 4096
_TABLE_FOOTER = bytes.fromhex("57fb808b247547db")
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ\x00")
_FIRST_TEXT_FIELD = re.compile(rb"(?:\s|#[^\n]*\n)*([a-z_]+)\s*[:{<]")
_CHECKPOINT_SHARD = re.compile(r"\.data-\d+-of-\d+$")


class Format(Enum):
    """In the order in which a folder's models are preferred."""

    ONNX = "an ONNX model"
    GRAPH_DEF = "a TensorFlow graph"
    SAVED_MODEL = "a TensorFlow SavedModel"
    KERAS = "a Keras model"
    KERAS_H5 = "a Keras model (HDF5)"
    EXPORTED_PROGRAM = "a torch.export program"
    TFLITE = "a TFLite model"
    META_GRAPH = "a TensorFlow checkpoint"
    CHECKPOINT = "a TensorFlow checkpoint's weights"
    ARCHIVE = "an archive"


_TEXT_FORMATS = {
    **dict.fromkeys((b"node", b"library", b"versions"), Format.GRAPH_DEF),
    **dict.fromkeys((b"meta_info_def", b"graph_def"), Format.META_GRAPH),
    **dict.fromkeys((b"saved_model_schema_version", b"meta_graphs"), Format.SAVED_MODEL),
    b"model_checkpoint_path": Format.CHECKPOINT,
}


def identify(path: Path) -> Format:
    """The file's format. Raises CompileError, with the way out, for what cannot be compiled."""
    try:
        with path.open("rb") as file:
            return identify_stream(file, path.name)
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from error


def identify_stream(file: BinaryIO, name: str) -> Format:
    head = file.read(HEAD_BYTES)
    size = file.seek(0, 2)
    file.seek(max(size - len(_TABLE_FOOTER), 0))
    tail = file.read(len(_TABLE_FOOTER))
    if reason := refusals.for_placeholder(head):
        raise CompileError(f"{name!r} {reason}")
    # A shard holds bare numbers, so only its name tells.
    if tail == _TABLE_FOOTER or _CHECKPOINT_SHARD.search(name):
        return Format.CHECKPOINT
    if head[4:8] == b"TFL3":
        return Format.TFLITE
    if head.startswith(b"\x89HDF"):
        return Format.KERAS_H5
    if head.startswith(b"PK\x03\x04"):
        return _identify_zip(file, name)
    if head.startswith(_COMPRESSED) or head[257:262] == b"ustar":
        return Format.ARCHIVE
    if reason := refusals.for_foreign(head):
        raise CompileError(f"{name!r} {reason}")
    found = _TEXT_FORMATS.get(first_text_field(head)) or _identify_message(head, size)
    if found is None and size <= LARGEST_FILE:
        raise CompileError(f"{name!r} {refusals.UNKNOWN}")
    return found or Format.ONNX


def first_text_field(head: bytes) -> bytes:
    """How a protocol buffer in text form starts. Empty for anything else."""
    found = _FIRST_TEXT_FIELD.match(head.removeprefix(b"\xef\xbb\xbf"))
    return found[1] if found and b"\0" not in head else b""


def _identify_zip(file: BinaryIO, name: str) -> Format:
    try:
        with zipfile.ZipFile(file) as archive:
            members = set(archive.namelist())
            # PyTorch puts everything into one folder.
            inner = {member.partition("/")[2] for member in members}
            if {"config.json", "metadata.json"} <= members and any(
                member.startswith("model.weights") for member in members
            ):
                return Format.KERAS
            if {"archive_format", "serialized_exported_program.json"} & (members | inner):
                return Format.EXPORTED_PROGRAM
            reason = refusals.for_zip(archive)
    except (zipfile.BadZipFile, NotImplementedError, RuntimeError, EOFError):
        reason = "is a truncated or damaged zip file: download or export it again."
    if reason:
        raise CompileError(f"{name!r} {reason}")
    return Format.ARCHIVE


def _identify_message(head: bytes, size: int) -> Format | None:
    """Protocol buffers have no signature, but their first fields differ."""
    fields = list(_fields(head))
    if not fields:
        return None
    number, first = fields[0]
    if number == 1 and first is None:
        # After a version, ONNX has its producer's name where a SavedModel has a message.
        following, content = fields[1] if len(fields) > 1 else (0, None)
        is_message = following == 2 and content is not None and content.startswith((b"\n", b"\x12"))
        return Format.SAVED_MODEL if is_message else Format.ONNX
    if number == 1 and first is not None:
        parts = dict(_fields(first))
        if re.fullmatch(rb"[\w>.]+", parts.get(2) or b""):
            return Format.GRAPH_DEF
        has_graph = any(n == 2 and part and part.startswith(b"\n") for n, part in fields)
        return Format.META_GRAPH if has_graph or (parts.get(2) or b"").startswith(b"\n") else None
    if size < 64 and {number for number, part in fields if part is not None} in ({2}, {4}, {2, 4}):
        return Format.GRAPH_DEF
    return Format.ONNX if number in (2, 7, 8) else None


def _fields(data: bytes) -> Iterator[tuple[int, bytes | None]]:
    """Numbers and contents (None for an integer), as far as the data is a message."""
    position = 0

    def integer() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            byte, position = data[position], position + 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        return value

    try:
        while (key := integer()) & 7 in (0, 2):
            value = integer()
            yield key >> 3, data[position : position + value] if key & 7 else None
            position += value if key & 7 else 0
    except IndexError:
        return


def read_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise CompileError(
                f"{path.name!r} is larger than the 2 GB that a model file can hold. Save the model "
                "with its weights apart: as ONNX with external data, or as a SavedModel."
            )
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from error


def digest_of(files: Iterable[Path]) -> str:
    """The SHA-256 of the files' contents, one after another."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            while chunk := file.read(2**20):
                digest.update(chunk)
    return digest.hexdigest()


def _unreadable(path: Path, error: Exception) -> CompileError:
    if isinstance(error, FileNotFoundError):
        return CompileError(f"The model {str(path)!r} does not exist. Check the path.")
    return CompileError(f"Cannot read the model {str(path)!r}: {error}.")


def parse_onnx(data: bytes, name: str) -> onnx.ModelProto:
    try:
        proto: onnx.ModelProto | None = onnx.ModelProto.FromString(data)
    except DecodeError:
        proto = None
    if proto is not None and proto.graph.output and (proto.opset_import or proto.ir_version < 3):
        return proto
    if proto is not None and proto.HasField("graph") and proto.opset_import:
        raise CompileError(f"{name!r} {refusals.EMPTY_GRAPH}")
    head = data[:HEAD_BYTES]
    reason = refusals.for_placeholder(head) or refusals.for_foreign(head) or refusals.UNKNOWN
    raise CompileError(f"{name!r} {reason}")
