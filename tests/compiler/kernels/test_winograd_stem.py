"""Winograd convolution of images, against ONNX Runtime."""

import numpy as np
import pytest

from compiler.lowering.operators import winograd as lowering
from tests.compiler.operators.running import compile_and_run, require_target
from tests.support.graphs import Graph, mismatches, run_onnxruntime


@pytest.fixture
def plans(monkeypatch):
    """The plans of the stem kernels that were built."""
    seen, build = [], lowering.winograd_stem

    def record(target, plan, *operands):
        seen.append(plan)
        return build(target, plan, *operands)

    monkeypatch.setattr(lowering, "winograd_stem", record)
    return seen


def check(g, folder, target="cpu", tolerance=1e-5):
    model = g.model()
    actual = compile_and_run(model, g.feeds, folder, target)
    assert not mismatches(model, actual, run_onnxruntime(model, g.feeds), tolerance)


def random_stem(g, channels_last, dynamic=False, size=None):
    rng = g.rng
    rows, stride = [(7, 2), (6, 2), (5, 1), (7, 1), (9, 2), (11, 3)][rng.integers(6)]
    channels, filters, columns = map(int, rng.integers([3, 17, 5], [5, 70, 8]))
    size = size or rng.integers(40, 70, 2).tolist()
    shape = [2, *size, channels] if channels_last else [2, channels, *size]
    declared = [*shape]
    if dynamic:
        at = 1 if channels_last else 2
        declared[at : at + 2] = f"height{len(g.feeds)}", f"width{len(g.feeds)}"
    x = g.input(*shape, declared=declared, low=0, high=255)
    x = g.Transpose(x, perm=[0, 3, 1, 2]) if channels_last else x
    weights = g.weights(filters, channels, rows, columns), g.weights(filters)
    pads = rng.integers(rows // 2, rows, 4).tolist()
    y = g.Conv(x, *weights, strides=[stride, int(rng.integers(1, 3))], pads=pads)
    g.output(g.Relu(y))


@pytest.mark.parametrize(
    ("seed", "target"),
    [pytest.param(0, "cpu", marks=pytest.mark.slow)]
    + [pytest.param(seed, "cpu", marks=pytest.mark.full) for seed in range(1, 4)]
    + [pytest.param(4, "x86-64-v2", marks=pytest.mark.full)],
)
def test_ragged_wide_and_dynamic_images_in_either_layout(
    plans, monkeypatch, tmp_path, seed, target
):
    if target != "cpu":
        require_target(target)
    # Four channels fill a vector of SSE4, and would get the two-dimensional algorithm there.
    monkeypatch.setattr(lowering, "winograd_plans", lambda *operands: [])
    g, channels_last = Graph(seed=seed), bool(seed % 2)
    random_stem(g, channels_last, size=(30, 1801))
    random_stem(g, not channels_last, dynamic=True)
    random_stem(g, channels_last, dynamic=True, size=(1, 3))
    check(g, tmp_path, target)
    assert len(plans) == 3


def test_whole_number_weights_keep_the_exact_direct_sums(plans, tmp_path):
    g = Graph()
    x = g.feed(g.rng.integers(0, 256, (1, 3, 23, 23)).astype(np.float32))
    weights = g.rng.integers(-9, 10, (16, 3, 7, 7)).astype(np.float32)
    g.output(g.Conv(x, weights, strides=[2, 2]))
    check(g, tmp_path, tolerance=0)
    assert not plans


def test_a_blur_keeps_its_exact_zeros(tmp_path):
    g, mask = Graph(), np.zeros((1, 3, 64, 64), np.float32)
    mask[..., 13:30, 20:41] = 1
    blurred = g.Conv(g.feed(mask), np.full((1, 3, 7, 7), 1 / 147, np.float32))
    check(g.output(g.Greater(blurred, 0.0), g.Sqrt(blurred)), tmp_path)


@pytest.mark.full
def test_a_very_large_window_stays_direct(plans, tmp_path):
    g = Graph()
    check(g.output(g.Conv(g.input(1, 1, 40, 600), g.weights(32, 1, 5, 513))), tmp_path)
    assert not plans


@pytest.mark.full
def test_other_layers_of_few_channels_or_filters_take_it_too(plans, tmp_path):
    g = Graph()
    for channels, filters, side in [(32, 3, 5), (10, 1, 7), (2, 56, 7)]:
        x = g.Transpose(g.input(1, 41, 37, channels), perm=[0, 3, 1, 2])
        weights = g.weights(filters, channels, side, side)
        g.output(g.Conv(x, weights, pads=[2] * 4, dilations=[1, 2]))
    check(g, tmp_path)
    assert len(plans) == 3


def test_resnets_stem_takes_it(plans, tmp_path):
    g = Graph()
    y = g.Conv(g.input(1, 3, 45, 45), g.weights(64, 3, 7, 7), strides=[2, 2], pads=[3] * 4)
    check(g.output(g.ReduceMax(y, [1])), tmp_path)
    assert len(plans) == 1
