"""From the ranges that channels showed on a few inputs, to scales that suit other inputs too."""

from __future__ import annotations

import numpy as np

from compiler.passes.values import Array

_LARGEST_BYTE = 255
# A channel that was quiet on a few pictures may not be on the next.
_LEAST_SHARE_OF_WIDEST = 1 / 16
_HEADROOMS = (1, 1.25, 1.5, 2, 3)
# Only each channel's peak is known, and its neighbours are clipped with it.
_CLIPPED_WITH_A_PEAK = 4


def fit_scales(lows: Array, highs: Array, counts: Array) -> tuple[Array, int]:
    """A scale for each channel, and the zero point that makes them finest.

    The ends are ``(inputs, channels)``, and ``counts`` says how many numbers each channel has had.
    """
    zeros = np.arange(_LARGEST_BYTE + 1)[:, None]
    below = np.maximum(-lows.min(0), 0) / np.maximum(zeros, 0.5)
    above = np.maximum(highs.max(0), 0) / np.maximum(_LARGEST_BYTE - zeros, 0.5)
    scales = _evened(np.maximum(below, above))
    zero = int(np.log(scales).mean(1).argmin())
    return scales[zero] * _headroom(np.maximum(highs, -lows), counts), zero


def _evened(own: Array) -> Array:
    """Halfway, geometrically, to the widest channel: the weights bear the other half."""
    widest = own.max(1, keepdims=True)
    return np.asarray(np.sqrt(np.maximum(own, widest * _LEAST_SHARE_OF_WIDEST) * widest))


def _headroom(peaks: Array, counts: Array) -> float:
    """The factor under which each input, calibrated on the others, has the least squared error."""
    if len(peaks) < 2:
        return 1
    second, first = np.sort(peaks, 0)[-2:]
    limits = _evened(np.asarray(np.where(peaks == first, second, first)))

    def error(headroom: float) -> float:
        clipping = _CLIPPED_WITH_A_PEAK * (np.maximum(peaks - limits * headroom, 0) ** 2).sum()
        rounding = (counts * ((limits * headroom / _LARGEST_BYTE) ** 2).mean(0)).sum() / 12
        return float(clipping + rounding)

    return min(_HEADROOMS, key=error)
