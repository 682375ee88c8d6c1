"""torchvision's R-CNNs, RetinaNet, FCOS and SSD, which resize and normalise inside."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from compiler.recipes import detection
from compiler.recipes.evidence import Evidence, within_0_and_1
from compiler.recipes.match import FLOATS, Match, Misfit, NearMiss, describe
from sdk.manifest import TensorSpec
from sdk.recipe import Recipe

_PROBED_SIDE = 320
# Mask heads give 14 to 56 cells a side.
_LARGEST_BOX_MASK = 56


def match_torchvision(evidence: Evidence) -> Match:
    scores, class_ids = _only(evidence, rank=1, floats=True), _only(evidence, rank=1, floats=False)
    if evidence.image.batch > 1:
        raise NearMiss("its outputs do not say which picture of the batch they belong to")
    evidence = evidence.sized(_PROBED_SIDE)
    answers = evidence.answers(0, 1)
    probed = [replace(out, shape=answers[out.name].shape) for out in evidence.outputs]
    boxes = _only(replace(evidence, outputs=probed), rank=2, floats=True, last=4)
    if len({len(answers[out.name]) for out in (boxes, scores, class_ids)}) > 1:
        raise NearMiss("its boxes, scores and class ids differ in number")
    if not within_0_and_1(np.asarray(answers[scores.name], np.float64)):
        raise NearMiss(f"the output {describe(scores)} does not hold scores from 0 to 1")

    options = {"boxes": boxes.name, "scores": scores.name, "class_ids": class_ids.name}
    options |= _mask_options(evidence, len(answers[boxes.name]))
    preprocess = detection.detector_preprocess(evidence, "RGB", "top-left", [255.0])
    preprocess = replace(preprocess, sizing="own", stride=1)
    summary = "a detector that chooses its own boxes" + (", with masks" * ("masks" in options))
    notes = ["Assumed that it normalises pictures itself, as torchvision's detectors do."]
    recipe = Recipe("torchvision-detection", preprocess, "torchvision", options)
    least_classes = int(answers[class_ids.name].max(initial=0)) + 1
    return Match(
        recipe, least_classes, summary, notes, classes_are_counted=False, takes_batches=False
    )


def _only(evidence: Evidence, rank: int, floats: bool, last: int | None = None) -> TensorSpec:
    """Outputs are told apart by type and shape: exports name and order them in many ways."""
    found = [
        out
        for out in evidence.outputs
        if len(out.shape) == rank and (out.dtype in FLOATS if floats else "int" in out.dtype)
        if last in (None, out.shape[-1])
    ]
    if len(found) != 1:
        raise Misfit(
            "it needs boxes (K x 4), integer class ids (K) and scores (K), "
            f"and gets {evidence.describe_outputs()}"
        )
    return found[0]


def _mask_options(evidence: Evidence, count: int) -> dict[str, str]:
    image = evidence.image
    for name, maps in evidence.answers(0, 1).items():
        if maps.ndim < 3 or maps.shape[:-2] not in ((count,), (count, 1)):
            continue
        height, width = maps.shape[-2:]
        if (height, width) == (image.height, image.width):
            return {"masks": name, "mask_extent": "input"}
        if 4 < height == width <= _LARGEST_BOX_MASK:
            return {"masks": name, "mask_extent": "box"}
    return {}
