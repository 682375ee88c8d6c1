"""A TensorFlow 1 graph with variables, perhaps one that trains, frozen with a checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf

from compiler.errors import CompileError, summarize
from compiler.frontends.imported import Imported, Request, Tensors
from compiler.frontends.tensorflow.graph import import_graph
from compiler.frontends.tensorflow.loaded import LoadedReference
from compiler.frontends.tensorflow.names import full, node_of
from compiler.frontends.tensorflow.switches import for_inference
from compiler.frontends.tensorflow.variables import restored_session, saved_places

Names = Mapping[str, str] | None


def import_with_weights(
    name: str,
    sha256: str,
    graph_def: Any,
    prefix: Path | None,
    request: Request,
    inputs: Names = None,
    outputs: Names = None,
) -> Imported:
    """`prefix` is the checkpoint. Only the nodes that the answers need ever reach TensorFlow."""
    declared = [
        node_of(tensor) for names in (inputs, outputs) if names for tensor in names.values()
    ]
    graph = for_inference(graph_def, declared, request)
    if prefix is None:
        return import_graph(name, sha256, graph, request, inputs, outputs)
    sessions = []

    def freeze(part: Any, kept: list[str]) -> Any:
        _refuse_training_mode(name, part)
        try:
            sessions.append(restored_session(part, saved_places(graph_def), prefix))
            return tf.compat.v1.graph_util.convert_variables_to_constants(sessions[0], part, kept)
        except (tf.errors.OpError, ValueError, TypeError, KeyError, AssertionError) as error:
            raise CompileError(
                f"TensorFlow cannot restore and freeze {name!r} ({summarize(error)}): freeze it "
                "with the TensorFlow that made it, or end the graph earlier with --output."
            ) from error

    imported = import_graph(name, sha256, graph, request, inputs, outputs, freeze=freeze)
    if not sessions:
        return imported
    converted = imported.proto.graph
    fed = {item.name: full((inputs or {}).get(item.name, item.name)) for item in converted.input}
    asked = {
        item.name: full((outputs or {}).get(item.name, item.name)) for item in converted.output
    }

    def call(feeds: Tensors) -> Any:
        return sessions[0].run(asked, {tensor: feeds[public] for public, tensor in fed.items()})

    reference = LoadedReference("TensorFlow", call, list(fed), list(asked), imported.reference)
    return replace(imported, reference=reference)


def _refuse_training_mode(name: str, graph: Any) -> None:
    for node in graph.node:
        if node.op.startswith("Assign") or (
            node.op.startswith("FusedBatchNorm")
            and ("is_training" not in node.attr or node.attr["is_training"].b)
        ):
            raise CompileError(
                f"{name!r} was built for training only (its answer depends on the {node.op} node "
                f"{node.name!r}): build the network with is_training=False and freeze that with "
                "these weights, as examples/freeze_slim.py does."
            )
