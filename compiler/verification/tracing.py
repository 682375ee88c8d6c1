"""Reads the intermediate values of a graph from a build's arena.

A vm build keeps them all, when it is told not to reuse memory. A graph build leaves its last few.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from compiler.build import Build, build
from compiler.graph.dims import Dim
from compiler.kernels.views import Storage
from compiler.lowering.graph import lower_graph
from compiler.targets import Target
from sdk.package.recipe import Recipe
from sdk.runtime.executor import Executor, Tensors
from sdk.runtime.tensors import checked_inputs


@dataclass(frozen=True)
class Trace:
    """The outputs and the intermediate values of one run, and its dynamic dimensions."""

    outputs: Tensors
    # The computed values, in order. Those inside loops and branches are not kept.
    values: dict[ir.Value, NDArray[Any]]
    # The same, with the graph's inputs and views of those.
    all_values: dict[ir.Value, NDArray[Any]]
    sizes: dict[Dim, int]


def traceable_build(
    graph: ir.Graph, target: Target, fuse: bool, recipe: Recipe | None = None
) -> Build:
    """Return a build whose trace is whole. Without ``fuse``, every node stores its result."""
    return build(graph, lower_graph(graph, target, fuse), target, "vm", recipe)


def is_traceable(built: Build) -> bool:
    """Return whether ``trace`` accepts the build."""
    return built.executable.trace_layout is not None and built.accelerator is None


def trace(graph: ir.Graph, built: Build, feeds: Tensors, started: Executor | None = None) -> Trace:
    """Run a traceable build once, and return every value that it stored.

    A caller with many inputs saves loading the build each time by passing it as ``started``.
    """
    layout = built.executable.trace_layout
    assert layout is not None
    with nullcontext(started) if started else built.start() as executor:
        inputs = checked_inputs(feeds, executor.inputs)
        outputs, arena, numbers = executor.call(lambda session: session.trace(inputs))
    sizes = dict(zip(layout.symbols, numbers, strict=False))
    offsets = dict(zip(layout.storages, layout.offsets or numbers[len(sizes) :], strict=True))

    def read(memory: Mapping[Storage, NDArray[Any]]) -> dict[ir.Value, NDArray[Any]]:
        return {
            value: view.evaluated(sizes).read(memory[view.storage])
            for value, view in built.values.items()
            if value.graph is graph and view.storage in memory and view.symbols <= sizes.keys()
        }

    values = read({storage: arena[offset:] for storage, offset in offsets.items()})
    values |= {v: outputs[str(v.name)] for v in graph.outputs if v.producer() and v not in values}
    given = zip(graph.inputs, inputs, strict=True)
    fed = read({built.values[value].storage: np.ascontiguousarray(array) for value, array in given})
    return Trace(outputs, values, fed | values, sizes)
