"""The size of the tensor that pictures go into, where the model leaves it open."""

from __future__ import annotations

from dataclasses import replace
from numbers import Integral
from typing import Any

from sdk.errors import InputError, PackageError
from sdk.geometry import Placement, place
from sdk.manifest import TensorSpec
from sdk.recipe import Preprocess
from sdk.text import printable, quoted

LARGEST_SIDE = 8192
# An open batch holds no more pixels than this, unless one picture does.
_BATCH_PIXELS = 4 * 640 * 640
# Heads that take their best 300 anchors need at least that many.
_LEAST_TRIMMED_SIDE = 96
# These keep a sliver of a picture from vanishing, or from taking all memory.
_LEAST_EDGE, _MOST_ELONGATED = 32, 4


def sides_of(spec: TensorSpec, layout: str) -> tuple[int | str, ...]:
    """Return the height and width as the input declares them."""
    return tuple(spec.shape[-2:] if layout == "NCHW" else spec.shape[-3:-1])


def input_shape(
    spec: TensorSpec, layout: str, batch: int, channels: int, height: int, width: int
) -> tuple[int, ...]:
    picture = (channels, height, width) if layout == "NCHW" else (height, width, channels)
    return (batch, *picture) if len(spec.shape) == 4 else picture


def tensor_shape(preprocess: Preprocess, spec: TensorSpec, pictures: int) -> tuple[int, ...]:
    """Return the input's shape for this many pictures. A fixed batch may have spare places."""
    batch, channels = fixed_batch(spec) or pictures, len(preprocess.channels)
    sides = preprocess.height, preprocess.width
    shape = input_shape(spec, preprocess.layout, batch, channels, *sides)
    # Compiled code trusts these sizes.
    if len(shape) != len(spec.shape) or not all(
        size > 0 and (isinstance(declared, str) or declared == size)
        for declared, size in zip(spec.shape, shape)
    ):
        raise PackageError(
            f"The recipe's {preprocess.width} x {preprocess.height} pictures do not fit the "
            f"input {quoted([spec.name])} ({printable(str(spec))}). Compile the model again."
        )
    return shape


def mask_shape(spec: TensorSpec, batch: int, height: int, width: int) -> tuple[int, ...]:
    """Some exports fix the size of the pixel mask, which the model resizes anyway."""
    wanted = batch, height, width
    return tuple(size if isinstance(size, int) else n for size, n in zip(spec.shape, wanted))


def fixed_batch(spec: TensorSpec) -> int | None:
    batch = spec.shape[0] if len(spec.shape) == 4 else 1
    return batch if isinstance(batch, int) else None


def batch_limit(preprocess: Preprocess, spec: TensorSpec) -> int:
    """Return how many pictures of this size one call may take."""
    fitting = _BATCH_PIXELS // (preprocess.height * preprocess.width)
    return fixed_batch(spec) or max(1, min(preprocess.largest_batch, fitting))


def with_input_size(preprocess: Preprocess, spec: TensorSpec, input_size: Any) -> Preprocess:
    """Apply a caller's option: one number replaces the default, and a pair is not trimmed."""
    if input_size is None:
        return preprocess
    is_pair = isinstance(input_size, (tuple, list))
    asked = tuple(input_size) if is_pair else (input_size,) * 2
    if len(asked) != 2 or not all(map(_is_side, asked)):
        raise InputError(
            f"input_size must be a whole number from 1 to {LARGEST_SIDE}, or a height and a width; "
            f"got {printable(repr(input_size))}."
        )
    declared = sides_of(spec, preprocess.layout)
    height, width = (
        side if isinstance(side, int) else _round_up(int(wanted), preprocess.stride)
        for side, wanted in zip(declared, asked)
    )
    refused = [isinstance(side, int) and side != wanted for side, wanted in zip(declared, asked)]
    all_fixed = all(isinstance(side, int) for side in declared)
    tied = declared[0] == declared[1] and height != width
    if tied or (any(refused) and (is_pair or all_fixed)):
        raise InputError(
            f"input_size {input_size} does not fit the input {quoted([spec.name])} "
            f"({printable(str(spec))}). Leave it out, or compile a model whose height and width "
            "are open."
        )
    sizing = "whole" if is_pair else preprocess.sizing
    longest = preprocess.longest_edge and preprocess.longest_edge * height // preprocess.height
    return replace(preprocess, height=height, width=width, sizing=sizing, longest_edge=longest)


def fit(
    preprocess: Preprocess, spec: TensorSpec, height: int, width: int
) -> tuple[Preprocess, Placement]:
    """Return the recipe with the input size that this picture gets, and the picture's place."""
    if preprocess.sizing == "edges":
        rows, columns = _by_edges(preprocess, height, width)
        preprocess = replace(preprocess, height=rows, width=columns, sizing="whole")
    placement = place(preprocess, height, width)
    if preprocess.sizing == "whole":
        return preprocess, placement
    if preprocess.sizing == "own" and height <= preprocess.height and width <= preprocess.width:
        placement = Placement(height, width, height, width, 0, 0)
    least = _LEAST_TRIMMED_SIDE if preprocess.sizing == "trimmed" else 1
    used = placement.resized_height, placement.resized_width
    whole = preprocess.height, preprocess.width
    rows, columns = (
        side if isinstance(side, int) else min(_round_up(max(need, least), preprocess.stride), most)
        for side, need, most in zip(sides_of(spec, preprocess.layout), used, whole)
    )
    if preprocess.resize == "letterbox":
        placement = placement._replace(top=(rows - used[0]) // 2, left=(columns - used[1]) // 2)
    return replace(preprocess, height=rows, width=columns), placement


def _by_edges(preprocess: Preprocess, height: int, width: int) -> tuple[int, int]:
    """The size that DETR's processor gives a picture, rounded as it rounds."""
    short, long = sorted((height, width))
    longest = min(preprocess.longest_edge or _MOST_ELONGATED * preprocess.height, LARGEST_SIDE)
    target: float = preprocess.height
    if long / short * target > longest:
        target = longest * short / long
    if round(target) != short:
        short, long = round(target), int(target * long / short)
    stride = preprocess.stride
    short, long = (max(side, _LEAST_EDGE, stride) // stride * stride for side in (short, long))
    return (short, long) if height <= width else (long, short)


def _is_side(value: Any) -> bool:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    return whole and 1 <= int(value) <= LARGEST_SIDE


def _round_up(side: int, stride: int) -> int:
    return -(-side // stride) * stride
