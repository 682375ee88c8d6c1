"""The part of a GraphDef that leads from its inputs to its outputs."""

import difflib
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from compiler.errors import CompileError, UnsupportedOperatorError, summarize
from compiler.frontends.imported import Request
from compiler.frontends.inputs import find_name, list_names
from compiler.frontends.tensorflow.endpoints import find_outputs
from compiler.frontends.tensorflow.names import data_inputs, full, node_of, reach, short
from compiler.frontends.tensorflow.safety import refuse_unsafe
from sdk.text import printable

_QUEUES = frozenset(
    """QueueDequeue QueueDequeueV2 QueueDequeueMany QueueDequeueManyV2 QueueDequeueUpTo
    QueueDequeueUpToV2 IteratorGetNext IteratorGetNextSync""".split()
)
VARIABLES = frozenset({"Variable", "VariableV2", "VarHandleOp"})
# A size of -1 that went through an unsigned 32-bit number.
_UNSIGNED_MINUS_ONE = 2**32 - 1
_LAST_VERSION_WITHOUT_SCALARS = 21

Nodes = dict[str, Any]


@dataclass(frozen=True)
class Cut:
    graph_def: Any
    graph: Any
    # From public names to tensors of the graph, spelled "node:0".
    inputs: dict[str, str]
    outputs: dict[str, str]


def cut_graph(
    name: str,
    graph_def: Any,
    request: Request,
    inputs: Mapping[str, str] | None,
    outputs: Mapping[str, str] | None,
    freeze: Callable[[Any, list[str]], Any] | None,
) -> Cut:
    if not graph_def.node:
        raise CompileError(
            f"{name!r} is a TensorFlow graph without any node: write it again after the model "
            "has been built, from the graph that holds the model."
        )
    whole = tf.compat.v1.GraphDef()
    whole.CopyFrom(graph_def)
    _replace_queues(whole)
    nodes: Nodes = {node.name: node for node in whole.node}
    if lost := [t for node in whole.node for t in node.input if node_of(t) not in nodes]:
        raise CompileError(
            f"{name!r} reads the tensor {lost[0]!r}, which it does not have: freeze it again."
        )
    public = {full(tensor): key for key, tensor in (inputs or {}).items()}
    sources = _find_sources(nodes, {node_of(t) for t in (*public, *request.shapes)}, public)
    chosen = _choose_outputs(nodes, request.outputs, outputs)
    ends = find_outputs(nodes, sources) if chosen is None else list(map(node_of, chosen.values()))
    if not ends:
        raise CompileError(
            f"{name!r} computes nothing from a placeholder: freeze the model with its input "
            "placeholder, and name its results with --output."
        )
    needed = reach(ends, lambda node: data_inputs(nodes[node]))
    # A signature's inputs stay even where nothing reads them, since its reference wants them.
    kept = [s for s in sources if s in needed or (full(s) in public and not request.outputs)]
    found = {public.get(full(source), source): full(source) for source in kept}
    # Old graphs write an unknown rank as they write a scalar. Beside a picture, it is a scalar.
    may_be_scalar = (
        whole.versions.producer > _LAST_VERSION_WITHOUT_SCALARS
        or bool(request.shapes)
        or any("shape" in nodes[s].attr and nodes[s].attr["shape"].shape.dim for s in kept)
    )
    for key, tensor in found.items():
        _shape_input(key, nodes[node_of(tensor)], request, may_be_scalar)
    part = _extract(whole, nodes, [*ends, *kept], needed | set(kept))
    refuse_unsafe(name, part.node, part.library, request)
    if variables := [node.name for node in part.node if node.op in VARIABLES]:
        if freeze is None:
            raise CompileError(
                f"{name!r} is not frozen, so it lacks weights such as {min(variables)!r}: put its "
                "checkpoint's files, and no other model's, beside it (in a SavedModel, into "
                "variables/)."
            )
        part = freeze(part, list(dict.fromkeys([*ends, *kept])))
    graph = _load(name, part)
    if chosen is None:
        results = [t for end in ends for t in _results(graph.get_operation_by_name(end))]
        chosen = {short(tensor.name): tensor.name for tensor in results}
    for tensor in chosen.values():
        count = len(graph.get_operation_by_name(node_of(tensor)).outputs)
        if tensor not in (f"{node_of(tensor)}:{index}" for index in range(count)):
            raise CompileError(f"--output names {tensor!r}, but that node has {count} results.")
    return Cut(part, graph, found, chosen)


def _results(operation: Any) -> list[Any]:
    has_extras = operation.type == "Merge" or operation.type.startswith("FusedBatchNorm")
    return list(operation.outputs[:1] if has_extras else operation.outputs)


