"""Preprocessing as a transformers image processor states it in preprocessor_config.json."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from compiler.recipes.image_input import ImageInput
from sdk.recipe import Interpolation, Preprocess

KEY = "preprocessor_config"

_FILTERS: dict[int, Interpolation] = {
    0: "nearest",
    1: "antialiased-lanczos",
    2: "antialiased-bilinear",
    3: "antialiased-bicubic",
}
_LARGEST_SIDE = 4096
# From this size up, ConvNeXt's processor stretches instead of cropping.
_CONVNEXT_STRETCHES = 384
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_DETR = {**_IMAGENET, "default_to_square": False, "max_size": 1333, "size": 800}
_CROPPING = {"default_to_square": False, "do_center_crop": True}
# What older files leave unsaid, by the processor's name or the model's type.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "beit": {"resample": 3},
    "bit": {**_CROPPING, "resample": 3},
    "clip": {**_CROPPING, "resample": 3},
    "conditionaldetr": _DETR,
    "convnext": {"default_to_square": False, "resample": 3, "crop_pct": 0.875},
    "deformabledetr": _DETR,
    "deit": {"do_center_crop": True, "resample": 3},
    "detr": _DETR,
    "efficientnet": {"include_top": True, "resample": 3},
    "levit": {**_CROPPING, **_IMAGENET, "resample": 3},
    "mobilenetv1": _CROPPING,
    "mobilenetv2": _CROPPING,
    "mobilevit": {**_CROPPING, "do_flip_channel_order": True, "resample": 3},
    "poolformer": {**_CROPPING, **_IMAGENET, "resample": 3, "crop_pct": 0.9},
    "rtdetr": {"do_normalize": False, "size": 640},
    "segformer": {**_IMAGENET, "size": 512},
    "yolos": _DETR,
}
_USUAL = {"image_mean": 0.5, "image_std": 0.5, "resample": 2, "rescale_factor": 1 / 255}
_ALIASES = {"resnet": "convnext", "regnet": "convnext", "cvt": "convnext", "convnextv2": "convnext"}


@dataclass(frozen=True)
class Processor:
    height: int
    width: int
    interpolation: Interpolation
    mean: tuple[float, ...]
    std: tuple[float, ...]
    channels: Literal["RGB", "BGR"]
    keeps_aspect: bool = False
    # None where nothing is cropped.
    crop_fraction: float | None = None
    longest_edge: int | None = None
    stride: int = 1

    @property
    def follows_edges(self) -> bool:
        """Whether each picture gets a size of its own."""
        return self.keeps_aspect and self.crop_fraction is None

    def apply(self, usual: Preprocess, image: ImageInput) -> Preprocess:
        mean, std = image.scaling(self.mean, self.std)
        return replace(
            usual,
            channels="L" if image.channels == 1 else self.channels,
            resize="center-crop" if self.keeps_aspect and self.crop_fraction else "stretch",
            interpolation=self.interpolation,
            mean=mean,
            std=std,
            crop_fraction=self.crop_fraction or 1.0,
            crop_rounding="down",
            sizing="edges" if self.follows_edges else "whole",
            longest_edge=self.longest_edge if self.follows_edges else None,
            stride=self.stride,
        )


def read_processor(metadata: Mapping[str, str]) -> Processor | None:
    """None if the model has no such entry, or one that cannot be followed."""
    try:
        stated = {k: v for k, v in json.loads(metadata[KEY]).items() if v is not None}
        kind = stated.get("image_processor_type") or stated.get("feature_extractor_type")
        family = str(kind or metadata.get("model_type", "")).lower().replace("_", "")
        family = family.partition("imageprocessor")[0].partition("featureextractor")[0]
        family = _ALIASES.get(family, family)
        return _parse(family, {**_USUAL, **_DEFAULTS.get(family, {}), **stated})
    except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError):
        return None


def declared_preprocess(
    metadata: Mapping[str, str], image: ImageInput, usual: Preprocess, notes: list[str]
) -> Preprocess | None:
    processor = read_processor(metadata)
    if processor is None and KEY in metadata:
        notes.append("Ignored the model's image processor: Sightpack cannot follow its settings.")
    return processor.apply(usual, image) if processor else None


def _parse(family: str, config: Mapping[str, Any]) -> Processor:
    if config.get("pad_size") or config.get("keep_aspect_ratio") or not config.get("do_resize", 1):
        raise ValueError("an unknown way to resize")
    size = _size(config["size"], config.get("default_to_square", True))
    height, width = _sides(size)
    flips = config.get("do_flip_channel_order") and config.get("do_flip_channels", True)
    mean, std = _scaling(family, config)
    found = Processor(
        height,
        width,
        _FILTERS[config["resample"]],
        mean,
        std,
        "BGR" if flips else "RGB",
        keeps_aspect="shortest_edge" in size,
    )
    if family == "convnext":
        if height >= _CONVNEXT_STRETCHES:
            return replace(found, keeps_aspect=False)
        return _cropped(found, int(height / config["crop_pct"]), height, width)
    if config.get("do_center_crop"):
        crop = _sides(_size(config["crop_size"], square=True))
        share = {"levit": 0.875, "poolformer": config.get("crop_pct")}.get(family) or 1
        if height * crop[1] != width * crop[0]:
            raise ValueError("a crop of another shape")
        return _cropped(found, int(height / share), *crop)
    longest = size.get("longest_edge") or config.get("max_size")
    stride = 16 if family == "yolos" else _side(config.get("size_divisor", 1))
    return replace(found, longest_edge=longest and _side(longest), stride=stride)


def _cropped(found: Processor, resized_height: int, height: int, width: int) -> Processor:
    if resized_height < height:
        raise ValueError("a crop larger than the picture")
    return replace(found, height=height, width=width, crop_fraction=height / resized_height)


def _size(value: Any, square: bool) -> dict[str, Any]:
    if isinstance(value, dict):
        return {key: side for key, side in value.items() if side is not None}
    if isinstance(value, list):
        return dict(zip(("height", "width"), value))
    return {"height": value, "width": value} if square else {"shortest_edge": value}


def _sides(size: Mapping[str, Any]) -> tuple[int, int]:
    if "shortest_edge" in size:
        return _side(size["shortest_edge"]), _side(size["shortest_edge"])
    return _side(size["height"]), _side(size["width"])


def _side(value: Any) -> int:
    if not 0 < int(value) <= _LARGEST_SIDE:
        raise ValueError("an unusable size")
    return int(value)


def _scaling(family: str, config: Mapping[str, Any]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Folds each of the processor's steps into one (pixel - mean) / std."""
    normalises = config.get("do_normalize", True) and family != "mobilevit"
    mean, std = (
        [float(v) for v in (config[key] if isinstance(config[key], list) else [config[key]])]
        for key in ("image_mean", "image_std")
    )
    again = std if config.get("include_top") else [1.0] * len(std)
    if not normalises:
        mean, std = [0.0], [1.0] * len(std)
    rescales = config.get("do_rescale", True)
    scale = float(config["rescale_factor"]) if rescales else 1.0
    offset = 1 if rescales and config.get("rescale_offset") else 0
    mean = [(value + offset) / scale for value in mean]
    std = [first * second / scale for first, second in zip(std, again)]
    if {len(mean), len(std)} - {1, 3} or not all(map(math.isfinite, mean + std)) or min(std) <= 0:
        raise ValueError("an unusable mean or std")
    return tuple(mean), tuple(std)
