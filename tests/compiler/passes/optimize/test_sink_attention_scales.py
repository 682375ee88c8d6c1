"""The scales of queries and keys move behind their product."""

import pytest

from tests.compiler.passes.checks import constants, only, operators, simplified
from tests.support.graphs import Graph


def scaled_product(g):
    query = g.Mul(0.5, g.input(2, 5, 8))
    key = g.Reshape(g.Transpose(g.Div(g.input(3, 2, 8), 4.0), perm=[2, 0, 1]), [8, 6])
    return query, g.MatMul(query, key)


def test_both_scales_become_one():
    g = Graph()
    g.output(g.Softmax(g.Add(scaled_product(g)[1], g.input(6))))
    graph = simplified(g)
    assert operators(graph) == ["Transpose", "Reshape", "MatMul", "Mul", "Add", "Softmax"]
    assert constants(only(graph, "Mul")) == [0.125]


@pytest.mark.parametrize("last", ["Softmax", "Relu"])
def test_a_scale_stays_if_it_is_shared_or_no_softmax_follows(last):
    g = Graph()
    query, product = scaled_product(g)
    g.output(g.op(last, product), query)
    names = operators(simplified(g))
    assert names.index("Mul") < names.index("MatMul")
    assert ("Div" in names) == (last == "Relu")


@pytest.mark.parametrize("size", [1e20, 1e-25])
def test_scales_stay_if_the_product_needs_them_to_be_in_range(size):
    g = Graph()
    query, key = (g.Div(g.input(4, 4, low=-size, high=size), size) for _ in range(2))
    g.output(g.Softmax(g.MatMul(query, key)))
    assert operators(simplified(g))[-2:] == ["MatMul", "Softmax"]
