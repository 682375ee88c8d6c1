"""Convolutions whose windows lie mostly in the padding, against ONNX Runtime."""

import numpy as np
import pytest

from compiler.frontends import load_source
from compiler.lowering.graph import lower_graph
from compiler.lowering.operators import padded_windows
from compiler.passes import simplify
from compiler.targets import TARGETS
from tests.compiler.operators.draws import between, pick
from tests.compiler.operators.running import compile_and_run
from tests.support.graphs import Graph, mismatches, run_onnxruntime


def kernel_names(g):
    model = load_source(g.model()).model
    simplify(model)
    return [kernel.name for kernel in lower_graph(model.graph, TARGETS["x86-64-v3"]).steps]


def check(g, folder):
    model = g.model()
    actual = compile_and_run(model, g.feeds, folder)
    assert not mismatches(model, actual, run_onnxruntime(model, g.feeds), 1e-5)


def atrous(g, size, dilation, channels, weights):
    x = g.input(1, channels, size, size)
    return g.output(g.Conv(x, weights, dilations=[dilation] * 2, pads=[dilation] * 4))


@pytest.mark.parametrize(("dilation", "products"), [(1, 1), (18, 9), (24, 1)])
def test_a_layer_is_split_only_if_much_of_its_window_is_padding(dilation, products):
    g = Graph()
    names = kernel_names(atrous(g, 24, dilation, 256, g.weights(128, 256, 3, 3)))
    assert sum(name != "elementwise" for name in names) == products


def test_positions_that_only_meet_padding_take_no_memory():
    g = Graph()
    model = load_source(atrous(g, 8, 8, 16, g.weights(16, 16, 3, 3)).model()).model
    simplify(model)
    packed = lower_graph(model.graph, TARGETS["x86-64-v3"]).loading[-1].writes
    assert [storage.size for storage in packed] == [16 * 16 * 4]


def test_an_infinite_weight_still_turns_padding_into_nan(tmp_path):
    g = Graph()
    weights = g.rng.standard_normal((2, 3, 3, 3), np.float32)
    weights[0, 0, 0, 0] = np.inf
    (result,) = compile_and_run(atrous(g, 4, 4, 3, weights).model(), g.feeds, tmp_path).values()
    assert np.isnan(result[:, 0]).all()
    assert np.isfinite(result[:, 1]).all()


def random_layer(g):
    groups, channels = pick(g, (1, 16), (1, 19), (2, 5), (9, 1))
    size, window, dilations, strides = (
        [between(g, 1, most) for _ in range(2)] for most in (7, 3, 7, 2)
    )
    spans = [(count - 1) * dilation + 1 for count, dilation in zip(window, dilations, strict=True)]
    before = [between(g, 0, span + 1) for span in spans]
    after = [
        max(span - pad - length, 0) + between(g, 0, 4)
        for span, pad, length in zip(spans, before, size, strict=True)
    ]
    shape = [2, groups * channels, *size]
    x = g.input(*shape, declared=[pick(g, 2, "batch"), *shape[1:]])
    filters = groups * (1 if channels == 1 else between(g, 1, 20))
    weights = g.weights(filters, channels, *window), g.weights(filters)
    y = g.Conv(x, *weights, group=groups, dilations=dilations, strides=strides, pads=before + after)
    g.output(pick(g, g.Relu, g.Sigmoid)(y))


@pytest.mark.parametrize("splits", [False, True])
@pytest.mark.parametrize(
    "seed",
    [pytest.param(0, marks=pytest.mark.slow)]
    + [pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 6)],
)
def test_ragged_windows_strides_and_groups(monkeypatch, tmp_path, seed, splits):
    if splits:
        for name in ("_TERM_CHANNELS", "_MIN_SAVED", "_MIN_SAVED_SHARE"):
            monkeypatch.setattr(padded_windows, name, 0)
    g = Graph(seed=seed)
    for _ in range(5):
        random_layer(g)
    check(g, tmp_path)


@pytest.mark.full
def test_an_atrous_layer_of_full_size(tmp_path):
    g = Graph()
    check(atrous(g, 33, 24, 320, g.weights(256, 320, 3, 3)), tmp_path)
