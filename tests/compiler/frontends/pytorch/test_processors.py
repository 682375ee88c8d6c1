"""Pictures become the tensors that transformers' own image processors make of them."""

import json

import numpy as np
import pytest
from PIL import Image

from compiler.recipes.processor import read_processor
from sdk.manifest import TensorSpec
from sdk.preprocess import stage
from tests.compiler.recipes.models import choose, logits

CASES = [
    ("ViT", {"size": 64}),
    ("ViT", {"size": {"height": 40, "width": 72}, "resample": 1, "do_rescale": False}),
    ("ConvNext", {"size": 100, "crop_pct": 0.95, "image_mean": [0.1, 0.2, 0.3]}),
    ("ConvNext", {"size": 384}),
    ("DeiT", {"size": 75, "crop_size": 64}),
    ("Beit", {"size": 64, "do_center_crop": False}),
    ("MobileNetV2", {"size": 73, "crop_size": 64}),
    ("MobileViT", {"size": 72, "crop_size": 64}),
    ("EfficientNet", {"size": 60, "resample": 0, "rescale_offset": True}),
    ("PoolFormer", {"size": 64, "crop_size": 64}),
    ("Levit", {"size": 64, "crop_size": 64}),
    ("Segformer", {"size": 64}),
    ("Detr", {"size": {"shortest_edge": 96, "longest_edge": 160}}),
    ("Yolos", {"size": {"shortest_edge": 128, "longest_edge": 200}}),
    ("RTDetr", {"size": {"height": 64, "width": 64}}),
]


def as_tensor(preprocess, picture):
    spec = TensorSpec("in:0", "float32", (1, 3, "H", "W"))
    pixels, sampling, _, how = stage(preprocess, spec, picture)
    top, left = -sampling.top, -sampling.left
    kept = pixels[top : top + how.height, left : left + how.width]
    kept = kept[..., ::-1] if how.channels == "BGR" else kept
    return ((kept - np.array(how.mean)) / how.std).transpose(2, 0, 1)


@pytest.mark.parametrize(("family", "settings"), CASES)
@pytest.mark.parametrize("complete", [False, True], ids=["terse", "complete"])
def test_pixels_match(transformers, family, settings, complete):
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**settings)
    terse = json.dumps({**settings, "feature_extractor_type": f"{family}FeatureExtractor"})
    metadata = {"preprocessor_config": processor.to_json_string() if complete else terse}
    choice = choose({"y": logits(5)}, shape=(1, 3, "H", "W"), metadata=metadata)
    random = np.random.default_rng(0)
    for height, width in random.integers(90, 260, (12, 2)).tolist():
        picture = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
        (expected,) = processor(picture, return_tensors="np")["pixel_values"]
        np.testing.assert_allclose(
            as_tensor(choice.recipe.preprocess, picture), expected, atol=1e-4
        )


@pytest.mark.parametrize(
    "text",
    ["[]", "{", '{"size": 0}', '{"size": 8, "image_std": [0]}', '{"size": 8, "do_resize": false}'],
)
def test_settings_that_cannot_be_followed_are_reported(text):
    metadata = {"preprocessor_config": text}
    assert read_processor(metadata) is None
    assert "Ignored the model's image processor" in choose({"y": logits(5)}, metadata=metadata).said
