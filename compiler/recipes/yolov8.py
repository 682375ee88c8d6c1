"""YOLOv8 and YOLO11: decoded boxes, class scores with no objectness, then any mask coefficients."""

from __future__ import annotations

from compiler.recipes import detection
from compiler.recipes.evidence import Evidence, fixed_shape
from compiler.recipes.match import Match, Misfit, NearMiss, describe
from sdk.manifest import TensorSpec
from sdk.recipe import Recipe

SHAPE = "batch x (4 + classes) x anchors, one anchor a grid cell,"


def match_yolov8(evidence: Evidence, masks: bool = False) -> Match:
    evidence, head = detection.find_head(evidence, SHAPE)
    anchors_first = _anchors_come_first(evidence, head)
    classes = fixed_shape(head)[2 if anchors_first else 1] - 4
    if classes < 1:
        raise detection.wrong_shape(evidence, SHAPE)
    answer = evidence.answer(head, 0, 1)
    table = answer if anchors_first else answer.T
    units = detection.require_boxes(table, head)
    notes = []
    prototypes = detection.find_prototypes(evidence) if masks else None
    if masks:
        classes = _classes_before_extras(evidence, table)
        if not (prototypes and classes):
            raise Misfit(
                "it needs an output of mask prototypes, and a coefficient for each after the class "
                f"scores, and gets {evidence.describe_outputs()}"
            )
    elif reason := detection.beyond_boxes(evidence, head, table):
        classes = _classes_before_extras(evidence, table)
        if not classes or evidence.metadata.get("task") == "obb":
            raise NearMiss(reason)
        if not evidence.named:
            raise NearMiss(f"{reason} (--recipe yolov8 gives its boxes alone)")
        notes.append(f"Only boxes are decoded, though {reason}; run() gives the rest.")

    preprocess = detection.detector_preprocess(evidence, "RGB", "letterbox", [255.0])
    options = {
        "output": head.name,
        "box_units": units,
        "anchors_first": anchors_first,
        "classes": classes,
        **(prototypes.options() if prototypes else {}),
        **detection.THRESHOLDS,
    }
    summary = (
        f"a YOLOv8-style detector of {classes} classes, "
        f"giving boxes {detection.describe_units(units)}{', and masks' if masks else ''}"
    )
    name = "yolov8-seg" if masks else "yolov8"
    return Match(Recipe(name, preprocess, "yolov8", options), classes, summary, notes)


def _anchors_come_first(evidence: Evidence, head: TensorSpec) -> bool:
    _, rows, columns = fixed_shape(head)
    if evidence.metadata.get("end2end", "").lower() == "true":
        raise NearMiss(f"the output {describe(head)} holds boxes that the model has already chosen")
    if detection.find_strides(evidence.image, columns):
        return False
    if detection.find_strides(evidence.image, rows):
        return True
    # Off the known grids, only the exporter's own orientation is safe: tables of finished
    # detections (300 x 6) and of DETR queries have the other one.
    labelled = evidence.label_count == rows - 4
    declared = evidence.metadata.get("task") == "detect" and labelled
    plausible = (labelled or rows < columns) and not detection.on_any_grid(evidence.image, head)
    if declared or (evidence.named and plausible):
        return False
    raise detection.wrong_shape(evidence, SHAPE)


def _classes_before_extras(evidence: Evidence, table: detection.Table) -> int:
    """The class count of a segmentation or pose head; 0 where nothing shows it."""
    columns = int(table.shape[1]) - 4
    scores = detection.count_score_columns(table)
    if prototypes := detection.find_prototypes(evidence):
        classes = columns - prototypes.channels
    elif evidence.metadata.get("task") in detection.TASKS_BEYOND_BOXES:
        classes = evidence.label_count or scores
    else:
        classes = scores
    return classes if 0 < classes <= scores and classes < columns else 0
