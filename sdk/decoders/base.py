"""What all decoders take and give."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdk.masks import SoftMask
from sdk.metering import reserve
from sdk.recipe import Preprocess

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]
Outputs = Mapping[str, Any]
Settings = Mapping[str, Any]

# With box_units "auto": positions that all stay below this are fractions of the input, not pixels.
_LARGEST_FRACTION = 2.0


class Decoded(NamedTuple):
    """One picture's findings, best first.

    Boxes are x1 y1 x2 y2 in pixels of the model's input; a model that was told the picture's size
    gives them in pixels of the picture.
    """

    class_ids: Indices
    scores: Floats
    boxes: Floats | None = None
    masks: Sequence[SoftMask] | None = None


def main_output(outputs: Outputs, settings: Settings) -> Floats:
    """Return the output that the recipe names, or else the first."""
    return np.asarray(outputs[settings.get("output") or next(iter(outputs))], np.float32)


def dequantized(outputs: Outputs, scales: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    """Return the real numbers of the outputs that have a scale and a zero point."""
    real = dict(outputs)
    for name, (scale, zero_point) in scales.items():
        reserve(8 * outputs[name].size)
        real[name] = (outputs[name].astype(np.float32) - np.float32(zero_point)) * np.float32(scale)
    return real


def activated(logits: Floats, activation: str) -> Floats:
    """Return the scores for a table with a column for each class."""
    with np.errstate(over="ignore", invalid="ignore"):
        if activation == "softmax":
            powers = np.exp(logits - logits.max(axis=1, keepdims=True))
            return np.asarray(powers / powers.sum(axis=1, keepdims=True))
        return np.asarray(1 / (1 + np.exp(-logits))) if activation == "sigmoid" else logits


def batch_item(outputs: Outputs, settings: Settings, index: int, batch: int) -> Outputs:
    """Return one picture's part of outputs whose first axis is the batch."""
    return {
        name: tensor[index : index + 1] if np.shape(tensor)[:1] == (batch,) else tensor
        for name, tensor in outputs.items()
    }


def in_pixels(
    boxes: Floats, positions: Floats, settings: Settings, preprocess: Preprocess
) -> Floats:
    """Scale boxes that are fractions of the input. ``positions`` are those of all of its boxes."""
    units = settings.get("box_units", "auto")
    if units == "fractions" or (units == "auto" and not (positions > _LARGEST_FRACTION).any()):
        return boxes * np.array([preprocess.width, preprocess.height] * 2, np.float32)
    return boxes


def prototype_masks(
    outputs: Outputs,
    settings: Settings,
    preprocess: Preprocess,
    boxes: Floats,
    coefficients: Floats,
) -> list[SoftMask] | None:
    """Return masks that are weighted sums of the model's prototypes, if the recipe has those."""
    if not settings.get("prototypes"):
        return None
    prototypes = np.asarray(outputs[settings["prototypes"]][0], np.float32)
    if settings["prototype_layout"] == "NCHW":
        prototypes = prototypes.transpose(1, 2, 0)
    whole = (0, 0, preprocess.width, preprocess.height)
    # The sums are logits, so 0 is a probability of one half.
    return [
        SoftMask(prototypes, whole, box, 0, row) for box, row in zip(boxes.tolist(), coefficients)
    ]
