"""The inputs that a DPU compile calibrates and measures on, each as a run of the float build."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from compiler.options import ImageFile
from compiler.passes.values import Array
from compiler.quantize.stages import MOST_CALIBRATION_INPUTS
from compiler.verification.samples import spread
from sdk.executor import Executor, Tensors
from sdk.images import load_pixels
from sdk.prediction import Predictor
from sdk.recipe import Recipe
from sdk.results import Result

# Only a picture has a result.
Sample = Callable[[], Result | None]

_MOST_MEASURED = 32
# A classifier has one result a picture, and a dozen of those would decide by chance.
_CLASSIFIED, _VIEWS = 48, 5


class Samples(NamedTuple):
    calibration: list[Sample]
    measured: list[Sample]


def samples_for(
    floats: Executor, recipe: Recipe | None, pictures: Sequence[ImageFile], given: Sequence[Tensors]
) -> Samples:
    def on_tensors(feeds: Tensors) -> None:
        floats.run(feeds)

    def on_picture(file: ImageFile, view: int | None = None) -> Result:
        assert recipe is not None
        picture = file.path if view is None else _view(load_pixels(file.path, file.bits), view)
        return Predictor(floats, recipe, (), {}, file.bits).predict([picture])[0]

    samples: list[Sample] = [partial(on_tensors, x) for x in spread(given, MOST_CALIBRATION_INPUTS)]
    samples += [partial(on_picture, file) for file in pictures]
    if recipe is None or recipe.decoder != "classification":
        return Samples(samples, spread(samples, _MOST_MEASURED))
    measured = spread(samples, _CLASSIFIED)
    measured += [partial(on_picture, file, view) for view in range(_VIEWS) for file in pictures]
    return Samples(samples, measured[:_CLASSIFIED])


def _view(pixels: Array, number: int) -> Array:
    """The mirror image, and then three quarters from each corner."""
    if number == 0:
        return pixels[:, ::-1]
    rows, columns = (side // 4 for side in pixels.shape[:2])
    top, left = rows * (number % 2), columns * (number // 2 % 2)
    return pixels[top : len(pixels) - rows + top, left : pixels.shape[1] - columns + left]