def _replace_queues(graph_def: Any) -> None:
    """What a queue or an iterator hands out becomes placeholders: "node", "node/1" and so on."""
    renamed = {}
    for node in [node for node in graph_def.node if node.op in _QUEUES]:
        types = list(node.attr["component_types"].list.type or node.attr["output_types"].list.type)
        shapes = [*node.attr["output_shapes"].list.shape, *node.attr["_output_shapes"].list.shape]
        for index, dtype in reversed(list(enumerate(types))):
            made = tf.compat.v1.NodeDef(
                op="Placeholder", name=node.name + f"/{index}" * (index > 0)
            )
            made.attr["dtype"].type = dtype
            unknown = tf.TensorShape(None).as_proto()
            made.attr["shape"].shape.CopyFrom(shapes[index] if shapes else unknown)
            renamed[f"{node.name}:{index}"] = made.name
            (graph_def.node.add() if index else node).CopyFrom(made)
    for node in graph_def.node if renamed else ():
        node.input[:] = [renamed.get(tensor, tensor) for tensor in node.input]


def _find_sources(nodes: Nodes, named: Collection[str], public: Collection[str]) -> list[str]:
    """A placeholder with a default takes it, unless it is named or is the only picture."""
    plain = any(node.op == "Placeholder" for node in nodes.values())
    for name, node in nodes.items():
        if node.op == "PlaceholderWithDefault" and (
            name in named or (not plain and len(node.attr["shape"].shape.dim) > 1)
        ):
            node.op = "Placeholder"
            del node.input[:]
    given = [node_of(tensor) for tensor in public if node_of(tensor) in nodes]
    return list(dict.fromkeys([*given, *(n for n in nodes if nodes[n].op == "Placeholder")]))


def _choose_outputs(
    nodes: Nodes, wanted: Collection[str], known: Mapping[str, str] | None
) -> dict[str, str] | None:
    if not wanted:
        return None if known is None else {key: full(tensor) for key, tensor in known.items()}
    chosen = {}
    for name in wanted:
        if known and (key := find_name(name, known)):
            chosen[key] = full(known[key])
        elif node_of(name) in nodes:
            chosen[short(name)] = full(name)
        else:
            close = difflib.get_close_matches(name, [*(known or ()), *nodes])
            raise CompileError(
                f"--output names {name!r}, but the model has no such tensor."
                + (f" Similar names: {list_names(close)}." if close else "")
            )
    return chosen


def _shape_input(key: str, node: Any, request: Request, may_be_scalar: bool) -> None:
    if node.op != "Placeholder":
        return
    if "shape" not in node.attr:
        node.attr["shape"].shape.unknown_rank = True
    if node.attr["dtype"].type == tf.string.as_datatype_enum:
        raise CompileError(
            f"The input {key!r} takes strings, such as encoded pictures: export the model with an "
            "input of numbers (the Object Detection API calls that input type image_tensor)."
        )
    given = [dims for name, dims in request.shapes.items() if find_name(name, [key])]
    shape = node.attr["shape"].shape
    if given and not shape.dim:
        shape.CopyFrom(tf.TensorShape([None] * len(given[0])).as_proto())
    elif shape.unknown_rank or (not shape.dim and not may_be_scalar):
        flag = shlex.quote(printable(f"{key}=N,224,224,3"))
        raise CompileError(
            f"The input {key!r} is of unknown rank. Pass a size or a name for each of its "
            f"dimensions, for example: --shape {flag}"
        )
    for dimension in shape.dim:
        if dimension.size == _UNSIGNED_MINUS_ONE:
            dimension.size = -1


def _extract(whole: Any, nodes: Nodes, ends: Collection[str], needed: Collection[str]) -> Any:
    """Checks that the outputs wait for stay, unless they need a feed or a state of their own."""
    readers: dict[str, list[str]] = {name: [] for name in nodes}
    for name, node in nodes.items():
        for tensor in node.input if name not in needed else ():
            readers[node_of(tensor)].append(name)
    unfed = (n for n in nodes if n not in needed and nodes[n].op in {"Placeholder", *VARIABLES})
    barred = reach(unfed, readers.__getitem__)
    kept = reach(ends, lambda name: (n for n in map(node_of, nodes[name].input) if n not in barred))
    part = tf.compat.v1.GraphDef(versions=whole.versions, library=whole.library)
    for node in (node for name, node in nodes.items() if name in kept):
        node.input[:] = [tensor for tensor in node.input if node_of(tensor) in kept]
        node.device = ""
        node.attr.pop("_class", None)
        # Recorded sizes go stale when a graph is edited. Ranks rarely do.
        if node.op == "Placeholder":
            node.attr.pop("_output_shapes", None)
        for shape in (
            node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else ()
        ):
            for dimension in shape.dim:
                dimension.size = -1
        part.node.append(node)
    return part


def load_graph(graph_def: Any) -> Any:
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(graph_def, name="")
    return graph


def _load(name: str, graph_def: Any) -> Any:
    from tensorflow.python.framework import op_def_registry

    functions = {function.signature.name for function in graph_def.library.function}
    if unknown := [
        f"{printable(node.op)} node {node.name!r}, which TensorFlow itself does not have"
        for node in graph_def.node
        if node.op not in functions and op_def_registry.get(node.op) is None
    ]:
        raise UnsupportedOperatorError(unknown)
    try:
        return load_graph(graph_def)
    except (ValueError, TypeError, tf.errors.OpError) as error:
        raise CompileError(
            f"TensorFlow cannot load {name!r} ({summarize(error)}): freeze the model again."
        ) from error
