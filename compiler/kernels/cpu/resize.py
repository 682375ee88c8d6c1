"""Nearest, linear and cubic resizing along any axes, by ONNX's coordinate rules."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

from tvm import tirx

from compiler.kernels.builder import Kernel, KernelBuilder
from compiler.kernels.cpu.elementwise import fill
from compiler.kernels.epilogue import Epilogue
from compiler.kernels.expressions import (
    Expr,
    Index,
    at_least,
    at_most,
    cast,
    constant,
    lanes_of,
    like,
    positions,
    select,
    splat,
)
from compiler.targets import Target
from compiler.views import View

COORDINATE_RULES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
# A coordinate this near the middle of two pixels missed it only by rounding. As in ONNX Runtime.
_TIE = 1e-6


@dataclass(frozen=True)
class Sampling:
    """The attributes of ONNX's Resize, under their own names."""

    mode: str
    coordinate_transformation_mode: str
    nearest_mode: str
    cubic_coeff_a: float
    exclude_outside: bool
    extrapolation_value: float
    antialias: bool


@dataclass(frozen=True)
class AxisScale:
    # None where the sizes alone give it.
    scale: float | None
    region: tuple[float, float] = (0.0, 1.0)


def count_taps(sampling: Sampling, axis: AxisScale) -> int:
    if sampling.mode == "nearest":
        return 1
    return 2 * math.ceil((2 if sampling.mode == "cubic" else 1) / _narrowing(sampling, axis))


def resize(
    target: Target,
    source: View,
    sampling: Sampling,
    axes: Mapping[int, AxisScale],
    epilogue: Epilogue,
) -> Kernel:
    kernel = KernelBuilder("resize", target)
    image = kernel.bind(source)
    resized = [kernel.size(dim) for dim in epilogue.output.shape]
    working = "float64" if source.dtype == "float64" else "float32"

    def sample(index: list[Index], vector_axis: int, lanes: int) -> Expr:
        choices, outside = [], []
        for axis, scale in axes.items():
            position = positions(index[axis], lanes if axis == vector_axis else 1)
            sizes = _as_float(image.shape[axis]), _as_float(resized[axis])
            at = kernel.let(_coordinate(sampling, scale, _as_float(position), *sizes))
            choices.append(_taps(kernel, sampling, scale, at, kernel.let(sizes[0] - 1.0)))
            outside.append(tirx.Or(at < 0.0, at > sizes[0] - 1.0))

        terms = []
        for taps in itertools.product(*choices):
            for axis, (place, _) in zip(axes, taps, strict=True):
                index[axis] = place
            value = image.load(index, lanes, vector_axis)
            if sampling.mode != "nearest":
                weight = reduce(operator.mul, [cast(weight, working) for _, weight in taps])
                value = cast(value, working) * splat(weight, lanes)
            terms.append(value)
        result = cast(reduce(operator.add, terms), source.dtype)
        if sampling.coordinate_transformation_mode == "tf_crop_and_resize":
            beyond = cast(constant(sampling.extrapolation_value, "float32", lanes), source.dtype)
            for condition in outside:
                result = select(condition, beyond, result)
        return result

    cost = math.prod(count_taps(sampling, axis) for axis in axes.values())
    fill(kernel, epilogue, sample, cost)
    return kernel.finish()


def _as_float(index: Index) -> Expr:
    return cast(cast(index, "int32"), "float32")


def _narrowing(sampling: Sampling, axis: AxisScale) -> float:
    """Antialiasing stretches the filter by the inverse of this."""
    return min(axis.scale or 1.0, 1.0) if sampling.antialias else 1.0


def _coordinate(sampling: Sampling, axis: AxisScale, x: Expr, size: Expr, resized: Expr) -> Expr:
    """In float32, as the frameworks compute it: a nearest neighbour can hang on the last bit."""
    rule = sampling.coordinate_transformation_mode
    scale = resized / size if axis.scale is None else constant(axis.scale, "float32")
    if rule == "asymmetric":
        return x / scale
    if rule == "tf_half_pixel_for_nn":
        return (x + 0.5) / scale
    if rule == "align_corners":
        return select(resized > 1.0, x * (size - 1.0) / at_least(resized - 1.0, 1.0), 0.0)
    if rule == "tf_crop_and_resize":
        start, stop = axis.region
        step = x * (stop - start) * (size - 1.0) / at_least(resized - 1.0, 1.0)
        middle = (size - 1.0) * (0.5 * (start + stop))
        return select(resized > 1.0, (size - 1.0) * start + step, middle)
    centred = (x + 0.5) / scale - 0.5
    if rule == "pytorch_half_pixel":
        return select(resized > 1.0, centred, 0.0)
    if rule == "half_pixel_symmetric":
        return centred + size / 2.0 * (1.0 - resized / (scale * size))
    return centred


def _taps(
    kernel: KernelBuilder, sampling: Sampling, axis: AxisScale, at: Expr, last: Expr
) -> list[tuple[Index, Expr]]:
    """The source positions that one coordinate reads, with their weights."""

    def place(position: Expr) -> Index:
        inside = at_most(kernel.let(at_least(position, 0.0)), splat(last, lanes_of(at)))
        return kernel.let(cast(cast(inside, "int32"), "int64"))

    below = kernel.let(tirx.floor(at))
    if sampling.mode == "nearest":
        past_middle = kernel.let(at - below) - 0.5
        rounded = {
            "floor": below,
            "ceil": tirx.ceil(at),
            "round_prefer_floor": select(past_middle > _TIE, below + 1.0, below),
            "round_prefer_ceil": select(past_middle < -_TIE, below, below + 1.0),
        }
        return [(place(kernel.let(rounded[sampling.nearest_mode])), None)]

    half = count_taps(sampling, axis) // 2
    neighbours = [kernel.let(below + float(step)) for step in range(1 - half, half + 1)]
    weights = []
    for neighbour in neighbours:
        distance = kernel.let(tirx.abs(neighbour - at) * _narrowing(sampling, axis))
        weight = _filter(sampling, distance)
        if sampling.exclude_outside:
            weight = select(tirx.Or(neighbour < 0.0, neighbour > last), 0.0, weight)
        weights.append(kernel.let(weight))
    if sampling.exclude_outside or sampling.antialias:
        total = kernel.let(reduce(operator.add, weights))
        weights = [kernel.let(weight / total) for weight in weights]
    return list(zip(map(place, neighbours), weights, strict=True))


def _filter(sampling: Sampling, distance: Expr) -> Expr:
    if sampling.mode == "linear":
        return at_least(1.0 - distance, 0.0)
    a = sampling.cubic_coeff_a
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1.0
    far = ((distance - 5.0) * distance + 8.0) * distance * a - 4 * a
    return select(distance <= 1.0, near, select(distance < 2.0, far, like(0, distance)))
