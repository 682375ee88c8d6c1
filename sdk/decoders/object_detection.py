"""TensorFlow's detections: a count, then rows of boxes, classes, scores and perhaps masks."""

from __future__ import annotations

import numpy as np

from sdk.decoders.base import Decoded, Floats, Outputs, Settings
from sdk.decoders.calibration import calibrated
from sdk.decoders.finished import best_rows
from sdk.masks import SoftMask
from sdk.recipe import Preprocess

# Keeps a pixel whose centre is on a box's edge inside it.
_HAIR = 1e-3


def decode(outputs: Outputs, settings: Settings, preprocess: Preprocess) -> Decoded:
    count = max(int(outputs[settings["count"]].flat[0]), 0) if "count" in settings else None
    corners, ids, scores = (
        np.asarray(outputs[settings[role]][0, :count], np.float32)
        for role in ("boxes", "class_ids", "scores")
    )
    size = np.array([preprocess.width, preprocess.height] * 2, np.float32)
    fractions = corners[:, [1, 0, 3, 2]]
    boxes = fractions * size
    class_ids = np.rint(np.nan_to_num(ids, nan=-1)).astype(np.int64) - settings["first_class"]
    scores = calibrated(scores, class_ids, settings)
    kept = best_rows(boxes, scores, class_ids, settings)
    masks = None
    if "masks" in settings:
        masks = [_pasted(outputs[settings["masks"]][0, i], fractions[i], size) for i in kept]
    return Decoded(class_ids[kept], scores[kept], boxes[kept], masks)


def _pasted(values: Floats, fractions: Floats, size: Floats) -> SoftMask:
    """As CropAndResize has it, 0 and 1 are the centres of the outermost pixels and cells."""
    first, last = (fractions.astype(np.float64) * (size - 1) + 0.5).reshape(2, 2)
    cell = np.maximum(last - first, _HAIR) / np.maximum(np.array(values.shape[::-1]) - 1, 1)
    extent = [*(first - cell / 2), *(last + cell / 2)]
    return SoftMask(np.array(values, np.float32), extent, [*(first - _HAIR), *(last + _HAIR)], 0.5)
