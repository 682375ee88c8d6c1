"""Normalises an ONNX graph, removing exporters' quirks without changing what it computes."""

from collections.abc import Collection, Iterable, Iterator, Mapping, MutableSequence, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, RemoveUnusedOpsetsPass

from compiler.advice import Link, find_cut
from compiler.errors import CompileError
from compiler.frontends.base.names import find_name, unknown_output_error
from compiler.frontends.onnx.external_data import read_external_tensor
from compiler.graph.shapes import DECLARED_RANK, FIND_CUT
from compiler.graph.values import Array, name_of, subgraphs

_FLOAT16_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def import_model(proto: onnx.ModelProto) -> ir.Model:
    """Convert a proto to onnx-ir, trusting no declared type but the inputs'. Modifies `proto`."""
    version = next((o.version for o in proto.opset_import if o.domain in ("", "ai.onnx")), None)
    newest = onnx.defs.onnx_opset_version()
    if version is not None and not 1 <= version <= newest:
        raise CompileError(
            f"The model uses ONNX opset {version}; opsets 1 to {newest} compile. "
            "Export it again with one of those, or convert it with onnx.version_converter."
        )
    owners: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    inner = [g for owner in owners for g in _subgraphs(owner.node)]
    graphs = [proto.graph, *inner]
    ranks = {
        item.name: len(item.type.tensor_type.shape.dim)
        for each in graphs
        for item in (*each.value_info, *each.output)
        if item.type.tensor_type.HasField("shape")
    }
    forget_annotations(proto.graph)
    for each in graphs:
        _densify(each)
    for each in inner:
        _tidy_subgraph(each)
    name_nodes(proto.graph)
    model = ir.serde.deserialize_model(proto)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    graph = model.graph
    for value in (v for node in graph.all_nodes() for v in node.outputs if v.name in ranks):
        value.meta[DECLARED_RANK] = ranks[str(value.name)]
    _set_values(graph.inputs, [value for value in graph.inputs if not value.is_initializer()])
    _set_values(graph.outputs, list(dict.fromkeys(graph.outputs)))
    return model


def _subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for item in (item for node in nodes for item in node.attribute if item.HasField("g")):
        yield item.g
        yield from _subgraphs(item.g.node)


def _tidy_subgraph(graph: onnx.GraphProto) -> None:
    """Remove constants from a subgraph's inputs, and give each output a node inside it."""
    constants = {tensor.name for tensor in graph.initializer}
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in constants:
            del graph.input[index]
    made = {name for node in graph.node for name in node.output}
    for index, value in enumerate(graph.output):
        if value.name not in made:
            name = f"{value.name}/{graph.name}/output {index}"
            graph.node.append(onnx.helper.make_node("Identity", [value.name], [name]))
            value.name = name


def _set_values(target: MutableSequence[ir.Value], values: Sequence[ir.Value]) -> None:
    target.clear()
    target.extend(values)


def forget_annotations(graph: onnx.GraphProto) -> None:
    """Drop the types and shapes that follow from the inputs: editing tools leave them stale."""
    del graph.value_info[:]
    inputs = {value.name for value in graph.input}
    for value in graph.output:
        value.ClearField("type")
        if value.name in inputs:
            value.CopyFrom(next(item for item in graph.input if item.name == value.name))
    for node in graph.node:
        for item in node.attribute:
            if item.HasField("g"):
                del item.g.value_info[:]
                for value in item.g.output:
                    if value.type.HasField("tensor_type"):
                        value.type.tensor_type.ClearField("shape")


def _densify(graph: onnx.GraphProto) -> None:
    """Replace sparse initializers by dense ones."""
    for sparse in graph.sparse_initializer:
        values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        if indices.ndim == 1:
            dense.flat[indices] = values
        else:
            dense[tuple(indices.T)] = values
        graph.initializer.append(onnx.numpy_helper.from_array(dense, sparse.values.name))
    del graph.sparse_initializer[:]


def choose_outputs(graph: ir.Graph, wanted: Sequence[str]) -> None:
    """Make the tensors named by --output the graph's outputs."""
    values = {str(value.name): value for value in graph.inputs}
    values |= {value.name: value for node in graph for value in node.outputs if value.name}
    chosen = []
    for name in wanted:
        found = find_name(name, values)
        if found is None:
            raise unknown_output_error(name, values, [str(value.name) for value in graph.outputs])
        chosen.append(values[found])
    _set_values(graph.outputs, list(dict.fromkeys(chosen)))


