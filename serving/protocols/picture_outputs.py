"""A picture's result as the protocol's tensors."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdk.errors import InputError
from sdk.results import Result, lazy_masks
from sdk.run_lengths import encode_masks
from sdk.text import quoted
from serving.errors import too_large
from serving.protocols.classification import class_text
from serving.protocols.tensors import RawTensor, raw_tensor, text_array

Outputs = dict[str, RawTensor]
TakeRoom = Callable[[str, int], None]

NAMES = (
    *("boxes", "scores", "class_ids", "labels", "masks", "class_map"),
    *("mask_runs", "image_size", "counts"),
)
_SMALLER = "Name the outputs, with 'mask_runs' in its place"


class ReplyRoom:
    """The room in one reply, which its pictures take before their masks are built."""

    def __init__(self, message_bytes: int, memory_bytes: float) -> None:
        self._limit, self._flag = min(
            (message_bytes, "--max-message-mb"), (memory_bytes, "--max-memory-mb")
        )
        self._taken: dict[tuple[int, str], int] = {}
        self._lock = threading.Lock()

    def take(self, place: int, name: str, size: int) -> None:
        """By its place in the request, since a picture that waits for memory is made again."""
        with self._lock:
            self._taken[place, name] = size
            if size and (used := sum(self._taken.values())) > self._limit:
                raise too_large(f"The output '{name}'", used, self._limit, _SMALLER, self._flag)


def check_requested(requested: Mapping[str, int | None]) -> None:
    for name, class_count in requested.items():
        if name not in NAMES:
            raise InputError(
                f"A picture has no output {quoted([name])}. Its outputs are among {quoted(NAMES)}."
            )
        if class_count is not None and name != "scores":
            raise InputError("For a picture, 'classification' goes with the output 'scores'.")


def outputs_of(
    result: Result, requested: Mapping[str, int | None], is_one_of_many: bool, take_room: TakeRoom
) -> Outputs:
    usual, further = _offered(result)
    names = list(requested) or usual + ["counts"] * is_one_of_many
    if absent := [name for name in names if name not in usual + further]:
        raise InputError(
            f"This model gives no {quoted(absent)}. For a picture it has {quoted(usual + further)}."
        )
    return {
        name: raw_tensor(_output(result, name, requested.get(name), take_room)) for name in names
    }


def concatenated(parts: Sequence[Outputs]) -> Outputs:
    """Rows follow one another, picture by picture. ``counts`` says how many each one has."""
    if len(parts) == 1:
        return parts[0]
    for name in ("masks", "class_map"):
        if name in parts[0] and len({part[name].shape[-2:] for part in parts}) > 1:
            raise InputError(f"Pictures of several sizes cannot share '{name}'. {_SMALLER}.")
    return {name: _joined(name, [part[name] for part in parts]) for name in parts[0]}


def _joined(name: str, parts: Sequence[RawTensor]) -> RawTensor:
    datatype, shape, _ = parts[0]
    if name in ("class_map", "image_size"):
        shape = len(parts), *shape
    else:
        shape = sum(part.shape[0] for part in parts), *shape[1:]
    return RawTensor(datatype, shape, [piece for part in parts for piece in part.pieces])


def _offered(result: Result) -> tuple[list[str], list[str]]:
    usual = ["boxes"] * (result.boxes is not None) + ["scores", "class_ids", "labels"]
    further = ["image_size", "counts"]
    if result.class_map is not None:
        return [*usual, "class_map"], ["masks", "mask_runs", *further]
    if lazy_masks(result) is not None:
        return [*usual, "masks"], ["mask_runs", *further]
    return usual, further


def _output(
    result: Result, name: str, class_count: int | None, take_room: TakeRoom
) -> NDArray[Any]:
    width, height = result.image_size
    if class_count is not None:
        best = result[:class_count]
        return text_array([class_text(item.score, item.class_id, item.label) for item in best])
    if name == "labels":
        return text_array(result.labels)
    if name == "image_size":
        return np.array([width, height], np.int64)
    if name == "counts":
        return np.array([len(result)], np.int64)
    if name == "mask_runs" and (masks := lazy_masks(result)) is not None:
        return text_array([mask["counts"] for mask in encode_masks(masks)])
    take_room(name, {"masks": len(result), "class_map": 4}.get(name, 0) * width * height)
    return np.asarray(getattr(result, name))
