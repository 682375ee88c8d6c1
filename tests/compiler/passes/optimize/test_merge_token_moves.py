"""Swin's rolls and windows become one Gather on each side of its attention."""

import pytest

from tests.compiler.passes.checks import operators, simplified, simplify_only
from tests.support.graphs import Graph


def roll(g, x, shift):
    for axis in (1, 2):
        ends = g.Slice(x, [shift], [99], [axis]), g.Slice(x, [0], [shift], [axis])
        x = g.Concat(*ends, axis=axis)
    return x


def to_windows(g, x):
    split = g.Reshape(x, [-1, 2, 3, 3, 3, 8])
    return g.Reshape(g.Transpose(split, perm=[0, 1, 3, 2, 4, 5]), [-1, 9, 8])


def from_windows(g, x):
    split = g.Reshape(x, [-1, 2, 3, 3, 3, 8])
    return g.Reshape(g.Transpose(split, perm=[0, 1, 3, 2, 4, 5]), [-1, 6, 9, 8])


def test_shifted_windows_take_one_gather_each_way():
    g = Graph()
    x = g.input(2, 6, 9, 8)
    mixed = g.MatMul(to_windows(g, roll(g, x, 1)), g.weights(8, 8))
    g.output(g.Add(roll(g, from_windows(g, mixed), -1), x))
    names = [name for name in operators(simplified(g)) if name != "Reshape"]
    assert names == ["Gather", "MatMul", "Gather", "Add"]


def test_a_tensor_that_is_read_on_the_way_is_the_source():
    g = Graph()
    rolled = roll(g, g.input(2, 6, 9, 8), 2)
    g.output(g.MatMul(to_windows(g, roll(g, rolled, 1)), g.weights(8, 8)), rolled)
    names = operators(simplified(g))
    assert (names.count("Concat"), names.count("Gather")) == (2, 1)


@pytest.mark.parametrize("reason", ["one copy", "two sources", "no linear layer", "dynamic"])
def test_other_moves_stay(reason):
    g = Graph()
    x = g.input(2, 6, 9, 8, declared=("n", 6, 9, 8) if reason == "dynamic" else None)
    if reason == "two sources":
        x = g.Concat(x, g.input(2, 6, 9, 8), axis=0)
    windows = to_windows(g, x if reason == "one copy" else roll(g, x, 1))
    g.output(windows if reason == "no linear layer" else g.MatMul(windows, g.weights(8, 8)))
    assert "Gather" not in operators(simplify_only(g))
