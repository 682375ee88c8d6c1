"""YOLOv3 as the ONNX model zoo has it: told the picture's size, it undoes the letterbox itself."""

from __future__ import annotations

from dataclasses import replace

from compiler.recipes import detection
from compiler.recipes.evidence import Evidence
from compiler.recipes.match import FLOATS, Match, Misfit
from sdk.recipe import Recipe

_USUAL_SIDE = 416


def match_yolov3_nms(evidence: Evidence) -> Match:
    size_input = evidence.image.size_input
    if size_input is None:
        raise Misfit("it needs a second input, batch x 2, for the picture's height and width")
    misfit = Misfit(
        "it needs boxes (batch x B x 4), scores (batch x classes x B) and integer indices "
        f"(K x 3 or 1 x K x 3), and gets {evidence.describe_outputs()}"
    )
    if sum(len(out.shape) == 3 and out.dtype in FLOATS for out in evidence.outputs) != 2:
        raise misfit
    evidence = evidence.sized(_USUAL_SIDE)
    tables = [out for out in evidence.float_outputs() if len(out.shape) == 3]
    # With four classes the shapes still differ, unless there are four boxes too.
    pairs = [
        (boxes, scores)
        for boxes, scores in (tables, tables[::-1]) * (len(tables) == 2)
        if boxes.shape[1:] == (scores.shape[2], 4)
    ]
    indices = [out for out in evidence.outputs if "int" in out.dtype and out.shape[-1:] == (3,)]
    if not pairs or len(indices) != 1:
        raise misfit
    boxes, scores = pairs[0]

    # The zoo's own preprocessing: Pillow's bicubic filter, on the whole of a grey square.
    preprocess = replace(
        detection.detector_preprocess(evidence, "RGB", "letterbox", [255.0]),
        interpolation="antialiased-bicubic",
        pad_value=128.0,
        sizing="whole",
        size_input=size_input.name,
    )
    # The model has applied a score threshold of its own.
    names = {"boxes": boxes.name, "scores": scores.name, "indices": indices[0].name}
    recipe = Recipe("yolov3-nms", preprocess, "yolov3-nms", {**names, "score_threshold": 0.0})
    classes = int(scores.shape[1])
    summary = f"a YOLOv3 of {classes} classes that chooses its own boxes"
    return Match(recipe, classes, summary, takes_batches=False)