def prune(graph: ir.Graph, *, drop_inputs: bool) -> None:
    """Sort the nodes, and keep those that the outputs need."""
    graph.sort()
    for node in reversed(graph):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            for user in ir.traversal.RecursiveGraphIterator(ir.GraphView([], [], nodes=[node])):
                for index in range(len(user.inputs)):
                    user.replace_input_with(index, None)
            graph.remove(node)
    for name, value in list(graph.initializers.items()):
        if not value.uses() and not value.is_graph_output():
            del graph.initializers[name]
    if drop_inputs:
        _set_values(graph.inputs, [v for v in graph.inputs if v.uses() or v.is_graph_output()])
    for read in (*(value for node in graph for value in node.inputs), *graph.outputs):
        if read and not (read.producer() or read.is_graph_input() or read.is_initializer()):
            raise ValueError(f"nothing produces the tensor {read.name!r}")


def remember_links(graph: ir.Graph, tensor_names: Collection[str]) -> None:
    """Record how the source's nodes connect, so that a refusal can say where to cut the graph."""
    links = []
    for node in graph:
        nodes = [node, *(each for inner in subgraphs(node) for each in inner.all_nodes())]
        reads = [str(value.name) for each in nodes for value in each.inputs if value]
        writes = [value.name for value in node.outputs if value.name]
        links.append(Link(frozenset(map(name_of, nodes)), node.op_type, reads, writes))
    inputs, outputs = ([str(v.name) for v in values] for values in (graph.inputs, graph.outputs))

    def cut_before(refused: Collection[str]) -> list[str] | None:
        cut = find_cut(links, inputs, outputs, refused)
        return cut if cut and all(name in tensor_names for name in cut) else None

    graph.meta[FIND_CUT] = cut_before


def inline_functions(model: ir.Model) -> None:
    """Replace each call of a model-local function by the function's body."""
    if model.functions:
        for function in model.functions.values():
            # ONNX allows another version only where the operators mean the same in both.
            for domain in function.opset_imports.keys() & model.opset_imports.keys():
                function.opset_imports[domain] = model.opset_imports[domain]
        InlinePass()(model)
        for node in model.graph.all_nodes():
            for value in node.outputs:
                value.type = value.shape = None
    RemoveUnusedOpsetsPass()(model)


def name_nodes(graph: onnx.GraphProto) -> None:
    """Give each node a unique name that the user can look up, since messages name nodes."""
    taken = set()
    for node in graph.node:
        name = node.name
        if not name or name in taken:
            name = next(filter(None, node.output), node.op_type)
        while name in taken:
            name += "_"
        node.name = name
        taken.add(name)
        for item in node.attribute:
            if item.HasField("g"):
                name_nodes(item.g)


def load_tensors(graph: ir.Graph, model_path: Path | None, detached: Mapping[str, Array]) -> None:
    """Give every constant its array, so that the graph no longer depends on the model's files."""
    for name in graph.initializers.keys() & detached.keys():
        graph.initializers[name].const_value = ir.Tensor(detached[name], name=name)
    for each in (graph, *graph.subgraphs()):
        for value in each.initializers.values():
            if value.const_value is not None:
                value.const_value = _load(value.const_value, model_path)
                value.dtype = value.const_value.dtype
                value.shape = ir.Shape(value.const_value.shape.numpy())
    for node, item in _tensor_attributes(graph):
        node.attributes[item.name] = ir.AttrTensor(item.name, _load(item.as_tensor(), model_path))


def _tensor_attributes(graph: ir.Graph) -> Iterator[tuple[ir.Node, ir.Attr]]:
    for node in graph.all_nodes():
        for item in list(node.attributes.values()):
            if item.type == ir.AttributeType.TENSOR:
                yield node, item


def _load(tensor: ir.TensorProtocol, model_path: Path | None) -> ir.TensorProtocol:
    if tensor.dtype == ir.DataType.STRING:
        return tensor
    if isinstance(tensor, ir.ExternalTensor):
        return read_external_tensor(tensor, model_path)
    return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)


def computes_in_half_precision(graph: ir.Graph) -> bool:
    """Return whether a node computes in 16-bit floats. Weights that are cast up do not count."""
    float16_values = [
        v for v in (*graph.inputs, *graph.initializers.values()) if v.dtype in _FLOAT16_TYPES
    ]
    for node in graph.all_nodes():
        if node.op_type == "Cast" and node.attributes.get_int("to") in _FLOAT16_TYPES:
            return True
        tensor = node.attributes.get_tensor("value") if node.op_type == "Constant" else None
        if tensor is not None and tensor.dtype in _FLOAT16_TYPES:
            float16_values.append(node.outputs[0])
    return any(user.op_type != "Cast" for value in float16_values for user in value.consumers())
