"""Move the scales of attention's queries and keys to its scores, where they cost no kernel."""

import onnx_ir as ir

from compiler.graph.builder import Builder, resolved_nodes
from compiler.graph.operators import ELEMENTWISE
from compiler.graph.values import (
    attribute,
    has_one_use,
    kind_of,
    operand,
    operands,
    producer,
    shape_of,
)
from compiler.passes.optimize.fold_scales import affine_of

# A scale that is further from 1 may be what keeps the product within the range of float32.
_LARGEST_FACTOR = 1000


def sink_attention_scales(model: ir.Model) -> None:
    """Rewrite MatMul(a * q, b * k) as MatMul(q, k) * (a * b), for a product that feeds a Softmax.

    Needs canonical operators. Ensures that the scales which move are constant numbers.
    """
    for build, node in resolved_nodes(model.graph):
        if kind_of(node) != "MatMul" or not _feeds_softmax(node):
            continue
        (left, a), (right, b) = (_unscaled(build, value) for value in operands(node))
        if [left, right] != operands(node):
            product = build.shaped(shape_of(node.outputs[0]), "MatMul", left, right)
            build.replace([build.op("Mul", product, a * b)])


def _feeds_softmax(node: ir.Node) -> bool:
    while has_one_use(node.outputs[0]):
        (node,) = node.outputs[0].consumers()
        if kind_of(node) not in ELEMENTWISE | {"Reshape", "Transpose"}:
            break
    return kind_of(node) == "Softmax"


def _unscaled(build: Builder, value: ir.Value) -> tuple[ir.Value, float]:
    """Return the value as another one times a number, looking through changes of layout."""
    node = producer(value, "Mul", "Div", "Reshape", "Transpose")
    if node is None or not has_one_use(value):
        return value, 1.0
    if node.op_type in ("Mul", "Div"):
        affine = affine_of(node)
        if affine is None or affine.scale.size != 1 or not _is_mild(affine.scale.item()):
            return value, 1.0
        return affine.source, float(affine.scale.item())
    source, scale = _unscaled(build, operand(node, 0))
    if source is operand(node, 0):
        return value, 1.0
    if node.op_type == "Reshape":
        return build.reshape(source, shape_of(value)), scale
    return build.transpose(source, attribute(node, "perm")), scale


def _is_mild(scale: float) -> bool:
    return 1 / _LARGEST_FACTOR <= abs(scale) <= _LARGEST_FACTOR
