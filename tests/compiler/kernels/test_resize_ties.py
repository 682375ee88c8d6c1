"""Nearest neighbours of coordinates that lie exactly between two pixels."""

import pytest

from tests.compiler.operators.running import compile_and_run
from tests.support.graphs import Graph, mismatches, run_onnxruntime

# Lengths before and after. In float32 their middles come out a little above or below.
LENGTHS = [(11, 13), (7, 9), (14, 17), (2, 41), (9, 14), (13, 22), (6, 28), (18, 20), (77, 91)]


@pytest.mark.parametrize("rule", ["half_pixel", "asymmetric", "tf_half_pixel_for_nn"])
def test_rounding_does_not_decide_a_tie(tmp_path, rule):
    g = Graph()
    for before, after in LENGTHS:
        x = g.input(1, 1, 1, before)
        for mode in ("round_prefer_floor", "round_prefer_ceil"):
            settings = {"coordinate_transformation_mode": rule, "nearest_mode": mode}
            g.output(g.Resize(x, None, None, [1, 1, 1, after], **settings))
    model = g.model()
    actual = compile_and_run(model, g.feeds, tmp_path)
    assert not mismatches(model, actual, run_onnxruntime(model, g.feeds))
