"""Decides which tensors of the reference are stored whole, and how small the others become."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from compiler.verification.comparison import TOLERANCE
from sdk.package.compact.pattern import Pattern
from sdk.package.compact.residues import Residues
from sdk.package.compact.sketch import Expected, Sketch
from sdk.runtime.executor import Tensors

# The first is a colour photo of 147 x 147 pixels, on which detectors still find a portrait.
_INPUT_BYTES = (64 << 10, 256 << 10, 1 << 20)
_OUTPUT_BYTES = 80 << 10
_LEVEL_BYTES = 400 << 10
# The steps that are tried for levels, in tolerances. Coarser levels deflate better.
_LEVEL_STEPS = (1, 2, 4)
_REGION_BYTES = 16 << 10
# How much larger a sketch may become so that rounding errors do not raise its limit.
_MAX_GROWTH = 4
# Below this, a compact form saves nothing worth having.
_SMALLEST_SHARE = 1 << 10


def input_patterns(feeds: Tensors) -> Iterator[dict[str, Pattern]]:
    """Yield patterns for the inputs that are too large to store whole, the smallest first."""
    for budget in _INPUT_BYTES:
        if shares := _shares(feeds, budget):
            yield {
                name: Pattern.resembling(feeds[name], share, seed)
                for seed, (name, share) in enumerate(shares.items())
            }


def compact_answer(
    expected: Tensors,
    actual: Tensors,
    tolerance: float,
    loosest: Mapping[str, float] | None = None,
) -> dict[str, Expected]:
    """Return the expected outputs, with sketches for the large ones.

    ``actual`` passes them all at ``tolerance``. ``loosest`` gives for each output the highest
    tolerance with which any variant is checked, if that differs.
    """
    answer: dict[str, Expected] = dict(expected)
    room = _LEVEL_BYTES
    for name, share in _shares(expected, _OUTPUT_BYTES).items():
        step = max(tolerance, (loosest or {}).get(name, 0))
        first = _levelled(Sketch.of(expected[name], share), expected[name], step, room)
        room -= first.levels.size
        answer[name] = _grown(first, expected[name], actual[name], tolerance, share)
    return answer


def compact_region_inputs(inputs: Tensors) -> dict[str, NDArray[Any] | Residues]:
    """Return the inputs of a DPU's regions, with residues for the large ones."""
    large = _shares(inputs, _REGION_BYTES)
    return {name: Residues.of(each) if name in large else each for name, each in inputs.items()}


def _levelled(sketch: Sketch, expected: NDArray[Any], tolerance: float, room: int) -> Sketch:
    """Add the finest levels that fit, if the tolerance allows for more than float32's rounding."""
    if tolerance <= TOLERANCE or expected.dtype.kind != "f":
        return sketch
    tried = (sketch.with_levels(expected, steps * tolerance) for steps in _LEVEL_STEPS)
    return next((each for each in tried if each.levels.size <= room), sketch)


def _grown(
    sketch: Sketch, expected: NDArray[Any], actual: NDArray[Any], tolerance: float, share: int
) -> Expected:
    """Double a sketch until it passes ``actual``, and that one's rounding errors hide no fault."""
    size = share
    while size < expected.nbytes:
        is_sharp = sketch.step == tolerance or sketch.is_sharp(actual, tolerance)
        if (is_sharp or size >= _MAX_GROWTH * share) and sketch.error(actual) <= tolerance:
            return sketch
        size *= 2
        larger = Sketch.of(expected, size)
        sketch = replace(sketch, sample=larger.sample, sums=larger.sums)
    return expected


def _shares(tensors: Tensors, budget: int) -> dict[str, int]:
    """Return the bytes for each tensor that exceeds an equal share of what smaller ones leave."""
    shares, names = {}, sorted(tensors, key=lambda name: tensors[name].nbytes)
    for done, name in enumerate(names):
        share = max(budget // (len(names) - done), _SMALLEST_SHARE)
        if tensors[name].nbytes > share:
            shares[name] = share
        budget -= min(share, tensors[name].nbytes)
    return shares
