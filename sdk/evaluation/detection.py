"""Box and mask mAP against a COCO annotation file."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from sdk.depth import as_bits
from sdk.errors import InputError
from sdk.evaluation.annotated_pictures import ORIENTATIONS, as_stored, check_size, is_file, locate
from sdk.evaluation.annotations import AnnotatedImage, in_id_order, key, read_dataset
from sdk.evaluation.category_classes import match_categories
from sdk.evaluation.coco_scores import (
    AveragePrecision,
    Record,
    average_precision,
    pycocotools,
    truth_record,
)
from sdk.evaluation.common import Pass, PathLike, Progress, check_choices, sample_result, shown
from sdk.model import Model
from sdk.replacing import replacing
from sdk.text import quoted

# Average precision rewards recall, so even very unlikely boxes count. COCO takes 100 a picture.
_DEFAULTS = {"score_threshold": 0.001, "max_detections": 100}


@dataclass(frozen=True)
class CocoReport:
    """Figures for the ``images`` that were scored; ``failures`` has the others.

    ``mask`` is None unless both the model and the annotations have masks.
    """

    images: int
    box: AveragePrecision
    mask: AveragePrecision | None
    matched_by: str
    options: dict[str, Any]
    failures: dict[str, str]
    notes: list[str]
    detections: list[Record] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return plain values, with the number of the detections in their place."""
        return {**asdict(replace(self, detections=[])), "detections": len(self.detections)}

    def save_detections(self, path: PathLike) -> None:
        """Write a COCO results file, with the annotation file's own ids."""
        try:
            with replacing(Path(path)) as file:
                file.write(json.dumps(self.detections).encode("ascii"))
        except OSError as error:
            raise InputError(f"Cannot write {shown(path)}: {error.strerror or error}.") from error


def evaluate_coco(
    model: Model,
    annotations: PathLike,
    images: PathLike,
    *,
    match: str | None = None,
    skip_unmatched: bool = False,
    orientation: str | None = None,
    limit: int | None = None,
    on_error: Callable[[InputError], None] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> CocoReport:
    """Score a detector's boxes, and its masks if it has any. Needs the ``eval`` extra.

    Args:
        model: A detector.
        annotations: A COCO annotation file.
        images: The folder that its file names start from.
        match: How classes find their categories: "name" (the default), "order" or "id".
        skip_unmatched: Leave out categories that match no class, which are otherwise an error.
        orientation: Whether pictures with an EXIF turn were annotated "upright" or as "stored".
        limit: Score only the file's first images.
        on_error: Takes the error of each picture that cannot be scored.
        progress: Takes the number of pictures; gives a context whose value has ``advance()``.
        **options: As for ``predict``; by default a score threshold of 0.001 and 100 detections.
    """
    check_choices(match, limit)
    if orientation not in (None, *ORIENTATIONS):
        raise InputError(f"orientation must be one of {quoted(ORIENTATIONS)}.")
    pycocotools()
    gives_masks = _gives_masks(model)
    options = {**_DEFAULTS, **{name: value for name, value in options.items() if value is not None}}
    model.predict([], **options)
    dataset, match = read_dataset(annotations), match or "name"
    keys, notes = match_categories(dataset, model.labels, match, skip_unmatched)
    category_ids = {class_id: dataset.categories[each].id for class_id, each in keys.items()}
    chosen = list(dataset.images.values())[:limit]
    shapes = [each.segmentation is not None for image in chosen for each in image.annotations]
    with_masks = gives_masks and any(shapes)

    run = Pass(on_error, progress)
    images_at = _find_pictures(chosen, Path(images), run)
    truths: dict[str, list[Record]] = {}
    found: dict[str, list[Record]] = {}
    bits = as_bits(options.get("bits"))
    load = partial(as_stored, bits=bits) if orientation == "stored" else None
    for path, result in run.results(model, list(images_at), options, load):
        if match == "order" and not model.labels and result.class_ids.max(initial=0) >= len(keys):
            raise InputError(
                f"The model has more classes than the {len(keys):,} categories, so they cannot be "
                "matched by order. Try --match id, or compile it with --labels."
            )
        # Not filter(): the categories may include classes that the model does not have.
        rows = [row for row, id_ in enumerate(result.class_ids.tolist()) if id_ in category_ids]
        size, known = result.image_size, result[rows]
        for image in images_at[path]:
            try:
                check_size(image.size, size, orientation)
                truth = [truth_record(each, size, with_masks) for each in image.annotations]
            except InputError as error:
                message = f"{shown(path)} has {size[0]} x {size[1]} pixels, but {error}."
                run.fail(path, InputError(message))
            else:
                truths[key(image.id)] = truth
                found[key(image.id)] = known.to_coco(image.id, category_ids)
    run.require_scored(len(truths))

    # In pycocotools' order, which settles equal scores.
    order = in_id_order(list(truths))
    keyed = [
        [{**one, "category_id": key(one["category_id"])} for one in found[id_]] for id_ in order
    ]
    names = {each: dataset.categories[each].name for each in keys.values()}
    scored = [truths[id_] for id_ in order], keyed, names
    box = average_precision(*scored, "bbox")
    if box.map is None:
        raise InputError(
            "The pictures that were scored have no annotations of the model's classes."
        )
    mask = average_precision(*scored, "segm") if with_masks else None
    if gives_masks and not any(shapes):
        notes.append("The annotations have no masks, so only boxes were scored.")
    elif with_masks and not all(shapes):
        notes.append(f"Annotations left out of mask mAP for lack of a mask: {shapes.count(False)}.")
    detections = [record for id_ in order for record in found[id_]]
    notes = dataset.notes + notes
    return CocoReport(len(order), box, mask, match, options, run.failures, notes, detections)


def _gives_masks(model: Model) -> bool:
    sample = sample_result(model, {})
    if sample.class_map is not None:
        raise InputError("Semantic segmentation cannot be scored: COCO's mAP needs objects.")
    if sample.boxes is None:
        raise InputError(
            "COCO annotations are for detectors, and this model is a classifier. "
            "Score it on class folders: --images DIR without --coco."
        )
    return sample[:0].masks is not None


def _find_pictures(
    images: list[AnnotatedImage], folder: Path, run: Pass
) -> dict[Path, list[AnnotatedImage]]:
    paths = locate((image.file_name for image in images), folder)
    images_at = defaultdict(list)
    for image in images:
        images_at[paths[image.file_name]].append(image)
    missing = [path for path in images_at if not is_file(path)]
    if len(missing) == len(images_at):
        raise InputError(
            f"None of the annotated pictures is in {shown(folder)}; the first would be "
            f"{shown(missing[0])}. Give --images the folder that the file names start from."
        )
    for path in missing:
        del images_at[path]
        run.fail(path, InputError(f"The annotated picture {shown(path)} is missing."))
    return images_at
