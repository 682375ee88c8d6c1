import numpy as np
import pytest

from compiler import compile_model
from compiler.errors import CompileError
from sdk import load_model
from tests.compiler.recipes.models import choose
from tests.support.graphs import Graph

NAME = "semantic-segmentation"


def scores(*shape):
    return {"out": np.random.default_rng(0).normal(size=shape).astype(np.float32)}


@pytest.mark.parametrize(
    ("shape", "labels", "layout", "classes"),
    [
        ((1, 5, 96, 96), None, "NCHW", None),
        ((1, 96, 96, 2), None, "NHWC", None),
        ((1, 21, 13, 13), None, "NCHW", 21),
        ((1, 24, 24, 3), list("abc"), "NHWC", 3),
    ],
)
def test_scores_are_recognised(shape, labels, layout, classes):
    choice = choose(scores(*shape), labels=labels)
    assert choice.recipe.name == NAME
    assert choice.recipe.options == {"output": "out", "layout": layout, "holds": "scores"}
    assert (choice.labels and len(choice.labels)) == classes


def test_a_class_map_of_deeplabs_form_gets_pascal_vocs_names():
    choice = choose({"ids": np.zeros((1, 65, 65), np.int64)}, shape=(1, 65, 65, 3), dtype="uint8")
    assert (choice.recipe.options["holds"], choice.labels[15]) == ("ids", "person")
    assert "Assumed that the classes are Pascal VOC's" in choice.said


@pytest.mark.parametrize("shape", [(1, 3, 96, 96), (1, 64, 24, 24), (1, 12, 12, 40)])
def test_pictures_and_features_are_classes_only_if_the_user_says_so(shape):
    choice = choose(scores(*shape))
    assert choice.recipe is None and f"--recipe {NAME}" in choice.said
    assert choose(scores(*shape), NAME).recipe.name == NAME


def test_a_depth_map_is_refused():
    with pytest.raises(CompileError, match="does not hold class ids"):
        choose(scores(1, 1, 96, 96), NAME)


@pytest.mark.parametrize("form", ["NCHW", "NHWC", "ids"])
def test_a_model_that_names_colours_finds_them_in_the_original_picture(form, tmp_path):
    g = Graph()
    x = g.input(1, 3, 64, 64, declared=["N", 3, 64, 64])
    y = g.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2])
    y = g.Transpose(y, perm=[0, 2, 3, 1]) if form == "NHWC" else y
    g.output(g.ArgMax(y, axis=1) if form == "ids" else y)
    names = ["red", "green", "blue"]
    package = compile_model(g.model(), tmp_path / "m.sight", labels=names, progress=None)
    truth = np.full((96, 320), 2)
    truth[:48, :80] = 0
    picture = np.uint8(np.eye(3)[truth] * 255)
    with load_model(package) as model:
        result, flipped = model.predict([picture, picture[::-1]])
    assert result.labels == ["blue", "red"] and result.boxes is None
    np.testing.assert_allclose(result.scores, [7 / 8, 1 / 8], atol=0.002)
    assert (result.class_map != truth).mean() < 0.002
    assert (flipped.class_map != truth[::-1]).mean() < 0.002
    np.testing.assert_array_equal(result.masks, [result.class_map == 2, result.class_map == 0])
    drawn = np.asarray(result.draw(np.zeros_like(picture)))
    assert len({tuple(drawn[40, 70]), tuple(drawn[80, 300]), (0, 0, 0)}) == 3


def test_a_stated_class_count_keeps_pascal_vocs_names_from_other_models():
    ids = {"ids": np.zeros((1, 96, 96), np.int32)}
    assert choose(ids, metadata={"class_count": "19"}).labels is None
    with pytest.raises(CompileError, match="has 19 classes"):
        choose(ids, metadata={"class_count": "19"}, labels=["road", "sky"])
