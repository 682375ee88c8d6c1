"""YOLO heads that give finished detections in one table: YOLOv10, YOLO26, nms=True, YOLOv7."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from compiler.recipes import detection
from compiler.recipes.evidence import Evidence, within_0_and_1
from compiler.recipes.match import FLOATS, Match, Misfit, NearMiss, describe
from sdk.decoders.finished import FROM_INDEXED
from sdk.manifest import TensorSpec
from sdk.recipe import Recipe

SHAPE = (
    "batch x detections x 6 (box, score, class), or detections x 7 (picture, box, class, score),"
)
_COLUMNS = 6


def match_end2end(evidence: Evidence) -> Match:
    declared = _find_table(evidence)
    evidence = evidence.sized(detection.USUAL_SIDE)
    (head,) = (output for output in evidence.outputs if output.name == declared.name)
    rows = np.asarray(evidence.answers(0, 1)[head.name], np.float64)
    indexed = rows.shape[1:] == (_COLUMNS + 1,)
    if rows.ndim == 3 and len(rows) == evidence.image.batch:
        rows = rows[0]
    elif indexed and np.isin(rows[:, 0], range(evidence.image.batch)).all():
        rows = rows[:, FROM_INDEXED]
    elif rows.shape[1:] != (_COLUMNS,) or evidence.image.batch > 1:
        raise detection.wrong_shape(evidence, SHAPE)
    _require_detections(evidence, head, rows)

    options: dict[str, Any] = {"output": head.name, "indexed": indexed, "box_units": "auto"}
    if (rows[:, :4] > detection.LARGEST_GRID_OFFSET).any():
        options["box_units"] = "pixels"
    summary = "a YOLO detector that chooses its own boxes"
    notes = []
    extra_columns = rows.shape[1] - _COLUMNS
    prototypes = detection.find_prototypes(evidence)
    if prototypes and prototypes.channels == extra_columns:
        options |= prototypes.options()
        summary += ", with masks"
    elif extra_columns:
        reason = f"the output {describe(head)} holds more than boxes, as a pose head does"
        if extra_columns == 1 or evidence.metadata.get("task") == "obb":
            raise NearMiss(f"the output {describe(head)} seems to hold rotated boxes")
        if not evidence.named:
            raise NearMiss(f"{reason} (--recipe yolo-end2end gives its boxes alone)")
        notes.append(f"Only boxes are decoded, though {reason}; run() gives the rest.")
    if not rows.any():
        columns = "picture, box, class, score" if indexed else "box, score, class"
        notes.append(
            f"Assumed that the columns are {columns}, with boxes as x1 y1 x2 y2; "
            "if not, pass --recipe raw."
        )
    preprocess = detection.detector_preprocess(evidence, "RGB", "letterbox", [255.0])
    recipe = Recipe("yolo-end2end", preprocess, "end2end", options)
    least_classes = int(rows[:, 5].max(initial=0)) + 1
    # Ultralytics' NMS declares an open batch, and fills only the rows that it was traced with.
    return Match(
        recipe,
        least_classes,
        summary,
        notes,
        classes_are_counted=False,
        takes_batches=False,
    )


def _find_table(evidence: Evidence) -> TensorSpec:
    tables = [out for out in evidence.outputs if len(out.shape) in (2, 3) and out.dtype in FLOATS]
    if len(tables) == 1 and all(len(out.shape) > 1 for out in evidence.outputs):
        (table,) = tables
        rows, columns = table.shape[-2:]
        # Two dimensions with one row a picture are a classifier's.
        chosen = isinstance(rows, str) and rows != evidence.image.spec.shape[0]
        wide = isinstance(columns, str) or columns >= _COLUMNS
        if wide if len(table.shape) == 3 else chosen and columns in (_COLUMNS, _COLUMNS + 1):
            return table
    raise detection.wrong_shape(evidence, SHAPE)


def _require_detections(evidence: Evidence, head: TensorSpec, rows: detection.Table) -> None:
    misfit = Misfit(f"the output {describe(head)} is not a table of boxes, scores and class ids")
    if rows.shape[1] < _COLUMNS or not np.isfinite(rows[:, :_COLUMNS]).all():
        raise misfit
    real = rows[rows[:, 5] >= 0]  # Some exporters pad with rows of -1.
    scores, class_ids = real[:, 4], real[:, 5]
    if not within_0_and_1(scores) or (class_ids != np.rint(class_ids)).any():
        raise misfit
    on_grid = detection.on_any_grid(evidence.image, head)
    # A row an anchor whose class scores happen to be exactly 0 or 1 is not sorted by score.
    if on_grid and (np.diff(scores) > 0).any():
        raise misfit
    if evidence.named:
        return
    if (real[:, 2:4] < real[:, :2]).any(axis=1).sum() > 0.1 * len(real):
        raise NearMiss(f"the boxes of {describe(head)} are not corners")
    stated = evidence.metadata.get("end2end", "").lower() == "true" or re.search(
        r"nms\W+true", evidence.metadata.get("args", ""), re.IGNORECASE
    )
    # Nothing but zeros fits any reading, so then the shape or the metadata must speak.
    plain = rows.shape[1] == _COLUMNS or detection.find_prototypes(evidence)
    if not (real.any() or stated or (plain and not on_grid)):
        raise misfit
