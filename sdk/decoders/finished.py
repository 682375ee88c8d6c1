"""Detections that the model has already chosen: they need only sorting and a threshold."""

from __future__ import annotations

import math

import numpy as np

from sdk.decoders.base import (
    Decoded,
    Floats,
    Indices,
    Outputs,
    Settings,
    batch_item,
    in_pixels,
    main_output,
    prototype_masks,
)
from sdk.decoders.nms import suppress
from sdk.masks import SoftMask
from sdk.recipe import Preprocess

# torchvision pastes a mask into its box rounded to whole pixels, so it can spill this far.
_SPILL = 2
# From YOLOv7's "picture, box, class, score" to "box, score, class".
FROM_INDEXED = [1, 2, 3, 4, 6, 5]


def decode_end2end(outputs: Outputs, settings: Settings, preprocess: Preprocess) -> Decoded:
    """Rows of x1 y1 x2 y2, score, class and any mask coefficients. Rows of zeros are padding."""
    table = main_output(outputs, settings)
    rows = table[0] if table.ndim == 3 else table
    if settings.get("indexed"):
        rows = rows[:, FROM_INDEXED]
    rows = rows[np.isfinite(rows[:, 5])]
    boxes = in_pixels(rows[:, :4], rows[:, :4], settings, preprocess)
    scores, class_ids = rows[:, 4], np.rint(rows[:, 5]).astype(np.int64)
    kept = best_rows(boxes, scores, class_ids, settings)
    masks = prototype_masks(outputs, settings, preprocess, boxes[kept], rows[kept, 6:])
    return Decoded(class_ids[kept], scores[kept], boxes[kept], masks)


def end2end_item(outputs: Outputs, settings: Settings, index: int, batch: int) -> Outputs:
    if not settings.get("indexed"):
        return batch_item(outputs, settings, index, batch)
    rows = main_output(outputs, settings)
    return {settings["output"]: rows[rows[:, 0] == index]}


def decode_yolov3(outputs: Outputs, settings: Settings, preprocess: Preprocess) -> Decoded:
    """All boxes (y1 x1 y2 x2), all scores, and rows of picture, class and box that pick some."""
    pictures, class_ids, anchors = outputs[settings["indices"]].reshape(-1, 3).astype(np.int64).T
    boxes = np.asarray(outputs[settings["boxes"]][pictures, anchors], np.float32)[:, [1, 0, 3, 2]]
    scores = np.asarray(outputs[settings["scores"]][pictures, class_ids, anchors], np.float32)
    kept = best_rows(boxes, scores, class_ids, settings)
    return Decoded(class_ids[kept], scores[kept], boxes[kept])


def yolov3_item(outputs: Outputs, settings: Settings, index: int, batch: int) -> Outputs:
    rows = outputs[settings["indices"]].reshape(-1, 3)
    return {**outputs, settings["indices"]: rows[rows[:, 0] == index]}


def decode_torchvision(outputs: Outputs, settings: Settings, preprocess: Preprocess) -> Decoded:
    """Boxes, classes, scores and perhaps masks, each in an output of its own."""
    boxes = np.asarray(outputs[settings["boxes"]], np.float32)
    scores = np.asarray(outputs[settings["scores"]], np.float32)
    class_ids = np.asarray(outputs[settings["class_ids"]], np.int64)
    kept = best_rows(boxes, scores, class_ids, settings)
    masks = None
    if settings.get("masks"):
        read = _mask_of_box if settings["mask_extent"] == "box" else _mask_of_input
        maps = outputs[settings["masks"]]
        masks = [read(maps[i].reshape(maps.shape[-2:]), boxes[i].tolist()) for i in kept]
    return Decoded(class_ids[kept], scores[kept], boxes[kept], masks)


def best_rows(boxes: Floats, scores: Floats, class_ids: Indices, settings: Settings) -> Indices:
    """Return the rows to keep, best first. An ``iou_threshold`` can only suppress more."""
    real = np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    rows = np.flatnonzero(real & (scores > settings["score_threshold"]) & (class_ids >= 0))
    limit, overlap = settings["max_detections"], settings["iou_threshold"]
    if overlap is None:
        return rows[np.argsort(-scores[rows], kind="stable")[:limit]]
    with np.errstate(over="ignore", invalid="ignore"):
        return rows[suppress(boxes[rows], scores[rows], class_ids[rows], overlap, limit)]


def _mask_of_input(values: Floats, box: list[float]) -> SoftMask:
    """Copy the part around the box, so that a result does not keep the whole output alive."""
    left, top = (max(math.floor(edge) - _SPILL, 0) for edge in box[:2])
    right, bottom = (max(math.ceil(edge) + _SPILL, 0) for edge in box[2:])
    part = np.array(values[top:bottom, left:right], np.float32)
    extent = (left, top, left + part.shape[1], top + part.shape[0])
    return SoftMask(part, extent, extent, 0.5)


def _mask_of_box(values: Floats, box: list[float]) -> SoftMask:
    """A ring of zeros lets the mask fade at the box's edge, as in torchvision and Detectron."""
    left, top, right, bottom = box
    across, down = (right - left) / values.shape[1], (bottom - top) / values.shape[0]
    extent = (left - across, top - down, right + across, bottom + down)
    return SoftMask(np.pad(np.asarray(values, np.float32), 1), extent, box, 0.5)
