"""The vision service's messages, to and from the SDK's types. Server and client share this."""

from __future__ import annotations

import json
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from sdk.class_maps import NO_CLASS
from sdk.classes import Classes
from sdk.errors import InputError
from sdk.originals import Original
from sdk.pixels import Pixels, check_size
from sdk.results import Result, lazy_masks, model_classes
from sdk.run_lengths import RunLengthMasks, mask_runs
from sdk.text import printable
from serving.known_labels import labels_checksum
from serving.wire import vision_pb2 as wire

SERVICE = "sightpack.v1.Vision"
MOST_OPTION_TEXT = 1 << 16
_WITH_BOXES = (wire.KIND_DETECTION, wire.KIND_INSTANCE_SEGMENTATION)
_WITH_MASKS = (wire.KIND_INSTANCE_SEGMENTATION, wire.KIND_SEMANTIC_SEGMENTATION)
_FIELD_TYPES = {
    "score_threshold": Real,
    "iou_threshold": Real,
    "max_detections": Integral,
    "top_k": Integral,
}


def options_message(options: Mapping[str, Any]) -> wire.Options:
    """What fits no field goes as JSON, so the server judges every value as a local model would."""
    message, further = wire.Options(), {}
    for name, value in options.items():
        kind: Any = _FIELD_TYPES.get(name, ())
        if isinstance(value, kind) and not isinstance(value, bool) and abs(value) < 2**31:
            setattr(message, name, float(value) if kind is Real else int(value))
        else:
            further[name] = value
    if further:
        message.json = json.dumps(further, default=_plain)
    return message


def _plain(value: object) -> object:
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise InputError(f"An option cannot be {printable(repr(value))}.")


def read_options(message: wire.Options) -> dict[str, Any]:
    if message.ByteSize() > MOST_OPTION_TEXT:
        raise InputError(f"The options may take at most {MOST_OPTION_TEXT:,} bytes.")
    options = {field.name: value for field, value in message.ListFields()}
    if sides := list(options.get("input_size", ())):
        options["input_size"] = sides[0] if len(sides) == 1 else sides
    try:
        further = json.loads(options.pop("json", "{}"))
    except (RecursionError, ValueError):
        further = None
    if not isinstance(further, dict):
        raise InputError('options.json must be a JSON object, such as {"margin": 2}.')
    return {**further, **options}


def read_picture(request: wire.PredictRequest) -> bytes | Pixels:
    if request.HasField("image"):
        return request.image
    if not request.HasField("pixels"):
        raise InputError("The request has no picture. Put a file's bytes in 'image'.")
    height, width, data = request.pixels.height, request.pixels.width, request.pixels.rgb
    check_size(height, width, "the pixels")
    if len(data) != 3 * height * width:
        raise InputError(
            f"{width} x {height} RGB pixels are {3 * height * width} bytes, not {len(data)}."
        )
    return np.frombuffer(data, np.uint8).reshape(height, width, 3)


def write_result(result: Result, reply: wire.PredictResponse) -> None:
    reply.width, reply.height = result.image_size
    if (classes := model_classes(result)) is not None:
        reply.class_count = classes.total or 0
        reply.labels_checksum = labels_checksum(tuple(classes.names))
    masks = lazy_masks(result)
    if result.boxes is None:
        reply.kind = wire.KIND_CLASSIFICATION if masks is None else wire.KIND_SEMANTIC_SEGMENTATION
    else:
        reply.kind = wire.KIND_DETECTION if masks is None else wire.KIND_INSTANCE_SEGMENTATION
    rows = zip(result.class_ids.tolist(), result.labels, result.scores.tolist())
    for class_id, label, score in rows:
        reply.items.add(class_id=class_id, label=label, score=score)
    for item, corners in zip(reply.items, () if result.boxes is None else result.boxes.tolist()):
        item.box.x1, item.box.y1, item.box.x2, item.box.y2 = corners
    for item, runs in zip(reply.items, () if masks is None else mask_runs(masks)):
        item.mask.runs.extend(runs.tolist())


def read_result(
    reply: wire.PredictResponse,
    original: Original,
    bits: int | None = None,
    classes: Classes | None = None,
) -> Result:
    items, boxes, masks, class_map = reply.items, None, None, None
    class_ids = np.array([item.class_id for item in items], np.int64)
    if reply.kind in _WITH_BOXES:
        corners = [(item.box.x1, item.box.y1, item.box.x2, item.box.y2) for item in items]
        boxes = np.array(corners, np.float32).reshape(-1, 4)
    if reply.kind in _WITH_MASKS:
        runs = [np.fromiter(item.mask.runs, np.int64) for item in items]
        masks = RunLengthMasks(runs, reply.height, reply.width)
    if reply.kind == wire.KIND_SEMANTIC_SEGMENTATION and masks is not None:
        class_map = np.full((reply.height, reply.width), NO_CLASS, np.int32)
        for index, class_id in enumerate(class_ids.tolist()):
            patch = masks.patch(index)
            class_map[patch.window][patch.pixels] = class_id
    labels = [item.label for item in items]
    scores = np.array([item.score for item in items], np.float32)
    size = reply.width, reply.height
    return Result(
        class_ids,
        labels,
        scores,
        boxes,
        size,
        masks,
        class_map,
        picture=original,
        bits=bits,
        classes=classes,
    )
