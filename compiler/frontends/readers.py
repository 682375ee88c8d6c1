"""Hands a model to the front end for its format."""

import hashlib
import os
from pathlib import Path
from typing import Any

import onnx

from compiler.errors import CompileError
from compiler.frontends.formats import parse_onnx, read_file
from compiler.frontends.imported import Imported, Request
from compiler.frontends.reference import OnnxReference


def read_model(source: Any, request: Request) -> Imported:
    if isinstance(source, onnx.ModelProto):
        return import_onnx("model.onnx", source.SerializeToString(), None)
    if isinstance(source, bytes | bytearray | memoryview):
        return import_onnx("model.onnx", bytes(source), None)
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        return import_onnx(path.name, read_file(path), path.absolute())
    raise CompileError(
        f"Cannot compile a {type(source).__name__}. Only ONNX compiles today: pass the path of an "
        "ONNX file, its bytes or an onnx.ModelProto (torch.onnx.export writes one from PyTorch)."
    )


def import_onnx(name: str, data: bytes, path: Path | None) -> Imported:
    digest = hashlib.sha256(data).hexdigest()
    return Imported(name, digest, parse_onnx(data, name), OnnxReference(data, path), path=path)
