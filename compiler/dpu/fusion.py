"""Finds the layers that a DPU could compute, each fused with its scales and its activation.

An activation is recognized by the values that it gives, since exporters spell each in many ways.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from compiler.dpu.layers import Layer, StaysOnHostError, Substitute, check_limits, is_read_only_by
from compiler.dpu.operators import DYNAMIC_SHAPE, identity, layer_of
from compiler.dpu.options import Dpu
from compiler.graph import dims
from compiler.graph.probing import evaluate, hard_sigmoid, sigmoid
from compiler.graph.values import (
    Array,
    has_one_use,
    is_resolved,
    kind_of,
    operands,
    shape_of,
    subgraphs,
)
from compiler.passes.optimize.fold_scales import affine_of, per_channel
from compiler.quantize.accuracy import SELECTING_OPERATORS

LEAKY_SLOPE = 26 / 256
_MAX_NODES = 6
_PROBES = np.concatenate([[-1, -1e30, 1e30], np.linspace(-9, 9, 73)])


# The DPU's activation functions, by their names in an xmodel.
FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky-relu": lambda x: np.maximum(x, x * LEAKY_SLOPE),
    "hard-sigmoid": hard_sigmoid,
    "hard-swish": lambda x: x * hard_sigmoid(x),
}


class Activation(NamedTuple):
    """Nodes that together compute one of the DPU's activation functions, or nearly so."""

    # One of FUNCTIONS.
    name: str
    nodes: tuple[ir.Node, ...]
    # The approximation that using that function amounts to, or None if it is exact.
    approximation: str | None


def activation_after(value: ir.Value, first: ir.Node | None = None) -> Activation | None:
    """Return the longest activation that reads the value.

    It must be the value's only reader, unless ``first`` names the reader with which it starts.
    """
    known, found = {value: _PROBES}, None
    nodes: list[ir.Node] = []
    while len(nodes) < _MAX_NODES:
        own = [each for each in known if first is None or each is not value]
        readers = (first, *(node for each in own for node in each.consumers()))
        fresh = (node for node in readers if node is not None and node not in nodes)
        steps = ((node, evaluate(node, known)) for node in fresh if node.graph is value.graph)
        node, numbers = next(((n, x) for n, x in steps if x is not None), (None, None))
        if node is None or numbers is None or shape_of(node.outputs[0]) != shape_of(value):
            break
        nodes.append(node)
        known[node.outputs[0]] = numbers
        is_closed = all(is_read_only_by(each, nodes) for each in own)
        if is_closed and (match := _identify(numbers, node.outputs[0])):
            found = Activation(match[0], tuple(nodes), match[1])
    return found


def _identify(numbers: Array, result: ir.Value) -> tuple[str, str | None] | None:
    def equals(expected: Array) -> bool:
        return bool(np.allclose(numbers, expected, rtol=1e-4, atol=1e-5))

    for name, function in FUNCTIONS.items():
        if equals(function(_PROBES)):
            return name, None
    slope = -numbers[0]
    if 0 < slope < 1 and equals(np.maximum(_PROBES, _PROBES * slope)):
        return "leaky-relu", "leaky"
    if equals(_PROBES * sigmoid(_PROBES)):
        return "hard-swish", "hard-swish"
    # Only a gate is approximated, because any other sigmoid probably computes the scores.
    if equals(sigmoid(_PROBES)) and _is_gate(result):
        return "hard-sigmoid", "hard-sigmoid"
    return None


