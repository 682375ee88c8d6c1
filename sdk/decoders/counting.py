"""How many classes a model without labels has, where its outputs show that."""

from __future__ import annotations

import numpy as np

from sdk.decoders.base import Outputs, Settings
from sdk.decoders.boxes import box_rows, rows_for_boxes


def class_count(decoder: str, outputs: Outputs, settings: Settings) -> int | None:
    """Return None for a model that gives class ids, and for a decoder of the user's own."""

    def shape(key: str) -> tuple[int, ...]:
        return np.shape(outputs[settings.get(key) or next(iter(outputs))])

    if decoder == "classification":
        return int(np.prod(shape("output")))
    if decoder in ("yolox", "yolov5"):
        return shape("output")[-1] - 5
    if decoder == "yolov8":
        columns = shape("output")[-1 if settings.get("anchors_first") else -2] - 4
        return int(min(settings.get("classes") or columns, columns))
    if decoder == "yolov3-nms":
        return shape("scores")[1]
    if decoder == "detr":
        return shape("scores")[-1] - bool(settings["no_object"])
    if decoder == "segmentation" and settings["holds"] != "ids":
        return shape("output")[-1 if settings["layout"] == "NHWC" else -3]
    if decoder == "boxes" and "class_ids" not in settings:
        boxes = box_rows(outputs[settings["boxes"]])
        table = None if boxes is None else rows_for_boxes(outputs[settings["scores"]], len(boxes))
        return None if table is None else int(table.shape[1] - settings["first_class"])
    return None
