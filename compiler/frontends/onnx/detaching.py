"""Takes a large model's weights out of its proto, since protobuf copies them at every step."""

from pathlib import Path

import onnx
import onnx_ir as ir

from compiler.frontends.onnx.external_data import read_external_tensor
from compiler.graph.spilling import spill
from compiler.graph.values import Array


def detach_weights(proto: onnx.ModelProto, path: Path | None) -> dict[str, Array]:
    """Spill the main graph's large constants, and return them by name.

    Each is left in `proto` as an initializer with a type and a shape, but no data. Protobuf frees
    the data only with the whole message, so the caller must keep a copy of `proto` in its place.
    """
    graph = proto.graph
    outputs = {value.name for value in graph.output}
    # Some exporters write all weights as Constant nodes.
    nodes = [node for node in graph.node if _is_constant(node) and node.output[0] not in outputs]
    stored = [*graph.initializer, *(node.attribute[0].t for node in nodes)]
    names = [*(tensor.name for tensor in graph.initializer), *(node.output[0] for node in nodes)]
    weights, initializers = {}, len(graph.initializer)
    for index, array in spill([_lazy(tensor, path) for tensor in stored]).items():
        name, tensor = names[index], stored[index]
        empty = onnx.TensorProto(name=name, data_type=tensor.data_type, dims=tensor.dims)
        tensor.CopyFrom(empty)
        if index >= initializers:
            graph.node.remove(nodes[index - initializers])
            graph.initializer.append(empty)
        weights[name] = array
    return weights


def _is_constant(node: onnx.NodeProto) -> bool:
    is_standard = node.op_type == "Constant" and node.domain in ("", "ai.onnx")
    return is_standard and len(node.output) == 1 and [a.name for a in node.attribute] == ["value"]


def _lazy(stored: onnx.TensorProto, path: Path | None) -> ir.TensorProtocol:
    tensor = ir.serde.deserialize_tensor(stored)
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    return ir.LazyTensor(lambda: read_external_tensor(tensor, path), tensor.dtype, tensor.shape)
