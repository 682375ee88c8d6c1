"""Mix a convolution's channels before the Resize that enlarges its input, on the fewer pixels.

Resizing is linear and treats channels alike, so it commutes with each tap's matrix of weights. What
is left to do on the large picture is to shift the taps' results and add them. Mask heads enlarge a
thousand channels some fifteen times before their first convolution.
"""

import itertools

import numpy as np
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
    rank_of,
    shape_of,
)

# With fewer channels or less growth, resizing once for each tap costs what is saved.
_LEAST_CHANNELS, _LEAST_GROWTH = 512, 4
_MOST_TAPS = 9


def mix_before_enlarging(model: ir.Model) -> None:
    for build, node in resolved_nodes(model.graph):
        resize = producer(operand(node, 0), "Resize") if kind(node) == "Conv" else None
        if resize is not None and _pays(resize) and _is_plain(node):
            build.replace([_reordered(build, node, resize)])


def _is_plain(node: ir.Node) -> bool:
    weights = constant(operand(node, 1))
    return (
        weights is not None
        and weights.ndim == 4
        and weights[0, 0].size <= _MOST_TAPS
        and PADS not in node.meta
        and attribute(node, "group", 1) == 1
        and set(attribute(node, "strides")) == {1}
        # No tap may miss the picture altogether.
        and max(attribute(node, "pads")) < min(shape_of(node.outputs[0])[2:])
    )


def _pays(resize: ir.Node) -> bool:
    source, result = operand(resize, 0), resize.outputs[0]
    before, after = shape_of(source), shape_of(result)
    return (
        rank_of(source) == 4
        and optional_operand(resize, 1) is None  # what lies outside a region is not linear
        and before[:2] == after[:2]
        and dims.is_static(*before[1:], *after[1:])
        and len(result.uses()) == 1
        and not result.is_graph_output()
        and before[1] >= _LEAST_CHANNELS
        and dims.product(after[2:]) >= _LEAST_GROWTH * dims.product(before[2:])
    )


def _reordered(build: Builder, node: ir.Node, resize: ir.Node) -> ir.Value:
    weights = constant(operand(node, 1))
    assert weights is not None
    filters, channels, *kernel = weights.shape
    by_tap = weights.transpose(2, 3, 0, 1).reshape(-1, channels, 1, 1)
    pointwise = {"kernel_shape": [1, 1], "pads": [0] * 4, "dilations": [1, 1]}
    mixed = build.op("Conv", operand(resize, 0), by_tap, **attributes(node) | pointwise)

    batch, _, *sides = shape_of(resize.outputs[0])
    shape, scales = (batch, filters, *sides), optional_operand(resize, 2)
    sizes = list(shape) if scales is None and dims.is_static(batch) else None
    growth = np.subtract(shape_of(node.outputs[0])[2:], sides)
    total = None
    for index, tap in enumerate(itertools.product(*map(range, kernel))):
        part = build.slice(mixed, {1: range(index * filters, (index + 1) * filters)})
        part = build.shaped(shape, "Resize", part, None, scales, sizes, **attributes(resize))
        before = attribute(node, "pads")[:2] - np.multiply(tap, attribute(node, "dilations"))
        pads = [0, 0, *before.tolist(), 0, 0, *(growth - before).tolist()]
        part = build.op("Pad", part, pads, mode="constant") if any(pads) else part
        total = part if total is None else build.op("Add", total, part)
    assert total is not None
    bias = optional_operand(node, 2)
    return total if bias is None else build.op("Add", total, build.reshape(bias, (filters, 1, 1)))
