"""Compiles each kernel to an object file of its own: on all cores, and once in each compile."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx import compilation_pipeline

from sdk.base.cpu import usable_cores
from sdk.base.files import memory_file

_PIPELINE = "sightpack"
_MAX_THREADS = 8

# By target and kernel name: the function that was compiled, and its object file.
_Compiled = dict[tuple[str, str], tuple[tirx.PrimFunc, bytes]]
_compiled: ContextVar[_Compiled] = ContextVar("compiled")


@contextmanager
def reusing_objects() -> Iterator[None]:
    """Let the builds in this block share their kernels' code. An int8 compile makes several."""
    token = _compiled.set({})
    try:
        yield
    finally:
        _compiled.reset(token)


def kernel_objects(kernels: tvm.IRModule, target: tvm.target.Target) -> list[bytes]:
    """Return an object file for each kernel, in the order of their names."""
    compiled, machine = _compiled.get({}), str(target)
    functions = {variable.name_hint: function for variable, function in kernels.functions_items()}

    def object_of(name: str) -> bytes:
        known, function = compiled.get((machine, name)), functions[name]
        if known is None or not tvm_ffi.structural_equal(known[0], function, map_free_vars=True):
            with tvm.transform.PassContext(opt_level=2):
                module = tirx.build(tvm.IRModule({name: function}), target, _PIPELINE)
            known = compiled[machine, name] = function, object_code(module)
        return known[1]

    pending = sorted(functions)

    def assist() -> None:
        # The calling thread compiles whatever is missing afterwards, and so raises any error.
        with suppress(Exception):
            while pending:
                object_of(pending.pop())

    threads = []
    try:
        with suppress(RuntimeError):  # The system may refuse another thread.
            for _ in range(min(usable_cores(), _MAX_THREADS) - 1):
                (thread := threading.Thread(target=assist, name="sightpack-codegen")).start()
                threads.append(thread)
        assist()
    finally:
        pending.clear()
        for thread in threads:
            thread.join()
    return [object_of(name) for name in sorted(functions)]


def object_code(module: Any) -> bytes:
    """Write an object file in memory, because LLVM aborts the process if the disk is full."""
    with memory_file() as path:
        module.write_to_file(str(path), fmt="o")
        return path.read_bytes()


def _tir_pipeline() -> tuple[Any, Any, Any]:
    """Return the TIR passes. Kernels are already vectorized, and need only TVM's calling ABI.

    The SDK checks every argument, so TVM's checks are dropped: they would double the compile time.
    """
    passes = [tirx.transform.MakePackedAPI(), tirx.transform.SkipAssert()]
    return (
        tvm.ir.transform.Sequential(passes),
        compilation_pipeline.finalize_host_passes,
        compilation_pipeline.finalize_device_passes,
    )


tirx.register_tir_pipeline(_PIPELINE, _tir_pipeline)
