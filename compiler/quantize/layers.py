"""The layers that the integer kernels can compute, and their weights in one layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from compiler.graph import dims
from compiler.graph.values import (
    Array,
    attribute,
    constant_of,
    has_one_use,
    is_resolved,
    kind_of,
    operand,
    operands,
    optional_operand,
    rank_of,
    size_of,
)
from compiler.quantize.families import Grid

# Narrower groups leave most of a vector empty, unless the layer is depthwise.
_MIN_GROUP_CHANNELS = 8
# With more products than this, a sum of bytes could overflow int32.
_MAX_PRODUCTS = 2**31 // (255 * 255)


@dataclass(frozen=True)
class IntegerWeights:
    """A layer's int8 weights, ``steps``, with what turns their sums back into real numbers.

    Each filter computes ``sum((input - zero) * (steps + shift)) * scale + bias``.
    """

    # Laid out as `filters_of` gives them.
    steps: Array
    scale: Array
    bias: Array
    shift: Array | None = None
    # The grid of a shortcut's result, which is stored in uint8 until the addition reads it.
    stored_as: Grid | None = None


def find_layers(graph: ir.Graph) -> list[ir.Node]:
    """Return the convolutions and matrix products that the integer kernels can compute.

    They have constant weights, and lie outside loops and branches.
    """
    return [node for node in graph if kind_of(node) in ("Conv", "MatMul") and _fits(node)]


def layers_to_calibrate(graph: ir.Graph) -> list[ir.Node]:
    """Return the layers that ``--precision int8`` quantizes.

    A layer with one filter is left out. It gains nothing, and often needs to be exact, as when it
    decodes boxes.
    """
    return [layer for layer in find_layers(graph) if bias_of(layer).size > 1]


def _fits(node: ir.Node) -> bool:
    source, weights = operand(node, 0), constant_of(operand(node, 1))
    if weights is None or not is_resolved(node) or source.const_value is not None:
        return False
    if weights.dtype not in (np.float32, np.float64) or weights.size == 0:
        return False
    if any(value is not None and value.const_value is None for value in node.inputs[2:]):
        return False
    if weights.ndim not in ((3, 4) if node.op_type == "Conv" else (2,)):
        return False
    groups, _, channels, kernel_area = filters_of(node).shape
    is_narrow = groups > 1 and channels < _MIN_GROUP_CHANNELS and not is_depthwise(node)
    return (
        not is_narrow
        and channels * kernel_area <= _MAX_PRODUCTS
        and bool(np.isfinite(weights).all())
    )


def is_depthwise(layer: ir.Node) -> bool:
    """Return whether each of several channels has one filter of its own."""
    groups, filters, channels, _ = filters_of(layer).shape
    return bool(groups > 1 and filters == channels == 1)


def shortcut_layers(layers: Sequence[ir.Node]) -> list[ir.Node]:
    """Return the layers whose result is only added to a later one's, like projection shortcuts."""
    places = {layer: place for place, layer in enumerate(layers)}

    def waits(layer: ir.Node) -> bool:
        (result,) = layer.outputs
        if not has_one_use(result) or kind_of(reader := result.consumers()[0]) != "Add":
            return False
        others = (value.producer() for value in operands(reader))
        return any(other in places and places[other] > places[layer] for other in others if other)

    return list(filter(waits, layers))


def filters_of(layer: ir.Node) -> Array:
    """Return the weights as ``(groups, filters, channels, kernel_area)``."""
    weights = constant_of(operand(layer, 1))
    assert weights is not None
    if layer.op_type == "MatMul":
        return weights.T[None, :, :, None]
    groups = attribute(layer, "group", 1)
    return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)


def bias_of(layer: ir.Node) -> Array:
    """Return the bias as ``(groups, filters)``."""
    shape, bias = filters_of(layer).shape[:2], constant_of(optional_operand(layer, 2))
    return np.zeros(shape) if bias is None else bias.reshape(shape)


def channel_axis(layer: ir.Node) -> int:
    """Return the channel axis of the layer's input and of its result."""
    return 1 if layer.op_type == "Conv" else rank_of(operand(layer, 0)) - 1


def work_of(layer: ir.Node) -> int:
    """Return the layer's number of multiplications, at typical sizes."""
    channels, kernel_area = filters_of(layer).shape[2:]
    return int(max(dims.estimate(size_of(layer.outputs[0])), 1) * channels * kernel_area)
