"""Turns an executable and its kernels into a shared library."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import tirx
from tvm.relax import vm_build
from tvm.runtime import _ffi_api
from tvm.tirx import compilation_pipeline

from compiler.executors.parts import Executable
from compiler.gpu.plugin import plugin_object
from compiler.linker import link
from compiler.targets import Target
from sdk.scratch import memory_file

_PIPELINE = "sightpack"


def build_library(executable: Executable, target: Target) -> bytes:
    # The SDK checks every argument, and TVM's own checks would double the compile time.
    with tvm.transform.PassContext(opt_level=2):
        # `relax.build` takes only Relax functions, and those cannot loop.
        linked = vm_build._vmlink(
            executable.bytecode, llvm_target(target), executable.kernels, tir_pipeline=_PIPELINE
        )
        objects = [_object_code(module) for module in _llvm_modules(linked.mod)]
    if target.gpu:
        objects.append(plugin_object(target.gpu.backend, target.architecture))
    return link(objects)


def _llvm_modules(root: Any) -> list[Any]:
    """The kernels and the bytecode, as TVM's `export_library` would write them to a folder."""
    kernels = root._collect_dso_modules()
    description = kernels[-1].get_function("_get_target_string")()
    return [*kernels, _ffi_api.ModulePackImportsToLLVM(root, False, description, "")]


def _object_code(module: Any) -> bytes:
    """In memory, because LLVM ends the whole process when a write to a full disk fails."""
    with memory_file() as path:
        module.write_to_file(str(path), fmt="o")
        return path.read_bytes()


def llvm_target(target: Target) -> tvm.target.Target:
    triple = f"{target.architecture}-linux-gnu"
    extensions = {"mattr": [f"+{target.byte_dot}"]} if target.byte_dot else {}
    return tvm.target.Target(
        {"kind": "llvm", "mtriple": triple, "mcpu": target.llvm_cpu, **extensions}
    )


def _tir_pipeline() -> tuple[Any, Any, Any]:
    """Kernels arrive flat, vectorised and unrolled, so they need only a calling convention."""
    passes = [tirx.transform.MakePackedAPI(), tirx.transform.SkipAssert()]
    return (
        tvm.ir.transform.Sequential(passes),
        compilation_pipeline.finalize_host_passes,
        compilation_pipeline.finalize_device_passes,
    )


tirx.register_tir_pipeline(_PIPELINE, _tir_pipeline)
