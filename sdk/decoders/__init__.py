"""From a model's output tensors to classes and boxes. A new decoder is one entry in DECODERS."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from sdk.class_maps import Segmentation
from sdk.decoders import classification, detr, finished, object_detection, segmentation, yolo
from sdk.decoders.base import Decoded, Outputs, Settings, batch_item
from sdk.errors import InputError, PackageError
from sdk.recipe import Preprocess, Recipe
from sdk.text import printable, quoted


class Decoder(NamedTuple):
    """A function of one picture's outputs, and the options that callers may set, with defaults."""

    decode: Callable[[Outputs, Settings, Preprocess], Decoded | Segmentation]
    defaults: Settings
    # Takes one picture's outputs from those of a batch.
    item: Callable[[Outputs, Settings, int, int], Outputs] = batch_item


_DETECTION_DEFAULTS = {"score_threshold": 0.25, "iou_threshold": 0.45, "max_detections": 300}
_FINISHED_DEFAULTS = {**_DETECTION_DEFAULTS, "iou_threshold": None}

DECODERS = {
    "classification": Decoder(classification.decode, {"top_k": 5, "score_threshold": None}),
    "yolox": Decoder(yolo.decode_yolox, _DETECTION_DEFAULTS),
    "yolov5": Decoder(yolo.decode_yolov5, _DETECTION_DEFAULTS),
    "yolov8": Decoder(yolo.decode_yolov8, _DETECTION_DEFAULTS),
    "end2end": Decoder(finished.decode_end2end, _FINISHED_DEFAULTS, finished.end2end_item),
    "yolov3-nms": Decoder(finished.decode_yolov3, _FINISHED_DEFAULTS, finished.yolov3_item),
    "detr": Decoder(detr.decode, {**_FINISHED_DEFAULTS, "score_threshold": 0.5}),
    "segmentation": Decoder(segmentation.decode, {}),
    "tensorflow": Decoder(object_detection.decode, _FINISHED_DEFAULTS),
    "torchvision": Decoder(finished.decode_torchvision, _FINISHED_DEFAULTS),
}


def find_decoder(recipe: Recipe) -> Decoder:
    if recipe.decoder not in DECODERS:
        raise PackageError(
            f"This release does not know the decoder {quoted([recipe.decoder])}. "
            "Upgrade Sightpack, or use run() for the model's tensors."
        )
    return DECODERS[recipe.decoder]


def settings_for(recipe: Recipe, options: Mapping[str, object]) -> Settings:
    """Check a caller's options and lay them over the recipe's. None keeps the recipe's value."""
    defaults = find_decoder(recipe).defaults
    settings = {**defaults, **recipe.options}
    for name, value in options.items():
        if name not in defaults:
            raise InputError(
                f"The option {quoted([name])} does not apply to this {recipe.decoder} model. "
                f"Its options are {quoted([*defaults, 'input_size'])}."
            )
        if value is not None:
            settings[name] = _checked(name, value)
    return settings


def _checked(name: str, value: Any) -> float:
    if name.endswith("_threshold"):
        wanted = "a number from 0 to 1"
        if isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) <= 1:
            return float(value)
    else:
        wanted = "a whole number, 1 or more"
        if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1:
            return int(value)
    raise InputError(f"{name} must be {wanted}; got {printable(repr(value))}.")
