"""The arithmetic before a ToByte is shortened without changing the bytes by more than rounding."""

import numpy as np
import pytest

from compiler.frontends import load_source
from compiler.passes import simplify
from compiler.quantize.families import Grid
from compiler.quantize.layers import IntegerWeights, find_layers
from compiler.quantize.rewrite import rewrite_layers
from compiler.targets import host_target
from compiler.verification.tracing import traceable_build
from tests.support.graphs import Graph, run_onnxruntime

CHANNELS = 8
IDENTITY = np.eye(CHANNELS, dtype=np.float32)[..., None, None]


def silu(g, x):
    return g.Mul(x, g.Sigmoid(x))


def per_channel(g):
    return g.weights(CHANNELS, 1, 1, low=0.5, high=2)


def linear(g, x, y):
    return g.Sub(g.Add(g.Mul(g.Abs(x), per_channel(g)), per_channel(g)), g.Mul(g.Add(y, 3.0), 0.25))


def clip(high):
    return lambda g, x, y: g.Clip(g.Mul(x, 2.0), 0.0, high)


# The formula, the bytes' step and zero point, and the operators that must remain.
CASES = {
    "linear": (linear, 0.2, 20, "Abs Mul Add"),
    "relu": (lambda g, x, y: g.Relu(g.Mul(x, 2.0)), 0.1, 0, ""),
    "relu above the lowest byte": (lambda g, x, y: g.Relu(x), 0.1, 9, "Relu"),
    "clip": (clip(6.0), 6 / 255, 0, ""),
    "clip below the highest byte": (clip(5.0), 6 / 255, 0, "Mul Clip"),
    "silu": (lambda g, x, y: silu(g, x), 0.002, 150, "Clip Mul Add Div"),
    "residual silu": (lambda g, x, y: g.Add(silu(g, x), y), 0.3, 90, "Clip Mul Add Div"),
    "silu in fine steps": (lambda g, x, y: silu(g, x), 0.0005, 200, "Sigmoid Mul"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_bytes_are_the_nearest_to_the_original_formula(case):
    formula, step, zero, remaining = CASES[case]
    g = Graph()
    x, y = (g.input(1, CHANNELS, 20, 30, low=-20, high=20) for _ in range(2))
    g.feeds[x][0, 0, 0, :4] = -1e30, -200, 200, 1e30
    source = g.output(g.Conv(formula(g, x, y), IDENTITY, pads=[1] * 4)).model()
    model = load_source(source, None, None, print, False).model
    simplify(model)
    (layer,) = find_layers(model.graph)
    ones = np.ones(CHANNELS)
    weights = IntegerWeights(np.int8(IDENTITY[None, ..., 0]), ones, 0 * ones)
    rewrite_layers(model, {layer: weights}, {layer.inputs[0]: Grid(np.array(step), zero)})
    assert {n.op_type for n in model.graph} == {"ToByte", "IntegerConv", "Cast", *remaining.split()}

    with traceable_build(model.graph, host_target(), True).start() as executor:
        (steps,) = executor.run(g.feeds).values()
    (exact,) = run_onnxruntime(source, g.feeds).values()
    assert np.abs(steps - np.clip(exact / step, -zero, 255 - zero)).max() <= 0.6
