"""The inputs that a build is verified on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdk.executor import Executor, Tensors
from sdk.manifest import TensorSpec, static_shape
from sdk.recipe import Recipe
from sdk.text import printable

MOST_PICTURES = 16
_GENERATED = 2


def samples(
    executor: Executor,
    inputs: Sequence[TensorSpec],
    recipe: Recipe | None,
    pictures: Sequence[Path],
    say: Callable[[str], None],
) -> Iterator[tuple[str, Tensors]]:
    """Named inputs. The first is always generated: it goes into the package, as no photo should."""
    if pictures and recipe is None:
        say("--images is not used: without a recipe, a picture cannot become an input.")
        pictures = []
    if len(pictures) > MOST_PICTURES:
        say(f"Using {MOST_PICTURES} of the {len(pictures)} pictures.")
        pictures = [pictures[i * len(pictures) // MOST_PICTURES] for i in range(MOST_PICTURES)]

    for seed in range(1 if pictures else _GENERATED):
        random = np.random.default_rng(seed)
        if recipe is None:
            feeds = {spec.name: _tensor(random, spec, signed=seed > 0) for spec in inputs}
        else:
            how = recipe.preprocess
            feeds = {how.input: executor.prepare(how, _picture(random, how.height, how.width))}
            # Each place of a batch gets its own picture, or a mix-up between them would not show.
            for place in feeds[how.input][1:]:
                place[...] = executor.prepare(how, _picture(random, how.height, how.width))[0]
        yield "a generated input", feeds
    for path in pictures:
        assert recipe is not None
        yield (
            printable(path.name),
            {recipe.preprocess.input: executor.prepare(recipe.preprocess, path)},
        )


def _tensor(random: np.random.Generator, spec: TensorSpec, signed: bool) -> NDArray[Any]:
    shape, dtype = static_shape(spec), np.dtype(spec.dtype)
    if dtype.kind == "f":
        # Few distinct values compress well. The half step keeps them off zero.
        steps = random.integers(-256 if signed else 0, 256, shape)
        return np.asarray((steps + 0.5) / 256, dtype)
    if dtype.kind == "b":
        return np.asarray(random.integers(0, 2, shape), dtype)
    # Bytes are pixels; wider integers tend to be counts or indices, so they stay small.
    return np.asarray(random.integers(1, 128 if dtype.itemsize == 1 else 3, shape), dtype)


def _picture(random: np.random.Generator, height: int, width: int) -> NDArray[np.uint8]:
    """Overlapping rectangles of every size: edges and flat areas, as in a photo."""
    picture = np.empty((height, width, 3), np.uint8)
    picture[:] = random.integers(0, 256, 3)
    for count in range(1, 400):
        top, left = random.integers(0, (height, width))
        rows, columns = (1 + random.random(2) * (height, width) / count**0.5).astype(int)
        picture[top : top + rows, left : left + columns] = random.integers(0, 256, 3)
    return picture
