"""Finds the integer layers of a model that arrives quantized, in whatever format.

The passes have turned its quantize and dequantize operators into ordinary arithmetic. A layer whose
input and weights can only be small integer multiples of a scale moves to the integer kernels
without loss.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from compiler.backend import Job
from compiler.graph.values import Array, attribute, constant_of, is_resolved, kind_of, operand
from compiler.progress import explaining_failures
from compiler.quantize.families import Grid, families_of, moved_from
from compiler.quantize.layers import IntegerWeights, bias_of, filters_of, find_layers
from compiler.quantize.rewrite import rewrite_layers
from compiler.targets import Target
from sdk.package.manifest import Quantization

_SPAN = 255
# The error of a few roundings to float32, relative to a filter's largest weight.
_ROUNDING = 5e-7
_PROBED_WEIGHTS = 16


class _IntegerRange(NamedTuple):
    """Every element is ``scale`` times an integer from ``low`` to ``high``."""

    scale: float
    low: float
    high: float


def use_integer_kernels(job: Job, targets: Sequence[Target]) -> Quantization | None:
    """Move the layers that arrive quantized to the integer kernels, if all targets have those."""
    model, say = job.source.model, job.progress.say
    with explaining_failures("Finding the quantized layers"):
        if any(target.gpu for target in targets):
            if has_quantized_layers(model.graph):
                say(
                    "GPUs have no integer kernels, so every variant computes the quantized layers "
                    "in floats. For int8 on CPUs, compile a package without GPU targets."
                )
            return None
        if not (count := recognize_quantized_layers(model)):
            return None
        job.dump.graph("quantized", model)
    quantization = Quantization(count)
    for line in quantization.describe():
        say(line)
    return quantization


def recognize_quantized_layers(model: ir.Model) -> int:
    """Rewrite the quantized layers in place for the integer kernels, and return their number."""
    layers, grids = _quantized_layers(model.graph)
    if layers:
        rewrite_layers(model, layers, grids)
    return len(layers)


def has_quantized_layers(graph: ir.Graph) -> bool:
    """Return whether ``recognize_quantized_layers`` would find any layer."""
    return bool(_quantized_layers(graph)[0])


def _quantized_layers(
    graph: ir.Graph,
) -> tuple[dict[ir.Node, IntegerWeights], dict[ir.Value, Grid]]:
    known: dict[ir.Value, _IntegerRange] = {}
    for node in filter(is_resolved, graph):
        if node.outputs and (steps := _range_of(node, known)):
            known[node.outputs[0]] = steps
    if not known:
        return {}, {}
    fed = [layer for layer in find_layers(graph) if operand(layer, 0) in known]
    grids: dict[ir.Value, Grid] = {}
    for family in families_of(graph, fed):
        scale, low, high = _union([known[value] for value in family]) or _IntegerRange(
            1, 0, math.inf
        )
        if max(high, 0) - min(low, 0) <= _SPAN:
            grids.update(dict.fromkeys(family, Grid(np.array(scale), int(-min(low, 0)))))
    layers = {
        layer: weights
        for layer in fed
        if (grid := grids.get(operand(layer, 0))) and (weights := _integer_weights(layer, grid))
    }
    return layers, grids


def _union(parts: list[_IntegerRange]) -> _IntegerRange | None:
    if len({part.scale for part in parts}) != 1:
        return None
    return _IntegerRange(parts[0].scale, min(p.low for p in parts), max(p.high for p in parts))


def _range_of(node: ir.Node, known: dict[ir.Value, _IntegerRange]) -> _IntegerRange | None:
    """Return the integer range of the node's result, if that follows from those of its inputs."""
    name, result = kind_of(node), node.outputs[0]
    if result.dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE) or not node.inputs:
        return None
    if sources := moved_from(result):
        return _union([known[s] for s in sources]) if known.keys() >= set(sources) else None
    source = node.inputs[0]
    if name == "Cast" and source and source.dtype in (ir.DataType.UINT8, ir.DataType.INT8):
        return _IntegerRange(1, int(source.dtype.min), int(source.dtype.max))
    if name == "Round":
        return _IntegerRange(1, -math.inf, math.inf)
    if source is None or source not in known:
        return None
    scale, low, high = known[source]
    numbers = [_number(value) for value in node.inputs[1:]]
    if name == "Cast":
        return known[source]
    if name == "Relu":
        return _IntegerRange(scale, max(low, 0), max(high, 0))
    if name == "Mul" and 0 < numbers[0] < math.inf:
        return _IntegerRange(scale * numbers[0], low, high)
    if name == "Pad" and attribute(node, "mode", "constant") == "constant":
        is_zero = len(numbers) < 2 or node.inputs[2] is None or numbers[1] == 0
        return _IntegerRange(scale, min(low, 0), max(high, 0)) if is_zero else None
    if scale != 1 or not all(number.is_integer() for number in numbers):
        return None
    if name in ("Add", "Sub"):
        shift = numbers[0] if name == "Add" else -numbers[0]
        return _IntegerRange(1, low + shift, high + shift)
    if name == "Clip" and len(numbers) == 2:
        return _IntegerRange(1, *(min(max(end, numbers[0]), numbers[1]) for end in (low, high)))
    return None


def _number(value: ir.Value | None) -> float:
    """Return the value of a scalar constant, or NaN for anything else."""
    array = constant_of(value)
    return float(array.item()) if array is not None and array.size == 1 else math.nan


def _integer_weights(layer: ir.Node, grid: Grid) -> IntegerWeights | None:
    filters = filters_of(layer)
    rows = filters.reshape(filters.shape[0] * filters.shape[1], -1).astype(np.float64)
    scale = np.ones(len(rows)) if (rows == np.rint(rows)).all() else _scales_of(rows)
    if scale is None:
        return None
    steps = np.rint(rows / scale[:, None])
    # The coarsest scale that fits is exact wherever the source's own is a power of two.
    common = np.maximum(np.gcd.reduce(steps.astype(np.int64), axis=1), 1)
    steps, scale = steps / common[:, None], scale * common
    low, high = steps.min(1), steps.max(1)
    # uint8 weights minus their zero point may lie partly outside int8's range.
    shift = np.maximum(high - 127, 0) + np.minimum(low + 128, 0)
    is_too_wide = (high - low > _SPAN).any() or np.abs(steps).max() > _SPAN
    if is_too_wide or (shift.any() and len(filters) > 1):
        return None
    stored = (steps - shift[:, None]).astype(np.int8).reshape(filters.shape)
    return IntegerWeights(
        stored, scale * grid.scale, bias_of(layer), shift if shift.any() else None
    )


def _scales_of(rows: Array) -> Array | None:
    """Return, for each row, a scale of which its weights are integer multiples."""
    peaks = np.abs(rows).max(1)
    shares = rows / np.where(peaks > 0, peaks, 1)[:, None]
    scales = np.where(peaks > 0, 0.0, 1.0)

    def fit(numbers: Array, largest: int) -> Array:
        steps = numbers * largest
        return np.asarray(np.abs(steps - np.rint(steps)).max(1) <= _ROUNDING * largest)

    for largest in (127, *range(1, _SPAN + 1)):
        candidates = np.flatnonzero((scales == 0) & fit(shares[:, :_PROBED_WEIGHTS], largest))
        found = candidates[fit(shares[candidates], largest)]
        scales[found] = peaks[found] / largest
        if scales.all():
            return np.asarray(scales)
    return None
