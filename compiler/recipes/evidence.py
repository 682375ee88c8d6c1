"""What a recipe may look at to recognise a model, and the form of its answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from sdk.manifest import TensorSpec
from sdk.recipe import Recipe
from sdk.text import printable

Probe = Callable[[dict[str, NDArray[Any]]], dict[str, NDArray[Any]]]
FLOATS = ("float16", "float32", "float64")


class Misfit(Exception):
    """Why a recipe does not suit the model, as a clause."""


class NearMiss(Misfit):
    """The model is a relative of the recipe's family, so this reason is the one worth telling."""


@dataclass(frozen=True)
class Match:
    recipe: Recipe
    classes: int
    summary: str
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class ImageInput:
    spec: TensorSpec
    batch: int
    height: int
    width: int
    channels: int
    layout: Literal["NCHW", "NHWC"]

    def scaling(
        self, mean: Sequence[float], std: Sequence[float]
    ) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Fits a colour normalisation to this input; 8-bit inputs take the pixels themselves."""
        if self.spec.dtype not in FLOATS:
            mean, std = [128.0 if self.spec.dtype == "int8" else 0.0], [1.0]

        def per_channel(values: Sequence[float]) -> tuple[float, ...]:
            if len(values) != self.channels:
                values = [sum(values) / len(values)] * self.channels
            return tuple(round(float(value), 6) for value in values)

        return per_channel(mean), per_channel(std)


def describe(spec: TensorSpec) -> str:
    return printable(f"'{spec.name}' ({spec.dtype} {'x'.join(map(str, spec.shape)) or 'scalar'})")


def fixed_shape(spec: TensorSpec) -> tuple[int, ...]:
    """The shape, or () where a dimension is symbolic or empty."""
    sizes = tuple(size for size in spec.shape if isinstance(size, int) and size > 0)
    return sizes if len(sizes) == len(spec.shape) else ()


def find_image_input(inputs: Sequence[TensorSpec]) -> ImageInput:
    if len(inputs) != 1:
        raise Misfit(f"the model has {len(inputs)} inputs, not one picture")
    spec, shape = inputs[0], fixed_shape(inputs[0])
    if len(shape) == 4 and spec.dtype in (*FLOATS, "uint8", "int8"):
        if shape[1] in (1, 3):
            return ImageInput(spec, shape[0], shape[2], shape[3], shape[1], "NCHW")
        if shape[3] in (1, 3):
            return ImageInput(spec, shape[0], shape[1], shape[2], shape[3], "NHWC")
    raise Misfit(
        f"the input {describe(spec)} is not a batch of pictures "
        "(NCHW or NHWC of a fixed size, 1 or 3 channels, floats or bytes)"
    )


@dataclass
class Evidence:
    image: ImageInput
    outputs: Sequence[TensorSpec]
    metadata: Mapping[str, str]
    label_count: int | None
    # The user named the recipe, so it need only be possible, not likely.
    named: bool
    probe: Probe
    _answers: dict[tuple[float, float], dict[str, NDArray[Any]]] = field(default_factory=dict)

    def float_outputs(self) -> list[TensorSpec]:
        """The outputs that hold floats for each picture of the batch."""
        batch = (self.image.batch,)
        return [
            out for out in self.outputs if out.dtype in FLOATS and fixed_shape(out)[:1] == batch
        ]

    def describe_outputs(self) -> str:
        more = ", ..." if len(self.outputs) > 4 else ""
        return ", ".join(map(describe, self.outputs[:4])) + more

    def answer(self, output: TensorSpec, low: float, high: float) -> NDArray[np.float64]:
        """The source model's output for one picture of seeded noise between low and high."""
        spec = self.image.spec
        if (low, high) not in self._answers:
            least, most = {"uint8": (0, 255), "int8": (-128, 127)}.get(spec.dtype, (low, high))
            noise = np.random.default_rng(0).uniform(least, most, fixed_shape(spec))
            self._answers[low, high] = self.probe({spec.name: noise.astype(spec.dtype)})
        return np.asarray(self._answers[low, high][output.name][0], np.float64)


def within_0_and_1(values: NDArray[np.float64]) -> bool:
    # The slack allows for approximated sigmoids and half precision.
    return bool(np.all((values >= -1e-3) & (values <= 1 + 1e-3)))
