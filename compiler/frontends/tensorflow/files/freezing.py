"""Freezes a model, turning its variables into constants, and imports the result.

The reference runs the model with its variables, so a fault in freezing fails verification.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from compiler.errors import CompileError, summarize
from compiler.frontends.base.imported import Imported, Request
from compiler.frontends.base.names import list_names
from compiler.frontends.base.reference import Tensors
from compiler.frontends.tensorflow.graph.cutting import VARIABLES
from compiler.frontends.tensorflow.graph.graph_def import full_name, node_of
from compiler.frontends.tensorflow.graph.training import for_inference
from compiler.frontends.tensorflow.importing import import_graph
from compiler.frontends.tensorflow.reference import Call, LoadedReference

# A variable's key in the checkpoint, and the part of that tensor which it holds.
SavedSlice = tuple[str, str]


Names = Mapping[str, str] | None


def import_function(
    name: str,
    sha256: str,
    function: Any,
    inputs: Sequence[str],
    outputs: Sequence[str],
    call: Call,
    framework: str,
    request: Request,
) -> Imported:
    """Import a TensorFlow 2 concrete function.

    `inputs` and `outputs` name its tensors, in its own order. `call` runs the unfrozen model.
    """
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    try:
        frozen = convert_variables_to_constants_v2(
            function, lower_control_flow=False, aggressive_inlining=True
        )
    except Exception as error:
        raise CompileError(
            f"TensorFlow cannot turn the variables of {name!r} into constants "
            f"({summarize(error)}): export it for inference, with no state that calls change."
        ) from error
    imported = import_graph(
        name,
        sha256,
        frozen.graph.as_graph_def(),
        request,
        {public: tensor.name for public, tensor in zip(inputs, frozen.inputs)},
        {public: tensor.name for public, tensor in zip(outputs, frozen.outputs)},
    )
    assert imported.reference is not None
    reference = LoadedReference(framework, call, inputs, outputs, imported.reference)
    return replace(imported, reference=reference)


def import_with_weights(
    name: str,
    sha256: str,
    graph_def: Any,
    prefix: Path | None,
    request: Request,
    inputs: Names = None,
    outputs: Names = None,
) -> Imported:
    """Import a TensorFlow 1 graph, with its variables taken from the checkpoint at `prefix`.

    TensorFlow is only ever given the nodes that the outputs need.
    """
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
            sessions.append(_restored_session(part, _saved_slices(graph_def), prefix))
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
    fed = {
        item.name: full_name((inputs or {}).get(item.name, item.name)) for item in converted.input
    }
    asked = {
        item.name: full_name((outputs or {}).get(item.name, item.name)) for item in converted.output
    }

    def call(feeds: Tensors) -> Any:
        return sessions[0].run(asked, {tensor: feeds[public] for public, tensor in fed.items()})

    assert imported.reference is not None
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


def _saved_slices(graph_def: Any) -> dict[str, SavedSlice]:
    """Return where the graph's saver would find each variable, which may be under another name."""
    nodes = {node.name: node for node in graph_def.node}
    return dict(entry for node in graph_def.node for entry in _restored_by(node, nodes))


def _restored_by(assign: Any, nodes: dict[str, Any]) -> Iterator[tuple[str, SavedSlice]]:
    if assign.op not in ("Assign", "AssignVariableOp") or len(assign.input) < 2:
        return
    tensor = assign.input[1]
    source = nodes.get(node_of(tensor))
    if source is not None and source.op == "Identity" and source.input:
        tensor = source.input[0]
        source = nodes.get(node_of(tensor))
    if source is None or source.op != "RestoreV2":
        return
    lists = [nodes.get(node_of(name)) for name in source.input[1:3]]
    texts = [n.attr["value"].tensor.string_val for n in lists if n is not None and n.op == "Const"]
    index = int(tensor.partition(":")[2] or 0)
    if len(texts) == 2 and index < len(texts[0]):
        # A constant leaves out the repeats of its last element.
        part = texts[1][min(index, len(texts[1]) - 1)] if texts[1] else b""
        yield node_of(assign.input[0]), (texts[0][index].decode(), part.decode())


def _restored_session(graph_def: Any, slices: dict[str, SavedSlice], prefix: Path) -> Any:
    """Return a session with the variables set from a checkpoint, without running the saver."""
    variables = [node for node in graph_def.node if node.op in VARIABLES]
    values = _read(prefix, [slices.get(node.name, (node.name, "")) for node in variables])
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
        steps, feeds = [], {}
        for node, value in zip(variables, values):
            shape = tf.TensorShape(node.attr["shape"].shape)
            # The oldest graphs write an unknown shape as a scalar's.
            if node.op != "Variable" and not shape.is_compatible_with(value.shape):
                raise CompileError(
                    f"The variable {node.name!r} is {shape} in the graph but {value.shape} in "
                    f"{prefix.name!r}: build the graph with the checkpoint's sizes, such as its "
                    "number of classes."
                )
            target = graph.get_tensor_by_name(f"{node.name}:0")
            given = tf.compat.v1.placeholder(node.attr["dtype"].type)
            feeds[given] = value
            if node.op == "VarHandleOp":
                steps.append(tf.raw_ops.AssignVariableOp(resource=target, value=given))
                # Freezing reads each variable through a node of this name.
                reading = f"{node.name}/Read/ReadVariableOp"
                tf.raw_ops.ReadVariableOp(resource=target, dtype=given.dtype, name=reading)
            else:
                steps.append(tf.raw_ops.Assign(ref=target, value=given, validate_shape=False).op)
    session = tf.compat.v1.Session(graph=graph)
    session.run(steps, feeds)
    return session


def _read(prefix: Path, slices: Sequence[SavedSlice]) -> list[NDArray[Any]]:
    try:
        reader = tf.train.load_checkpoint(str(prefix))
        if missing := [key for key, _ in slices if not reader.has_tensor(key)]:
            raise CompileError(
                f"The checkpoint {prefix.name!r} lacks the graph's variables "
                f"{list_names(missing)}: use the graph that it was saved from."
            )
        return [np.asarray(reader.get_tensor(key))[_parse_slice(part)] for key, part in slices]
    except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
        raise CompileError(
            f"Cannot read the weights {prefix.name!r} ({summarize(error)}): its .index and .data "
            "files must all be there, and whole."
        ) from error


def _parse_slice(part: str) -> tuple[Any, ...]:
    """Parse a saver's slice, which for rows 5 to 9 of a 10 x 4 tensor is `10 4 5,5:-`."""
    spans = [span.partition(",") for span in part.split()[-1].split(":")] if part else []
    cuts = [slice(int(a), int(a) + int(n)) if n else slice(None) for a, _, n in spans]
    return (*cuts, ...)
