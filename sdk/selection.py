"""Which rows of a result an index or a filter means."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sdk.classes import Classes
from sdk.errors import InputError
from sdk.text import printable

if TYPE_CHECKING:
    from sdk.results import Result


def rows_at(key: Any, count: int) -> int | list[int]:
    """Index as numpy does, with the errors of Python's own sequences."""
    if isinstance(key, slice):
        return list(range(count)[key])
    index = np.asarray(key)
    if index.shape == (0,) and index.dtype != bool:
        return []
    if index.dtype.kind not in {0: "iu", 1: "iub"}.get(index.ndim, ""):
        raise TypeError(
            "A result takes a number, a slice, a list of numbers or one boolean for each entry; "
            f"got {printable(repr(key))}. To choose by name, use filter(labels=...)."
        )
    rows: int | list[int] = np.arange(count)[index].tolist()
    return rows


def matching_rows(
    result: Result,
    classes: Classes | None,
    labels: Any,
    class_ids: Any,
    min_score: Any,
    min_area: Any,
    max_area: Any,
) -> list[int]:
    kept = np.ones(len(result), bool)
    if labels is not None:
        names = _listed(labels, str, "labels must be a name or a list of names")
        if classes is not None:
            classes.check_labels(name for name in names if name not in result.labels)
        kept &= _among(result.labels, names)
    if class_ids is not None:
        ids = _listed(class_ids, Integral, "class_ids must be a whole number or a list of them")
        found = result.class_ids.tolist()
        if classes is not None:
            classes.check_ids(id_ for id_ in ids if id_ not in found)
        kept &= _among(found, ids)
    if min_score is not None:
        kept &= result.scores >= np.float32(_number("min_score", min_score))
    if min_area is not None:
        kept &= _areas(result) >= _number("min_area", min_area)
    if max_area is not None:
        kept &= _areas(result) <= _number("max_area", max_area)
    return [int(row) for row in np.flatnonzero(kept)]


def _listed(given: Any, kind: type, wanted: str) -> list[Any]:
    chosen = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for value in chosen:
        if not isinstance(value, kind):
            raise InputError(f"{wanted}; got {printable(repr(value))}.")
    return chosen


def _among(values: list[Any], chosen: list[Any]) -> NDArray[np.bool_]:
    known = set(chosen)
    return np.array([value in known for value in values], bool)


def _number(name: str, value: Any) -> float:
    if not isinstance(value, Real) or math.isnan(value):
        raise InputError(f"{name} must be a number; got {printable(repr(value))}.")
    return float(value)


def _areas(result: Result) -> NDArray[Any]:
    if result.boxes is not None:
        return np.asarray((result.boxes[:, 2:] - result.boxes[:, :2]).prod(axis=1))
    if result.class_map is None:
        raise InputError("A classifier's result has no areas. Filter it by label or by score.")
    return np.array([np.count_nonzero(result.class_map == id_) for id_ in result.class_ids])
