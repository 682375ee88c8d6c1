"""Run a pointwise convolution that drops channels before the AveragePool that feeds it.

Both are linear, so they commute, and the pool then reads a fraction of the channels. Every block of
an Inception network has such a pair.
"""

import onnx_ir as ir

from compiler import dims
from compiler.passes.editing import Builder, resolved_nodes
from compiler.passes.geometry import PADS
from compiler.passes.values import (
    attribute,
    attributes,
    constant,
    kind,
    operand,
    optional_operand,
    producer,
    shape_of,
)


def mix_before_averaging(model: ir.Model) -> None:
    for build, node in resolved_nodes(model.graph):
        pool = producer(operand(node, 0), "AveragePool") if kind(node) == "Conv" else None
        if pool is not None and _narrows(node) and _keeps_size(pool):
            build.replace([_reordered(build, node, pool)])


def _narrows(node: ir.Node) -> bool:
    weights = constant(operand(node, 1))
    return (
        weights is not None
        and weights[:1, :1].size == 1
        and 2 * weights.shape[0] <= weights.shape[1]
        and PADS not in node.meta
        and attribute(node, "group", 1) == 1
        and set(attribute(node, "strides")) == {1}
        and not any(attribute(node, "pads"))
    )


def _keeps_size(pool: ir.Node) -> bool:
    """A pool that shrinks the picture saves the convolution more than it could itself be saved."""
    result = pool.outputs[0]
    return (
        shape_of(result) == shape_of(operand(pool, 0))
        and dims.is_static(shape_of(result)[1])
        and PADS not in pool.meta
        and len(result.uses()) == 1
        and not result.is_graph_output()
    )


def _reordered(build: Builder, node: ir.Node, pool: ir.Node) -> ir.Value:
    mixed = build.op("Conv", operand(pool, 0), operand(node, 1), **attributes(node))
    averaged = build.op("AveragePool", mixed, **attributes(pool))
    bias = optional_operand(node, 2)
    if bias is None:
        return averaged
    # Afterwards, because a pool that counts its padding would thin the bias out at the borders.
    _, filters, *sides = shape_of(averaged)
    return build.op("Add", averaged, build.reshape(bias, (filters, *[1] * len(sides))))
