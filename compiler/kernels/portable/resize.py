"""Nearest, linear and cubic resizing along any axes, by ONNX's coordinate rules."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from tvm import tirx

from compiler.graph.dims import Dim
from compiler.kernels.builder import Kernel, KernelBuilder
from compiler.kernels.epilogue import Epilogue
from compiler.kernels.expressions import (
    Expr,
    Index,
    as_index,
    at_least,
    at_most,
    cast,
    constant,
    element_type,
    lanes_of,
    like,
    minimum,
    positions,
    select,
    splat,
)
from compiler.kernels.portable.elementwise import Sample, builder_for, fill
from compiler.kernels.views import View
from compiler.targets import Target

COORDINATE_RULES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
# As in ONNX Runtime, a coordinate this close to the middle of two pixels counts as a tie.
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


# A constant, or a one-element view where it is computed at run time.
Number = float | View


@dataclass(frozen=True)
class AxisScale:
    """How one axis is resized. ``region`` is the crop of ``tf_crop_and_resize``."""

    # None if the scale is the ratio of the output's size to the input's.
    scale: Number | None
    region: tuple[Number, Number] = (0.0, 1.0)
    # If this is nonzero the scale is 1, because ONNX Runtime copies a tensor that keeps its shape.
    ignored: Dim = 0


@dataclass(frozen=True)
class Resizing:
    """A tensor to resize along the axes in ``scales``. Antialiasing allows only one axis."""

    source: View
    sampling: Sampling
    scales: Mapping[int, AxisScale]

    @property
    def cost(self) -> int:
        """About how many pixels a sample reads."""
        return int(support_size(self.sampling) ** (len(self.scales) + self.sampling.antialias))


@dataclass(frozen=True)
class _Axis:
    """One resized axis inside a kernel. All but ``length`` are float32."""

    length: Index
    size: Expr
    resized: Expr
    scale: Expr
    start: Expr
    stop: Expr


def support_size(sampling: Sampling) -> int:
    """Return how many pixels a sample reads along one axis, without antialiasing."""
    return {"nearest": 1, "linear": 2, "cubic": 4}[sampling.mode]


def resize(target: Target, terms: Sequence[Resizing], epilogue: Epilogue) -> Kernel:
    """Build a kernel that resizes each term to the output's shape, and adds them."""
    kernel = builder_for("resize", target)
    samplers = [_sampler(kernel, term, epilogue.output) for term in terms]

    def sample(index: list[Index], vector_axis: int, lanes: int) -> Expr:
        return reduce(operator.add, [each(list(index), vector_axis, lanes) for each in samplers])

    fill(kernel, epilogue, sample, sum(term.cost for term in terms))
    return kernel.finish()


def _sampler(kernel: KernelBuilder, term: Resizing, output: View) -> Sample:
    source, sampling = term.source, term.sampling
    image = kernel.bind(source)
    axes = {
        number: _bind(kernel, scale, image.shape[number], output.shape[number])
        for number, scale in term.scales.items()
    }
    working = "float64" if source.dtype == "float64" else "float32"

    def sample(index: list[Index], vector_axis: int, lanes: int) -> Expr:
        coordinates = []
        for number, axis in axes.items():
            position = positions(index[number], lanes if number == vector_axis else 1)
            at = _coordinate(sampling, axis, x := _as_float(position))
            if sampling.coordinate_transformation_mode == "tf_half_pixel_for_nn":
                # Only this rule would shift an axis whose scale turns out to be 1.
                at = select(tirx.EQ(axis.scale, like(1, axis.scale)), x, at)
            coordinates.append(kernel.let(at))

        def weighted_pixel(neighbours: Sequence[tuple[Index, Expr]]) -> Expr:
            for number, (place, _) in zip(axes, neighbours, strict=True):
                index[number] = place
            value = image.load(index, lanes, vector_axis)
            if sampling.mode == "nearest" or not neighbours:
                return value
            weight = reduce(operator.mul, [cast(weight, working) for _, weight in neighbours])
            return cast(value, working) * splat(weight, lanes)

        pairs = list(zip(axes.values(), coordinates, strict=True))
        if sampling.antialias and pairs:
            ((axis, at),) = pairs
            total = _antialiased(
                kernel, sampling, axis, at, weighted_pixel, constant(0, working, lanes)
            )
        else:
            choices = [_neighbours(kernel, sampling, axis, at) for axis, at in pairs]
            total = reduce(operator.add, map(weighted_pixel, itertools.product(*choices)))
        result = cast(total, source.dtype)
        if sampling.coordinate_transformation_mode == "tf_crop_and_resize":
            beyond = cast(constant(sampling.extrapolation_value, "float32", lanes), source.dtype)
            for axis, at in pairs:
                result = select(tirx.Or(at < 0.0, at > axis.size - 1.0), beyond, result)
        return result

    return sample


def _bind(kernel: KernelBuilder, given: AxisScale, length: Index, resized_length: Dim) -> _Axis:
    def number(value: Number) -> Expr:
        if not isinstance(value, View):
            return constant(value, "float32")
        return kernel.let(cast(kernel.bind(value).load([0]), "float32"))

    size, resized = _as_float(length), _as_float(kernel.size(resized_length))
    scale = resized / size if given.scale is None else number(given.scale)
    if given.ignored != 0:
        scale = select(as_index(kernel.size(given.ignored)) > 0, 1.0, scale)
    return _Axis(length, size, resized, kernel.let(scale), *map(number, given.region))


