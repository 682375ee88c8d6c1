"""What all decoders take and give."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]
Settings = Mapping[str, Any]


class Decoded(NamedTuple):
    """One picture's findings, best first. Boxes are x1 y1 x2 y2 in pixels of the model's input."""

    class_ids: Indices
    scores: Floats
    boxes: Floats | None = None


def main_output(outputs: Mapping[str, Any], settings: Settings) -> Floats:
    """Return the output that the recipe names, or else the first."""
    return np.asarray(outputs[settings.get("output") or next(iter(outputs))], np.float32)
