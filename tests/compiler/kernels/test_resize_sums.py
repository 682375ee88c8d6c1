"""Sums of upsampled maps, which one kernel computes."""

import pytest

from tests.compiler.kernels.test_transpose import kernel_names
from tests.compiler.operators.running import compile_and_run
from tests.support.graphs import Graph, mismatches, run_onnxruntime


def upsampled(g, height, width, mode):
    x = g.Conv(g.input(2, 3, height, width), g.weights(19, 3, 1, 1))
    return g.Resize(x, None, None, [2, 19, 12, 20], mode=mode)


def pooled(g, x):
    return g.MaxPool(x, kernel_shape=[2, 2])


def test_one_kernel_adds_three_upsampled_maps(tmp_path):
    g = Graph()
    fine = g.Conv(g.input(2, 3, 12, 20), g.weights(19, 3, 1, 1))
    a, b, c = (
        upsampled(g, 6, 10, "linear"),
        upsampled(g, 5, 3, "nearest"),
        upsampled(g, 1, 7, "linear"),
    )
    g.output(pooled(g, g.Relu(g.Add(g.Add(a, fine), g.Add(c, b)))))
    assert kernel_names(g).count("resize") == 1
    assert kernel_names(g, fuse=False).count("resize") == 3
    actual = compile_and_run(g.model(), g.feeds, tmp_path)
    assert not mismatches(g.model(), actual, run_onnxruntime(g.model(), g.feeds), 1e-5)


@pytest.mark.parametrize("use", ["product", "activation", "second reader"])
def test_a_map_that_is_not_only_added_keeps_its_kernel(use):
    g = Graph()
    a, b = upsampled(g, 6, 10, "linear"), upsampled(g, 3, 5, "linear")
    if use == "second reader":
        g.output(pooled(g, a))
    total = g.Mul(a, b) if use == "product" else g.Add(a, g.Relu(b) if use == "activation" else b)
    g.output(pooled(g, total))
    assert kernel_names(g).count("resize") == 2
