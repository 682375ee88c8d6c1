"""What the YOLO families share: a table with one row an anchor, over grids of known strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from compiler.recipes.evidence import Evidence, fixed_shape, within_0_and_1
from compiler.recipes.image_input import ImageInput
from compiler.recipes.match import FLOATS, Misfit, NearMiss, describe
from sdk.manifest import TensorSpec
from sdk.recipe import Preprocess

Table = NDArray[np.float64]

USUAL_SIDE = 640
THRESHOLDS = {"score_threshold": 0.25, "iou_threshold": 0.45}
# The standard heads, P6, P2, and the two-level heads of the tiny models.
STRIDE_SETS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
# Undecoded centres stay within a few cells of their own; centres in pixels cross the picture.
LARGEST_GRID_OFFSET = 12
TASKS_BEYOND_BOXES = {"segment": "segmentation", "pose": "pose", "obb": "rotated-box"}


def find_strides(image: ImageInput, anchors: int, per_cell: int = 1) -> tuple[int, ...] | None:
    """The strides whose grids over the picture have this many anchors."""
    for strides in STRIDE_SETS:
        cells = sum(math.ceil(image.height / s) * math.ceil(image.width / s) for s in strides)
        if cells * per_cell == anchors:
            return strides
    return None


def on_any_grid(image: ImageInput, output: TensorSpec) -> bool:
    sizes = fixed_shape(output)[1:]
    return any(find_strides(image, size, per_cell) for size in sizes for per_cell in (1, 3))


def find_head(evidence: Evidence, expected: str) -> tuple[Evidence, TensorSpec]:
    """The one table among the outputs, with the evidence at the size that its shape is for."""
    if any(len(output.shape) == 3 and output.dtype in FLOATS for output in evidence.outputs):
        evidence = evidence.sized(USUAL_SIDE)
    tables = [output for output in evidence.float_outputs() if len(output.shape) == 3]
    if len(tables) != 1:
        raise wrong_shape(evidence, expected)
    return evidence, tables[0]


def wrong_shape(evidence: Evidence, expected: str) -> Misfit:
    image = evidence.image
    size = f"{image.height}x{image.width} " if image.height and image.width else ""
    return Misfit(
        f"it needs one float output shaped {expected} for a {size}picture, "
        f"and gets {evidence.describe_outputs()}"
    )


def box_units(table: Table) -> Literal["pixels", "fractions", "auto"] | None:
    """The units of the first four columns; None unless they are centres and sizes."""
    boxes = table[:, :4]
    if not np.isfinite(boxes).all() or (boxes[:, 2:] < 0).mean() > 0.1:
        return None
    if not boxes.any():
        return "auto"
    reach = boxes[:, :2].max()
    if reach > LARGEST_GRID_OFFSET:
        return "pixels"
    return "fractions" if reach <= 2 and (boxes[:, :2] < -0.1).mean() < 0.05 else None


def require_boxes(table: Table, head: TensorSpec) -> str:
    units = box_units(table)
    if units is None:
        raise NearMiss(f"the output {describe(head)} does not begin with box centres and sizes")
    return units


def describe_units(units: str) -> str:
    return {"pixels": "in pixels", "fractions": "as fractions of the input"}.get(
        units, "whose units are judged for each picture"
    )


class Prototypes(NamedTuple):
    """A segmentation head's maps, of which each mask is a weighted sum."""

    name: str
    layout: Literal["NCHW", "NHWC"]
    channels: int

    def options(self) -> dict[str, str]:
        return {"prototypes": self.name, "prototype_layout": self.layout}


def find_prototypes(evidence: Evidence) -> Prototypes | None:
    """The layout is the one in which the maps have the picture's shape, else the picture's own."""
    maps = [output for output in evidence.float_outputs() if len(output.shape) == 4]
    if len(maps) != 1:
        return None
    image, name, (_, first, middle, last) = evidence.image, maps[0].name, fixed_shape(maps[0])
    readings = {
        Prototypes(name, "NCHW", first): (middle, last),
        Prototypes(name, "NHWC", last): (first, middle),
    }

    def misfit(reading: Prototypes) -> tuple[bool, bool]:
        rows, columns = readings[reading]
        return abs(rows * image.width / image.height - columns) > 1, reading.layout != image.layout

    return min(readings, key=misfit)


def count_score_columns(table: Table) -> int:
    """How many columns after the box hold scores, before anything else begins."""
    for column in range(4, table.shape[1]):
        if not within_0_and_1(table[:, column]) or _is_keypoint(table, column):
            return column - 4
    return int(table.shape[1]) - 4


def _is_keypoint(table: Table, column: int) -> bool:
    """Keypoints given as fractions look like scores, except that they move with the box."""
    if column + 1 == table.shape[1] or np.count_nonzero(table[:, 0]) < 0.9 * len(table):
        return False
    return all(correlated(table[:, axis], table[:, column + axis]) for axis in (0, 1))


def correlated(first: Table, second: Table) -> bool:
    return bool(first.std() and second.std() > 0.1 and np.corrcoef(first, second)[0, 1] > 0.8)


def beyond_boxes(evidence: Evidence, head: TensorSpec, table: Table) -> str | None:
    """Why the columns after the box cannot all be read as scores, if they cannot."""
    if task := TASKS_BEYOND_BOXES.get(evidence.metadata.get("task", "")):
        return f"its metadata says that it is a {task} model"
    if find_prototypes(evidence):
        return "it has an output of masks beside its boxes, as a segmentation model does"
    if count_score_columns(table) < table.shape[1] - 4:
        return (
            f"the output {describe(head)} holds more than boxes and scores from 0 to 1, "
            "as a segmentation or pose head does"
        )
    return None


def detector_preprocess(
    evidence: Evidence,
    channels: Literal["RGB", "BGR"],
    resize: Literal["letterbox", "top-left"],
    std: Sequence[float],
) -> Preprocess:
    image = evidence.image
    tables = [fixed_shape(output)[1:] for output in evidence.outputs if len(output.shape) == 3]
    grids = [
        find_strides(image, n, per_cell) for sizes in tables for n in sizes for per_cell in (1, 3)
    ]
    scaled_mean, scaled_std = image.scaling([0.0], std)
    return Preprocess(
        input=image.spec.name,
        height=image.height,
        width=image.width,
        layout=image.layout,
        channels="L" if image.channels == 1 else channels,
        resize=resize,
        interpolation="linear",
        mean=scaled_mean,
        std=scaled_std,
        pad_value=114.0,
        sizing="trimmed",
        stride=max((strides[-1] for strides in grids if strides), default=32),
    )
