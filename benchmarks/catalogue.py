"""The models that are measured by default, and what is measured of each."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx
from onnx import numpy_helper

from benchmarks.careful_pipeline import CarefulDetector, CarefulYolov8, CarefulYolox
from benchmarks.plain_pipeline import PlainDetector, PlainYolov8, PlainYolov8Masks, PlainYolox
from benchmarks.stand_in import export_tiny_yolov3
from examples.export_resnet import export_resnet


class Absent(Exception):
    """A model cannot be made here. The message says what is missing."""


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
    careful_pipeline: type[CarefulDetector] | None = None
    # Whether it counts towards the geometric mean of the speed table.
    in_mean: bool = False


def kept_file(path: Path, write: Callable[[Path], object]) -> Path:
    """Has the file written unless it is there. An interrupted command leaves no part of it."""
    if not path.is_file():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            write(Path(folder) / path.name)
            (Path(folder) / path.name).replace(path)
    return path


def skeleton(filename: str, corpus: Path, folder: Path) -> Path:
    """A real graph, which the corpus's own script fills with random weights."""

    def write(path: Path) -> None:
        if path.suffix == ".pb":
            _require("tensorflow", "tensorflow")
        _run_python(_in_corpus("fill_skeleton.py", corpus), path.stem, path.parent)

    return kept_file(folder / filename, write)


mask_rcnn = partial(skeleton, "torchvision_mask_rcnn.onnx")


def with_open_sizes(source: Path, output: Path) -> Path:
    """A copy of a model of NCHW pictures, with their batch, height and width open."""
    model = onnx.load(source)
    sizes = model.graph.input[0].type.tensor_type.shape.dim
    for axis, name in ((0, "batch"), (2, "height"), (3, "width")):
        sizes[axis].dim_param = name
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    del model.graph.value_info[:]
    shapes = {node.input[1] for node in model.graph.node if node.op_type == "Reshape"}
    for tensor in model.graph.initializer:
        if tensor.name in shapes and (shape := numpy_helper.to_array(tensor).copy())[0] == 1:
            shape[0] = 0  # Keeps the batch.
            tensor.CopyFrom(numpy_helper.from_array(shape, tensor.name))
    onnx.save(model, output)
    return output


def _resnet(corpus: Path, folder: Path) -> Path:
    return kept_file(folder / "resnet50.onnx", partial(export_resnet, "resnet50"))


def _open_resnet(corpus: Path, folder: Path) -> Path:
    source = _resnet(corpus, folder)
    return kept_file(folder / "resnet50-open.onnx", partial(with_open_sizes, source))


def _stand_in(corpus: Path, folder: Path) -> Path:
    return kept_file(folder / "tiny-yolov3.onnx", export_tiny_yolov3)


def _slim(name: str, side: int, corpus: Path, folder: Path) -> Path:
    def write(path: Path) -> None:
        _require("tensorflow", "tensorflow", "tf2onnx")
        source = skeleton(f"{name}.pb", corpus, folder)
        _run_python("-m", "benchmarks.exports", source, path, side, side)

    return kept_file(folder / f"{name}.onnx", write)


def _hub(name: str, repository: str, size: tuple[int, int], corpus: Path, folder: Path) -> Path:
    def write(path: Path) -> None:
        _require("hub,torch", "transformers", "torch", "onnxscript")
        _run_python("-m", "benchmarks.exports", f"hf://{repository}", path, *size)

    return kept_file(folder / f"{name}.onnx", write)


def _in_corpus(name: str, corpus: Path, folder: Path | None = None) -> Path:
    if not (corpus / name).is_file():
        raise Absent(f"there is no {corpus / name}; --corpus names the folder")
    return corpus / name


def _require(extras: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise Absent(f"making it needs `pip install -e '.[{extras}]'`")


def _run_python(*arguments: object) -> None:
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr}")


CATALOGUE = {
    "resnet50": Entry(
        "ResNet-50", _resnet, ("speed", "scaling", "int8", "footprint"), in_mean=True
    ),
    "resnet50-open": Entry("ResNet-50, open sizes", _open_resnet, ("symbolic", "memory")),
    "mobilenet-v2": Entry(
        "MobileNetV2", partial(_slim, "mobilenet_v2", 224), ("speed",), in_mean=True
    ),
    "inception-v4-onnx": Entry(
        "Inception v4", partial(_slim, "inception_v4", 299), ("speed",), in_mean=True
    ),
    "yolox": Entry(
        "YOLOX-nano",
        partial(_in_corpus, "models/yolox_nano.onnx"),
        ("speed", "pipeline", "application", "serving", "budget", "scaling", "accuracy"),
        white=255.0,
        plain_pipeline=PlainYolox,
        careful_pipeline=CarefulYolox,
        in_mean=True,
    ),
    "yolov8": Entry(
        "YOLOv8n",
        partial(_in_corpus, "models/yolov8n.onnx"),
        ("speed", "pipeline", "int8", "accuracy"),
        plain_pipeline=PlainYolov8,
        careful_pipeline=CarefulYolov8,
        in_mean=True,
    ),
    "yolo11-seg": Entry(
        "YOLO11n-seg",
        partial(_in_corpus, "models/yolo11n-seg.onnx"),
        ("speed", "accuracy"),
        plain_pipeline=PlainYolov8Masks,
        in_mean=True,
    ),
    "mask-rcnn": Entry("Mask R-CNN", mask_rcnn, ("speed",), in_mean=True),
    "vit": Entry(
        "ViT-B/16", partial(_hub, "vit", "google/vit-base-patch16-224", (224, 224)), ("speed",)
    ),
    "detr": Entry("DETR", partial(_hub, "detr", "facebook/detr-resnet-50", (480, 640)), ("speed",)),
    "tiny-yolov3": Entry(
        "Tiny YOLOv3 stand-in", _stand_in, ("speed", "symbolic", "memory"), stride=32
    ),
    "tf-mask-rcnn": Entry(
        "Object Detection API Mask R-CNN skeleton",
        partial(skeleton, "odapi_mask_rcnn.pb"),
        ("tensorflow",),
    ),
    "inception-v4": Entry(
        "Inception v4 skeleton", partial(skeleton, "inception_v4.pb"), ("tensorflow",)
    ),
}
