"""Picks the recipe and the labels for a model, and tells the user what was chosen and assumed."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from compiler.errors import CompileError
from compiler.recipes.built_in import match_built_in
from compiler.recipes.custom import match_file
from compiler.recipes.evidence import Evidence, Probe
from compiler.recipes.image_input import find_image_input
from compiler.recipes.labels import Labels, choose_labels, labels_from_metadata, labels_from_user
from compiler.recipes.match import Misfit
from compiler.recipes.open_dimensions import settle_open_dimensions
from compiler.recipes.quantized import in_real_numbers, read_scales
from compiler.recipes.recipe_file import RecipeFile, read_recipe
from sdk.manifest import TensorSpec
from sdk.recipe import Preprocess, Recipe
from sdk.text import printable


def read_request(
    recipe: str | RecipeFile,
    labels: str | os.PathLike[str] | Sequence[str] | Labels | None,
) -> tuple[str | RecipeFile, Labels | None]:
    """Reads and checks the user's recipe and labels, which takes no model."""
    recipe = read_recipe(recipe)
    if labels is None and isinstance(recipe, RecipeFile):
        return recipe, recipe.read_labels()
    return recipe, labels_from_user(labels)


def choose_recipe(
    name: str | RecipeFile,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    metadata: Mapping[str, str],
    labels: str | os.PathLike[str] | Sequence[str] | Labels | None,
    probe: Probe,
    say: Callable[[str], None],
) -> tuple[Recipe | None, tuple[str, ...] | None]:
    """Returns the recipe (None for tensors only) and the labels. `probe` runs the source model."""
    name, given = read_request(name, labels)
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
        if isinstance(name, RecipeFile):
            match, evidence = match_file(name, evidence)
        else:
            match = match_built_in(name, evidence)
        preprocess, size_notes = settle_open_dimensions(evidence, match)
        if image.mask_input:
            if preprocess.resize not in ("stretch", "center-crop"):
                raise Misfit("the model has 2 inputs, not one picture")
            preprocess = replace(preprocess, mask_input=image.mask_input.name)
    except Misfit as misfit:
        if isinstance(name, RecipeFile):
            problem = printable(f"The recipe {name} does not fit this model: {misfit}.")
            raise CompileError(problem) from misfit.__cause__
        if name != "auto":
            raise CompileError(
                f"The recipe {name} does not fit this model: {misfit}. "
                "Try --recipe auto, or --recipe raw for tensors only."
            ) from None
        say(f"Recipe raw: tensors only, through run(). No built-in recipe fits: {misfit}.")
        return None, unused_labels

    say(printable(f"Recipe {match.recipe.name}: {match.summary}."))
    say(f"Pictures: {_describe_preprocess(preprocess)}.")
    for note in (*size_notes, *match.notes):
        say(printable(note))
    recipe = replace(match.recipe, preprocess=preprocess)
    if scales := read_scales(metadata, outputs):
        recipe = replace(recipe, options={**recipe.options, "quantization": scales})
    return recipe, choose_labels(given, embedded, match, say)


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
