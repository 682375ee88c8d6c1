"""How many of the float model's confident results the int8 model gives too."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from compiler.passes.values import Array
from sdk.results import Result

# A class or an object is confident if rounding should not be able to take it away.
_LEAST_LEAD, _LEAST_SCORE = 0.1, 0.4
_LEAST_OVERLAP = 0.5


def agreement(pairs: Iterable[tuple[Result, Result]]) -> tuple[str | None, int, int]:
    """From int8 and float results: what is counted, how many agree, and how many there are."""
    counted, agreeing, compared = None, 0, 0
    for ours, theirs in pairs:
        counted, agrees = _compare(ours, theirs)
        agreeing, compared = agreeing + int(agrees.sum()), compared + agrees.size
    return counted, agreeing, compared


def _compare(ours: Result, theirs: Result) -> tuple[str, Array]:
    if theirs.class_map is not None:
        return "pixels", np.asarray(ours.class_map == theirs.class_map)
    if theirs.boxes is None or ours.boxes is None:
        best, second = [*theirs.scores, 0, 0][:2]
        agrees = [np.array_equal(ours.class_ids[:1], theirs.class_ids[:1])]
        return "confident top-1 classes", np.array(agrees * bool(best - second >= _LEAST_LEAD))
    matches = _overlaps(theirs.boxes, ours.boxes) >= _LEAST_OVERLAP
    matches &= theirs.class_ids[:, None] == ours.class_ids
    return "confident objects", np.asarray(matches[theirs.scores >= _LEAST_SCORE].any(1))


def _overlaps(first: Array, second: Array) -> Array:
    corners = np.maximum(first[:, None, :2], second[:, :2])
    shared = (np.minimum(first[:, None, 2:], second[:, 2:]) - corners).clip(0).prod(2)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (first, second)]
    return np.asarray(shared / (areas[0][:, None] + areas[1] - shared))
