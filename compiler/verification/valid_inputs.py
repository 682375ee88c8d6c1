"""Searches for tensors that a model without a recipe runs on.

Nothing states which sizes such a model takes, or which of its inputs are shapes, counts or
indices. So the likeliest guesses are put to the source model until it accepts one.
"""

from __future__ import annotations

import heapq
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from compiler.errors import CompileError
from sdk.executor import Tensors
from sdk.manifest import TensorSpec

Sizes = dict[str, int]
Shape = tuple[int, ...]

_MOST_ELEMENTS = 1 << 23
_MOST_TRIES = 3000
_MOST_SECONDS = 20.0
# Once a guess has run with empty outputs, this share of the limits goes on finding a better one.
_SHARE_FOR_BETTER = 0.05
# An input of at most this many elements may be a setting rather than data.
_LONGEST_SETTING = 10
# A setting of such a name counts pixels, and a fraction of one can blow a picture up.
_PIXELS = re.compile("size|height|width", re.IGNORECASE)


@dataclass(frozen=True)
class SizeClues:
    """What a graph suggests for its open dimensions, by their names."""

    typical: Mapping[str, int] = field(default_factory=dict)
    # The exporter's own names. Dimensions that share one probably have to be equal.
    exported: Mapping[str, str] = field(default_factory=dict)
    # Fixed sizes, which an open one may have to equal.
    fixed: Sequence[int] = ()


def size_guesses(inputs: Sequence[TensorSpec], clues: SizeClues, first: bool) -> list[Sizes]:
    """Sizes for the open dimensions, likeliest first."""
    axes: dict[str, int] = {}
    by_exported: dict[str, int] = {}
    for spec in inputs:
        for axis, name in enumerate(reversed(spec.shape)):
            if isinstance(name, str):
                axes[name] = by_exported.setdefault(clues.exported.get(name, name), axis)
    usual, hints = {name: clues.typical.get(name, 1) for name in axes}, clues.fixed

    def guess(batch: int, side: int, step: int = 0) -> Sizes:
        # The same axis of two inputs gets the same size.
        return {
            name: (batch if size == 1 else size) if size <= 4 else side + step * axes[name]
            for name, size in usual.items()
        }

    guesses = [usual] if first else [guess(2, 37, 8), guess(1, 37, 8), guess(2, 96, 64)]
    guesses += [guess(1, side) for side in (224, 256, 64)] if first else [guess(1, 96, 64)]
    guesses += [dict.fromkeys(axes, size) for size in (5, 32, 8, 4, 3, 2, 1)]
    guesses += [guess(batch, side) for side in (128, 13, *hints) for batch in (2, 1)]
    guesses += [dict.fromkeys(axes, size) for size in hints]
    guesses += [{**base, name: n} for n in (3, 1, *hints) for base in guesses[:2] for name in axes]
    distinct = [dict(items) for items in dict.fromkeys(tuple(g.items()) for g in guesses)]
    small = [sizes for sizes in distinct if _elements(inputs, sizes) <= _MOST_ELEMENTS]
    return small or [dict.fromkeys(axes, 1)]


def find_valid_inputs(
    inputs: Sequence[TensorSpec],
    guesses: Sequence[Sizes],
    seed: int,
    run: Callable[[Tensors], Tensors],
) -> tuple[Sizes, Tensors] | None:
    """The first guess that runs, or a later one whose outputs are not empty."""
    if not guesses:
        return None
    counts = [len(_settings(spec, _shapes(inputs, guesses[0]), seed)) + 1 for spec in inputs]
    started, found = time.monotonic(), None
    for tries, (guess, *choices) in enumerate(_nearest_first([len(guesses), *counts])):
        spent = max(tries / _MOST_TRIES, (time.monotonic() - started) / _MOST_SECONDS)
        if spent > (1 if found is None else _SHARE_FOR_BETTER):
            break
        feeds = make_inputs(inputs, guesses[guess], seed, choices)
        try:
            outputs = run(feeds)
        except CompileError:
            continue
        if all(np.size(output) for output in outputs.values()):
            return guesses[guess], feeds
        found = found or (guesses[guess], feeds)
    return found


def may_hold_settings(spec: TensorSpec) -> bool:
    """Whether a model could refuse random values of this input, or its size."""
    fixed = all(isinstance(size, int) for size in spec.shape)
    dtype = np.dtype(spec.dtype)
    is_data = dtype.kind == "f" or dtype.itemsize == 1
    return not (fixed and is_data and math.prod(map(int, spec.shape)) > _LONGEST_SETTING)


