"""Pre- and post-processing as data, stored in a package's manifest."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Preprocess:
    """How a picture becomes the model's input: ``(pixel - mean) / std``, pixels being 0 to 255."""

    input: str
    height: int
    width: int
    layout: Literal["NCHW", "NHWC"]
    channels: Literal["RGB", "BGR", "L"]
    resize: Literal["letterbox", "top-left", "center-crop", "stretch"]
    # "linear" samples as OpenCV's INTER_LINEAR does; the others are Pillow's filters.
    interpolation: Literal["linear", "antialiased-bilinear", "antialiased-bicubic"]
    # One value per channel, in the model's channel order.
    mean: tuple[float, ...]
    std: tuple[float, ...]
    pad_value: float = 0.0
    crop_fraction: float = 1.0


@dataclass(frozen=True)
class Recipe:
    """A model family's way from a picture to a result."""

    name: str
    preprocess: Preprocess
    decoder: str
    options: dict[str, Any] = field(default_factory=dict)
