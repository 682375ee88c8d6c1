"""Hands a model to the front end for its format. Each is imported only when it is needed."""

import hashlib
import io
import os
from importlib import import_module
from pathlib import Path
from typing import Any

import onnx

from compiler.errors import CompileError
from compiler.frontends.formats import Format, identify, identify_stream, parse_onnx, read_file
from compiler.frontends.imported import Imported, Request
from compiler.frontends.reference import OnnxReference
from compiler.naming import HUB_SCHEME
from sdk.addresses import is_address
from sdk.text import printable

_HUB_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "model.onnx", "onnx/model.onnx")
# Front ends that take a file's name and bytes, and those that take its path.
_OF_BYTES = {
    Format.TFLITE: "tflite.import_tflite",
    Format.GRAPH_DEF: "tensorflow.files.import_frozen",
}
_OF_PATH = {
    Format.GRAPH_DEF: "tensorflow.files.import_graph_file",
    Format.SAVED_MODEL: "tensorflow.saved_model.import_saved_model",
    Format.META_GRAPH: "tensorflow.checkpoint.import_checkpoint",
    Format.CHECKPOINT: "tensorflow.checkpoint.import_checkpoint",
    Format.KERAS: "tensorflow.keras.import_keras_file",
    Format.KERAS_H5: "tensorflow.keras.import_keras_file",
    Format.EXPORTED_PROGRAM: "pytorch.import_exported",
    Format.ARCHIVE: "archives.import_archive",
}
WITH_SIGNATURES = (Format.SAVED_MODEL, Format.TFLITE, Format.ARCHIVE)


def read_model(source: Any, request: Request) -> Imported:
    if isinstance(source, onnx.ModelProto):
        return import_onnx("model.onnx", source.SerializeToString(), None)
    if isinstance(source, bytes | bytearray | memoryview):
        return _read_bytes(bytes(source), request)
    if isinstance(source, str) and source.startswith(HUB_SCHEME):
        return _call("hub.import_hub", source, request)
    if isinstance(source, str | os.PathLike):
        if is_address(source):
            raise CompileError(
                f"Cannot read the model {printable(os.fsdecode(source))}. Download it first: only "
                "hf://owner/name addresses are fetched."
            )
        return read_path(Path(source), request)
    # By name, since a framework that made no such object need not be installed.
    ancestors = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(source).mro()}
    if ancestors & {("keras", "Model"), ("tf_keras", "Model")}:
        return _call("tensorflow.keras.import_keras_model", source, request)
    if ("torch", "Module") in ancestors:
        return _call("pytorch.import_module", source, request)
    if ("torch", "ExportedProgram") in ancestors:
        return _call("pytorch.import_exported", source, request)
    raise CompileError(
        f"Cannot compile a {type(source).__name__}. Pass the path of a model, an hf://owner/name, "
        "an onnx.ModelProto, a Keras model or a torch.nn.Module."
    )


def read_path(path: Path, request: Request) -> Imported:
    # Unlike Path's, these answer False for a name that the system refuses.
    if os.path.isdir(path):  # noqa: PTH112
        if (path / "config.json").is_file() and any(any(path.glob(p)) for p in _HUB_WEIGHTS):
            return _call("hub.import_folder", path, request)
        return _call("folders.import_folder", path, request)
    is_prefix = any(os.path.isfile(f"{path}{end}") for end in (".index", ".meta"))  # noqa: PTH113
    found = Format.CHECKPOINT if is_prefix and not path.exists() else identify(path)
    if request.signature is not None and found not in WITH_SIGNATURES:
        raise CompileError(f"--signature does not apply: {path.name!r} is {found.value}.")
    if found is Format.ONNX:
        return import_onnx(path.name, read_file(path), path.absolute())
    if found in _OF_PATH:
        return _call(_OF_PATH[found], path, request)
    return _call(_OF_BYTES[found], path.name, read_file(path), request)


def import_onnx(name: str, data: bytes, path: Path | None) -> Imported:
    digest = hashlib.sha256(data).hexdigest()
    return Imported(name, digest, parse_onnx(data, name), OnnxReference(data, path), path=path)


def _read_bytes(data: bytes, request: Request) -> Imported:
    found = identify_stream(io.BytesIO(data), "model")
    if found is Format.ONNX:
        return import_onnx("model.onnx", data, None)
    if found not in _OF_BYTES:
        raise CompileError(f"These bytes are {found.value}: pass the path of its file instead.")
    name = "model.tflite" if found is Format.TFLITE else "model.pb"
    return _call(_OF_BYTES[found], name, data, request)


def _call(entry_point: str, *arguments: Any) -> Imported:
    module, _, function = entry_point.rpartition(".")
    imported: Imported = getattr(import_module(f"{__package__}.{module}"), function)(*arguments)
    return imported
