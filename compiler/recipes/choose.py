"""Picks the recipe and the labels for a model, and tells the user what was chosen and assumed."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from compiler.errors import CompileError
from compiler.recipes.classifier import NORMALISATIONS, match_classifier
from compiler.recipes.detr import match_detr
from compiler.recipes.end2end import match_end2end
from compiler.recipes.evidence import Evidence, Probe
from compiler.recipes.image_input import find_image_input
from compiler.recipes.labels import choose_labels, labels_from_metadata, labels_from_user
from compiler.recipes.match import Match, Misfit, NearMiss
from compiler.recipes.open_dimensions import settle_open_dimensions
from compiler.recipes.quantized import in_real_numbers, read_scales
from compiler.recipes.score_hints import with_score_hints
from compiler.recipes.segmentation import match_segmentation
from compiler.recipes.tensorflow_detection import match_object_detection, match_ssd
from compiler.recipes.torchvision_detection import match_torchvision
from compiler.recipes.yolov3_nms import match_yolov3_nms
from compiler.recipes.yolov5 import match_yolov5
from compiler.recipes.yolov8 import match_yolov8
from compiler.recipes.yolox import match_yolox
from sdk.manifest import TensorSpec
from sdk.recipe import Preprocess, Recipe
from sdk.text import printable

Matcher = Callable[[Evidence], Match]

# `auto` tries these in order, and then semantic segmentation and a classifier.
_DETECTORS: dict[str, Matcher] = {
    "tf-object-detection": match_object_detection,
    "ssd": match_ssd,
    "torchvision-detection": match_torchvision,
    "detr": match_detr,
    "yolo-end2end": match_end2end,
    "yolox": match_yolox,
    "yolov5": match_yolov5,
    "yolov8-seg": partial(match_yolov8, masks=True),
    "yolov8": match_yolov8,
}
_NAMED: dict[str, Matcher] = {
    **{name: partial(match_classifier, name=name) for name in NORMALISATIONS},
    **_DETECTORS,
    "yolo11": match_yolov8,
    "yolo11-seg": _DETECTORS["yolov8-seg"],
    "yolov3-nms": match_yolov3_nms,
    "semantic-segmentation": match_segmentation,
}
RECIPE_NAMES = ("auto", "raw", *_NAMED)


def choose_recipe(
    name: str,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    metadata: Mapping[str, str],
    labels: str | os.PathLike[str] | Sequence[str] | None,
    probe: Probe,
    say: Callable[[str], None],
) -> tuple[Recipe | None, tuple[str, ...] | None]:
    """Returns the recipe (None for tensors only) and the labels. `probe` runs the source model."""
    _check_name(name)
    given = labels_from_user(labels, say)
    unused_labels = given.names if given else None
    if name == "raw":
        say("Recipe raw: tensors only, through run().")
        return None, unused_labels

    embedded = None if given else labels_from_metadata(metadata, say)
    known = given or embedded
    try:
        count = len(known.names) if known else None
        image = find_image_input(inputs)
        evidence = Evidence(image, outputs, metadata, count, name != "auto", probe)
        evidence = in_real_numbers(evidence)
        if image.size_input and name not in ("auto", "yolov3-nms"):
            raise Misfit("the model has 2 inputs, not one picture")
        match = _NAMED[name](evidence) if evidence.named else _recognise(evidence)
        match = with_score_hints(match, evidence)
        preprocess, size_notes = settle_open_dimensions(evidence, match)
        if image.mask_input:
            if preprocess.resize not in ("stretch", "center-crop"):
                raise Misfit("the model has 2 inputs, not one picture")
            preprocess = replace(preprocess, mask_input=image.mask_input.name)
    except Misfit as misfit:
        if name != "auto":
            raise CompileError(
                f"The recipe {name} does not fit this model: {misfit}. "
                "Try --recipe auto, or --recipe raw for tensors only."
            ) from None
        say(f"Recipe raw: tensors only, through run(). No built-in recipe fits: {misfit}.")
        return None, unused_labels

    say(f"Recipe {match.recipe.name}: {match.summary}.")
    say(f"Pictures: {_describe_preprocess(preprocess)}.")
    for note in (*size_notes, *match.notes):
        say(note)
    recipe = replace(match.recipe, preprocess=preprocess)
    if scales := read_scales(metadata, outputs):
        recipe = replace(recipe, options={**recipe.options, "quantization": scales})
    return recipe, choose_labels(given, embedded, match, say)


def _check_name(name: str) -> None:
    if name in RECIPE_NAMES:
        return
    shown = printable(str(name))
    choices = ", ".join(RECIPE_NAMES)
    if shown.lower().endswith(".toml"):
        raise CompileError(
            f"Recipe files such as {shown} are not available yet. Choose one of: {choices}."
        )
    raise CompileError(f"There is no recipe called '{shown}'. Choose one of: {choices}.")


def _recognise(evidence: Evidence) -> Match:
    if evidence.image.size_input:
        return match_yolov3_nms(evidence)
    reason = Misfit(f"its outputs are {evidence.describe_outputs()}")
    for matcher in (*_DETECTORS.values(), match_segmentation, match_classifier):
        try:
            return matcher(evidence)
        except NearMiss as near_miss:
            reason = near_miss
        except Misfit:
            continue
    raise reason


def _describe_preprocess(preprocess: Preprocess) -> str:
    def numbers(values: Sequence[float]) -> str:
        if len(set(values)) == 1:
            return f"{values[0]:g}"
        return f"[{', '.join(f'{value:g}' for value in values)}]"

    placing = {
        "letterbox": "scaled to fit and centred",
        "top-left": "scaled to fit at the top left",
        "center-crop": f"the central {100 * preprocess.crop_fraction:g}%",
        "stretch": "stretched",
    }[preprocess.resize]
    if preprocess.resize == "stretch" and preprocess.crop_fraction < 1:
        placing += f", the central {100 * preprocess.crop_fraction:g}%"
    channels = "grey" if preprocess.channels == "L" else preprocess.channels
    bound = "" if preprocess.sizing == "whole" else "up to "
    size = f"{bound}{preprocess.height}x{preprocess.width}"
    if preprocess.sizing == "edges":
        size, placing = "their own shape,", f"scaled to a shorter side of {preprocess.height}"
    return (
        f"{size} {channels} ({preprocess.layout}), "
        f"{placing}, (pixel - {numbers(preprocess.mean)}) / {numbers(preprocess.std)}"
    )
