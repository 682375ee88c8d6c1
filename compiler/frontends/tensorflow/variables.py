"""A TensorFlow 1 graph's variables, filled from a checkpoint without running the graph's saver."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from compiler.errors import CompileError, summarize
from compiler.frontends.inputs import list_names
from compiler.frontends.tensorflow.cutting import VARIABLES
from compiler.frontends.tensorflow.names import node_of

# A variable's key in the checkpoint, and the part of that tensor which it holds.
Place = tuple[str, str]


def saved_places(graph_def: Any) -> dict[str, Place]:
    """Where the graph's own saver would find each variable, which may be under another name."""
    nodes = {node.name: node for node in graph_def.node}
    return dict(place for node in graph_def.node for place in _restored_by(node, nodes))


def _restored_by(assign: Any, nodes: dict[str, Any]) -> Iterator[tuple[str, Place]]:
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


def restored_session(graph_def: Any, places: dict[str, Place], prefix: Path) -> Any:
    variables = [node for node in graph_def.node if node.op in VARIABLES]
    values = _read(prefix, [places.get(node.name, (node.name, "")) for node in variables])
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


def _read(prefix: Path, places: Sequence[Place]) -> list[NDArray[Any]]:
    try:
        reader = tf.train.load_checkpoint(str(prefix))
        if missing := [key for key, _ in places if not reader.has_tensor(key)]:
            raise CompileError(
                f"The checkpoint {prefix.name!r} lacks the graph's variables "
                f"{list_names(missing)}: use the graph that it was saved from."
            )
        return [np.asarray(reader.get_tensor(key))[_slices(part)] for key, part in places]
    except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
        raise CompileError(
            f"Cannot read the weights {prefix.name!r} ({summarize(error)}): its .index and .data "
            "files must all be there, and whole."
        ) from error


def _slices(part: str) -> tuple[Any, ...]:
    """The rows 5 to 9 of a 10 x 4 tensor are written `10 4 5,5:-`."""
    spans = [span.partition(",") for span in part.split()[-1].split(":")] if part else []
    cuts = [slice(int(a), int(a) + int(n)) if n else slice(None) for a, _, n in spans]
    return (*cuts, ...)
