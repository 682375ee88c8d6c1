"""Chooses each tensor's grid from the numbers seen in it, and rounds the weights to match."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from compiler import dims
from compiler.kernels.cpu.integer_dot import SHORT_SUM_LIMIT, most_short_steps, short_sums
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
from compiler.quantize.ranges import fit_scales

_LARGEST_WEIGHT = 127
# Scales for as few as a picture has would make vectors that short.
_LEAST_CHANNELS = 5


@dataclass
class _Seen:
    """Per channel, or as one channel. The ends have an entry for each input."""

    lows: list[Array] = field(default_factory=list)
    highs: list[Array] = field(default_factory=list)
    total: Any = 0.0
    count: int = 0


class Calibration:
    def __init__(self, graph: ir.Graph, layers: Sequence[ir.Node], for_short_sums: bool) -> None:
        self._for_short_sums = for_short_sums
        self._families = families_of(graph, layers)
        self._axes: dict[ir.Value, int | None] = {}
        for family in self._families:
            self._axes.update(_channel_axes(family, layers) or dict.fromkeys(family))
        self._waiting = waiting_layers(layers)
        for layer in self._waiting:
            self._families.append([layer.outputs[0]])
            self._axes[layer.outputs[0]] = channel_axis(layer)
        self._seen = {value: _Seen() for value in self._axes}

    def observe(self, tensors: Mapping[ir.Value, Array]) -> None:
        for value, axis in self._axes.items():
            seen, array = self._seen[value], tensors.get(value)
            low = high = np.zeros(1 if axis is None else shape_of(value)[axis])
            if array is not None and array.size:
                others = tuple(other for other in range(array.ndim) if other != axis)
                low, high, total = (f(array, others).reshape(-1) for f in (np.min, np.max, np.sum))
                seen.total, seen.count = seen.total + total, seen.count + array.size // low.size
            seen.lows.append(low)
            seen.highs.append(high)

    def grids(self) -> dict[ir.Value, Grid]:
        return {value: grid for family in self._families for value, grid in self._grids_of(family)}

    def _grids_of(self, family: list[ir.Value]) -> list[tuple[ir.Value, Grid]]:
        """None if a member was always empty, or if its numbers were all 0 or not all finite."""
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
            grid = Grid(*fit_scales(*ends, counts.sum(keepdims=True)))
            return [(value, grid) for value in family]
        scale, zero = fit_scales(lows, highs, counts)
        scales = dict(zip(roots, np.split(scale, np.cumsum(widths)[:-1]), strict=True))
        for value in filter(moved_from, family):
            scales[value] = _moved_scales(value, self._axes[value], scales)
        return [(value, Grid(scales[value], zero, self._axes[value])) for value in family]

    def weights(self, layer: ir.Node, grids: Mapping[ir.Value, Grid]) -> IntegerWeights:
        """The input's scales go into the weights, and what rounding them adds on average, out."""
        filters, grid = filters_of(layer), grids[operand(layer, 0)]
        groups, _, channels, _ = filters.shape

        def per_channel(numbers: Array) -> Array:
            whole = np.broadcast_to(numbers, groups * channels)
            return whole.reshape(groups, 1, channels, 1).astype(np.float32)

        scaled = filters * per_channel(grid.scale)
        scale = np.abs(scaled).max((2, 3), keepdims=True) / _LARGEST_WEIGHT
        if self._for_short_sums:
            together = most_short_steps(channels)
            # Rounding may add a half to each weight of a sum, and a step has two in it.
            least = short_sums(scaled, together) / (SHORT_SUM_LIMIT - together)
            scale = np.maximum(scale, least[:, :, None, None])
        scale = np.where(scale > np.finfo(np.float32).tiny, scale, np.float32(1))
        steps = np.rint(scaled / scale)
        seen = self._seen[operand(layer, 0)]
        mean_steps = per_channel(seen.total / seen.count / grid.scale)
        drift = ((steps * scale - scaled) * mean_steps).sum((2, 3))
        stored_as = grids.get(layer.outputs[0]) if layer in self._waiting else None
        bias = bias_of(layer) - drift
        return IntegerWeights(steps.astype(np.int8), scale.reshape(-1), bias, None, stored_as)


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
