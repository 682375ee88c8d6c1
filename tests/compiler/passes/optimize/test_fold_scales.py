import numpy as np
import pytest

from tests.compiler.operators.draws import pick
from tests.compiler.passes.checks import operators, simplified
from tests.support.graphs import Graph


def arithmetic(g, x, *shapes):
    for _ in range(5):
        numbers = g.weights(*pick(g, (), *shapes), low=0.5, high=2)
        op_type = pick(g, "Add", "Sub", "Mul", "Div")
        x = g.op(
            op_type, *pick(g, (x, numbers), (x, numbers) if op_type == "Div" else (numbers, x))
        )
    return x


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("groups", [1, 2, 6])
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_per_channel_arithmetic_folds_into_a_convolution(op_type, groups, seed):
    g = Graph(seed=seed)
    weights = g.weights(*((12, 6 // groups) if op_type == "Conv" else (6, 12 // groups)), 3, 2)
    x = g.op(op_type, g.input(2, 6, 5, 5), weights, *pick(g, [], [g.weights(12)]), group=groups)
    x = g.BatchNormalization(x, *(g.weights(12, low=0.1) for _ in range(4)))
    assert operators(simplified(g.output(arithmetic(g, x, (12, 1, 1), (1, 12, 1, 1))))) == [op_type]


@pytest.mark.parametrize("seed", range(6))
def test_arithmetic_after_a_matrix_product_leaves_one_add(seed):
    g = Graph(seed=seed)
    x = g.Add(g.MatMul(g.input(2, 3, 4), g.weights(4, 5)), g.weights(3, 5))
    assert operators(simplified(g.output(arithmetic(g, x, (5,), (1, 5))))) == ["MatMul", "Add"]


@pytest.mark.parametrize(
    "make",
    [
        lambda g, x: [g.Mul(x, g.weights(4))],  # along the width, though as long as the channels
        lambda g, x: [g.Mul(x, g.weights(2, 4, 1, 1))],
        lambda g, x: [g.Mul(x, g.weights(1, 1, 1, 1, 1))],
        lambda g, x: [g.Div(1.0, x)],
        lambda g, x: [g.Div(x, 0.0)],
        lambda g, x: [g.Mul(x, np.inf)],
        lambda g, x: [g.Mul(x, 2.0), x],
    ],
)
def test_other_arithmetic_stays(make):
    g = Graph()
    g.output(*make(g, g.Conv(g.input(1, 4, 4, 4), g.weights(4, 4, 1, 1))))
    assert operators(simplified(g)) == ["Conv", g.nodes[-1].op_type]


def test_shared_weights_are_scaled_for_one_user_only():
    g = Graph()
    weights = g.weights(2, 2, 1, 1)
    g.output(g.Conv(g.Relu(g.Mul(g.Conv(g.input(1, 2, 3, 3), weights), 3.0)), weights))
    assert operators(simplified(g)) == ["Conv", "Relu", "Conv"]


def test_a_scaled_result_does_not_keep_the_unscaled_name():
    g = Graph()
    x = g.Conv(g.input(1, 2, 3, 3), g.weights(2, 2, 1, 1), name="conv")
    conv, _ = simplified(g.output(g.Relu(g.Mul(x, 3.0, name="scaled"))))
    assert (conv.name.split("#")[0], conv.outputs[0].name) == ("conv", "scaled")
