"""One build of a simplified graph for one target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from compiler.codegen import build_library
from compiler.kernels.cpu.prepare import prepare
from compiler.lowering.context import Program
from compiler.lowering.graph_executor import GraphModule, build_graph_module
from compiler.lowering.nodes import dtype_of_value, shape_of
from compiler.targets import Target
from sdk.executor import GraphExecutor
from sdk.manifest import TensorSpec
from sdk.recipe import Recipe


@dataclass(frozen=True)
class Build:
    target: Target
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    graph_module: GraphModule
    code: bytes

    def start(self, threads: int | None = None) -> GraphExecutor:
        module = self.graph_module
        return GraphExecutor(
            self.code, module.weights, module.arena_bytes, self.inputs, self.outputs, threads
        )


def tensor_specs(values: Sequence[ir.Value]) -> list[TensorSpec]:
    return [TensorSpec(str(value.name), dtype_of_value(value), shape_of(value)) for value in values]


def build(
    graph: ir.Graph,
    program: Program,
    target: Target,
    recipe: Recipe | None = None,
    reuse_memory: bool = True,
) -> Build:
    inputs, outputs = tensor_specs(graph.inputs), tensor_specs(graph.outputs)
    exported = []
    if recipe is not None:
        (picture,) = (spec for spec in inputs if spec.name == recipe.preprocess.input)
        exported.append(prepare(target, recipe.preprocess, picture.dtype))
    module = build_graph_module(program, exported, reuse_memory)
    return Build(target, inputs, outputs, module, build_library(module.module, target))
