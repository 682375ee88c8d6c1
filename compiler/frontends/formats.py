"""Reading a model file, and telling by its content what it is when it is not ONNX."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from compiler.errors import CompileError

# Protocol Buffers cannot hold more; larger models keep their weights in external data.
LARGEST_FILE = 2**31 - 1

_ONLY_ONNX = "Only ONNX compiles today:"
_FROM_TENSORFLOW = f"{_ONLY_ONNX} convert it with `python -m tf2onnx.convert"
_FROM_PYTORCH = (
    f"{_ONLY_ONNX} export the model with torch.onnx.export, or for Ultralytics with "
    "`yolo export format=onnx`."
)
_FROM_KERAS = f'{_ONLY_ONNX} load it in Keras and call model.export("model.onnx", format="onnx").'


def read_file(path: Path) -> bytes:
    label = repr(str(path))
    try:
        if path.is_dir():
            raise CompileError(f"{label} {_describe_folder(path)}")
        with path.open("rb") as file:
            if path.stat().st_size > LARGEST_FILE:
                other = _recognise(file.read(1024))
                raise CompileError(
                    f"{label} {other}"
                    if other
                    else f"{label} is larger than the 2 GB that an ONNX file can hold. Save the "
                    "model with its weights as external data."
                )
            return file.read()
    except FileNotFoundError:
        raise CompileError(f"The model {label} does not exist. Check the path.") from None
    except (OSError, ValueError) as error:
        raise CompileError(f"Cannot read the model {label}: {error}.") from error


def parse_onnx(data: bytes, name: str) -> onnx.ModelProto:
    try:
        proto: onnx.ModelProto | None = onnx.ModelProto.FromString(data)
    except DecodeError:
        proto = None
    if proto is not None and proto.graph.output and (proto.opset_import or proto.ir_version < 3):
        return proto
    reason = _recognise(data[:1024]) or (
        "is not a whole ONNX model: it is truncated, damaged, or another kind of file. Download "
        "or export it again."
    )
    raise CompileError(f"{name!r} {reason}")


def _describe_folder(path: Path) -> str:
    if (path / "saved_model.pb").exists():
        return f"is a TensorFlow SavedModel. {_FROM_TENSORFLOW} --saved-model DIR --output m.onnx`."
    found = sorted(path.glob("*.onnx"))
    return "is a folder. Name the ONNX file" + (f", such as {str(found[0])!r}." if found else ".")


def _recognise(head: bytes) -> str | None:
    """What a file that starts so is, and what to do about it."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "is empty. Download or export it again."
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model itself. Fetch it with `git lfs pull`."
    if text.startswith((b"<!doctype", b"<html", b"<head")):
        return "is a web page (HTML), not a model. Download the raw file instead."
    if head[4:8] == b"TFL3":
        return f"is a TFLite model. {_FROM_TENSORFLOW} --tflite FILE --output m.onnx`."
    if head[4:8] == b"ORTM":
        return "is in ONNX Runtime's own format. Compile the ONNX file that it was made from."
    if head.startswith(b"PK\x03\x04"):
        return _describe_zip(head)
    if head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return f"is a pickle, probably a PyTorch checkpoint. {_FROM_PYTORCH}"
    if head[8:10] == b'{"' and head[4:8] == bytes(4):
        return f"is a safetensors file: PyTorch weights without a graph. {_FROM_PYTORCH}"
    if head.startswith(b"\x89HDF"):
        return f"is a Keras model (HDF5). {_FROM_KERAS}"
    if head.startswith(b"\x1f\x8b"):
        return "is compressed with gzip. Unpack it first."
    if head.startswith(b"\x08\x01\x12"):
        return f"is a TensorFlow SavedModel. {_FROM_TENSORFLOW} --saved-model DIR --output m.onnx`."
    if head[:1] == b"\n" and (b"\x12\x0bPlaceholder" in head or b"\x12\x05Const" in head):
        return (
            f"is a TensorFlow graph. {_FROM_TENSORFLOW} --graphdef FILE --inputs NAME:0 "
            "--outputs NAME:0 --output m.onnx`."
        )
    return None


def _describe_zip(head: bytes) -> str:
    if b".pkl" in head or b"/data/" in head:
        return f"is a PyTorch file. {_FROM_PYTORCH}"
    if b"keras_version" in head:
        return f"is a Keras model. {_FROM_KERAS}"
    if b"manifest.json" in head:
        return "looks like a compiled package already. Use it with `sightpack run`."
    return "is a zip archive. Unpack it and name the ONNX file inside."
