"""Semantic segmentation: a class id, or a score for each class, on a grid over the picture."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from compiler.recipes.classifier import NORMALISATIONS, Normalisation, whole_picture
from compiler.recipes.evidence import Evidence, fixed_shape, within_0_and_1
from compiler.recipes.match import FLOATS, Match, Misfit, NearMiss, describe
from compiler.recipes.processor import declared_preprocess
from sdk.manifest import TensorSpec
from sdk.recipe import Preprocess, Recipe

NAME = "semantic-segmentation"
_USUAL_SIDE = 512
_COARSEST_STRIDE = 32
_SMALLEST_LIKELY_SIDE = 64
# Cityscapes, Pascal VOC and ADE20K.
_WELL_KNOWN_COUNTS = (19, 21, 150)
# With these many channels, a map of the picture's size is more likely a picture or features.
_UNLIKELY_COUNTS = (3, 16, 32, 64, 128, 256)


class _Grid(NamedTuple):
    output: TensorSpec
    layout: str
    channels: int
    rows: int
    columns: int


def match_segmentation(evidence: Evidence) -> Match:
    if not all(len(output.shape) in (3, 4) for output in evidence.outputs):
        raise _wrong_outputs(evidence)
    evidence = evidence.sized(_USUAL_SIDE)
    grids = [grid for output in evidence.outputs if (grid := _as_grid(evidence, output))]
    # An auxiliary head has the main one's form, and comes after it.
    alike = len(grids) == len(evidence.outputs) and len({g.channels for g in grids} - {1}) < 2
    if not grids or not (alike or evidence.named):
        raise _wrong_outputs(evidence)
    grid = grids[0]
    notes: list[str] = []
    holds_ids = grid.channels == 1
    if holds_ids:
        classes = max(_count_ids(evidence, grid), evidence.stated_class_count() or 0)
        summary = "a class id"
    else:
        classes = grid.channels
        if not evidence.named:
            _require_scores(evidence, grid, notes)
        summary = f"scores of {classes} classes"
    options = {
        "output": grid.output.name,
        "layout": grid.layout,
        "holds": "ids" if holds_ids else "scores",
    }
    recipe = Recipe(NAME, _preprocess(evidence, notes), "segmentation", options)
    summary += f" for each of {grid.rows}x{grid.columns} cells"
    is_counted = not holds_ids or classes == evidence.stated_class_count()
    return Match(recipe, classes, summary, notes, classes_are_counted=is_counted)


def _wrong_outputs(evidence: Evidence) -> Misfit:
    return Misfit(
        "it needs class ids or float scores of several classes, on a grid of the picture's shape, "
        f"and gets {evidence.describe_outputs()}"
    )


def _as_grid(evidence: Evidence, output: TensorSpec) -> _Grid | None:
    image, shape = evidence.image, fixed_shape(output)
    if shape[:1] != (image.batch,):
        return None
    if len(shape) == 3:
        readings = [_Grid(output, "NHW", 1, *shape[1:])]
    else:
        readings = [
            _Grid(output, "NCHW", shape[1], shape[2], shape[3]),
            _Grid(output, "NHWC", shape[3], shape[1], shape[2]),
        ]

    def fits(grid: _Grid) -> bool:
        covers = 1 < grid.rows <= image.height <= grid.rows * _COARSEST_STRIDE
        slack = 1 + image.width / image.height
        return (
            covers
            and abs(grid.rows * image.width / image.height - grid.columns) < slack
            and (grid.channels == 1 or output.dtype in FLOATS)
        )

    def doubt(grid: _Grid) -> tuple[bool, int, bool]:
        skew = abs(grid.rows * image.width - grid.columns * image.height)
        return grid.channels != evidence.label_count, skew, grid.layout != image.layout

    return min(filter(fits, readings), key=doubt, default=None)


def _count_ids(evidence: Evidence, grid: _Grid) -> int:
    """The least number of classes that the model can have."""
    ids = evidence.answer(grid.output, 0, 1)
    if not np.isfinite(ids).all() or (ids != np.rint(ids)).any() or ids.min() < 0:
        raise Misfit(f"the output {describe(grid.output)} does not hold class ids")
    # Bytes and floats could be a grey picture, and a small grid of integers anything.
    likely = grid.output.dtype in ("int32", "int64") and grid.rows >= _SMALLEST_LIKELY_SIDE // 4
    if not (likely or evidence.named or ids.max() < (evidence.label_count or 0)):
        raise NearMiss(f"{describe(grid.output)} may hold class ids (--recipe {NAME} reads it so)")
    return int(ids.max()) + 1


def _require_scores(evidence: Evidence, grid: _Grid, notes: list[str]) -> None:
    """Any convolution gives such a grid, so something more must speak for classes."""
    if evidence.label_count == grid.channels or evidence.metadata.get("task") == NAME:
        return
    image = evidence.image
    if min(image.height, image.width) < _SMALLEST_LIKELY_SIDE:
        raise _wrong_outputs(evidence)
    scores = evidence.answer(grid.output, 0, 1)
    totals = scores.sum(axis=0 if grid.layout == "NCHW" else -1)
    if within_0_and_1(scores) and np.allclose(totals, 1, atol=0.01):
        return
    full_size = grid.rows == image.height and grid.channels not in _UNLIKELY_COUNTS
    if not (full_size or grid.channels in _WELL_KNOWN_COUNTS):
        raise NearMiss(
            f"its outputs are {evidence.describe_outputs()} (if these are class scores, pass "
            f"--recipe {NAME})"
        )
    notes.append(
        f"Assumed that {describe(grid.output)} holds class scores; if not, pass --recipe raw."
    )


def _preprocess(evidence: Evidence, notes: list[str]) -> Preprocess:
    image = evidence.image
    # Channels last is the mark of TensorFlow's DeepLab.
    name = "imagenet" if image.layout == "NCHW" else "imagenet-minus-1-to-1"
    usual = whole_picture(image, NORMALISATIONS[name])
    declared = declared_preprocess(evidence.metadata, image, usual, notes)
    if declared is None and (stated := evidence.stated_normalisation()):
        declared = whole_picture(image, Normalisation(*stated))
    if declared is None:
        notes.append("Assumed this preprocessing, which the model does not state.")
        return usual
    cropped = declared.resize == "center-crop" or declared.crop_fraction < 1
    uncropped = ", without its crop, so that every pixel gets a class" * cropped
    notes.append(f"The preprocessing comes from the model's metadata{uncropped}.")
    return replace(declared, resize="stretch", crop_fraction=1.0)
