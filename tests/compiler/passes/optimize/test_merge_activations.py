"""Every spelling of GELU and hard swish becomes one node, and nothing else does."""

import math

import pytest

from tests.compiler.passes.checks import only, operators, settings, simplified
from tests.support.graphs import Graph

ROOT_2, SLOPE = math.sqrt(2), math.sqrt(2 / math.pi)


def erf_gate(g, x, divisor=ROOT_2):
    return g.Add(g.Erf(g.Div(x, divisor)), 1.0)


def cubic(g, x):
    return g.Add(x, g.Mul(g.Pow(x, 3.0), 0.044715))


SPELLINGS = {
    "torch": ("none", lambda g, x: g.Mul(g.Mul(x, erf_gate(g, x)), 0.5)),
    "keras": ("none", lambda g, x: g.Mul(g.Mul(0.5, x), erf_gate(g, x))),
    "erfc": (
        "none",
        lambda g, x: g.Mul(g.Mul(x, 0.5), g.Sub(1.0, g.Erf(g.Mul(g.Neg(x), 1 / ROOT_2)))),
    ),
    "power": (
        "tanh",
        lambda g, x: g.Mul(g.Mul(x, 0.5), g.Add(g.Tanh(g.Mul(cubic(g, x), SLOPE)), 1.0)),
    ),
    "sigmoid": ("tanh", lambda g, x: g.Mul(x, g.Sigmoid(g.Mul(cubic(g, x), 2 * SLOPE)))),
    "paddle": (None, lambda g, x: g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), 0.0, 6.0)), 6.0)),
    "gate": (None, lambda g, x: g.Mul(g.HardSigmoid(x, alpha=1 / 6), x)),
}
OTHERS = {
    "another divisor": lambda g, x: g.Mul(g.Mul(x, erf_gate(g, x, 1.414)), 0.5),
    "two arguments": lambda g, x: g.Mul(g.Mul(g.input(2, 50), erf_gate(g, x)), g.Mul(x, 0.5)),
    "clipped": lambda g, x: g.Mul(g.Clip(x, -1e6, 1e6), g.HardSigmoid(x, alpha=1 / 6)),
    "another slope": lambda g, x: g.Mul(x, g.HardSigmoid(x)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_becomes_one_node_even_twice_in_a_row(name):
    form, spell = SPELLINGS[name]
    g = Graph()
    g.output(spell(g, spell(g, g.input(2, 50, low=-7, high=7))))
    graph = simplified(g)
    assert operators(graph) == ["Gelu" if form else "HardSwish"] * 2
    assert all(settings(node).get("approximate", "none") == (form or "none") for node in graph)


@pytest.mark.parametrize("name", OTHERS)
def test_a_function_that_only_looks_alike_stays(name):
    g = Graph()
    g.output(OTHERS[name](g, g.input(2, 50, low=-7, high=7)))
    assert not {"Gelu", "HardSwish"} & set(operators(simplified(g)))


def test_a_part_that_is_also_an_output_is_still_computed():
    g = Graph()
    x = g.input(2, 50)
    gate = erf_gate(g, x)
    graph = simplified(g.output(gate, g.Mul(g.Mul(x, gate), 0.5)))
    assert only(graph, "Gelu").inputs[0] is graph.inputs[0]
    assert "Erf" in operators(graph)
