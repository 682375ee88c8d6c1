"""YOLOv5 and its relatives (v3, v6, v7): decoded boxes, objectness, then class scores."""

from __future__ import annotations

import numpy as np

from compiler.recipes import detection
from compiler.recipes.evidence import Evidence, fixed_shape
from compiler.recipes.match import Match, NearMiss
from sdk.recipe import Recipe

SHAPE = "batch x anchors x (5 + classes), three anchors a grid cell,"


def match_yolov5(evidence: Evidence) -> Match:
    evidence, head = detection.find_head(evidence, SHAPE)
    _, anchors, columns = fixed_shape(head)
    image = evidence.image
    if columns < 6:
        raise detection.wrong_shape(evidence, SHAPE)
    if detection.find_strides(image, anchors, per_cell=3):
        fits = True
    elif detection.find_strides(image, anchors):
        # YOLOv6 has one anchor a cell, and fills the objectness column with ones.
        fits = evidence.named or bool(np.all(evidence.answer(head, 0, 1)[:, 4] == 1))
    else:
        # Decoded boxes need no grid, so a named recipe may be used on a head of another design.
        fits = evidence.named and not detection.on_any_grid(image, head)
    if not fits:
        raise detection.wrong_shape(evidence, SHAPE)

    table = evidence.answer(head, 0, 1)
    if reason := detection.beyond_boxes(evidence, head, table):
        raise NearMiss(reason)
    units = detection.require_boxes(table, head)
    classes = columns - 5
    preprocess = detection.detector_preprocess(evidence, "RGB", "letterbox", [255.0])
    options = {"output": head.name, "box_units": units, **detection.THRESHOLDS}
    summary = (
        f"a YOLOv5-style detector of {classes} classes, "
        f"giving boxes {detection.describe_units(units)}"
    )
    return Match(Recipe("yolov5", preprocess, "yolov5", options), classes, summary)
