"""TensorFlow's protocol buffers, in binary or text form."""

from collections.abc import Iterable
from typing import Any

from google.protobuf import text_format  # type: ignore[import-untyped, unused-ignore]
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from compiler.errors import CompileError, summarize
from compiler.frontends.formats import HEAD_BYTES, first_text_field


def parse(message: Any, name: str, data: bytes) -> Any:
    try:
        if first_text_field(data[:HEAD_BYTES]):
            text_format.Parse(data.decode("utf-8-sig"), message, allow_unknown_field=True)
        else:
            message.ParseFromString(data)
    except (DecodeError, text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
        raise CompileError(
            f"{name!r} is a truncated or damaged TensorFlow file ({summarize(error)}): download "
            "or export it again."
        ) from error
    return message


def with_nodes(graph_def: Any, nodes: Iterable[Any]) -> Any:
    """A copy that has only these nodes, tied to no device."""
    copy = type(graph_def)(node=nodes, library=graph_def.library, versions=graph_def.versions)
    for node in copy.node:
        node.device = ""
        node.attr.pop("_class", None)
    return copy
