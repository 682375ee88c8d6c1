"""Models from the Hub give what transformers gives, on photos. `-s` shows the differences."""

import json

import numpy as np
import pytest
from PIL import Image

from compiler.frontends import load_source
from tests.compiler.frontends.pytorch.comparisons import box_differences, class_difference

pytestmark = pytest.mark.full


@pytest.fixture
def photos(corpus):
    paths = sorted(corpus.glob("photos/eval/*.jpg"))[::2]
    return [Image.open(path).convert("RGB") for path in paths]


@pytest.mark.parametrize(
    ("name", "family"),
    [("microsoft/resnet-50", "ConvNext"), ("google/vit-base-patch16-224", "ViT")],
)
def test_classifiers(name, family, transformers, compiled, photos):
    package = compiled(f"hf://{name}")
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    processor = getattr(transformers, f"{family}ImageProcessorPil").from_pretrained(name)
    worst = max(class_difference(package, model, processor, photo) for photo in photos)
    print(f"{package.said}\nScores differ by {worst:.1e} on {len(photos)} photos")
    assert worst < 1e-4


def test_detr(transformers, compiled, corpus):
    truth = json.loads((corpus / "photos" / "eval.json").read_text())
    marked = {
        image["file_name"]: [
            a["category_id"] for a in truth["annotations"] if a["image_id"] == image["id"]
        ]
        for image in truth["images"]
    }
    busiest = sorted(marked, key=lambda file: -len(marked[file]))[:3]
    photos = [Image.open(corpus / "photos" / "eval" / file).convert("RGB") for file in busiest]
    name = "facebook/detr-resnet-50"
    package = compiled(f"hf://{name}")
    processor = transformers.DetrImageProcessorPil.from_pretrained(name)
    model = detr_without_timm(transformers, name)
    found = np.array([box_differences(package, model, processor, photo) for photo in photos])
    count, scores, pixels = found[:, 0].sum(), *found[:, 1:].max(axis=0)
    print(f"{package.said}\n{count:g} objects: scores {scores:.1e}, boxes {pixels:.1e} pixels")
    assert count > 10 and scores < 1e-3 and pixels < 0.1

    # That reference shares the renaming of the backbone's weights, which people's labels do not.
    confident = set(package.predict(photos[0], score_threshold=0.95).class_ids.tolist())
    assert confident and confident <= set(marked[busiest[0]])


def detr_without_timm(transformers, name):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    from compiler.frontends.pytorch import timm_resnet

    config = transformers.AutoConfig.from_pretrained(name)
    config.backbone_config = timm_resnet.backbone_config(config.backbone_config)
    weights = timm_resnet.backbone_weights(load_file(hf_hub_download(name, "model.safetensors")))
    return transformers.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights
    )


def test_a_timm_resnet_agrees_with_the_examples_own_export(torch, tmp_path):
    from examples import export_resnet

    x = np.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype(np.float32)
    ours = load_source("hf://timm/resnet18.a1_in1k")
    export_resnet.export_resnet("resnet18", tmp_path / "resnet.onnx")
    theirs = load_source(tmp_path / "resnet.onnx")
    (expected,) = theirs.run_reference({theirs.model.graph.inputs[0].name: x}).values()
    np.testing.assert_allclose(
        ours.run_reference({"pixel_values": x})["logits"], expected, atol=1e-4
    )
    assert json.loads(ours.metadata["pretrained_cfg"])["crop_pct"] == 0.95
