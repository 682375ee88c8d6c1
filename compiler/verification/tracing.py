"""Reads the intermediate values of a graph, from a build that never reuses memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from compiler.build import build
from compiler.lowering.graph import lower_graph
from compiler.targets import Target
from sdk.executor import Tensors


@dataclass(frozen=True)
class Trace:
    outputs: Tensors
    # In the order they are computed.
    values: dict[ir.Value, NDArray[Any]]


class Tracer:
    def __init__(self, graph: ir.Graph, target: Target, fuse: bool) -> None:
        self._program = lower_graph(graph, target, fuse)
        self._build = build(graph, self._program, target, reuse_memory=False)

    def run(self, feeds: Tensors) -> Trace:
        with self._build.start() as executor:
            outputs, arena = executor.run_and_copy_arena(feeds)
        program = self._program
        memory = {s: arena[at:] for s, at in self._build.graph_module.arena_offsets.items()}
        memory |= zip((view.storage for view in program.outputs), outputs.values(), strict=True)
        values = {
            value: view.read(memory[view.storage])
            for value, view in program.values.items()
            if view.storage in memory
        }
        return Trace(outputs, values)
