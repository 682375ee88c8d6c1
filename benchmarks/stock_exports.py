"""Writes architectures as ONNX in the way that their own libraries document, with random weights.

Run it as a module: the frameworks then stay out of the process that takes the timings.
"""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks import ROOT

_IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).reshape(3, 1, 1)
_IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).reshape(3, 1, 1)


def export_torchvision(name: str, output: Path, side: int) -> None:
    from torchvision import models

    # A segmenter would otherwise download the weights of its backbone.
    options = {"weights_backbone": None} if name in models.list_models(models.segmentation) else {}
    _export(models.get_model(name, **options), output, side)


def export_segformer(name: str, output: Path, side: int) -> None:
    """The default configuration is SegFormer-B0, and ADE20K has 150 classes."""
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    _export(SegformerForSemanticSegmentation(SegformerConfig(num_labels=150)), output, side)


def export_ultralytics(name: str, output: Path, side: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # Offline, the library reports no usage. It reads these as it is imported.
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=folder)
        from ultralytics import YOLO

        model = YOLO(f"{name}.yaml")
        _settle(model.model, _photos(side))
        model.save(f"{folder}/{name}.pt")
        shutil.move(YOLO(f"{folder}/{name}.pt").export(format="onnx", imgsz=side), output)


def _export(model: torch.nn.Module, output: Path, side: int) -> None:
    photos = (_photos(side) - _IMAGENET_MEAN) / _IMAGENET_STD
    _settle(model, photos)
    torch.onnx.export(model, (photos[:1],), output, external_data=False)


def _settle(model: torch.nn.Module, photos: torch.Tensor) -> None:
    """Make an untrained model's numbers like a trained one's.

    Exporters drop biases of zero and scales of one. Without statistics from photos, scaled as the
    model's library scales them, the activations fade to nothing or explode.
    """
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad and parameter.min() == parameter.max():
                parameter += 0.1 * torch.randn_like(parameter)
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        model.train()(photos)
    model.eval()


def _photos(side: int) -> torch.Tensor:
    paths = sorted((ROOT / "compiler" / "photos").glob("*.jpg"))
    pixels = np.array([Image.open(path).convert("RGB").resize((side, side)) for path in paths])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255


EXPORTERS = {
    "torchvision": export_torchvision,
    "transformers": export_segformer,
    "ultralytics": export_ultralytics,
}


def main(library: str, name: str, output: str, side: str) -> None:
    torch.manual_seed(0)
    EXPORTERS[library](name, Path(output), int(side))


if __name__ == "__main__":
    main(*sys.argv[1:])
