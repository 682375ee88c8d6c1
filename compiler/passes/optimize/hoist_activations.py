"""Apply an activation before an image is flattened to tokens, so that it fuses with its Conv."""

import onnx_ir as ir

from compiler.graph.builder import resolved_nodes
from compiler.graph.operators import ELEMENTWISE
from compiler.graph.values import attributes, has_one_use, kind_of, operand, producer, shape_of
from compiler.passes.optimize.tokens import is_linear_input


def hoist_activations(model: ir.Model) -> None:
    """Rewrite Conv, Reshape, activation as Conv, activation, Reshape, before a linear layer.

    Needs merged activations, and Transposes that have been sunk past them.
    """
    for build, node in resolved_nodes(model.graph):
        if kind_of(node) not in ELEMENTWISE or len(node.inputs) != 1:
            continue
        flat, result = operand(node, 0), node.outputs[0]
        reshape = producer(flat, "Reshape")
        if reshape is None or not producer(image := operand(reshape, 0), "Conv"):
            continue
        if all(map(has_one_use, (image, flat, result))) and _becomes_tokens(result):
            activated = build.op(node.op_type, image, **attributes(node))
            build.replace([build.reshape(activated, shape_of(result))])


def _becomes_tokens(value: ir.Value) -> bool:
    (reader,) = value.consumers()
    return kind_of(reader) == "Transpose" and is_linear_input(reader.outputs[0])
