"""YOLOX: one anchor a cell, with objectness; boxes are grid offsets unless exported decoded."""

from __future__ import annotations

import numpy as np

from compiler.recipes import detection
from compiler.recipes.evidence import Evidence, fixed_shape
from compiler.recipes.match import Match, Misfit, NearMiss
from sdk.recipe import Recipe

SHAPE = "batch x anchors x (5 + classes), one anchor a grid cell,"


def match_yolox(evidence: Evidence) -> Match:
    evidence, head = detection.find_head(evidence, SHAPE)
    _, anchors, columns = fixed_shape(head)
    strides = detection.find_strides(evidence.image, anchors)
    if not strides or columns < 6:
        raise detection.wrong_shape(evidence, SHAPE)
    table = evidence.answer(head, 0, 255)
    if reason := detection.beyond_boxes(evidence, head, table):
        raise NearMiss(reason)

    decoded = detection.box_units(table) == "pixels"
    classes = columns - 5
    notes = []
    if decoded and not evidence.named:
        # With decoded boxes, other families' tables have the same shape.
        expected = evidence.label_count or 80
        if expected == columns - 4 or np.all(table[:, 4] == 1):
            raise Misfit("its fifth column is not objectness")
        if expected != classes:
            notes.append(
                "Assumed that the fifth column is objectness; if it is the first class, "
                "pass --recipe yolov8."
            )
    if not decoded and _centres_rise_with_the_grid(table, evidence, strides[0]):
        raise Misfit("its boxes are fractions of the input, which YOLOX's never are")

    preprocess = detection.detector_preprocess(evidence, "BGR", "top-left", [1.0])
    options = {"output": head.name, "strides": list(strides), "decoded": decoded}
    summary = (
        f"a YOLOX detector of {classes} classes, strides {', '.join(map(str, strides))}, "
        f"giving boxes {'in pixels' if decoded else 'as grid offsets'}"
    )
    recipe = Recipe("yolox", preprocess, "yolox", {**options, **detection.THRESHOLDS})
    return Match(recipe, classes, summary, notes)


def _centres_rise_with_the_grid(table: detection.Table, evidence: Evidence, stride: int) -> bool:
    width = -(-evidence.image.width // stride)
    cells = width * -(-evidence.image.height // stride)
    return detection.correlated((np.arange(cells) % width).astype(float), table[:cells, 0])
