"""Chooses each tensor's scale and zero point from its observed range, and rounds the weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from compiler.backend import Job
from compiler.errors import CompileError
from compiler.graph import dims
from compiler.graph.inference.slices import spans_of
from compiler.graph.values import Array, attribute, operand, shape_of
from compiler.options import ImageFile, spread
from compiler.quantize.correlation import Correlation
from compiler.quantize.families import Grid, families_of, moved_from
from compiler.quantize.layers import (
    IntegerWeights,
    bias_of,
    channel_axis,
    filters_of,
    shortcut_layers,
)
from compiler.quantize.rounding import round_weights
from compiler.targets import Target

MAX_CALIBRATION_INPUTS = 64
_LARGEST_BYTE = 255
# A channel that was near zero on a few images may be larger on the next.
_MIN_SHARE_OF_WIDEST = 1 / 16
# Less than half, because scales that differ make the weights coarser, and narrow channels clip.
_OWN_SHARE_OF_SCALE = 0.35
_HEADROOMS = (1, 1.25, 1.5, 2, 3)
# Only each channel's peak is recorded, but about this many values are clipped along with it.
_CLIPPED_WITH_A_PEAK = 4


def calibration_images(job: Job, subject: str) -> list[ImageFile]:
    """Return the images to calibrate on. Raise CompileError if there are no tensors either."""
    images = spread(job.options.images, MAX_CALIBRATION_INPUTS) if job.recipe else []
    if images or job.given_inputs:
        return images
    if job.undecided:
        needs = f"{subject} needs a recipe to calibrate on images."
        raise CompileError("\n".join([needs, *job.undecided.lines()]))
    if job.recipe is not None:
        raise CompileError(
            f"{subject} needs images to calibrate on. Pass --images DIR, with a dozen or "
            "more that are like those the model will see."
        )
    raise CompileError(
        f"{subject} needs inputs to calibrate on, and without a recipe an image cannot "
        "become one. Pass --inputs FILE.npz, or name a --recipe and pass --images DIR."
    )


# Per-channel scales for as few channels as an image has would limit vectors to that length.
_MIN_CHANNELS = 5


@dataclass
class _Observed:
    """The minimum and maximum on each input, and the sum: per channel or for the whole tensor."""

    lows: list[Array] = field(default_factory=list)
    highs: list[Array] = field(default_factory=list)
    total: Any = 0.0
    count: int = 0


class Calibration:
    """Collects the ranges of the layers' inputs, and derives grids and integer weights."""

    def __init__(
        self, graph: ir.Graph, layers: Sequence[ir.Node], targets: Sequence[Target]
    ) -> None:
        self._targets = targets
        self._families = families_of(graph, layers)
        self._axes: dict[ir.Value, int | None] = {}
        for family in self._families:
            self._axes.update(_channel_axes(family, layers) or dict.fromkeys(family))
        self._shortcuts = shortcut_layers(layers)
        for layer in self._shortcuts:
            self._families.append([layer.outputs[0]])
            self._axes[layer.outputs[0]] = channel_axis(layer)
        self._seen = {value: _Observed() for value in self._axes}
        self._correlations = {layer: Correlation(*filters_of(layer).shape[::2]) for layer in layers}

    def observe(self, tensors: Mapping[ir.Value, Array]) -> None:
        """Record the tensors of one run of the float model."""
        for value, axis in self._axes.items():
            seen, array = self._seen[value], tensors.get(value)
            low = high = np.zeros(1 if axis is None else shape_of(value)[axis])
            if array is not None and array.size:
                others = tuple(other for other in range(array.ndim) if other != axis)
                low, high, total = (f(array, others).reshape(-1) for f in (np.min, np.max, np.sum))
                seen.total, seen.count = seen.total + total, seen.count + array.size // low.size
            seen.lows.append(low)
            seen.highs.append(high)
        for layer, correlation in self._correlations.items():
            if (array := tensors.get(operand(layer, 0))) is not None and array.size:
                correlation.observe(array, channel_axis(layer))

    def grids(self) -> dict[ir.Value, Grid]:
        """Return the quantization grid of each tensor that could be calibrated."""
        return {value: grid for family in self._families for value, grid in self._grids_of(family)}

    def _grids_of(self, family: list[ir.Value]) -> list[tuple[ir.Value, Grid]]:
        """Return no grids if a member was always empty, or the values all 0 or not all finite."""
        roots = {value: self._seen[value] for value in family if not moved_from(value)}
        lows = np.hstack([seen.lows for seen in roots.values()], dtype=np.float64)
        highs = np.hstack([seen.highs for seen in roots.values()], dtype=np.float64)
        widths = [len(seen.lows[0]) for seen in roots.values()]
        counts = np.repeat([seen.count for seen in roots.values()], widths)
        is_seen = all(self._seen[value].count for value in family)
        if not (is_seen and np.isfinite([lows, highs]).all() and np.any([lows, highs])):
            return []
        if self._axes[family[0]] is None:
            ends = lows.min(1, keepdims=True), highs.max(1, keepdims=True)
            grid = Grid(*_fit_scales(*ends, counts.sum(keepdims=True)))
            return [(value, grid) for value in family]
        scale, zero = _fit_scales(lows, highs, counts)
        scales = dict(zip(roots, np.split(scale, np.cumsum(widths)[:-1]), strict=True))
        for value in filter(moved_from, family):
            scales[value] = _moved_scales(value, self._axes[value], scales)
        return [(value, Grid(scales[value], zero, self._axes[value])) for value in family]

    def weights(self, layer: ir.Node, grids: Mapping[ir.Value, Grid]) -> IntegerWeights:
        """Round the layer's weights, with its input's scales folded in, and correct its bias."""
        filters, grid = filters_of(layer), grids[operand(layer, 0)]
        groups, _, channels, _ = filters.shape

        def per_channel(numbers: Array) -> Array:
            whole = np.broadcast_to(numbers, groups * channels)
            return whole.reshape(groups, 1, channels, 1).astype(np.float32)

        scaled = filters * per_channel(grid.scale)
        correlation = self._correlations[layer]
        feedback, smoothness = correlation.feedback(grid.scale), correlation.of_neighbours
        steps, scale = round_weights(layer, scaled, feedback, smoothness, self._targets)
        seen = self._seen[operand(layer, 0)]
        mean_steps = per_channel(seen.total / seen.count / grid.scale)
        drift = ((steps * scale - scaled) * mean_steps).sum((2, 3))
        stored_as = grids.get(layer.outputs[0]) if layer in self._shortcuts else None
        bias = bias_of(layer) - drift
        return IntegerWeights(steps.astype(np.int8, "C"), scale.reshape(-1), bias, None, stored_as)


