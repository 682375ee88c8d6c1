"""Score calibration as TFLite's metadata defines it: a sigmoid for each class."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from sdk.decoders.base import Floats, Indices, Settings


def _log(values: Floats) -> Floats:
    return np.asarray(np.log(np.maximum(values, 1e-16)))


TRANSFORMS: dict[str, Callable[[Floats], Floats]] = {
    "identity": lambda scores: scores,
    "log": _log,
    "logit": lambda scores: _log(scores) - _log(1 - scores),
}


def calibrated(scores: Floats, class_ids: Indices, settings: Settings) -> Floats:
    """A row is a scale, a slope, an offset and perhaps the least score that it applies to."""
    calibration = settings.get("calibration")
    if not calibration:
        return scores
    rows = dict(enumerate(calibration["sigmoids"]))
    table = [[*(rows.get(i) or (0, 0, 0, np.inf)), -np.inf][:4] for i in class_ids.tolist()]
    scale, slope, offset, least = np.array(table, np.float32).reshape(-1, 4).T
    with np.errstate(over="ignore"):
        fitted = scale / (
            1 + np.exp(-slope * TRANSFORMS[calibration["transform"]](scores) - offset)
        )
    return np.asarray(np.where(scores < least, calibration["default"], fitted), np.float32)
