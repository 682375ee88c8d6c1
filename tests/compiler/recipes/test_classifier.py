import json

import numpy as np
import pytest

from compiler.errors import CompileError
from tests.compiler.recipes.models import choose, logits, softmax

PHOTO = (1, 3, 224, 224)
TIMM = {"mean": [0.5, 0.4, 0.2], "std": [0.2] * 3, "crop_pct": 0.95, "interpolation": "bicubic"}


def test_a_bare_classifier_states_its_assumptions_and_the_flags_that_settle_them():
    choice = choose({"out": logits(1000)}, shape=PHOTO)
    preprocess = choice.recipe.preprocess
    assert choice.recipe.options == {"output": "out", "activation": "softmax"}
    np.testing.assert_allclose(np.array(preprocess.mean) / 255, [0.485, 0.456, 0.406])
    np.testing.assert_allclose(np.array(preprocess.std) / 255, [0.229, 0.224, 0.225])
    assert (preprocess.resize, preprocess.crop_fraction) == ("center-crop", 224 / 256)
    assert (choice.labels[0], choice.labels[281]) == ("tench", "tabby")
    for phrase in ("Assumed this normalisation", "imagenet-caffe", "ImageNet's; --labels"):
        assert phrase in choice.said


@pytest.mark.parametrize(
    ("name", "channels", "black", "white"),
    [
        ("imagenet-minus-1-to-1", "RGB", [-1] * 3, [1] * 3),
        ("imagenet-0-to-1", "RGB", [0] * 3, [1] * 3),
        ("imagenet-0-to-255", "RGB", [0] * 3, [255] * 3),
        ("imagenet-caffe", "BGR", [-103.939, -116.779, -123.68], [151.061, 138.221, 131.32]),
    ],
)
def test_a_named_variant_settles_the_normalisation(name, channels, black, white):
    choice = choose({"out": logits(7)}, name)
    preprocess = choice.recipe.preprocess
    pixels = np.array([[0], [255]])
    np.testing.assert_allclose((pixels - preprocess.mean) / preprocess.std, [black, white])
    assert preprocess.channels == channels
    assert "Assumed" not in choice.said


@pytest.mark.parametrize(
    ("head", "activation"),
    [
        (softmax, "none"),
        (lambda x: 0.5 + 0.5 * np.tanh(x), "none"),
        (lambda x: x - 3, "softmax"),
        # For a quiet picture these logits lie between 0 and 1, and even add up to 1.
        (lambda x: 0.5 + x / 100, "softmax"),
    ],
)
def test_softmax_is_applied_only_where_the_model_has_no_activation(head, activation):
    choice = choose(lambda x: {"out": head(x.mean() * np.array([[2, -2]], np.float32))})
    assert choice.recipe.options["activation"] == activation


def test_a_channels_last_model_with_a_background_class_is_read_as_tf_slim():
    scores = logits(1001)
    choice = choose({"logits": scores, "probs": softmax(scores)}, shape=(1, 299, 240, 3))
    preprocess = choice.recipe.preprocess
    assert (preprocess.layout, preprocess.height, preprocess.width) == ("NHWC", 299, 240)
    assert choice.recipe.name == "imagenet-minus-1-to-1"
    assert choice.recipe.options == {"output": "probs", "activation": "none"}
    assert choice.labels[:2] == ("background", "tench")


def test_a_grey_thumbnail_model_sees_the_whole_picture():
    choice = choose({"out": logits(10, 1, 1)}, shape=(1, 1, 28, 28))
    preprocess = choice.recipe.preprocess
    assert (preprocess.channels, preprocess.std, preprocess.crop_fraction) == ("L", (255,), 1)
    assert choice.labels is None
    assert "--recipe raw" in choice.said


@pytest.mark.parametrize(("dtype", "mean"), [("uint8", 0), ("int8", 128)])
def test_an_8_bit_input_takes_the_pixels_themselves(dtype, mean):
    preprocess = choose({"out": logits(5)}, "imagenet", dtype=dtype).recipe.preprocess
    assert (preprocess.mean, preprocess.std) == ((mean,) * 3, (1,) * 3)


def test_an_ultralytics_classifier_needs_no_assumption():
    metadata = {"task": "classify", "names": "{0: 'ripe', 1: \"isn't\"}"}
    choice = choose({"output0": softmax(logits(2))}, shape=PHOTO, metadata=metadata)
    preprocess = choice.recipe.preprocess
    assert (preprocess.mean, preprocess.std) == ((0,) * 3, (255,) * 3)
    assert preprocess.crop_fraction == 1
    assert choice.labels == ("ripe", "isn't")
    assert "Assumed" not in choice.said


def test_timm_metadata_sets_the_preprocessing_unless_a_flag_overrides_it():
    metadata = {"pretrained_cfg": json.dumps(TIMM)}
    declared = choose({"out": logits(1000)}, metadata=metadata).recipe.preprocess
    assert (declared.mean, declared.std) == ((127.5, 102, 51), (51, 51, 51))
    assert (declared.interpolation, declared.crop_fraction) == ("antialiased-bicubic", 0.95)

    flagged = choose({"out": logits(1000)}, "imagenet-0-to-1", metadata=metadata)
    assert flagged.recipe.preprocess.std == (255,) * 3
    assert flagged.recipe.preprocess.crop_fraction == 0.95
    assert "overrides" in flagged.said


@pytest.mark.parametrize(
    "change",
    [{"std": [0, 1, 1]}, {"mean": []}, {"mean": None}, {"crop_pct": 7}, {"crop_mode": "border"}],
)
def test_unusable_timm_metadata_is_reported_and_left_out(change):
    choice = choose({"out": logits(9)}, metadata={"pretrained_cfg": json.dumps(TIMM | change)})
    assert "Ignored the model's metadata entry 'pretrained_cfg'" in choice.said
    assert "Assumed this normalisation" in choice.said


def test_the_label_count_picks_the_scores_from_several_outputs():
    outputs = {"features": logits(512), "scores": logits(3)}
    assert choose(outputs, labels=["a", "b", "c"]).recipe.options["output"] == "scores"
    with pytest.raises(CompileError, match="--output NAME picks one"):
        choose(outputs, "imagenet")


def test_an_embedding_is_not_taken_for_class_scores():
    choice = choose({"out": logits(128) / np.linalg.norm(logits(128))})
    assert choice.recipe is None
    assert "embedding" in choice.said
