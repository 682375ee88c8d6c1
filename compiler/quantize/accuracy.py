"""Measures the noise that quantization adds, and finds the layers that are too sensitive for it.

*Noise* is the relative RMS error in the last layers' outputs.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache

import numpy as np
import onnx_ir as ir

from compiler.graph.values import Array, subgraphs
from compiler.quantize.layers import work_of

# The noise, as a share of the signal, up to which results rarely change.
NOISE_LIMIT = 0.1
# Other inputs can show twice the noise, so above this much it is still worth removing cheaply.
NEGLIGIBLE_NOISE = NOISE_LIMIT / 2
# That is by layers whose share of the noise's variance is this many times their share of the work.
_BARGAIN = 8
# These select rows by their values, so later tensors cannot be compared element by element.
SELECTING_OPERATORS = frozenset(
    {"ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK", "Unique"}
)
# Keeping even a tiny layer in float has a cost, because its neighbours must store floats for it.
_MIN_SHARE_OF_WORK = 0.005

Watched = Sequence[Mapping[str, Array]]


def comparable_layers(graph: ir.Graph, layers: Sequence[ir.Node]) -> list[ir.Node]:
    """Return the layers that come before any data-dependent selection, such as of proposals."""
    behind: set[ir.Node] = set()
    for node in graph:
        sources = (value.producer() for value in node.inputs if value is not None)
        if node.op_type in SELECTING_OPERATORS or subgraphs(node) or not behind.isdisjoint(sources):
            behind.add(node)
    return [layer for layer in layers if layer not in behind]


def last_results(
    graph: ir.Graph, layers: Collection[ir.Node], stored: Collection[ir.Value]
) -> list[str]:
    """Return the names of the tensors in which noise is measured.

    Each is the first stored float tensor after a layer that feeds no other layer.
    """
    leading: set[ir.Node] = set()
    for node in reversed(graph):
        if any(later in layers or later in leading for later in node.successors()):
            leading.add(node)
    names = []
    for value in (layer.outputs[0] for layer in layers if layer not in leading):
        while value not in stored and value.consumers():
            value = value.consumers()[0].outputs[0]
        if value in stored and value.dtype == ir.DataType.FLOAT:
            names.append(str(value.name))
    return list(dict.fromkeys(names))


def noise_of(actual: Watched, expected: Watched) -> float:
    """Return the RMS error divided by the standard deviation, averaged over the tensors."""
    shares = []
    for name in expected[0].keys() & actual[0].keys():
        ours, theirs = (
            np.concatenate([each[name].ravel() for each in side]).astype(np.float64)
            for side in (actual, expected)
        )
        if ours.shape == theirs.shape and (finite := np.isfinite(theirs)).any():
            signal = theirs[finite].var() or np.mean(theirs[finite] ** 2) or 1.0
            shares.append(np.mean((ours[finite] - theirs[finite]) ** 2) / signal)
    return float(np.nan_to_num(np.sqrt(np.mean(sorted(shares))), nan=np.inf)) if shares else 0.0


def layers_to_keep_in_float(
    layers: Sequence[ir.Node],
    alone: Callable[[ir.Node], float],
    without: Callable[[Collection[ir.Node]], float],
) -> list[ir.Node]:
    """Return the fewest layers that bring the noise within the limit, and any that do much cheaply.

    Layers are ranked by the noise that they add for their work. ``alone`` measures the noise with
    only one layer in int8, and ``without`` with all but the given layers in int8.
    """
    work = sum(map(work_of, layers))
    variances = {layer: alone(layer) ** 2 for layer in layers}

    def for_its_work(layer: ir.Node) -> float:
        return variances[layer] / (work_of(layer) / work + _MIN_SHARE_OF_WORK)

    ranked = sorted(layers, key=for_its_work, reverse=True)
    noise = cache(lambda count: without(ranked[:count]))
    # A few layers usually suffice, so the count doubles before it is bisected.
    fewest = enough = 0
    while enough < len(ranked) and noise(enough) > NOISE_LIMIT:
        fewest, enough = enough + 1, max(2 * enough, 1)
    counts = range(min(enough, len(ranked)))
    count = bisect.bisect_left(counts, True, lo=fewest, key=lambda n: noise(n) <= NOISE_LIMIT)
    if (others := ranked[count:]) and noise(count) > NEGLIGIBLE_NOISE:
        remaining = sum(variances[layer] for layer in others)
        count += sum(for_its_work(layer) > _BARGAIN * remaining for layer in others)
    return [layer for layer in layers if layer in ranked[:count]]
