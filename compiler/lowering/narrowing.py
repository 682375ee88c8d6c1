"""Finds the 8-bit or 16-bit form in which weights came, so that a package can store that.

The passes compute in float32, and transpose, join and scale weights freely. The form is therefore
recovered from the numbers, and no pass has to keep track of it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from compiler.graph.values import Array

# Below this size, a narrow form saves less than its entries in the package take.
_MIN_ELEMENTS = 256
# A channel's scale and zero point take 8 bytes, and a few numbers can fit a scale by chance.
_MIN_CHANNEL_ELEMENTS = 8
# Weights of 4 bits have a scale for each run of this many.
_BLOCKS = (256, 128, 64, 32, 16)
_SAMPLES = 16
_BATCH_ELEMENTS = 1 << 16
# Dequantizing and each scale that was folded in have rounded the weights, by up to 2^-24 each.
_TOLERANCE = 2.0**-20
_SMALLEST = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class NarrowForm:
    """The weights ``(codes - zeros) * scales``. Codes of type uint16 hold bfloat16.

    The codes are ``(outer, channels, inner)``, and each channel has a zero point and a scale.
    """

    codes: Array
    zeros: Array = field(default_factory=lambda: np.zeros(1, np.float32))
    scales: Array = field(default_factory=lambda: np.ones(1, np.float32))


@dataclass(frozen=True)
class _Format:
    """A type of code, the codes that a channel's largest weight may have, and rounding to codes."""

    dtype: type
    peaks: Array
    nearest: Callable[[Array], Array]


_BYTES = _Format(np.uint8, np.arange(1.0, 256), np.rint)
# With the peak in float16's last binade but one, the smallest weights keep all their bits.
_HALVES = _Format(np.float16, np.arange(1024.0, 2048) * 16, lambda x: x.astype(np.float16))


def narrow_form(array: Array, may_round: bool) -> NarrowForm | None:
    """Return the smallest form of a dense array, or None if it has only its own.

    Forms with scales reproduce each number within a few roundings, and so need ``may_round``.
    """
    if array.dtype not in (np.float32, np.float64) or array.size < _MIN_ELEMENTS:
        return None
    with np.errstate(all="ignore"):
        if array.dtype == np.float64:
            # Products of quantized tensors are computed in float64 where their sums need that.
            single = array.astype(np.float32)
            is_whole = np.array_equal(np.rint(single), array)
            return narrow_form(single, may_round) if is_whole else None
        if not may_round:
            return _exact_form(array)
        by_axis = [
            array.reshape(math.prod(array.shape[:axis]), channels, -1)
            for axis, channels in enumerate(array.shape)
            if (channels > 1 or axis == 0) and array.size >= channels * _MIN_CHANNEL_ELEMENTS
        ]
        by_block = [array.reshape(1, -1, size) for size in _BLOCKS if array.shape[-1] % size == 0]
        return (
            _scaled_form([*by_axis, *by_block], _BYTES)
            or _exact_form(array)
            or _scaled_form(by_axis, _HALVES)
        )


def _exact_form(array: Array) -> NarrowForm | None:
    flat = array.reshape(1, 1, -1)
    head = flat[..., :_MIN_ELEMENTS]
    if all(np.array_equal(part.astype(np.float16), part) for part in (head, flat)):
        return NarrowForm(flat.astype(np.float16))
    if not any((part.view(np.uint32) << 16).any() for part in (head, flat)):
        return NarrowForm((flat.view(np.uint32) >> 16).astype(np.uint16))
    return None


def _scaled_form(splits: Sequence[Array], format: _Format) -> NarrowForm | None:
    """Try each way of splitting the weights into ``(outer, channels, inner)``."""
    for weights in splits:
        # A few numbers are enough to rule out most arrays.
        sample = weights[:, 0].flat[:_SAMPLES][None]
        if _scales_of(sample, format) is not None and (form := _encode(weights, format)):
            return form
    return None


def _encode(weights: Array, format: _Format) -> NarrowForm | None:
    outer, channels, inner = weights.shape
    form = NarrowForm(np.empty(weights.shape, format.dtype), *np.zeros((2, channels), np.float32))
    step = max(_BATCH_ELEMENTS // max(outer * inner, len(format.peaks)), 1)
    is_whole = is_exact = True
    for part in (slice(start, start + step) for start in range(0, channels, step)):
        rows = weights[:, part].swapaxes(0, 1).reshape(-1, outer * inner)
        if (scales := _scales_of(rows, format)) is None:
            return None
        codes = format.nearest(rows / scales[:, None])
        is_whole = is_whole and np.array_equal(rows, np.rint(rows))
        is_exact = is_exact and np.array_equal(rows, codes * scales[:, None])
        if format is _BYTES:
            form.zeros[part] = -codes.min(1)
            codes += form.zeros[part, None]
            if codes.max() > 255:
                return None
        form.codes[:, part] = codes.reshape(-1, outer, inner).swapaxes(0, 1)
        form.scales[part] = scales
    # Subnormal numbers lose their digits, which is harmless only beside far larger ones.
    is_tiny = form.scales.max() * _TOLERANCE < _SMALLEST
    # Models that hold integers in floats rely on exact sums.
    return form if is_exact or not (is_whole or is_tiny) else None


def _scales_of(rows: Array, format: _Format) -> Array | None:
    """Return for each row a scale that makes its numbers codes, or None if some row has none.

    Each round tries the lowest code still possible for the row's largest number. A number that
    does not fit then rules out that code, and most of the others.
    """
    peaks = np.abs(rows).max(1, keepdims=True)
    if not np.isfinite(peaks).all():
        return None
    candidates = np.maximum(peaks / format.peaks, _SMALLEST).astype(np.float32)
    possible = np.ones(candidates.shape, bool)
    scales, pending = np.empty(len(rows), np.float32), np.arange(len(rows))

    def misfit(numbers: Array, scales: Array) -> Array:
        error = np.abs(format.nearest(numbers / scales) * scales - numbers)
        return np.asarray(error - _TOLERANCE * np.abs(numbers) - _SMALLEST)

    while pending.size:
        if not possible[pending].any(1).all():
            return None
        scales[pending] = candidates[pending, possible[pending].argmax(1)]
        errors = misfit(rows[pending], scales[pending, None])
        fails = errors.max(1) > 0
        pending, worst = pending[fails], errors[fails].argmax(1)
        possible[pending] &= misfit(rows[pending, worst, None], candidates[pending]) <= 0
    return scales
