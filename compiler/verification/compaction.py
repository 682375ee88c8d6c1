"""Decides which tensors of the reference are stored whole, and how small the others become."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from sdk.package.compact.pattern import Pattern
from sdk.package.compact.residues import Residues
from sdk.package.compact.sketch import Expected, Sketch
from sdk.runtime.executor import Tensors

# The first is a colour photo of 147 x 147 pixels, on which detectors still find a portrait.
_INPUT_BYTES = (64 << 10, 256 << 10, 1 << 20)
_OUTPUT_BYTES = 80 << 10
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


def compact_answer(expected: Tensors, actual: Tensors, tolerance: float) -> dict[str, Expected]:
    """Return the expected outputs, with sketches for the large ones. ``actual`` passes them all."""
    shares = _shares(expected, _OUTPUT_BYTES)
    return {
        name: _sketched(tensor, actual[name], tolerance, shares[name]) if name in shares else tensor
        for name, tensor in expected.items()
    }


def compact_region_inputs(inputs: Tensors) -> dict[str, NDArray[Any] | Residues]:
    """Return the inputs of a DPU's regions, with residues for the large ones."""
    large = _shares(inputs, _REGION_BYTES)
    return {name: Residues.of(each) if name in large else each for name, each in inputs.items()}


def _sketched(
    expected: NDArray[Any], actual: NDArray[Any], tolerance: float, share: int
) -> Expected:
    size = share
    while size < expected.nbytes:
        sketch = Sketch.of(expected, size)
        is_settled = size >= _MAX_GROWTH * share or sketch.is_sharp(actual, tolerance)
        if is_settled and sketch.error(actual) <= tolerance:
            return sketch
        size *= 2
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
