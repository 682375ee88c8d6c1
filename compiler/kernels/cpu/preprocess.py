"""Image preprocessing in one pass: bilinear resize, padding, channel order and normalization."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from tvm import tirx

from compiler.kernels.builder import Kernel, KernelBuilder
from compiler.kernels.common.normalize import normalize, padding_colour
from compiler.kernels.expressions import (
    Expr,
    Index,
    all_of,
    at_least,
    at_most,
    cast,
    clamp,
    constant,
    lanes_of,
    like,
    minimum,
    select,
    splat,
)
from compiler.targets import Target
from sdk.package.recipe import Preprocess

_RGB = 3
# A pixel is loaded as one word of this many bytes, whose last is not used.
_WORD_BYTES = 4
# A thread keeps the source positions of this many columns on its stack at a time.
_STRIP = 1024


def prepare(target: Target, recipe: Preprocess, dtype: str) -> Kernel:
    """Build the kernel that the SDK calls to turn an image into the model's input.

    It takes RGB or RGBX pixels, their height and width, the resized height and width, the top and
    left padding, the canvas's height and width, and the output. The neighbours of a row's samples
    are first copied side by side, so that all arithmetic is on whole vectors of one channel.
    """
    kernel = KernelBuilder("prepare", target)
    pixels = kernel.memory_parameter("uint8")
    height, width, new_height, new_width, top, left = (kernel.scalar_parameter() for _ in range(6))
    canvas_height, canvas_width = kernel.scalar_parameter(), kernel.scalar_parameter()
    output = kernel.memory_parameter(dtype)
    length = pixels.buffer.shape[0]
    pixel_bytes = kernel.let(select(length < 4 * height * width, _RGB, constant(4, "int64")))

    def store(position: Index, colour: list[Expr]) -> None:
        values = normalize(kernel, recipe, colour, dtype)
        if recipe.layout == "NHWC" and len(values) > 1:
            lanes = lanes_of(values[0])
            order = [channel * lanes + x for x in range(lanes) for channel in range(_RGB)]
            output.store(position * _RGB, tirx.Shuffle(values, order))
        else:
            for channel, value in enumerate(values):
                output.store(position + channel * canvas_height * canvas_width, value)

    with (
        kernel.share(canvas_height, recipe.height * recipe.width * _RGB) as (first_row, rows),
        kernel.loop((canvas_width + _STRIP - 1) // _STRIP) as strip,
    ):
        start = kernel.let(strip * _STRIP)
        end = kernel.let(minimum(start + _STRIP, canvas_width))
        first = kernel.let(clamp(left, start, end))
        covered = kernel.let(clamp(left + new_width, first, end) - first)
        columns, fractions = kernel.scratch("int64", _STRIP), kernel.scratch("float32", _STRIP)
        words = kernel.scratch("int32", 4 * _STRIP)
        with kernel.loop(covered) as i:
            before, fraction = _neighbour(kernel, first + i - left, width, new_width)
            columns.store(i, before * pixel_bytes)
            fractions.store(i, fraction)

        with kernel.loop(rows, first_row) as y:
            inside = all_of(y >= top, y < top + new_height)
            count = kernel.let(select(inside, covered, 0))
            above, down = _neighbour(kernel, y - top, height, new_height)
            lines = [
                kernel.let(minimum(above + n, height - 1) * width * pixel_bytes) for n in (0, 1)
            ]
            corners = [kernel.let(line + n * pixel_bytes) for line in lines for n in (0, 1)]
            # A new image is not in this core's cache, and its rows are too short for the hardware
            # prefetcher.
            ahead, _ = _neighbour(kernel, y + 2 - top, height, new_height)

            def copy_words(load: Callable[[Index], Expr]) -> None:
                with kernel.loop(count) as i:
                    column = kernel.let(columns.load(i))
                    for number, corner in enumerate(corners):
                        words.store(number * _STRIP + i, load(corner + column))

            def load_within(at: Index) -> Expr:
                word = kernel.register(0)
                with kernel.loop(minimum(length - at, _RGB)) as byte:
                    word.set(word.get() | cast(pixels.load(at + byte), "int64") << 8 * byte)
                return cast(word.get(), "int32")

            def sample(i: Index, lanes: int) -> None:
                across = kernel.let(fractions.load(i, lanes))
                for row, part in itertools.product((ahead, ahead + 1), range(0, lanes, 8)):
                    pixels.prefetch(row * width * pixel_bytes + columns.load(i + part))
                interpolated = []
                for pair in ((0, 1), (2, 3)):
                    one, other = (
                        _channels(kernel, words.load(number * _STRIP + i, lanes)) for number in pair
                    )
                    interpolated.append(_lerp(kernel, one, other, across))
                colour = _lerp(kernel, interpolated[0], interpolated[1], splat(down, lanes))
                # Round, because models were trained on resized images stored as bytes.
                store(y * canvas_width + first + i, [tirx.floor(value + 0.5) for value in colour])

            def pad(x: Index, lanes: int) -> None:
                colour = [constant(level, "float32", lanes) for level in padding_colour(recipe)]
                store(y * canvas_width + x, colour)

            kernel.branch(
                lines[1] + width * pixel_bytes + _WORD_BYTES <= length,
                lambda: copy_words(
                    lambda at: tirx.reinterpret("int32", pixels.load(at, _WORD_BYTES))
                ),
                lambda: copy_words(load_within),
            )
            kernel.for_vectors(count, count, kernel.lanes("float32"), sample)
            with kernel.loop(2) as side:
                x = kernel.let(select(side < 1, start, first + count))
                margin = kernel.let(select(side < 1, first, end) - x)
                kernel.for_vectors(
                    margin, margin, kernel.lanes("float32"), lambda i, lanes: pad(x + i, lanes)
                )
    return kernel.finish()


def _neighbour(
    kernel: KernelBuilder, position: Index, size: Index, resized: Index
) -> tuple[Index, Expr]:
    """Return the source position before a resized one, and the next position's weight."""
    scale = cast(size, "float64") / cast(resized, "float64")
    at = kernel.let(at_least(kernel.let((cast(position, "float64") + 0.5) * scale - 0.5), 0.0))
    at = kernel.let(at_most(at, cast(size - 1, "float64")))
    before = kernel.let(cast(at, "int64"))
    return before, kernel.let(cast(at - cast(before, "float64"), "float32"))


def _channels(kernel: KernelBuilder, word: Expr) -> list[Expr]:
    """Unpack red, green and blue from the three lowest bytes."""
    word = kernel.let(word)
    parts = ((word >> like(8 * byte, word)) & like(255, word) for byte in range(_RGB))
    return [kernel.let(cast(part, "float32")) for part in parts]


def _lerp(kernel: KernelBuilder, one: list[Expr], other: list[Expr], weight: Expr) -> list[Expr]:
    return [kernel.let((b - a) * weight + a) for a, b in zip(one, other, strict=True)]
