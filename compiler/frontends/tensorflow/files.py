"""A GraphDef in a file of its own, binary or text."""

import hashlib
from pathlib import Path

from compiler.errors import CompileError
from compiler.frontends.formats import digest_of, read_file
from compiler.frontends.frameworks import framework
from compiler.frontends.imported import Imported, Request
from compiler.frontends.refusals import EMPTY_GRAPH
from compiler.frontends.tensorflow.checkpoint import files_of, newest_in
from compiler.frontends.tensorflow.messages import parse


def import_graph_file(path: Path, request: Request) -> Imported:
    return import_frozen(path.name, read_file(path), request, path)


def import_frozen(name: str, data: bytes, request: Request, path: Path | None = None) -> Imported:
    """A graph that still has variables takes them from the checkpoint beside its file."""
    with framework("tensorflow", "Reading a TensorFlow graph", request):
        from tensorflow.core.framework.graph_pb2 import GraphDef

        from compiler.frontends.tensorflow.cutting import VARIABLES
        from compiler.frontends.tensorflow.restoring import import_with_weights

        graph = parse(GraphDef(), name, data)
        if not graph.node:
            raise CompileError(f"{name!r} {EMPTY_GRAPH}")
        digest = hashlib.sha256(data).hexdigest()
        is_frozen = not any(node.op in VARIABLES for node in graph.node)
        prefix = newest_in(path.parent) if path and not is_frozen else None
        if path and prefix:
            request.say(f"The graph is not frozen: its weights come from {prefix.name!r}.")
            digest = digest_of([path, *files_of(prefix)])
        return import_with_weights(name, digest, graph, prefix, request)