def _channel_axes(family: list[ir.Value], layers: Sequence[ir.Node]) -> dict[ir.Value, int] | None:
    """Return each member's channel axis, or None if the channels cannot be followed."""
    wanted = [(operand(n, 0), channel_axis(n)) for n in layers if operand(n, 0) in family]
    if any(dims.estimate(shape_of(value)[axis]) < _MIN_CHANNELS for value, axis in wanted):
        return None
    axes: dict[ir.Value, int] = {}
    while wanted:
        value, axis = wanted.pop()
        size, node = shape_of(value)[axis], value.producer()
        if axes.get(value, axis) != axis or not dims.is_static(size):
            return None
        if value in axes:
            continue
        axes[value] = axis
        for source in moved_from(value):
            assert node is not None
            if not _keeps_channels(node, axis):
                return None
            is_transpose = node.op_type == "Transpose"
            wanted.append((source, attribute(node, "perm")[axis] if is_transpose else axis))
    return axes


def _keeps_channels(node: ir.Node, axis: int) -> bool:
    if node.op_type == "Concat":
        return bool(attribute(node, "axis") == axis)
    if node.op_type == "Slice":
        return dims.is_static(*spans_of(node)[axis])
    if node.op_type in ("MaxPool", "Resize"):
        sizes = {shape_of(value)[axis] for value in (operand(node, 0), node.outputs[0])}
        return len(sizes) == 1 and (node.op_type == "Resize" or axis == 1)
    return node.op_type == "Transpose"


def _moved_scales(value: ir.Value, axis: int | None, scales: Mapping[ir.Value, Array]) -> Array:
    node, concatenated = value.producer(), np.concatenate([scales[s] for s in moved_from(value)])
    assert node is not None and axis is not None
    if node.op_type != "Slice":
        return concatenated
    start, length, step = spans_of(node)[axis]
    return np.asarray(concatenated[start + step * np.arange(length)])


def _fit_scales(lows: Array, highs: Array, counts: Array) -> tuple[Array, int]:
    """Return a scale for each channel, and the shared zero point that makes the scales finest.

    ``lows`` and ``highs`` have the shape ``(inputs, channels)``. ``counts`` is the number of
    elements that were observed in each channel.
    """
    zeros = np.arange(_LARGEST_BYTE + 1)[:, None]
    below = np.maximum(-lows.min(0), 0) / np.maximum(zeros, 0.5)
    above = np.maximum(highs.max(0), 0) / np.maximum(_LARGEST_BYTE - zeros, 0.5)
    scales = _smoothed(np.maximum(below, above))
    zero = int(np.log(scales).mean(1).argmin())
    return scales[zero] * _headroom(np.maximum(highs, -lows), counts), zero


def _smoothed(own: Array) -> Array:
    """Move each channel's scale part of the way, geometrically, towards that of the widest channel.

    The input's scales are folded into the weights, so this splits the imbalance between the two.
    """
    widest = own.max(1, keepdims=True)
    kept = np.maximum(own, widest * _MIN_SHARE_OF_WIDEST) ** _OWN_SHARE_OF_SCALE
    return np.asarray(kept * widest ** (1 - _OWN_SHARE_OF_SCALE))


def _headroom(peaks: Array, counts: Array) -> float:
    """Return the factor on the ranges with the least squared error, by leave-one-out validation."""
    if len(peaks) < 2:
        return 1
    second, first = np.sort(peaks, 0)[-2:]
    limits = _smoothed(np.asarray(np.where(peaks == first, second, first)))

    def error(headroom: float) -> float:
        clipping = _CLIPPED_WITH_A_PEAK * (np.maximum(peaks - limits * headroom, 0) ** 2).sum()
        rounding = (counts * ((limits * headroom / _LARGEST_BYTE) ** 2).mean(0)).sum() / 12
        return float(clipping + rounding)

    return min(_HEADROOMS, key=error)
