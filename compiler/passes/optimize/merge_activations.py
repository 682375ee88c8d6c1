"""Replace the nodes that spell out GELU or hard swish by one node, whose formula is shorter."""

import math

import numpy as np
import onnx_ir as ir

from compiler.graph.builder import Builder, resolved_nodes
from compiler.graph.probing import erf, evaluate, hard_sigmoid, sigmoid
from compiler.graph.values import Array, is_resolved

_MAX_NODES = 12
# The largest probes expose a spelling that also clips its argument.
_X = np.concatenate([np.linspace(-9, 9, 73), [-3e38, -1e4, 1e4, 3e38]])
# Each operator with its attributes, and its values at the probes.
_ACTIVATIONS: list[tuple[str, dict[str, str], Array]] = [
    ("Gelu", {}, _X * (1 + erf(_X / math.sqrt(2))) / 2),
    (
        "Gelu",
        {"approximate": "tanh"},
        _X * sigmoid(math.sqrt(8 / math.pi) * (_X + 0.044715 * _X**3)),
    ),
    ("HardSwish", {}, _X * hard_sigmoid(_X)),
]
# This allows for constants that were rounded to float32.
_TOLERANCE = 5e-7


def merge_activations(model: ir.Model) -> None:
    """Replace each float32 GELU or hard swish that is made of several nodes.

    Runs before `fold_scales`, which could fold a part of one into a layer's weights.
    """
    # Every spelling multiplies the argument by a function of it, and so reads it at least twice.
    arguments = dict.fromkeys(
        value
        for _, node in resolved_nodes(model.graph)
        for value in node.inputs
        if value is not None and value.dtype == ir.DataType.FLOAT and len(value.uses()) > 1
    )
    # Going backwards, an argument is visited before the node that computes it can be replaced.
    for value in reversed(arguments):
        if value.const_value is None:
            _merge(model.graph, value)


def _merge(graph: ir.Graph, argument: ir.Value) -> None:
    """Follow the nodes that depend on the argument alone, until one completes an activation."""
    known = {argument: _X}
    pending = list(argument.consumers())
    while pending and len(known) <= _MAX_NODES:
        node = pending.pop(0)
        result = node.outputs[0] if node.outputs else argument
        if result in known or not is_resolved(node) or result.shape != argument.shape:
            continue
        if (numbers := evaluate(node, known)) is None:
            continue
        for kind, settings, expected in _ACTIVATIONS:
            if kind != node.op_type and np.allclose(numbers, expected, _TOLERANCE, _TOLERANCE):
                build = Builder(graph, node)
                build.replace([build.op(kind, argument, **settings)])
                return
        known[result] = numbers
        pending += result.consumers()
