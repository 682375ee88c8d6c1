"""An answer that is NaN, empty or only padding proves nothing, to the compiler or to `check`."""

import numpy as np
import pytest
from PIL import Image

from compiler import VerificationError
from compiler.verification.predictions import Predictions
from compiler.verification.selections import is_blank
from compiler.verification.verdict import _Verification
from sdk.base.compare import quantiles, relative_error
from sdk.package.reading import Package
from sdk.package.recipe import Preprocess, Recipe
from sdk.runtime.weights import WeightLoader
from tests.compiler.verification import networks
from tests.support.graphs import Graph


def negative_variance(g):
    x = g.input(1, 2, 4, 4)
    ones = np.ones(2, np.float32)
    return g.BatchNormalization(x, ones, ones, ones, np.float32([1, -1]), name="culprit")


def nan_weight(g):
    weights = np.ones((6, 3), np.float32)
    weights[2, 1] = np.nan
    return g.Softmax(g.MatMul(g.Relu(g.input(1, 6)), weights, name="culprit"))


def always_nan(g):
    return g.Exp(g.Sqrt(g.Sub(-1.0, g.Abs(g.input(20))), name="culprit"))


@pytest.mark.parametrize(
    ("network", "complaint"),
    [
        (negative_variance, "BatchNormalization node 'culprit'.*negative variance"),
        (nan_weight, "MatMul node 'culprit'.*weights of the node 'culprit'"),
        (always_nan, "Sqrt node 'culprit'.*--inputs"),
    ],
)
def test_a_model_that_gives_nan_is_refused_where_that_begins(network, complaint, build):
    g = Graph()
    with pytest.raises(VerificationError, match=complaint) as raised:
        build(g.output(network(g)), recipe="raw")
    assert "report" not in str(raised.value)


def test_a_model_that_gives_nan_only_on_small_numbers_stores_a_finite_answer(build, tmp_path):
    g = Graph()
    x = g.input(1, 20)
    mask = np.where(np.arange(20) < 5, -np.inf, 0).astype(np.float32)
    build(g.output(g.Log(g.Sub(x, 16.0), name="y"), g.Add(x, mask)))
    with Package(tmp_path / "m.sight") as package:
        assert np.isfinite(package.read_reference().outputs["y"]).all()


def test_nan_as_padding_compiles(build):
    g = Graph()
    x = g.input(1, 20)
    assert "on 2 inputs" in build(g.output(g.Concat(x, np.float32([[np.nan]]), axis=1)))


def thresholded():
    """A static graph that pads all of its scores away."""
    g = Graph()
    scores = g.Softmax(g.MatMul(g.input(4, 20), g.weights(20, 30)), name="scores")
    return g.output(g.Where(g.Greater(scores, 1.0), scores, 0.0))


IN_INT8 = {"precision": "int8", "inputs": {"image": np.ones((1, 3, 32, 32), np.float32)}}


@pytest.mark.parametrize(
    ("network", "options"),
    [
        (thresholded, {}),
        pytest.param(lambda: networks.with_nms(1), {}, marks=pytest.mark.slow),
        pytest.param(lambda: networks.with_nms(1), IN_INT8, marks=pytest.mark.full),
    ],
)
def test_check_fails_a_blind_build_of_a_model_that_detects_nothing(
    network, options, build, tmp_path, command, monkeypatch
):
    assert "scores before the selection" in build(network(), recipe="raw", **options)
    done = command("check", tmp_path / "m.sight")
    assert done.status == 0
    assert "before the selection" in done.out
    monkeypatch.setattr(WeightLoader, "fill", lambda loader, threads: None)
    done = command("check", tmp_path / "m.sight")
    assert done.status == 1
    assert "disagrees" in done.err


def orange_detector(threshold):
    """Its score is twice the mean of red less blue: 0.84 on the coffee, under 0.5 elsewhere."""
    g = Graph()
    colour = g.Flatten(g.GlobalAveragePool(g.input(1, 3, 32, 32)))
    scores = g.Reshape(g.MatMul(colour, np.float32([[2, 1], [0, 0], [-2, -1]])), [2])
    found = g.Greater(scores, threshold)
    boxes = g.Compress(np.float32([[1, 2, 9, 9], [0, 0, 5, 5]]), found, axis=0, name="boxes")
    return g.output(boxes, g.Compress(np.int64([1, 2]), found), g.Compress(scores, found))


