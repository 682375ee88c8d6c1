"""DETR and its relatives: class logits and a box of fractions for each of a set of queries."""

from __future__ import annotations

from dataclasses import replace

from compiler.recipes.classifier import NORMALISATIONS, whole_picture
from compiler.recipes.detection import Table
from compiler.recipes.evidence import Evidence, within_0_and_1
from compiler.recipes.match import FLOATS, Match, Misfit, NearMiss, describe
from compiler.recipes.processor import declared_preprocess
from sdk.manifest import TensorSpec
from sdk.recipe import Preprocess, Recipe

_PROBED_SIDE = 640
_SHORTEST_EDGE, _LONGEST_EDGE = 800, 1333
# Detectors with anchors have more rows than this, and need their boxes suppressed.
_MOST_QUERIES = 1500
_TYPES_WITH_NO_OBJECT = ("detr", "yolos", "table-transformer")
_COCO_CLASSES, _COCO_IDS = 80, 91


def match_detr(evidence: Evidence) -> Match:
    if sum(len(out.shape) == 3 and out.dtype in FLOATS for out in evidence.outputs) < 2:
        raise _wrong_outputs(evidence)
    evidence = evidence.sized(_PROBED_SIDE)
    scores, boxes = _find_outputs(evidence)
    logits = evidence.answer(scores, 0, 1)
    activated = within_0_and_1(logits)
    corners = evidence.answer(boxes, 0, 1).reshape(-1, 2, 2)
    unlike = activated or len(logits) > _MOST_QUERIES or (corners[:, 1] > corners[:, 0]).all()
    if unlike and not (evidence.named or boxes.name == "pred_boxes"):
        raise NearMiss(
            f"{describe(scores)} and {describe(boxes)} are not clearly DETR's logits and box "
            "centres (--recipe detr reads them so)"
        )
    notes: list[str] = []
    no_object = _has_no_object(evidence, logits, notes)
    classes = logits.shape[1] - no_object
    activation = "none" if activated else "softmax" if no_object else "sigmoid"
    usual = _usual_preprocess(evidence, real_time=not no_object and classes == _COCO_CLASSES)
    preprocess = declared_preprocess(evidence.metadata, evidence.image, usual, notes)
    notes.append(
        "The preprocessing comes from the model's metadata."
        if preprocess
        else "Assumed this preprocessing, which the model does not state."
    )
    options = {
        "scores": scores.name,
        "boxes": boxes.name,
        "activation": activation,
        "no_object": no_object,
    }
    kind = "and a no-object class" if no_object else "scored apart"
    summary = f"a detection transformer of {len(logits)} queries and {classes} classes {kind}"
    return Match(Recipe("detr", preprocess or usual, "detr", options), classes, summary, notes)


def _wrong_outputs(evidence: Evidence) -> Misfit:
    return Misfit(
        "it needs logits (batch x queries x classes) and boxes from 0 to 1 (batch x queries x 4), "
        f"and gets {evidence.describe_outputs()}"
    )


def _find_outputs(evidence: Evidence) -> tuple[TensorSpec, TensorSpec]:
    """Exports may add hidden states and each layer's boxes, so the usual names come first."""

    def only(found: list[TensorSpec], *names: str) -> TensorSpec:
        found = [out for out in found if out.name in names] or found
        if len(found) != 1:
            raise _wrong_outputs(evidence)
        return found[0]

    tables = [out for out in evidence.float_outputs() if len(out.shape) == 3]
    fours = [out for out in tables if out.shape[2] == 4]
    boxes = only(
        [out for out in fours if within_0_and_1(evidence.answer(out, 0, 1))], "pred_boxes", "boxes"
    )
    others = [out for out in tables if out is not boxes and out.shape[1] == boxes.shape[1]]
    return only(others, "logits", "pred_logits"), boxes


def _has_no_object(evidence: Evidence, logits: Table, notes: list[str]) -> bool:
    columns = int(logits.shape[1])
    if columns == 1:
        return False
    if evidence.metadata.get("model_type") in _TYPES_WITH_NO_OBJECT:
        return True
    if evidence.label_count in (columns - 1, columns):
        return evidence.label_count == columns - 1
    if columns in (_COCO_CLASSES, _COCO_IDS, _COCO_IDS + 1):
        return columns == _COCO_IDS + 1
    # In noise, a trained model finds nothing, and says so loudly if it has a class for that.
    last_wins = (logits.argmax(axis=1) == columns - 1) & (logits[:, -1] > 0)
    no_object = bool(last_wins.mean() > 0.5)
    notes.append(
        f"Assumed that the last class {'means' if no_object else 'does not mean'} 'no object'; "
        "the number of names in --labels FILE settles it."
    )
    return no_object


def _usual_preprocess(evidence: Evidence, real_time: bool) -> Preprocess:
    """RT-DETR, which counts COCO's classes as 80, takes a square of unnormalised pixels."""
    image = evidence.image
    if real_time:
        return whole_picture(image, NORMALISATIONS["imagenet-0-to-1"])
    is_free = image.open_sides and not evidence.stated_size()
    if is_free and evidence.runs_at(_SHORTEST_EDGE, _SHORTEST_EDGE):
        image = image.with_sides(_SHORTEST_EDGE, _SHORTEST_EDGE)
    usual = whole_picture(image, NORMALISATIONS["imagenet"])
    longest = image.height * _LONGEST_EDGE // _SHORTEST_EDGE
    return replace(usual, sizing="edges", longest_edge=longest)
