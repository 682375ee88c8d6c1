import json
import pickle

import numpy as np
import pytest
from PIL import Image

from sdk import InputError, Result

BLACK = np.zeros((200, 300, 3), np.uint8)


def result(labels, boxes=None, **extra):
    scores = np.linspace(0.9, 0.5, len(labels), dtype=np.float32)
    boxes = None if boxes is None else np.float32(boxes).reshape(-1, 4)
    return Result(np.arange(len(labels)), labels, scores, boxes, (300, 200), **extra)


def test_detections_print_as_a_table_with_labels_escaped():
    assert repr(result(["cat", "d\x1bg"], [[1, 2, 30, 40], [5, 6, 70.4, 80.6]])) == (
        "2 objects in a 300 x 200 image\n"
        "  0.900  cat     [1, 2, 30, 40]\n"
        "  0.500  d\\x1bg  [5, 6, 70, 81]"
    )


def test_empty_and_long_results_print_briefly():
    assert repr(result([], [])) == "0 objects in a 300 x 200 image"
    assert repr(result(["a"] * 25)).endswith("\n  and 5 more")


def test_a_result_survives_json_and_pickle():
    found = pickle.loads(pickle.dumps(result(["cat"], [1, 2, 3, 4])))
    assert (len(found), found.masks) == (1, None)
    assert json.loads(json.dumps(found.to_dict())) == {
        "image_size": [300, 200],
        "class_ids": [0],
        "labels": ["cat"],
        "scores": [pytest.approx(0.9)],
        "boxes": [[1, 2, 3, 4]],
    }


def test_boxes_are_drawn_in_place_on_a_copy():
    original = Image.fromarray(BLACK)
    painted = np.asarray(result(["猫\n"], [50, 60, 250, 160]).draw(original)).any(axis=2)
    assert painted[60:160, [50, 250]].all()
    assert painted[160, 50:250].all()
    assert not painted[70:150, 60:240].any()
    assert original.getbbox() is None


def test_classes_are_written_in_the_corner():
    left, top, right, bottom = result(["cat", "dog"]).draw(BLACK).getbbox()
    assert (left, top) == (0, 0)
    assert right < 150
    assert bottom < 60


def test_masks_are_built_once_on_first_use_and_drawn():
    built = []

    def build():
        built.append(np.zeros((1, 200, 300), bool))
        built[0][0, 100:110, 100:110] = True
        return built[0]

    found = result(["cat"], [50, 60, 250, 160], build_masks=build)
    assert not built
    assert np.asarray(found.draw(BLACK))[70:150, 60:240].any(axis=2).sum() == 100
    assert len(built) == 1


def test_drawing_on_another_picture_is_refused():
    with pytest.raises(InputError, match="300 x 200 pixels, not 300 x 100"):
        result([]).draw(BLACK[:100])
