"""Recognises tensors of tokens, whose last axis a linear layer writes or reads.

That axis is contiguous in memory, unlike the last axis of an image.
"""

import onnx_ir as ir

from compiler.graph.operators import ELEMENTWISE
from compiler.graph.values import kind_of, operand, operands, producer, shape_of


def is_linear_result(value: ir.Value, depth: int = 4) -> bool:
    """Return whether a linear layer makes the value, through at most `depth` elementwise nodes."""
    if depth and (node := producer(value, *ELEMENTWISE)):
        whole = (source for source in operands(node) if shape_of(source) == shape_of(value))
        return any(is_linear_result(source, depth - 1) for source in whole)
    return _is_linear(value.producer())


def is_linear_input(value: ir.Value) -> bool:
    """Return whether only linear layers read the value."""
    return not value.is_graph_output() and all(map(_is_linear, value.consumers()))


def _is_linear(node: ir.Node | None) -> bool:
    return bool(node and kind_of(node) == "MatMul" and operand(node, 1).const_value is not None)
