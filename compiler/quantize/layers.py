"""The layers that the integer kernels can compute, and their weights in one layout."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from compiler import dims
from compiler.passes.values import (
    Array,
    attribute,
    constant,
    is_resolved,
    kind,
    operand,
    optional_operand,
    rank_of,
    size_of,
)

# Narrower groups, such as a depthwise convolution's, leave most of a vector empty.
_LEAST_GROUP_CHANNELS = 8
# With more products than this, a sum of bytes could overflow int32.
_MOST_PRODUCTS = 2**31 // (255 * 255)


@dataclass(frozen=True)
class IntegerWeights:
    """A layer computes ``sum((input - zero) * (steps + shift)) * scale + bias`` for each filter."""

    # Laid out as `filters_of` gives them.
    steps: Array
    scale: Array
    bias: Array
    shift: Array | None = None


def find_layers(graph: ir.Graph) -> list[ir.Node]:
    """Those outside loops and branches whose weights are constant."""
    return [node for node in graph if kind(node) in ("Conv", "MatMul") and _fits(node)]


def _fits(node: ir.Node) -> bool:
    source, weights = operand(node, 0), constant(operand(node, 1))
    if weights is None or not is_resolved(node) or source.const_value is not None:
        return False
    if weights.dtype not in (np.float32, np.float64) or weights.size == 0:
        return False
    if any(value is not None and value.const_value is None for value in node.inputs[2:]):
        return False
    if weights.ndim not in ((3, 4) if node.op_type == "Conv" else (2,)):
        return False
    groups, _, channels, taps = filters_of(node).shape
    is_narrow = groups > 1 and channels < _LEAST_GROUP_CHANNELS
    return not is_narrow and channels * taps <= _MOST_PRODUCTS and bool(np.isfinite(weights).all())


def filters_of(layer: ir.Node) -> Array:
    """The weights as ``(groups, filters, channels, taps)``."""
    weights = constant(operand(layer, 1))
    assert weights is not None
    if layer.op_type == "MatMul":
        return weights.T[None, :, :, None]
    groups = attribute(layer, "group", 1)
    return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)


def bias_of(layer: ir.Node) -> Array:
    """As ``(groups, filters)``."""
    shape, bias = filters_of(layer).shape[:2], constant(optional_operand(layer, 2))
    return np.zeros(shape) if bias is None else bias.reshape(shape)


def channel_axis(layer: ir.Node) -> int:
    """Of its input and of its result."""
    return 1 if layer.op_type == "Conv" else rank_of(operand(layer, 0)) - 1


def work_of(layer: ir.Node) -> int:
    """Its products, at typical sizes."""
    channels, taps = filters_of(layer).shape[2:]
    return int(max(dims.estimate(size_of(layer.outputs[0])), 1) * channels * taps)
