"""Operators without a handler of ours go through tf2onnx, one node at a time."""

import logging

import onnx

from compiler.frontends.tensorflow.constants import ALONE, graph_of
from compiler.frontends.tensorflow.nodes import Node, UnsupportedFormError, numpy_type
from compiler.frontends.tensorflow.writer import OPSET


def convert_with_tf2onnx(node: Node) -> list[str]:
    operation = node.operation
    if operation.op_def.is_stateful or not all(isinstance(value, str) for value in node.inputs):
        raise UnsupportedFormError
    for tensor in (*operation.inputs, *operation.outputs):
        numpy_type(tensor.dtype)
    from tf2onnx.tfonnx import process_tf_graph

    arrays = [node.constant(index) for index in range(len(node.inputs))]
    fed = {f"{i}:0": value for i, value in enumerate(node.inputs) if arrays[i] is None}
    results = [f"{ALONE}:{index}" for index in range(len(operation.outputs))]
    log = logging.getLogger("tf2onnx")
    level = log.level
    log.setLevel(logging.CRITICAL)  # it logs a trace for each node that it lacks
    try:
        converted = process_tf_graph(
            graph_of(operation, arrays), opset=OPSET, input_names=list(fed), output_names=results
        )
        graph = converted.make_graph("")
    except Exception as error:  # tf2onnx's errors share no other base
        raise UnsupportedFormError from error
    finally:
        log.setLevel(level)
    if not all(onnx.defs.has(made.op_type, OPSET, made.domain) for made in graph.node):
        raise UnsupportedFormError
    prefix = node.tables.fresh_name() + "/"
    graph = onnx.compose.add_prefix_graph(graph, prefix)
    for tensor in graph.initializer:
        node.tables.constants[tensor.name] = onnx.numpy_helper.to_array(tensor)
    node.nodes += [onnx.helper.make_node("Identity", [v], [prefix + k]) for k, v in fed.items()]
    for made in graph.node:
        made.name = operation.name
    node.nodes += graph.node
    return [prefix + name for name in results]
