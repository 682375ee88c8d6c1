"""Detections of the YOLO family: the best class of each anchor, then suppression.

Anchors are filtered by score first, so the rest of the work is on a few dozen rows.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from sdk.decoders.base import Decoded, Floats, Indices, Settings, main_output
from sdk.decoders.nms import suppress
from sdk.errors import PackageError
from sdk.recipe import Preprocess

# With box_units "auto": centres that all stay below this are fractions of the input, not pixels.
_LARGEST_FRACTION = 2.0


def decode_yolox(outputs: Mapping[str, Any], settings: Settings, preprocess: Preprocess) -> Decoded:
    rows = _matrix(outputs, settings)
    anchors, class_ids, scores = _best_with_objectness(rows, settings["score_threshold"])
    boxes = rows[anchors, :4]
    if not settings.get("decoded"):
        strides = tuple(settings.get("strides", (8, 16, 32)))
        cells = _grid(preprocess.height, preprocess.width, strides, len(rows))[anchors]
        boxes[:, :2] += cells[:, :2]
        with np.errstate(over="ignore"):
            boxes[:, 2:] = np.exp(boxes[:, 2:])
            boxes *= cells[:, 2:]
    return _suppressed(boxes, scores, class_ids, settings)


def decode_yolov5(
    outputs: Mapping[str, Any], settings: Settings, preprocess: Preprocess
) -> Decoded:
    rows = _matrix(outputs, settings)
    anchors, class_ids, scores = _best_with_objectness(rows, settings["score_threshold"])
    return _suppressed(
        _pixel_boxes(rows, anchors, settings, preprocess), scores, class_ids, settings
    )


def decode_yolov8(
    outputs: Mapping[str, Any], settings: Settings, preprocess: Preprocess
) -> Decoded:
    matrix = _matrix(outputs, settings)
    rows = matrix if settings.get("anchors_first") else matrix.T
    class_scores = rows[:, 4:][:, : settings.get("classes")]
    best = class_scores.max(axis=1)
    anchors = np.flatnonzero(best > settings["score_threshold"])
    class_ids = class_scores[anchors].argmax(axis=1)
    boxes = _pixel_boxes(rows, anchors, settings, preprocess)
    return _suppressed(boxes, best[anchors], class_ids, settings)


def _matrix(outputs: Mapping[str, Any], settings: Settings) -> Floats:
    tensor = main_output(outputs, settings)
    return tensor.reshape(tensor.shape[-2:])


def _best_with_objectness(rows: Floats, threshold: float) -> tuple[Indices, Indices, Floats]:
    # A class probability is at most 1, so a score never exceeds the objectness.
    anchors = np.flatnonzero(rows[:, 4] > threshold)
    class_scores = rows[anchors, 5:]
    class_ids = class_scores.argmax(axis=1)
    scores = class_scores[np.arange(len(anchors)), class_ids] * rows[anchors, 4]
    passing = scores > threshold
    return anchors[passing], class_ids[passing], scores[passing]


@lru_cache(maxsize=16)
def _grid(height: int, width: int, strides: tuple[int, ...], anchors: int) -> Floats:
    """Return each anchor's column, row and stride."""
    # Strided convolutions round a side that the stride does not divide up; pooling rounds it down.
    for rounding in (np.ceil, np.floor):
        levels = []
        for stride in strides:
            row, column = np.indices(
                (int(rounding(height / stride)), int(rounding(width / stride)))
            )
            levels.append(np.stack([column, row, np.full_like(row, stride)], -1).reshape(-1, 3))
        if sum(map(len, levels)) == anchors:
            return np.concatenate(levels).astype(np.float32)
    raise PackageError(
        f"The model gives {anchors} anchors, which the recipe's strides {list(strides)} do not "
        f"explain for a {width} x {height} input. Compile it again with the right recipe."
    )


def _pixel_boxes(
    rows: Floats, anchors: Indices, settings: Settings, preprocess: Preprocess
) -> Floats:
    units = settings.get("box_units", "auto")
    boxes = rows[anchors, :4]
    if units == "fractions" or (units == "auto" and not (rows[:, :2] > _LARGEST_FRACTION).any()):
        boxes *= np.array([preprocess.width, preprocess.height] * 2, np.float32)
    return boxes


def _suppressed(centred: Floats, scores: Floats, class_ids: Indices, settings: Settings) -> Decoded:
    """Turn cx cy w h boxes into corners, drop those that are not boxes, and suppress overlaps."""
    with np.errstate(over="ignore", invalid="ignore"):
        half = centred[:, 2:] / 2
        boxes = np.concatenate([centred[:, :2] - half, centred[:, :2] + half], axis=1)
        valid = np.isfinite(boxes).all(axis=1) & (half > 0).all(axis=1)
        boxes, scores, class_ids = boxes[valid], scores[valid], class_ids[valid]
        limit = settings["max_detections"]
        kept = suppress(boxes, scores, class_ids, settings["iou_threshold"], limit)
    return Decoded(class_ids[kept], scores[kept], boxes[kept])
