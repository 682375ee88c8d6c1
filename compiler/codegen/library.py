"""Compiles an executable's kernels and bytecode with LLVM, and links them into a shared library."""

from __future__ import annotations

import tvm
from tvm.relax import vm_build
from tvm.runtime import _ffi_api

from compiler.codegen.bytecode.executable import Executable
from compiler.codegen.gpu.plugin import plugin_object
from compiler.codegen.linker import link
from compiler.codegen.objects import kernel_objects, object_code
from compiler.targets import Target


def build_library(executable: Executable, target: Target) -> bytes:
    """Return the shared library's bytes. For a GPU target, it includes the plug-in."""
    machine = llvm_target(target)
    objects = [*kernel_objects(executable.kernels, machine), _bytecode_object(executable, machine)]
    if target.gpu:
        objects.append(plugin_object(target.gpu.backend, target.architecture))
    return link(objects)


def _bytecode_object(executable: Executable, machine: tvm.target.Target) -> bytes:
    """Embed the bytecode, as TVM's `export_library` would. It finds the kernels by their names."""
    # `relax.build` accepts only Relax functions, which cannot loop.
    root = vm_build._vmlink(executable.bytecode, machine).mod
    return object_code(_ffi_api.ModulePackImportsToLLVM(root, False, str(machine), ""))


def llvm_target(target: Target) -> tvm.target.Target:
    """Return TVM's description of the target's CPU."""
    triple = f"{target.architecture}-linux-gnu"
    # PREFETCHW does nothing on the few x86-64 processors that lack it.
    extensions = ["prfchw" if target.architecture == "x86_64" else None, target.byte_dot]
    features = [f"+{name}" for name in extensions if name]
    return tvm.target.Target(
        {"kind": "llvm", "mtriple": triple, "mcpu": target.llvm_cpu, "mattr": features}
    )
