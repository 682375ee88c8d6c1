"""Indices and coordinates that a model computes can be anything."""

import numpy as np
import pytest

from compiler import UnsupportedOperatorError, compile_model
from sdk import InputError, load_model
from tests.compiler.operators.running import compile_and_run
from tests.support.graphs import Graph, mismatches, run_onnxruntime

WILD = np.array([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e19, -1e12, 5e9], np.float32)
ROWS = 3000  # Enough for the kernels behind the checks to use threads.


def _boxes(g, count):
    corners = np.sort(g.rng.uniform(0, 6, (count, 2, 2)), axis=1).astype(np.float32)
    return g.feed(corners.reshape(count, 4), "boxes")


def _roi_align(g, indices, name):
    image, boxes = g.input(5, 4, 6, 6), _boxes(g, ROWS)
    return g.RoiAlign(image, boxes, g.Reshape(indices, [ROWS]), name=name)


INDEXED = {
    "Gather": lambda g, at, name: g.Gather(g.input(5, 16), at, name=name),
    "GatherElements": lambda g, at, name: g.GatherElements(g.input(5, 1), at, name=name),
    "GatherND": lambda g, at, name: g.GatherND(g.input(5, 16), at, name=name),
    "ScatterElements": lambda g, at, name: g.ScatterElements(
        g.input(5, 1), at, g.input(ROWS, 1), name=name
    ),
    "ScatterND": lambda g, at, name: g.ScatterND(g.input(5, 2), at, g.input(ROWS, 2), name=name),
    "RoiAlign": _roi_align,
}


@pytest.mark.parametrize("op_type", INDEXED)
def test_an_index_out_of_range_is_an_error_and_the_model_stays_usable(tmp_path, op_type):
    g, name = Graph(), "pick %s%n {} é"
    g.output(INDEXED[op_type](g, g.input(ROWS, 1, dtype=np.int64, low=0, high=5, name="at"), name))
    package = tmp_path / "model.sight"
    compile_model(g.model(), package, recipe="raw", verify=False, progress=None)
    with load_model(package, threads=2) as model:
        for bad in (5, -1 if op_type == "RoiAlign" else -6, 2**63 - 1, -(2**63), 2**32):
            indices = g.feeds["at"].copy()
            indices[g.rng.integers(ROWS)] = bad
            with pytest.raises(InputError) as caught:
                model.run(g.feeds | {"at": indices})
            assert f"{op_type} node '{name}'" in str(caught.value)
            assert f"index {bad} is out of range for an axis of size 5" in str(caught.value)
        assert not mismatches(g.model(), model.run(g.feeds), run_onnxruntime(g.model(), g.feeds))


def test_a_constant_index_out_of_range_is_reported_like_any_other(tmp_path):
    g = Graph()
    g.output(g.Add(g.input(1), g.GatherND(np.float32([1, 2]), [[5]], name="pick")))
    with pytest.raises(InputError, match="'pick': index 5 is out of range for an axis of size 2"):
        compile_and_run(g.model(), g.feeds, tmp_path)


def test_top_k_of_nothing_is_empty(tmp_path):
    g = Graph()
    g.output(*g.TopK(g.input(3, 2), [0], outputs=2))
    results = compile_and_run(g.model(), g.feeds, tmp_path).values()
    assert [result.shape for result in results] == [(3, 0), (3, 0)]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda g: g.Trilu(g.input(3)), "Trilu with an input of fewer than 2"),
        (lambda g: g.Attention(*[g.input(1, 4, 8)] * 3), "Attention with .* a number of heads"),
    ],
)
def test_a_malformed_node_is_refused_with_the_reason(tmp_path, make, reason):
    g = Graph(24)
    with pytest.raises(UnsupportedOperatorError, match=reason):
        compile_and_run(g.output(make(g)).model(), g.feeds, tmp_path)


def test_wild_boxes_neither_hang_roi_align_nor_disturb_other_boxes(tmp_path):
    g = Graph()
    image, boxes = g.input(1, 8, 9, 9), _boxes(g, 300)
    for mode in ("avg", "max"):
        for ratio in (0, 2):
            settings = {"mode": mode, "sampling_ratio": ratio, "output_height": 3}
            g.output(g.RoiAlign(image, boxes, [0] * 300, **settings))
    expected = run_onnxruntime(g.model(), g.feeds)
    wild = g.feeds["boxes"][1:]
    wild[...] = np.where(g.rng.random(wild.shape) < 0.5, g.rng.choice(WILD, wild.shape), wild)
    for name, actual in compile_and_run(g.model(), g.feeds, tmp_path).items():
        np.testing.assert_allclose(actual[0], expected[name][0], atol=1e-5)
        assert (np.abs(actual) <= 2).all()


def test_grid_sample_reads_nan_and_infinity_as_onnx_runtime_does(tmp_path):
    g = Graph()
    image = g.input(1, 5, 4, 3)
    grid = g.feed(g.rng.choice(np.float32([*WILD[:3], 0.3, -0.8]), (1, 6, 6, 2)))
    for number, mode in enumerate(("nearest", "linear", "cubic")):
        for padding in ("zeros", "border", "reflection"):
            settings = {"mode": mode, "padding_mode": padding, "align_corners": number % 2}
            g.output(g.GridSample(image, grid, **settings))
    actual = compile_and_run(g.model(), g.feeds, tmp_path)
    assert not mismatches(g.model(), actual, run_onnxruntime(g.model(), g.feeds))


def test_grid_sample_pads_however_far_outside_a_point_is(tmp_path):
    g = Graph()
    image, far = g.input(1, 1, 1, 3), WILD[5:]
    grid = g.feed(np.stack([far, 0 * far], axis=1)[None, None])
    paddings = ("zeros", "border", "reflection")
    g.output(*(g.GridSample(image, grid, padding_mode=padding) for padding in paddings))
    zeros, border, reflection = compile_and_run(g.model(), g.feeds, tmp_path).values()
    pixels = g.feeds[image].ravel()
    assert not zeros.any()
    assert border.ravel().tolist() == np.where(far > 0, pixels[-1], pixels[0]).tolist()
    assert np.isin(reflection, pixels).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_top_k_counts_nan_as_largest_and_both_zeros_as_equal(tmp_path, dtype):
    g = Graph()
    numbers = g.rng.choice(np.array([*WILD, -np.nan, 0.0, -0.0, 1e-42], dtype), 90)
    x = g.feed(numbers)
    g.output(*(g.TopK(x, [70], largest=largest, outputs=2)[1] for largest in (0, 1)))
    smallest, largest = compile_and_run(g.model(), g.feeds, tmp_path).values()
    assert smallest.tolist() == np.argsort(numbers, kind="stable")[:70].tolist()
    assert largest.tolist() == np.lexsort((-numbers, ~np.isnan(numbers)))[:70].tolist()