def _as_float(index: Index) -> Expr:
    # A vector of int32 converts in one instruction, but one of int64 converts lane by lane.
    return cast(cast(index, "int32") if lanes_of(index) > 1 else index, "float32")


def _coordinate(sampling: Sampling, axis: _Axis, x: Expr) -> Expr:
    """Return the source coordinate of output position ``x``.

    This is computed in float32, as the frameworks do, because the last bit can decide which
    neighbour is nearest.
    """
    rule = sampling.coordinate_transformation_mode
    size, resized, scale = axis.size, axis.resized, axis.scale
    if rule == "asymmetric":
        return x / scale
    if rule == "tf_half_pixel_for_nn":
        return (x + 0.5) / scale
    if rule == "align_corners":
        return select(resized > 1.0, x * (size - 1.0) / at_least(resized - 1.0, 1.0), 0.0)
    if rule == "tf_crop_and_resize":
        step = x * (axis.stop - axis.start) * (size - 1.0) / at_least(resized - 1.0, 1.0)
        middle = (axis.start + axis.stop) * 0.5 * (size - 1.0)
        return select(resized > 1.0, (size - 1.0) * axis.start + step, middle)
    centred = (x + 0.5) / scale - 0.5
    if rule == "pytorch_half_pixel":
        return select(resized > 1.0, centred, 0.0)
    if rule == "half_pixel_symmetric":
        return centred + size / 2.0 * (1.0 - resized / (scale * size))
    return centred


def _place(kernel: KernelBuilder, axis: _Axis, position: Expr) -> Index:
    """Clamp a float position to the axis, and return it as an index. NaN becomes 0."""
    position = kernel.let(position)
    inside = at_most(kernel.let(select(position > 0.0, position, 0.0)), 2.0**31 - 128)
    last = cast(minimum(axis.length - 1, 2**31 - 1), "int32")
    return kernel.let(cast(tirx.min(cast(inside, "int32"), last), "int64"))


def _neighbours(
    kernel: KernelBuilder, sampling: Sampling, axis: _Axis, at: Expr
) -> list[tuple[Index, Expr]]:
    """Return the source positions that one coordinate reads, with their weights."""
    below = kernel.let(tirx.floor(at))
    if sampling.mode == "nearest":
        past_middle = kernel.let(at - below) - 0.5
        rounded = {
            "floor": below,
            "ceil": tirx.ceil(at),
            "round_prefer_floor": select(past_middle > _TIE, below + 1.0, below),
            "round_prefer_ceil": select(past_middle < -_TIE, below, below + 1.0),
        }
        return [(_place(kernel, axis, rounded[sampling.nearest_mode]), None)]

    half = support_size(sampling) // 2
    neighbours = [kernel.let(below + float(step)) for step in range(1 - half, half + 1)]
    weights = [_weight(kernel, sampling, axis, each, tirx.abs(each - at)) for each in neighbours]
    if sampling.exclude_outside:
        total = kernel.let(reduce(operator.add, weights))
        weights = [kernel.let(weight / total) for weight in weights]
    return [(_place(kernel, axis, n), w) for n, w in zip(neighbours, weights, strict=True)]


def _antialiased(
    kernel: KernelBuilder,
    sampling: Sampling,
    axis: _Axis,
    at: Expr,
    weighted_pixel: Callable[[Sequence[tuple[Index, Expr]]], Expr],
    zero: Expr,
) -> Expr:
    """Return the weighted average under a filter that is stretched by 1 / scale."""
    min_scale = 0.25 / axis.size
    narrowing = kernel.let(select(axis.scale > min_scale, at_most(axis.scale, 1.0), min_scale))
    half = kernel.let(tirx.ceil((support_size(sampling) / 2) / narrowing))
    first = kernel.let(tirx.floor(at) + (1.0 - half))
    total, weights = kernel.register(zero), kernel.register(like(0, at))
    with kernel.loop(cast(half, "int64") * 2) as offset:
        neighbour = kernel.let(first + _as_float(offset))
        weight = _weight(kernel, sampling, axis, neighbour, tirx.abs(neighbour - at) * narrowing)
        total.set(total.get() + weighted_pixel([(_place(kernel, axis, neighbour), weight)]))
        weights.set(weights.get() + weight)
    return total.get() / cast(weights.get(), element_type(zero))


def _weight(
    kernel: KernelBuilder, sampling: Sampling, axis: _Axis, neighbour: Expr, distance: Expr
) -> Expr:
    weight = _filter(sampling, kernel.let(distance))
    if sampling.exclude_outside:
        weight = select(tirx.Or(neighbour < 0.0, neighbour > axis.size - 1.0), 0.0, weight)
    return kernel.let(weight)


def _filter(sampling: Sampling, distance: Expr) -> Expr:
    if sampling.mode == "linear":
        return at_least(1.0 - distance, 0.0)
    a = sampling.cubic_coeff_a
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1.0
    far = ((distance - 5.0) * distance + 8.0) * distance * a - 4 * a
    return select(distance <= 1.0, near, select(distance < 2.0, far, like(0, distance)))
