import numpy as np
import pytest

from compiler import compile_model
from compiler.errors import CompileError
from sdk import load_model
from tests.compiler.recipes.models import choose
from tests.support.graphs import Graph


def answers(columns, last=0.0):
    random = np.random.default_rng(0)
    logits = random.normal(-3, 1, (1, 30, columns)).astype(np.float32)
    logits[..., -1] += last
    return {"a": random.random((1, 30, 4), np.float32), "b": logits}


@pytest.mark.parametrize(
    ("columns", "last", "labels", "no_object", "first_label"),
    [
        (92, 0, None, True, "background"),
        (91, 0, None, False, "background"),
        (80, 0, None, False, "person"),
        (4, 0, list("abc"), True, "a"),
        (4, 9, list("abcd"), False, "a"),
        (7, 9, None, True, None),
        (7, 0, None, False, None),
    ],
)
def test_the_no_object_class_is_found(columns, last, labels, no_object, first_label):
    choice = choose(answers(columns, last), labels=labels)
    activation = "softmax" if no_object else "sigmoid"
    expected = {"scores": "b", "boxes": "a", "activation": activation, "no_object": no_object}
    assert choice.recipe.options == expected
    assert (choice.labels and choice.labels[0]) == first_label
    assert ("Assumed that the last class" in choice.said) == (columns == 7)


@pytest.mark.parametrize(
    ("columns", "expected"), [(92, ("edges", 800, 1333, 58.395)), (80, ("whole", 640, None, 255))]
)
def test_open_sizes_follow_each_familys_habit(columns, expected):
    how = choose(answers(columns), shape=(1, 3, "H", "W")).recipe.preprocess
    assert (how.sizing, how.height, how.longest_edge, how.std[0]) == expected


def test_another_detectors_corners_and_scores_are_not_taken_for_detr():
    corners = np.sort(answers(2)["a"].reshape(1, 30, 2, 2), axis=2).reshape(1, 30, 4)
    assert choose({**answers(2), "a": corners}).recipe is None
    with pytest.raises(CompileError, match="boxes from 0 to 1"):
        choose({**answers(2), "a": corners * 96}, "detr")


@pytest.mark.parametrize("declared", [["N", "H", "W"], ["N", 64, 64]])
def test_a_pixel_mask_is_filled_with_ones(declared, tmp_path):
    g = Graph()
    x = g.input(1, 3, 64, 64, declared=["N", 3, "H", "W"])
    mask = g.feed(np.ones((1, 64, 64), np.int64), "pixel_mask", declared)
    one = g.ReduceMin(g.Cast(mask, to=1), [1, 2])
    zero = g.Mul(g.ReduceMean(g.ReduceMean(x, [3], keepdims=0), [1, 2]), 0.0)
    boxes = [[0.5, 0.25, 0.5, 0.1], [0.9, 0.9, 0.4, 0.1], [0.5, 0.5, 0.2, 0.2]]
    g.output(g.Add(zero, g.Mul(one, [[0.0, 3, 0], [9, 0, 0], [0, 1, 5]])))
    g.output(g.Add(zero, boxes))
    package = compile_model(g.model(), tmp_path / "m.sight", labels=["a", "b"], progress=None)
    with load_model(package) as model:
        result = model.predict([np.zeros((100, 200, 3), np.uint8)] * 2, input_size=50)[1]
    assert result.labels == ["a", "b"]
    np.testing.assert_allclose(result.scores, 1 / (1 + 2 * np.exp([-9, -3])), rtol=1e-5)
    np.testing.assert_allclose(result.boxes, [[140, 85, 200, 95], [50, 20, 150, 30]], atol=1e-3)
