"""Detectors that choose their own boxes."""

import itertools
import json

import numpy as np
import pytest

from compiler.errors import CompileError
from compiler.recipes.labels import _built_in
from sdk.manifest import TensorSpec
from tests.compiler.recipes.models import boxes, choose, logits, table

ROWS = np.float32([[10, 20, 50, 60, 0.9, 17], [5, 5, 30, 90, 0.4, 0], [0, 0, 0, 0, 0, 0]])
PADDED = np.pad(ROWS, [(0, 297), (0, 0)])[None]
INDEXED = np.insert(ROWS[:2, [0, 1, 2, 3, 5, 4]], 0, 0, axis=1)
PROTOTYPES = np.zeros((1, 32, 24, 24), np.float32)
SIZE_INPUT = TensorSpec("size", "float32", ("N", 2))


def widened(extra):
    return np.pad(PADDED, [(0, 0), (0, 0), (0, extra)], constant_values=-0.3)


@pytest.mark.parametrize(
    ("outputs", "declared", "expected"),
    [
        ({"out": PADDED}, {}, {"indexed": False, "box_units": "pixels"}),
        ({"out": 0 * PADDED}, {}, {"box_units": "auto"}),
        ({"out": np.where(PADDED.any(axis=2, keepdims=True), PADDED, -1)}, {}, {}),
        ({"out": ROWS[None]}, {"out": (1, "K", 6)}, {"indexed": False}),
        ({"out": ROWS[None, :0]}, {"out": (1, "K", 6)}, {"indexed": False}),
        ({"out": ROWS}, {"out": ("K", 6)}, {"indexed": False}),
        ({"out": INDEXED}, {"out": ("K", 7)}, {"indexed": True}),
        ({"out": INDEXED[:0]}, {"out": ("K", 7)}, {"indexed": True}),
        ({"out": widened(32), "maps": PROTOTYPES}, {}, {"prototypes": "maps"}),
        ({"out": 0 * widened(32), "maps": PROTOTYPES}, {}, {"prototypes": "maps"}),
    ],
)
@pytest.mark.parametrize("shape", [(1, 3, 96, 96), (1, 3, "H", "W")])
def test_tables_of_finished_detections_are_recognised(outputs, declared, expected, shape):
    choice = choose(outputs, declared=declared, shape=shape)
    assert choice.recipe.name == "yolo-end2end"
    assert expected.items() <= choice.recipe.options.items()
    assert choice.labels[17] == "horse"
    assert ("Assumed that the columns" in choice.said) == (not outputs["out"][..., :6].any())


def test_tables_that_only_look_finished_keep_their_own_recipe():
    one_class = table(boxes(per_cell=3), 2)
    one_class[..., 5] = 1
    assert choose({"out": one_class}).recipe.name == "yolov5"
    scores = {"out": logits(7)}
    recipe = choose(scores, shape=("N", 3, 96, 96), declared={"out": ("N", 7)}).recipe
    assert recipe.decoder == "classification"


def test_centres_rotated_boxes_and_keypoints_are_not_read_as_plain_boxes():
    centred = np.tile(np.float32([0.7, 0.6, 0.1, 0.2, 0.5, 3]), (1, 300, 1))
    assert "not corners" in choose({"out": centred}).said
    with pytest.raises(CompileError, match="rotated"):
        choose({"out": widened(1)}, "yolo-end2end")
    assert choose({"out": widened(51)}).recipe is None
    assert "Only boxes are decoded" in choose({"out": widened(51)}, "yolo-end2end").said


def test_labels_must_cover_the_class_ids_that_were_seen():
    names = [f"class {index}" for index in range(20)]
    assert choose({"out": PADDED}, labels=names).labels == tuple(names)
    assert choose({"out": PADDED}, metadata={"names": json.dumps(names)}).labels == tuple(names)
    with pytest.raises(CompileError, match="at least 18 classes"):
        choose({"out": PADDED}, labels=names[:5])
    assert choose({"out": PADDED * np.float32([1, 1, 1, 1, 1, 10])}).labels is None


@pytest.mark.parametrize("classes", [4, 80])
@pytest.mark.parametrize("indices", [(0, 3), (1, 0, 3), (5, 3), (1, 5, 3)])
def test_yolov3_is_recognised_with_either_layout_of_indices(indices, classes):
    outputs = {
        "a": np.zeros((1, classes, 50), np.float32),
        "b": np.zeros(indices, np.int32),
        "c": np.zeros((1, 50, 4), np.float32),
    }
    shape = ("N", 3, "H", "W")
    recipe = choose(outputs, shape=shape, further_inputs=[SIZE_INPUT]).recipe
    assert [recipe.options[key] for key in ("scores", "indices", "boxes")] == ["a", "b", "c"]
    how = recipe.preprocess
    assert (how.size_input, how.height, how.sizing, how.largest_batch) == ("size", 416, "whole", 1)


def test_only_yolov3_takes_a_second_input():
    assert choose({"out": PADDED}, further_inputs=[SIZE_INPUT]).recipe is None
    with pytest.raises(CompileError, match="2 inputs"):
        choose({"out": PADDED}, "yolo-end2end", further_inputs=[SIZE_INPUT])
    with pytest.raises(CompileError, match="second input"):
        choose({"out": PADDED}, "yolov3-nms")


def torchvision(count=2, masks=None, order=(0, 1, 2), **options):
    def answer(x):
        parts = [("b", ROWS[:count, :4]), ("l", np.int64(ROWS[:count, 5])), ("s", ROWS[:count, 4])]
        outputs = dict(parts[index] for index in order)
        if masks:
            sides = x.shape[-2:] if masks == "input" else (28, 28)
            outputs["m"] = np.zeros((count, 1, *sides), np.float32)
        return outputs

    declared = {"b": ("K", 4), "l": ("K",), "s": ("K",), "m": ("K", 1, "h", "w")}
    return choose(answer, declared=declared, **{"shape": (3, 96, 128), **options})


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("masks", [None, "input", "box"])
@pytest.mark.parametrize("count", [0, 2])
def test_torchvisions_outputs_are_told_apart_in_any_order(order, masks, count):
    options = torchvision(count, masks, order).recipe.options
    assert [options[key] for key in ("boxes", "class_ids", "scores")] == ["b", "l", "s"]
    assert options.get("mask_extent") == masks


@pytest.mark.parametrize("shape", [(3, "H", "W"), ("N", 3, "H", "W")])
def test_torchvision_takes_pictures_at_their_own_size(shape):
    choice = torchvision(masks="input", shape=shape)
    how = choice.recipe.preprocess
    assert (how.sizing, how.height, how.stride, how.largest_batch) == ("own", 1333, 1, 1)
    assert "shrink only to fit 1333x1333" in choice.said


def test_torchvisions_labels_are_cocos_ids(corpus):
    categories = json.loads((corpus / "photos" / "eval.json").read_text())["categories"]
    for labels in (None, _built_in("coco.txt")):
        names = torchvision(labels=labels).labels
        assert len(names) == 91
        assert [names[entry["id"]] for entry in categories] == [
            entry["name"] for entry in categories
        ]
