"""Turns a TensorFlow 1 graph's training switches off, and drops the branches that they guard."""

import re
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from compiler.frontends.imported import Request
from compiler.frontends.tensorflow.messages import with_nodes
from compiler.frontends.tensorflow.names import node_of

_SWITCHES, _MERGES = ("Switch", "RefSwitch"), ("Merge", "RefMerge")


def turn_training_off(graph_def: Any, declared: Collection[str], request: Request) -> Any:
    """A copy with constants for switches. A signature's inputs and those of --shape stay inputs."""
    graph = with_nodes(graph_def, graph_def.node)
    kept = {*declared, *map(node_of, request.shapes)}
    for node in graph.node:
        if node.name not in kept and (value := _resting_value(node)) is not None:
            kind = node.attr["dtype"].type
            node.op = "Const"
            del node.input[:]
            node.ClearField("attr")
            node.attr["dtype"].type = kind
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, kind))
            request.say(f"Assumed that {node.name!r} is a training switch, and set it to {value}.")
    return graph


def _resting_value(node: Any) -> bool | float | None:
    if node.op not in ("Placeholder", "PlaceholderWithDefault"):
        return None
    if "shape" in node.attr and node.attr["shape"].shape.dim:
        return None
    name, kind = node.name.lower().rpartition("/")[2], node.attr["dtype"].type
    if kind == tf.bool.as_datatype_enum:
        return False if re.search("train|phase", name) else None
    if kind == tf.float32.as_datatype_enum and node.op == "Placeholder":
        return 1.0 if "keep" in name else 0.0 if "drop" in name else None
    return None


def without_untaken_branches(graph_def: Any) -> Any:
    """A training branch changes variables, so it must go before they can become constants."""
    graph = with_nodes(graph_def, graph_def.node)
    nodes = {node.name: node for node in graph.node}
    settled = {}
    for node in graph.node:
        if node.op in _SWITCHES and (side := _constant_side(node, nodes)) is not None:
            settled[node.name] = side
    if not settled:
        return graph
    dead: set[str] = set()

    def is_dead(tensor: str) -> bool:
        name, _, index = tensor.lstrip("^").partition(":")
        untaken = name in settled and tensor[0] != "^" and int(index or 0) != settled[name]
        return untaken or name in dead

    count = -1
    while count != len(dead):
        count = len(dead)
        for node in graph.node:
            # A loop's Merge also waits for its own result.
            entries = [t for t in node.input if not _op(t, nodes).endswith("NextIteration")]
            if entries and (all if node.op in _MERGES else any)(map(is_dead, entries)):
                dead.add(node.name)
    for node in graph.node:
        live = [tensor for tensor in node.input if not is_dead(tensor)]
        is_decided = node.op in _MERGES and len(live) == 1 < len(node.input)
        if is_decided or node.name in settled:
            node.op, live = "Identity", live[:1]
            for key in set(node.attr) - {"T"}:
                del node.attr[key]
        node.input[:] = [node_of(t) if t[0] != "^" and node_of(t) in settled else t for t in live]
    return with_nodes(graph, [node for node in graph.node if node.name not in dead])


def _op(tensor: str, nodes: dict[str, Any]) -> str:
    return str(getattr(nodes.get(node_of(tensor)), "op", ""))


def _constant_side(switch: Any, nodes: dict[str, Any]) -> int | None:
    node = nodes.get(node_of(switch.input[1])) if len(switch.input) > 1 else None
    for _ in nodes:
        if node is None or node.op not in ("Identity", "Squeeze") or not node.input:
            break
        node = nodes.get(node_of(node.input[0]))
    if node is None or node.op != "Const":
        return None
    return int(bool(tf.make_ndarray(node.attr["value"].tensor)))
