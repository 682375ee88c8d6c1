"""Chooses each tensor's grid from the numbers seen in it, and rounds the weights to match."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from compiler import dims
from compiler.passes.spans import spans_of
from compiler.passes.values import Array, attribute, operand, shape_of
from compiler.quantize.families import Grid, families_of, moved_from
from compiler.quantize.layers import (
    IntegerWeights,
    bias_of,
    channel_axis,
    filters_of,
    waiting_layers,
)

_LARGEST_BYTE, _LARGEST_WEIGHT = 255, 127
# A channel that was quiet on a few pictures may not be on the next.
_LEAST_SHARE_OF_WIDEST = 1 / 256
# Scales for as few as a picture has would make vectors that short.
_LEAST_CHANNELS = 5


@dataclass
class _Seen:
    """Per channel, or as one channel."""

    low: Array
    high: Array
    total: Array
    count: int


class Calibration:
    def __init__(self, graph: ir.Graph, layers: Sequence[ir.Node]) -> None:
        self._families = families_of(graph, layers)
        self._axes: dict[ir.Value, int | None] = {}
        for family in self._families:
            self._axes.update(_channel_axes(family, layers) or dict.fromkeys(family))
        self._waiting = waiting_layers(layers)
        for layer in self._waiting:
            self._families.append([layer.outputs[0]])
            self._axes[layer.outputs[0]] = channel_axis(layer)
        self._seen: dict[ir.Value, _Seen] = {}

    def observe(self, tensors: Mapping[ir.Value, Array]) -> None:
        for value, axis in self._axes.items():
            array = tensors.get(value)
            if array is None or array.size == 0:
                continue
            others = tuple(other for other in range(array.ndim) if other != axis)
            low, high, total = (f(array, others).reshape(-1) for f in (np.min, np.max, np.sum))
            count = array.size // low.size
            if old := self._seen.get(value):
                low, high = np.minimum(low, old.low), np.maximum(high, old.high)
                total, count = total + old.total, count + old.count
            self._seen[value] = _Seen(low, high, total.astype(np.float64), count)

    def grids(self) -> dict[ir.Value, Grid]:
        """A family gets none if a member was always empty, or held numbers that are not finite."""
        grids: dict[ir.Value, Grid] = {}
        for family in self._families:
            roots = [value for value in family if not moved_from(value)]
            if not self._seen.keys() >= set(family):
                continue
            low = np.concatenate([self._seen[root].low for root in roots]).astype(np.float64)
            high = np.concatenate([self._seen[root].high for root in roots]).astype(np.float64)
            if not np.isfinite([low, high]).all() or not np.any([low, high]):
                continue
            if self._axes[family[0]] is None:
                scale, zero = _fit(low.min(keepdims=True), high.max(keepdims=True))
                grids.update(dict.fromkeys(family, Grid(scale, zero)))
                continue
            scale, zero = _fit(low, high)
            ends = np.cumsum([len(self._seen[root].low) for root in roots])
            scales = dict(zip(roots, np.split(scale, ends[:-1]), strict=True))
            for value in family:
                if value not in scales:
                    scales[value] = _moved_scales(value, self._axes[value], scales)
                grids[value] = Grid(scales[value], zero, self._axes[value])
        return grids

    def weights(self, layer: ir.Node, grids: Mapping[ir.Value, Grid]) -> IntegerWeights:
        """The input's scales go into the weights, and what rounding them adds on average, out."""
        filters, grid = filters_of(layer), grids[operand(layer, 0)]
        groups, _, channels, _ = filters.shape

        def per_channel(numbers: Array) -> Array:
            whole = np.broadcast_to(numbers, groups * channels)
            return whole.reshape(groups, 1, channels, 1).astype(np.float32)

        scaled = filters * per_channel(grid.scale)
        peaks = np.abs(scaled).max((2, 3), keepdims=True)
        scale = np.where(peaks > np.finfo(np.float32).tiny, peaks / _LARGEST_WEIGHT, np.float32(1))
        steps = np.rint(scaled / scale)
        seen = self._seen[operand(layer, 0)]
        mean_steps = per_channel(seen.total / seen.count / grid.scale)
        drift = ((steps * scale - scaled) * mean_steps).sum((2, 3))
        stored_as = grids.get(layer.outputs[0]) if layer in self._waiting else None
        bias = bias_of(layer) - drift
        return IntegerWeights(steps.astype(np.int8), scale.reshape(-1), bias, None, stored_as)


def _fit(low: Array, high: Array) -> tuple[Array, int]:
    """A scale for each channel, and the zero point that makes them finest.

    Each scale lies halfway, geometrically, between the channel's own and the widest channel's.
    That shares the cost of uneven channels with the weights, and leaves room for other pictures.
    """
    zeros = np.arange(_LARGEST_BYTE + 1)[:, None]
    below = np.maximum(-low, 0) / np.maximum(zeros, 0.5)
    above = np.maximum(high, 0) / np.maximum(_LARGEST_BYTE - zeros, 0.5)
    own = np.maximum(below, above)
    widest = own.max(1, keepdims=True)
    scales = np.sqrt(np.maximum(own, widest * _LEAST_SHARE_OF_WIDEST) * widest)
    zero = int(np.log(scales).mean(1).argmin())
    return scales[zero], zero


def _channel_axes(family: list[ir.Value], layers: Sequence[ir.Node]) -> dict[ir.Value, int] | None:
    """Where each member has the layers' channels. None if they cannot be followed."""
    wanted = [(operand(n, 0), channel_axis(n)) for n in layers if operand(n, 0) in family]
    if any(dims.estimate(shape_of(value)[axis]) < _LEAST_CHANNELS for value, axis in wanted):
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
            is_turned = node.op_type == "Transpose"
            wanted.append((source, attribute(node, "perm")[axis] if is_turned else axis))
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
    node, joined = value.producer(), np.concatenate([scales[s] for s in moved_from(value)])
    assert node is not None and axis is not None
    if node.op_type != "Slice":
        return joined
    start, length, step = spans_of(node)[axis]
    return np.asarray(joined[start + step * np.arange(length)])
