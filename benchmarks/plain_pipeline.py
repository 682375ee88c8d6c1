"""Detection as applications usually write it, with ONNX Runtime and OpenCV.

This is the yardstick for accuracy, so it shares no code with Sightpack.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnxruntime
from numpy.typing import NDArray

Array = NDArray[Any]
# Boxes as x1 y1 x2 y2 in the photo's pixels, scores, class ids.
Detections = tuple[Array, Array, Array]

SCORE_THRESHOLD, IOU_THRESHOLD, MAX_DETECTIONS = 0.01, 0.45, 100


class PlainDetector:
    def __init__(self, source: Path) -> None:
        self.session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
        self.input = self.session.get_inputs()[0]

    def __call__(self, photo: Path) -> Detections:
        image = cv2.imread(str(photo))
        if image is None:
            raise SystemExit(f"OpenCV cannot read {photo}.")
        centres, sizes, class_scores = self.candidates(image)
        scores, class_ids = class_scores.max(axis=1), class_scores.argmax(axis=1)
        corners = centres - sizes / 2
        best = cv2.dnn.NMSBoxesBatched(
            np.hstack([corners, sizes]).tolist(),
            scores.tolist(),
            class_ids.tolist(),
            SCORE_THRESHOLD,
            IOU_THRESHOLD,
        )
        kept = np.asarray(best, int)[:MAX_DETECTIONS]
        height, width = image.shape[:2]
        boxes = np.hstack([corners, corners + sizes]).clip(0, [width, height, width, height])
        return boxes[kept], scores[kept], class_ids[kept]

    def candidates(self, image: Array) -> tuple[Array, Array, Array]:
        """Every anchor's centre and size in the photo's pixels, and its score for each class."""
        raise NotImplementedError

    def infer(self, picture: Array) -> Array:
        batch = picture[None].astype(np.float32)
        return np.asarray(self.session.run(None, {self.input.name: batch})[0][0])


class PlainYolox(PlainDetector):
    """For a square NCHW export that gives grid offsets."""

    def candidates(self, image: Array) -> tuple[Array, Array, Array]:
        side = self.input.shape[2]
        scale = side / max(image.shape[:2])
        height, width = (int(size * scale) for size in image.shape[:2])
        canvas = np.full((side, side, 3), 114, np.uint8)
        canvas[:height, :width] = cv2.resize(image, (width, height))
        rows = self.infer(canvas.transpose(2, 0, 1))
        cells = np.array(
            [(x, y, s) for s in (8, 16, 32) for y in range(side // s) for x in range(side // s)]
        )
        unit = cells[:, 2:] / scale
        centres, sizes = (rows[:, :2] + cells[:, :2]) * unit, np.exp(rows[:, 2:4]) * unit
        return centres, sizes, rows[:, 4:5] * rows[:, 5:]


class PlainYolov8(PlainDetector):
    """For a square NHWC export that gives fractions of the input."""

    def candidates(self, image: Array) -> tuple[Array, Array, Array]:
        side = self.input.shape[1]
        scale = side / max(image.shape[:2])
        height, width = (round(size * scale) for size in image.shape[:2])
        top, left = (side - height) // 2, (side - width) // 2
        canvas = np.full((side, side, 3), 114, np.uint8)
        canvas[top : top + height, left : left + width] = cv2.resize(image, (width, height))
        rows = self.infer(cv2.cvtColor(canvas, cv2.COLOR_BGR2RGB) / 255).T
        return (rows[:, :2] * side - (left, top)) / scale, rows[:, 2:4] * side / scale, rows[:, 4:]
