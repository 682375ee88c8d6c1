"""The models that are measured by default, and what is measured of each."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx

from benchmarks.plain_pipeline import PlainDetector, PlainYolov8, PlainYolov8Masks, PlainYolox
from benchmarks.stand_in import export_tiny_yolov3
from examples.export_resnet import export_resnet


class Absent(Exception):
    """The corpus does not have this file."""


@dataclass(frozen=True)
class Entry:
    name: str
    # Gives the model's file, from the corpus and a folder to write in.
    source: Callable[[Path, Path], Path]
    parts: tuple[str, ...]
    # The input value of a white pixel.
    white: float = 1.0
    plain_pipeline: type[PlainDetector] | None = None
    # The open height and width of this model must be multiples of this.
    stride: int = 1


def skeleton(filename: str, corpus: Path, folder: Path) -> Path:
    """A real graph, which the corpus's own script fills with random weights."""
    command = [sys.executable, _in_corpus("fill_skeleton.py", corpus), Path(filename).stem, folder]
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return folder / filename


mask_rcnn = partial(skeleton, "torchvision_mask_rcnn.onnx")


def with_open_sizes(source: Path, output: Path) -> Path:
    """A copy of a model of NCHW pictures, with their batch, height and width open."""
    model = onnx.load(source)
    sizes = model.graph.input[0].type.tensor_type.shape.dim
    for axis, name in ((0, "batch"), (2, "height"), (3, "width")):
        sizes[axis].dim_param = name
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    onnx.save(model, output)
    return output


def _resnet(corpus: Path, folder: Path) -> Path:
    export_resnet("resnet50", folder / "resnet50.onnx")
    return folder / "resnet50.onnx"


def _open_resnet(corpus: Path, folder: Path) -> Path:
    return with_open_sizes(_resnet(corpus, folder), folder / "resnet50-open.onnx")


def _stand_in(corpus: Path, folder: Path) -> Path:
    return export_tiny_yolov3(folder / "tiny-yolov3.onnx")


def _in_corpus(name: str, corpus: Path, folder: Path | None = None) -> Path:
    if not (corpus / name).is_file():
        raise Absent(corpus / name)
    return corpus / name


def _detector(name: str, filename: str, plain: type[PlainDetector], white: float = 1.0) -> Entry:
    source = partial(_in_corpus, f"models/{filename}")
    return Entry(name, source, ("speed", "accuracy"), white, plain)


CATALOGUE = {
    "resnet50": Entry("ResNet-50", _resnet, ("speed", "footprint")),
    "resnet50-open": Entry("ResNet-50, open sizes", _open_resnet, ("symbolic", "memory")),
    "yolox": _detector("YOLOX-nano", "yolox_nano.onnx", PlainYolox, white=255.0),
    "yolov8": _detector("YOLOv8n", "yolov8n.onnx", PlainYolov8),
    "yolo11-seg": _detector("YOLO11n-seg", "yolo11n-seg.onnx", PlainYolov8Masks),
    "tiny-yolov3": Entry(
        "Tiny YOLOv3 stand-in", _stand_in, ("speed", "symbolic", "memory"), stride=32
    ),
    "mask-rcnn": Entry("Mask R-CNN skeleton", mask_rcnn, ("speed",)),
    "tf-mask-rcnn": Entry(
        "Object Detection API Mask R-CNN skeleton",
        partial(skeleton, "odapi_mask_rcnn.pb"),
        ("tensorflow",),
    ),
    "inception-v4": Entry(
        "Inception v4 skeleton", partial(skeleton, "inception_v4.pb"), ("tensorflow",)
    ),
}
