"""Reads the intermediate values of a graph, from a vm build that is told not to reuse memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from compiler.build import Build, build
from compiler.dims import Dim
from compiler.lowering.graph import lower_graph
from compiler.targets import Target
from compiler.views import Storage
from sdk.executor import Tensors
from sdk.memory import Bytes
from sdk.recipe import Recipe
from sdk.sessions import Session, VmSession
from sdk.tensors import checked_inputs


@dataclass(frozen=True)
class Trace:
    outputs: Tensors
    # In the order they are computed. Those inside loops and branches are not kept.
    values: dict[ir.Value, NDArray[Any]]
    # Those, with the inputs and the views of them.
    all_values: dict[ir.Value, NDArray[Any]]
    sizes: dict[Dim, int]


def traceable_build(
    graph: ir.Graph, target: Target, fuse: bool, recipe: Recipe | None = None
) -> Build:
    return build(graph, lower_graph(graph, target, fuse), target, "vm", recipe)


def trace(graph: ir.Graph, built: Build, feeds: Tensors) -> Trace:
    layout = built.executable.trace_layout
    assert layout is not None
    with built.start() as executor:
        inputs = checked_inputs(feeds, executor.inputs)

        def job(session: Session) -> tuple[Tensors, Bytes, list[int]]:
            assert isinstance(session, VmSession)
            return session.trace(inputs)

        outputs, arena, numbers = executor.call(job)
    sizes = dict(zip(layout.symbols, numbers, strict=False))
    offsets = dict(zip(layout.storages, numbers[len(sizes) :], strict=True))

    def read(memory: Mapping[Storage, NDArray[Any]]) -> dict[ir.Value, NDArray[Any]]:
        return {
            value: view.evaluated(sizes).read(memory[view.storage])
            for value, view in built.values.items()
            if value.graph is graph and view.storage in memory and view.symbols <= sizes.keys()
        }

    values = read({storage: arena[offset:] for storage, offset in offsets.items()})
    given = zip(graph.inputs, inputs, strict=True)
    fed = read({built.values[value].storage: np.ascontiguousarray(array) for value, array in given})
    return Trace(outputs, values, fed | values, sizes)
