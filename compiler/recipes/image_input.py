"""Finds the input that takes pictures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from compiler.recipes.match import FLOATS, Misfit, describe
from sdk.manifest import TensorSpec
from sdk.picture_input import input_shape, sides_of

_SMALLEST_LONE_PICTURE = 16
# How far black and white may lie from the ends of an 8-bit range: by rounding alone, and because
# the pictures that it was calibrated on did not reach them.
_PLAIN_STEPS, _SPARE_STEPS = 1.5, 16


@dataclass(frozen=True)
class ImageInput:
    """The sizes are those that the model is probed at. An open side is 0 until one is chosen."""

    spec: TensorSpec
    batch: int
    height: int
    width: int
    channels: int
    layout: Literal["NCHW", "NHWC"]
    # A second input, for the picture's original height and width.
    size_input: TensorSpec | None = None
    # The scale and the zero point of an 8-bit input.
    quantization: tuple[float, float] | None = None
    # A second input that marks the pixels that are not padding.
    mask_input: TensorSpec | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return input_shape(
            self.spec, self.layout, self.batch, self.channels, self.height, self.width
        )

    @property
    def open_batch(self) -> bool:
        return len(self.spec.shape) == 4 and isinstance(self.spec.shape[0], str)

    @property
    def open_sides(self) -> bool:
        return any(isinstance(side, str) for side in sides_of(self.spec, self.layout))

    @property
    def always_square(self) -> bool:
        height, width = sides_of(self.spec, self.layout)
        return height == width

    def with_sides(self, height: int, width: int) -> ImageInput:
        """Sets the sides that are open."""
        declared = sides_of(self.spec, self.layout)
        wanted = height, height if self.always_square else width
        height, width = (d if isinstance(d, int) else w for d, w in zip(declared, wanted))
        return replace(self, height=height, width=width)

    def is_calibrated_for(self, mean: Sequence[float], std: Sequence[float]) -> bool:
        """Whether normalised pixels fill a quantized input's range, and are not just pixels."""
        if self.quantization is None:
            return False
        scale, zero_point = self.quantization
        lowest = np.iinfo(self.spec.dtype).min
        black, white = (np.subtract(p, mean) / std / scale + zero_point - lowest for p in (0, 255))
        is_plain = max(abs(black).max(), abs(white - 255).max()) <= _PLAIN_STEPS
        return bool(max(abs(black.min()), abs(white.max() - 255)) <= _SPARE_STEPS and not is_plain)

    def scaling(
        self, mean: Sequence[float], std: Sequence[float]
    ) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Fits a colour normalisation to this input; most 8-bit inputs take plain pixels."""
        if self.quantization and self.is_calibrated_for(mean, std):
            scale, zero_point = self.quantization
            means, stds = np.broadcast_arrays(mean, np.multiply(std, scale))
            mean, std = (means - zero_point * stds).tolist(), stds.tolist()
        elif self.spec.dtype not in FLOATS:
            mean, std = [128.0 if self.spec.dtype == "int8" else 0.0], [1.0]

        def per_channel(values: Sequence[float]) -> tuple[float, ...]:
            if len(values) != self.channels:
                values = [sum(values) / len(values)] * self.channels
            return tuple(round(float(value), 6) for value in values)

        return per_channel(mean), per_channel(std)


def find_image_input(inputs: Sequence[TensorSpec]) -> ImageInput:
    sizes = [spec for spec in inputs if spec.shape[1:] == (2,) and spec.dtype != "bool"]
    size_input = sizes[0] if len(inputs) == 2 and len(sizes) == 1 else None
    masks = [spec for spec in inputs if len(spec.shape) == 3 and spec.name == "pixel_mask"]
    mask_input = masks[0] if len(inputs) == 2 and masks else None
    pictures = [spec for spec in inputs if spec not in (size_input, mask_input)]
    if len(pictures) != 1:
        raise Misfit(f"the model has {len(inputs)} inputs, not one picture")
    spec = pictures[0]
    found = _channels(spec.shape) if spec.dtype in (*FLOATS, "uint8", "int8") else None
    if found is None or 0 in spec.shape:
        raise Misfit(
            f"the input {describe(spec)} is not a batch of pictures "
            "(NCHW or NHWC, 1 or 3 channels, floats or bytes)"
        )
    batch = spec.shape[0] if len(spec.shape) == 4 and isinstance(spec.shape[0], int) else 1
    return ImageInput(spec, batch, 0, 0, *found, size_input, mask_input=mask_input).with_sides(0, 0)


def _channels(shape: Sequence[int | str]) -> tuple[int, Literal["NCHW", "NHWC"]] | None:
    if len(shape) not in (3, 4):
        return None
    first, last = shape[-3], shape[-1]
    if len(shape) == 3:
        # Without a batch, only its colours and its size tell a picture from a table.
        small = [size for size in shape if isinstance(size, int) and size < _SMALLEST_LONE_PICTURE]
        if small != [3] or 3 not in (first, last):
            return None
    if first in (1, 3):
        return int(first), "NCHW"
    if last in (1, 3):
        return int(last), "NHWC"
    # Hugging Face's exporter leaves the channels open too.
    return (3, "NCHW") if isinstance(first, str) and isinstance(last, str) else None
