"""Import an ONNX file, which needs no conversion."""

import hashlib
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from compiler.errors import CompileError, summarize
from compiler.frontends.base.imported import Imported
from compiler.frontends.detection import (
    EMPTY_GRAPH,
    HEAD_BYTES,
    UNKNOWN_FORMAT,
    describe_failed_download,
    describe_unsupported_format,
)
from compiler.frontends.onnx import nchwc
from compiler.frontends.onnx.old_opsets import upgrade_old_opset
from compiler.frontends.onnx.reference import OnnxReference


def import_onnx(name: str, data: bytes, path: Path | None) -> Imported:
    """Import a serialised ONNX model. `path` is its file, beside which external data is found."""
    digest, proto = hashlib.sha256(data).hexdigest(), _parse(data, name)
    try:
        is_changed = upgrade_old_opset(proto) | _ask_for_full_accuracy(proto)
        block = nchwc.unblock(proto, path) if nchwc.has_blocked_layout(proto) else None
        # ONNX Runtime checks the unblocking, unless the file itself would mislead it.
        runs_file = block and not is_changed and block == nchwc.local_block_size()
    except (ValueError, LookupError, TypeError) as error:
        raise CompileError(
            f"{name!r} is not a valid ONNX model ({summarize(error)}). Export it again."
        ) from error
    reference = OnnxReference(data, path) if runs_file else None
    return Imported(name, digest, proto, reference, path=path)


def _ask_for_full_accuracy(proto: onnx.ModelProto) -> bool:
    """Withdraw MatMulNBits' permission to round its input to bytes. Return whether any had it."""
    nodes = (node for node in proto.graph.node if node.op_type == "MatMulNBits")
    levels = [a for node in nodes for a in node.attribute if a.name == "accuracy_level" and a.i]
    for level in levels:
        level.i = 0
    return bool(levels)


def _parse(data: bytes, name: str) -> onnx.ModelProto:
    try:
        proto: onnx.ModelProto | None = onnx.ModelProto.FromString(data)
    except DecodeError:
        proto = None
    if proto is not None and proto.graph.output and (proto.opset_import or proto.ir_version < 3):
        return proto
    if proto is not None and proto.HasField("graph") and proto.opset_import:
        raise CompileError(f"{name!r} {EMPTY_GRAPH}")
    head = data[:HEAD_BYTES]
    reason = describe_failed_download(head) or describe_unsupported_format(head) or UNKNOWN_FORMAT
    raise CompileError(f"{name!r} {reason}")
