"""Reads the intermediate values of a graph, from a vm build that is told not to reuse memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from compiler.build import Build, build
from compiler.lowering.graph import lower_graph
from compiler.targets import Target
from sdk.executor import Tensors
from sdk.memory import Bytes
from sdk.sessions import Session, VmSession
from sdk.tensors import checked_inputs


@dataclass(frozen=True)
class Trace:
    outputs: Tensors
    # In the order they are computed. Those inside loops and branches are not kept.
    values: dict[ir.Value, NDArray[Any]]


def traceable_build(graph: ir.Graph, target: Target, fuse: bool) -> Build:
    return build(graph, lower_graph(graph, target, fuse), target, "vm")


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
    values = {
        value: view.evaluated(sizes).read(arena[offsets[view.storage] :])
        for value, view in built.values.items()
        if value.graph is graph and view.storage in offsets and view.symbols <= sizes.keys()
    }
    return Trace(outputs, values)