def make_inputs(
    inputs: Sequence[TensorSpec], sizes: Sizes, seed: int, choices: Sequence[int] = ()
) -> Tensors:
    """For each input, choice 0 is random values and the rest are its likely settings."""
    random, shapes = np.random.default_rng(seed), _shapes(inputs, sizes)
    feeds = {}
    for spec, choice in zip(inputs, choices or [0] * len(inputs), strict=True):
        tensor = _random_tensor(random, shapes[spec.name], np.dtype(spec.dtype), seed)
        if (
            tensor.dtype.kind == "f"
            and tensor.size <= _LONGEST_SETTING
            and _PIXELS.search(spec.name)
        ):
            tensor = np.floor(16 + 32 * np.abs(tensor))
        if choice:
            settings = _settings(spec, shapes, seed)
            values = settings[(choice - 1) % len(settings)]
            tensor = np.abs(tensor) if values is None else np.resize(values, tensor.shape)
        feeds[spec.name] = np.asarray(tensor).astype(spec.dtype)
    return feeds


def _random_tensor(
    random: np.random.Generator, shape: Shape, dtype: np.dtype[Any], seed: int
) -> NDArray[Any]:
    if dtype.kind == "f":
        # Few distinct values compress well. The half step keeps them off zero.
        return np.asarray((random.integers(-256 if seed else 0, 256, shape) + 0.5) / 256)
    if dtype.kind == "b":
        # A lone flag changes from one sample to the next, so that both branches run.
        return (
            np.full(shape, seed % 2 == 0) if math.prod(shape) == 1 else random.random(shape) < 0.5
        )
    # Bytes are pixels; wider integers tend to be counts or indices, so they stay small.
    least, end = (1, 128) if dtype.itemsize == 1 else (2, 5) if seed else (1, 3)
    return np.asarray(random.integers(least, end, shape))


def _settings(spec: TensorSpec, shapes: Mapping[str, Shape], seed: int) -> list[Any]:
    """Values to repeat over the input. None stands for random ones that are not negative."""
    kind, count = np.dtype(spec.dtype).kind, math.prod(shapes[spec.name])
    if kind == "b":
        return [[seed % 2 == 1]]
    is_short = 0 < count <= _LONGEST_SETTING
    if kind == "f":
        # Never a lone 2: a loop that scales a picture by it, turn after turn, uses up all memory.
        doubling = [[1] * (count - 2) + [2, 2]] * (count > 2)
        return [None, *doubling, [1]] if is_short else [None]
    settings: list[Any] = [[1], [0], list(range(max(1, min(count, 1 << 16))))]
    if not is_short:
        return settings
    settings += [[2], [3], [1] * (count - 1) + [-1]]
    for shape in (shape for name, shape in shapes.items() if name != spec.name):
        if len(shape) == count > 2:  # Resize's sizes, with the channels first or last
            settings += [
                [*shape[:2], *[7] * (count - 2)],
                [shape[0], *[7] * (count - 2), shape[-1]],
            ]
        for size in dict.fromkeys(shape):  # Split's lengths
            settings.append([size // count] * (count - 1) + [size - size // count * (count - 1)])
        settings.append([*[1] * count, *shape][-count:])
        settings += [[size] for size in dict.fromkeys(shape)]
    return settings


def _shapes(inputs: Sequence[TensorSpec], sizes: Sizes) -> dict[str, Shape]:
    return {
        spec.name: tuple(size if isinstance(size, int) else sizes[size] for size in spec.shape)
        for spec in inputs
    }


def _elements(inputs: Sequence[TensorSpec], sizes: Sizes) -> int:
    open_inputs = [spec for spec in inputs if any(isinstance(size, str) for size in spec.shape)]
    return sum(map(math.prod, _shapes(open_inputs, sizes).values()))


def _nearest_first(counts: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Every combination of indices below the counts; first those that change least."""
    start = (0,) * len(counts)
    waiting, seen = [(0, start)], {start}
    while waiting:
        _, indices = heapq.heappop(waiting)
        yield indices
        for place, index in enumerate(indices):
            further = (*indices[:place], index + 1, *indices[place + 1 :])
            if index + 1 < counts[place] and further not in seen:
                seen.add(further)
                heapq.heappush(waiting, (math.prod(i + 1 for i in further), further))