def stored_boxes(tmp_path):
    with Package(tmp_path / "m.sight") as package:
        return package.read_reference().outputs["boxes"].tolist()


def test_the_stored_photo_is_one_in_which_the_model_detects(build, tmp_path):
    build(orange_detector(0.7), recipe="torchvision-detection")
    assert stored_boxes(tmp_path) == [[1, 2, 9, 9]]


@pytest.mark.slow
def test_the_users_image_is_not_stored_even_if_it_alone_shows_something(build, tmp_path):
    (folder := tmp_path / "images").mkdir()
    Image.new("RGB", (32, 32), (125, 0, 0)).save(folder / "red.png")
    report = build(orange_detector(0.95), recipe="torchvision-detection", images=folder)
    assert "scores before the selection" in report
    assert stored_boxes(tmp_path) == []


@pytest.mark.parametrize(
    ("array", "blank"),
    [
        (np.zeros((0, 4)), True),
        (np.full((3, 4), -1), True),
        (np.tile([0, 0, 0, 0, 0, -1.0], (1, 9, 1)), True),
        (np.float32([np.nan, np.inf]), True),
        (np.zeros(1), True),
        (np.float32([0.3]), False),
        (np.float32([[1, 2, 9, 9]]), False),
        (np.float32([-np.inf, 1e-9, 2e-9]), False),
    ],
)
def test_blank_answers(array, blank):
    assert is_blank(array) == blank


def test_quantiles_never_differ_more_than_their_tensors():
    random = np.random.default_rng(0)
    for size in random.integers(1, 5000, 50):
        one = random.normal(random.normal(), 1, size)
        other = one + random.normal(0, 1e-3, size)
        assert relative_error(quantiles(other), quantiles(one)) <= relative_error(other, one)


def head(*rows):
    """A YOLOv8 head with two classes, from rows of cx, cy, w, h and the scores."""
    return {"y": np.float32(rows).T[None]}


def test_predictions_differ_by_faults_but_not_by_ties():
    how = Preprocess("x", 640, 640, "NCHW", "RGB", "letterbox", "linear", (0,) * 3, (255,) * 3)
    predictions = Predictions(Recipe("yolov8", how, "yolov8"), how, 1)
    low, high = 0.249999, 0.250001
    expected = head([600, 50, 40, 40, low, 0], [602, 50, 40, 40, high, 0], [9, 9, 9, 9, 0, 0.05])
    tipped = head([600, 50, 40, 40, high, 0], [602, 50, 40, 40, low, 0], [9, 9, 9, 9, 0, 0.05])
    blind = head([600, 50, 40, 40, low, 0], [602, 50, 40, 40, high, 0], [9, 9, 9, 9, 0, 0])
    assert predictions.fault(tipped, expected, 1e-4) is None
    assert relative_error(blind["y"], expected["y"]) < 1e-4
    assert "misses class 1" in predictions.fault(blind, expected, 1e-4)
    assert "finds class 1" in predictions.fault(expected, blind, 1e-4)


@pytest.mark.slow
def test_wrong_scores_beside_large_coordinates_are_caught_by_predict(build, spoil):
    g = Graph()
    cells = g.Conv(g.input(1, 3, 64, 64), g.weights(2, 3, 1, 1), strides=[8, 8])
    scores = g.Sigmoid(g.Reshape(cells, [1, 2, 64]))
    boxes = np.float32([[np.arange(64) * 10 + 5, *[np.full(64, 8)] * 3]])
    g.output(g.Concat(boxes, scores, axis=1))
    spoil("Sigmoid", lambda y, x: y * 1.05)
    build(g, recipe="raw")
    with pytest.raises(VerificationError, match=r"`predict` finds class.*Please report this"):
        build(g, recipe="yolov8")


def test_a_nan_inside_the_source_does_not_excuse_ours_on_the_users_tensors(build, monkeypatch):
    g = Graph()
    x = g.input(1, 20)
    g.output(g.Where(g.Greater(x, 0.0), g.Sqrt(x), x))
    run = _Verification._run

    def spoiled(self, sample):
        answer = run(self, sample)
        return {k: v * np.nan for k, v in answer.items()} if sample.origin == "tensors" else answer

    monkeypatch.setattr(_Verification, "_run", spoiled)
    with pytest.raises(VerificationError, match="on the given inputs"):
        build(g, inputs=g.feeds)
