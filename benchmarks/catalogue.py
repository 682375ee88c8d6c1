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

from benchmarks.plain_pipeline import PlainDetector, PlainYolov8, PlainYolov8Masks, PlainYolox
from benchmarks.synthetic import export_tiny_yolov3
from benchmarks.tuned_pipeline import TunedDetector, TunedYolov8, TunedYolox
from examples.export_resnet import export_resnet


class Absent(Exception):
    """A model cannot be made here. The message says what is missing."""


@dataclass(frozen=True)
class Entry:
    """A model in the catalogue, and the parts of the benchmark that measure it."""

    name: str
    # Gives the model's file, from the corpus and a folder to write in.
    source: Callable[[Path, Path], Path]
    parts: tuple[str, ...]
    # The input value of a white pixel.
    white: float = 1.0
    plain_pipeline: type[PlainDetector] | None = None
    # The dynamic height and width of this model must be multiples of this.
    stride: int = 1
    tuned_pipeline: type[TunedDetector] | None = None
    # `speed` gives a mean for each group, as well as for all models.
    group: str | None = None


def kept_file(path: Path, write: Callable[[Path], object]) -> Path:
    """Write the file with ``write`` unless it exists. An interruption leaves no partial file."""
    if not path.is_file():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            write(Path(folder) / path.name)
            (Path(folder) / path.name).replace(path)
    return path


def skeleton(filename: str, corpus: Path, folder: Path) -> Path:
    """Return a real architecture from the corpus, filled with random weights."""

    def write(path: Path) -> None:
        if path.suffix == ".pb":
            _require("-e '.[tensorflow]'", "tensorflow")
        _run_python(_in_corpus("fill_skeleton.py", corpus), path.stem, path.parent)

    return kept_file(folder / filename, write)


mask_rcnn = partial(skeleton, "torchvision_mask_rcnn.onnx")


def with_dynamic_shapes(source: Path, output: Path) -> Path:
    """Write a copy of an NCHW model whose batch, height and width are dynamic."""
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


def _dynamic_resnet(corpus: Path, folder: Path) -> Path:
    source = _resnet(corpus, folder)
    return kept_file(folder / "resnet50-open.onnx", partial(with_dynamic_shapes, source))


def _tiny_yolov3(corpus: Path, folder: Path) -> Path:
    return kept_file(folder / "tiny-yolov3.onnx", export_tiny_yolov3)


def _slim(name: str, side: int, corpus: Path, folder: Path) -> Path:
    def write(path: Path) -> None:
        _require("-e '.[tensorflow]'", "tensorflow", "tf2onnx")
        source = skeleton(f"{name}.pb", corpus, folder)
        _run_python("-m", "benchmarks.exports", source, path, side, side)

    return kept_file(folder / f"{name}.onnx", write)


def _hub(name: str, repository: str, size: tuple[int, int], corpus: Path, folder: Path) -> Path:
    def write(path: Path) -> None:
        _require("-e '.[hub,torch]'", "transformers", "torch", "onnxscript")
        _run_python("-m", "benchmarks.exports", f"hf://{repository}", path, *size)

    return kept_file(folder / f"{name}.onnx", write)


def _stock(library: str, name: str, side: int, corpus: Path, folder: Path) -> Path:
    def write(path: Path) -> None:
        _require(f"-e '.[torch]' {library}", library, "torch", "onnxscript")
        _run_python("-m", "benchmarks.stock_exports", library, name, path, side)

    return kept_file(folder / f"{name}.onnx", write)


def _in_corpus(name: str, corpus: Path, folder: Path | None = None) -> Path:
    if not (corpus / name).is_file():
        raise Absent(f"there is no {corpus / name}; --corpus names the folder")
    return corpus / name


def _require(requirements: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise Absent(f"making it needs `pip install {requirements}`")


def _run_python(*arguments: object) -> None:
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr}")


_TIMED = ("speed", "footprint")
_classic = partial(Entry, parts=_TIMED, group="classic")
_recent = partial(Entry, parts=_TIMED, group="recent")
_torchvision = partial(partial, _stock, "torchvision")

CATALOGUE = {
    "resnet50": _classic("ResNet-50", _resnet, parts=(*_TIMED, "targets", "scaling", "int8")),
    "resnet50-open": Entry("ResNet-50, dynamic shapes", _dynamic_resnet, ("symbolic", "memory")),
    "mobilenet-v2": _classic("MobileNetV2", partial(_slim, "mobilenet_v2", 224)),
    "inception-v4-onnx": _classic("Inception v4", partial(_slim, "inception_v4", 299)),
    "yolox": _classic(
        "YOLOX-nano",
        partial(_in_corpus, "models/yolox_nano.onnx"),
        parts=(*_TIMED, "pipeline", "application", "serving", "budget", "scaling", "accuracy"),
        white=255.0,
        plain_pipeline=PlainYolox,
        tuned_pipeline=TunedYolox,
    ),
    "yolov8": _classic(
        "YOLOv8n",
        partial(_in_corpus, "models/yolov8n.onnx"),
        parts=(*_TIMED, "pipeline", "int8", "accuracy"),
        plain_pipeline=PlainYolov8,
        tuned_pipeline=TunedYolov8,
    ),
    "yolo11-seg": _classic(
        "YOLO11n-seg",
        partial(_in_corpus, "models/yolo11n-seg.onnx"),
        parts=(*_TIMED, "targets", "accuracy"),
        plain_pipeline=PlainYolov8Masks,
    ),
    "mask-rcnn": _classic("Mask R-CNN", mask_rcnn),
    "yolo11": _recent("YOLO11n", partial(_stock, "ultralytics", "yolo11n", 640)),
    "yolo26": _recent("YOLO26n", partial(_stock, "ultralytics", "yolo26n", 640)),
    "segformer": _recent("SegFormer-B0", partial(_stock, "transformers", "segformer_b0", 512)),
    "efficientnet": _recent("EfficientNet-B0", _torchvision("efficientnet_b0", 224)),
    "mobilenet-v3": _recent("MobileNetV3", _torchvision("mobilenet_v3_large", 224)),
    "lr-aspp": _recent("LR-ASPP", _torchvision("lraspp_mobilenet_v3_large", 520)),
    "convnext": _recent("ConvNeXt-T", _torchvision("convnext_tiny", 224)),
    "swin": _recent("Swin-T", _torchvision("swin_t", 224)),
    "dinov2": _recent("DINOv2-S", partial(_hub, "dinov2", "facebook/dinov2-small", (224, 224))),
    "vit": Entry(
        "ViT-B/16", partial(_hub, "vit", "google/vit-base-patch16-224", (224, 224)), _TIMED
    ),
    "detr": Entry("DETR", partial(_hub, "detr", "facebook/detr-resnet-50", (480, 640)), _TIMED),
    "tiny-yolov3": Entry(
        "Synthetic tiny YOLOv3", _tiny_yolov3, (*_TIMED, "symbolic", "memory"), stride=32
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
