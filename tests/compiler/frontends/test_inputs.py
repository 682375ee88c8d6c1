import re
import shlex

import numpy as np
import pytest

from compiler.errors import CompileError
from compiler.frontends import load_source
from tests.support.graphs import Graph


def pin(declared, shapes=None, name="x", **metadata):
    """The input's shape after loading, and what was said."""
    g, said = Graph(), []
    model = g.output(g.Relu(g.input(1, name=name, declared=declared))).model(**metadata)
    if declared is None:
        model.graph.input[0].type.tensor_type.ClearField("shape")
    return list(load_source(model, shapes, None, said.append).model.graph.inputs[0].shape), said


def test_a_static_input_needs_no_word():
    assert pin([2, 3, 8, 8], imgsz="[64, 64]") == ([2, 3, 8, 8], [])


@pytest.mark.parametrize("batch", ["N", None, -1, 0])
def test_an_open_batch_is_one_and_is_said(batch):
    shape, (said,) = pin([batch, 3, 8, 8])
    assert shape == [1, 3, 8, 8]
    assert "batch size of 'x'" in said


@pytest.mark.parametrize(
    ("declared", "imgsz", "expected"),
    [
        (["batch", 3, "height", "width"], "[480, 640]", [1, 3, 480, 640]),
        ([1, "height", "width", 3], "320", [1, 320, 320, 3]),
        (["height", "width", 3], "(32, 64)", [32, 64, 3]),
    ],
)
def test_an_open_picture_size_comes_from_the_metadata(declared, imgsz, expected):
    shape, said = pin(declared, imgsz=imgsz)
    assert shape == expected
    assert "imgsz" in said[-1]


@pytest.mark.parametrize(
    ("declared", "example"),
    [
        (["N", 3, "H", "W"], "1,3,224,224"),
        ([-1, -1, -1, 3], "1,224,224,3"),
        ([None, None, None, None], "1,3,224,224"),
        (["H", "W", 3], "224,224,3"),
        ([3, "H", "W"], "3,224,224"),
        (["count"], "1"),
        (None, "1,3,224,224"),
    ],
)
def test_the_error_for_open_sizes_shows_a_flag_that_works(declared, example):
    with pytest.raises(CompileError, match="Only static shapes") as caught:
        pin(declared, name="my input", imgsz="large")
    assert shlex.split(str(caught.value).split("for example:")[1]) == [
        "--shape",
        f"my input={example}",
    ]
    sizes = example.split(",")
    assert pin(declared, {"my input": sizes}, "my input") == (list(map(int, sizes)), [])


@pytest.mark.parametrize(("name", "given"), [("x:0", "x"), ("x", "x:0"), ("x:0", "x:0")])
def test_names_match_with_or_without_tensorflows_suffix(name, given):
    assert pin(["N", 3], {given: np.array([4, 3])}, name)[0] == [4, 3]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"y": [1, 3, 8]}, "names 'y', but the model's inputs are 'x'"),
        ({"x": [1, 3]}, "has 3 dimensions, [N, 3, ?], but --shape gives 2"),
        ({"x": [1, 4, 8]}, "dimension 1 is fixed at 3, but --shape gives 4"),
        ({"x": [1, 3, 0]}, "positive whole numbers"),
        ({"x": [1, 3, 2.5]}, "positive whole numbers"),
        ({"x": ["N", 3, 8]}, "only static shapes"),
        ({"x": "138"}, "must be a list"),
        ({"x": [10**6, 3, 10**6]}, "more than 2,147,483,647 elements"),
    ],
)
def test_a_shape_that_does_not_fit_is_explained(shapes, message):
    with pytest.raises(CompileError, match=re.escape(message)):
        pin(["N", 3, None], shapes)


def test_a_size_given_for_one_input_holds_for_others_that_share_its_name():
    g = Graph()
    g.output(g.Add(g.input(1, declared=["N", 3]), g.input(1, declared=["N", 1])))
    inputs = load_source(g.model(), {"x0": [5, 3]}).model.graph.inputs
    assert [value.shape for value in inputs] == [[5, 3], [5, 1]]


def test_control_characters_in_names_are_escaped():
    with pytest.raises(CompileError) as caught:
        pin(["a\x1b[2J"], name="x\n\x1b[0m")
    assert str(caught.value).isprintable()
