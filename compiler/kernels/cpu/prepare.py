"""From a picture's bytes to the model's input in one pass: resize, pad, reorder and normalise."""

from __future__ import annotations

import numpy as np
from tvm import tirx

from compiler.kernels.builder import Kernel, KernelBuilder
from compiler.kernels.expressions import (
    Expr,
    Index,
    all_of,
    at_least,
    at_most,
    cast,
    clamp,
    constant,
    highest,
    lowest,
    minimum,
    splat,
)
from compiler.kernels.memory import Tensor
from compiler.targets import Target
from sdk.recipe import Preprocess

_RGB = 3
# The columns whose source positions a thread keeps on its stack at a time.
_STRIP = 1024
# ITU-R BT.601, as Pillow and OpenCV turn colour to grey.
_LUMA = (0.299, 0.587, 0.114)


def prepare(target: Target, recipe: Preprocess, dtype: str) -> Kernel:
    """Takes RGB pixels, a placement, the canvas's height and width, and the output."""
    kernel = KernelBuilder("prepare", target)
    pixels = kernel.memory_parameter("uint8")
    height, width, new_height, new_width, top, left = (kernel.scalar_parameter() for _ in range(6))
    canvas_height, canvas_width = kernel.scalar_parameter(), kernel.scalar_parameter()
    channels = len(recipe.channels)
    planar = (canvas_width, 1, canvas_height * canvas_width)
    strides = planar if recipe.layout == "NCHW" else (canvas_width * channels, channels, 1)
    output = Tensor(kernel.memory_parameter(dtype), 0, (), strides)
    padding = constant(recipe.pad_value, "float32", _RGB)

    def store(y: Index, x: Index, colour: Expr) -> None:
        output.store([y, x, 0], _normalise(kernel, recipe, kernel.let(colour), dtype))

    def pad(y: Index, start: Index, end: Index) -> None:
        with kernel.loop(end - start, start) as x:
            store(y, x, padding)

    with (
        kernel.share(canvas_height, recipe.height * recipe.width * _RGB) as (first_row, rows),
        kernel.loop((canvas_width + _STRIP - 1) // _STRIP) as strip,
    ):
        start = kernel.let(strip * _STRIP)
        end = kernel.let(minimum(start + _STRIP, canvas_width))
        first = kernel.let(clamp(left, start, end))
        stop = kernel.let(clamp(left + new_width, first, end))
        columns = kernel.scratch("int64", 2 * _STRIP)
        fractions = kernel.scratch("float32", _STRIP)
        with kernel.loop(stop - first) as i:
            before, after, fraction = _neighbours(kernel, first + i - left, width, new_width)
            columns.store(2 * i, before * _RGB)
            columns.store(2 * i + 1, after * _RGB)
            fractions.store(i, fraction)

        def sample(y: Index) -> None:
            above, below, down = _neighbours(kernel, y - top, height, new_height)
            pad(y, start, first)
            with kernel.loop(stop - first) as i:
                lines = []
                for row in (above, below):
                    a, b = (
                        kernel.let(cast(pixels.load(row * width * _RGB + at, _RGB), "float32"))
                        for at in (columns.load(2 * i), columns.load(2 * i + 1))
                    )
                    lines.append(kernel.let((b - a) * splat(fractions.load(i), _RGB) + a))
                mixed = (lines[1] - lines[0]) * splat(down, _RGB) + lines[0]
                # Rounded, because models were trained on resized pictures of whole bytes.
                store(y, first + i, tirx.floor(mixed + 0.5))
            pad(y, stop, end)

        with kernel.loop(rows, first_row) as y:
            inside = all_of(y >= top, y < top + new_height)
            kernel.branch(inside, lambda: sample(y), lambda: pad(y, start, end))
    return kernel.finish()


def _neighbours(
    kernel: KernelBuilder, position: Index, size: Index, resized: Index
) -> tuple[Index, Index, Expr]:
    """The two source positions around a resized one, and the weight of the second."""
    scale = cast(size, "float64") / cast(resized, "float64")
    at = kernel.let(at_least(kernel.let((cast(position, "float64") + 0.5) * scale - 0.5), 0.0))
    before = kernel.let(minimum(cast(at, "int64"), size - 1))
    fraction = kernel.let(cast(at - cast(before, "float64"), "float32"))
    return before, kernel.let(minimum(before + 1, size - 1)), fraction


def _normalise(kernel: KernelBuilder, recipe: Preprocess, colour: Expr, dtype: str) -> Expr:
    def vector(values: tuple[float, ...]) -> Expr:
        parts = [constant(float(value), "float32") for value in values]
        return parts[0] if len(parts) == 1 else tirx.Shuffle(parts, list(range(len(parts))))

    if recipe.channels == "L":
        red, green, blue = (tirx.Shuffle([colour], [i]) * _LUMA[i] for i in range(_RGB))
        colour = tirx.floor(red + green + blue + 0.5)
    elif recipe.channels == "BGR":
        colour = tirx.Shuffle([colour], [2, 1, 0])
    value = kernel.let((colour - vector(recipe.mean)) / vector(recipe.std))
    if np.dtype(dtype).kind != "f":
        rounded = kernel.let(at_least(kernel.let(tirx.floor(value + 0.5)), float(lowest(dtype))))
        value = at_most(rounded, float(highest(dtype)))
    return cast(value, dtype)