def _is_gate(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(
        _is_gate(node.outputs[0])
        if kind_of(node) in ("Reshape", "Transpose")
        else kind_of(node) == "Mul" and all(v.const_value is None for v in operands(node))
        for node in value.consumers()
    )


# SiLU is within 0.003 of 0 below this.
_SILU_FLOOR = -8.0


@dataclass(frozen=True)
class Candidates:
    """The layers that the DPU can compute, and why it cannot compute the other nodes."""

    # In topological order.
    layers: list[Layer]
    reasons: dict[ir.Node, str]


def find_candidates(graph: ir.Graph, dpu: Dpu, approximations: Collection[str]) -> Candidates:
    """Return every layer that the DPU can compute if these approximations are allowed."""
    layers: list[Layer] = []
    reasons = dict.fromkeys(
        _after_selection(graph), "it chooses among proposals, or works on the chosen ones"
    )
    fused: set[ir.Node] = set()
    given_sizes = dims.symbols_of(*(size for value in graph.inputs for size in shape_of(value)))
    for node in graph:
        if node in fused or node in reasons:
            continue
        try:
            if not is_resolved(node):
                raise StaysOnHostError(DYNAMIC_SHAPE)
            layer = _layer_from(node, approximations, reasons)
            if not dims.symbols_of(shape_of(layer.result)[0]) <= given_sizes:
                raise StaysOnHostError(DYNAMIC_SHAPE)
            check_limits(layer, dpu)
        except StaysOnHostError as refusal:
            reasons.setdefault(node, str(refusal))
        else:
            layers.append(layer)
            fused.update(layer.nodes)
    return Candidates(layers, reasons)


def _after_selection(graph: ir.Graph) -> set[ir.Node]:
    """Return the nodes that select by data, as NMS and TopK do, and all that follow them."""
    behind: set[ir.Node] = set()
    for node in graph:
        inner = nodes_within(node)
        makers = (value.producer() for each in inner for value in operands(each))
        if any(each.op_type in SELECTING_OPERATORS for each in inner) or not behind.isdisjoint(
            makers
        ):
            behind.add(node)
    return behind


def nodes_within(node: ir.Node) -> list[ir.Node]:
    """Return the node, and the nodes of its branches or its body."""
    return [node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())]


def _layer_from(
    node: ir.Node, approximations: Collection[str], reasons: dict[ir.Node, str]
) -> Layer:
    """Return the fused layer that starts at this node.

    An activation that needs a forbidden approximation ends the layer, and is added to ``reasons``.
    """
    computed = {value for value in operands(node) if value.const_value is None}
    if len(computed) == 1:
        (source,) = computed
        for activation in (activation_after(source), activation_after(source, node)):
            if activation and node in activation.nodes:
                return _followed(identity(source), source, activation, approximations, reasons)
    scaling = _scaling(node)
    layer = _scaled(identity(computed.pop()), node, *scaling) if scaling else layer_of(node)
    for substitute in layer.substitutes:
        if substitute.name not in approximations:
            raise StaysOnHostError(_needs(substitute.name))
    while not (activation := activation_after(value := layer.result)):
        reader = value.consumers()[0] if has_one_use(value) and layer.weights is not None else None
        if reader is None or reader.graph is not value.graph or not (scaling := _scaling(reader)):
            return layer
        layer = _scaled(layer, reader, *scaling)
    return _followed(layer, value, activation, approximations, reasons)


def _followed(
    layer: Layer,
    value: ir.Value,
    activation: Activation,
    approximations: Collection[str],
    reasons: dict[ir.Node, str],
) -> Layer:
    if activation.approximation not in (None, *approximations):
        reason = _needs(str(activation.approximation))
        reasons |= dict.fromkeys(activation.nodes, reason)
        if not layer.nodes:
            raise StaysOnHostError(reason)
        return replace(layer, floor=_SILU_FLOOR) if activation.name == "hard-swish" else layer
    takes_relu = layer.kind in ("add", "multiply") and activation.name == "relu"
    return (
        _activated(layer, value, activation) if takes_relu or layer.weights is not None else layer
    )


def _needs(approximation: str) -> str:
    return f"the DPU can only approximate it, with --approximate {approximation}"


def _activated(layer: Layer, value: ir.Value, activation: Activation) -> Layer:
    name, nodes, approximation = activation
    substitutes = layer.substitutes
    if approximation is not None:
        substitutes += (Substitute(approximation, value, nodes[-1].outputs[0], FUNCTIONS[name]),)
    return replace(
        layer,
        nodes=layer.nodes + nodes,
        activation=name,
        before_activation=value,
        substitutes=substitutes,
    )


def _scaling(node: ir.Node) -> tuple[Array, Array] | None:
    """Return the scale and shift of each channel, if that is all that the node applies."""
    affine = affine_of(node) if kind_of(node) in ("Add", "Sub", "Mul", "Div") else None
    if affine is None or len(shape_of(affine.source)) < 2:
        return None
    scale, shift = (per_channel(each, affine.source, 1) for each in (affine.scale, affine.shift))
    return None if scale is None or shift is None else (scale, shift)


def _scaled(layer: Layer, node: ir.Node, scale: Array, shift: Array) -> Layer:
    assert layer.weights is not None and layer.bias is not None
    weights = layer.weights * scale.astype(np.float32)[:, None, None, None]
    return replace(
        layer, nodes=(*layer.nodes, node), weights=weights, bias=layer.bias * scale + shift
    )
