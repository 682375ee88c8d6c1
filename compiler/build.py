"""Turns a lowered graph into code for one target, which can be run here or put into a package."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from compiler.codegen.bytecode.executable import Executable
from compiler.codegen.bytecode.graph import graph_executable
from compiler.codegen.bytecode.vm import vm_executable
from compiler.codegen.gpu.device_code import device_code
from compiler.codegen.library import build_library
from compiler.dump import Dump
from compiler.errors import CompileError
from compiler.graph import dims
from compiler.graph.values import dtype_name_of, shape_of
from compiler.kernels.portable.dispatch import prepare
from compiler.kernels.views import View
from compiler.lowering.program import Program
from compiler.targets import Target
from sdk.accelerators import Accelerator
from sdk.package.contents import BuiltVariant, GpuCode
from sdk.package.manifest import TensorSpec, Verification
from sdk.package.recipe import Recipe
from sdk.runtime.executor import Executor

# How a manifest writes a dynamic dimension of an output that no input has.
_UNNAMED = "?"


@dataclass(frozen=True)
class Build:
    """The shared library and the weights for one target."""

    target: Target
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    executable: Executable
    code: bytes
    # Where each of the graph's values is stored, for tracing.
    values: dict[ir.Value, View]
    gpu: GpuCode | None = None
    # Computes the graph's accelerator regions when the build is run on this machine.
    accelerator: Accelerator | None = None

    def start(self, threads: int | None = None) -> Executor:
        """Load the build on this machine."""
        built = self.executable
        return Executor(
            built.executor,
            self.code,
            built.weights.stored,
            built.arena_bytes,
            self.inputs,
            self.outputs,
            threads,
            self.gpu,
            self.target.device(),
            self.accelerator,
        )


def tensor_specs(values: Sequence[ir.Value]) -> list[TensorSpec]:
    """Return the manifest's description of a graph's inputs or outputs."""
    return [
        TensorSpec(str(value.name), dtype_name_of(value), _named_shape(value)) for value in values
    ]


def build(
    graph: ir.Graph,
    program: Program,
    target: Target,
    executor: str,
    recipe: Recipe | None = None,
    dump: Dump | None = None,
) -> Build:
    """Generate and link the code of ``program``, with the recipe's preprocessing kernel."""
    inputs, outputs = tensor_specs(graph.inputs), tensor_specs(graph.outputs)
    exported = []
    if recipe is not None:
        (image,) = (spec for spec in inputs if spec.name == recipe.preprocess.input)
        if target.gpu and image.dtype == "float64":
            raise CompileError(
                "A GPU cannot prepare images in float64. Export the model with a float32 input, "
                "or pass --recipe raw."
            )
        exported.append(prepare(target, recipe.preprocess, image.dtype))
    write = graph_executable if executor == "graph" else vm_executable
    executable = write(program, target, exported)
    if dump is not None:
        dump.code(target, program, executable, graph)
    code = build_library(executable, target)
    gpu = device_code(target, executable.device, program, inputs) if executable.device else None
    return Build(target, inputs, outputs, executable, code, program.values, gpu)


def built_variant(built: Build, error: float | None, verifying: bool) -> BuiltVariant:
    """Return the build as a package's variant. ``error`` is None if it was not run."""
    target = built.target
    not_run: Verification = "not run on target" if verifying else "skipped"
    return BuiltVariant(
        target=target.name,
        architecture=target.architecture,
        cpu_features=target.cpu_features,
        executor=built.executable.executor,
        code=built.code,
        weights=built.executable.weights.stored,
        loaded_bytes=built.executable.weights.loaded_bytes,
        arena_bytes=built.executable.arena_bytes,
        verification=not_run if error is None else "verified",
        relative_error=error,
        gpu=built.gpu,
        accelerator=target.accelerator.kind if target.accelerator else None,
    )


def _named_shape(value: ir.Value) -> tuple[int | str, ...]:
    assert value.graph is not None
    given = {size for each in value.graph.inputs for size in shape_of(each)}
    return tuple(
        size if dims.is_static(size) else size.label if size in given else _UNNAMED
        for size in shape_of(value)
    )
