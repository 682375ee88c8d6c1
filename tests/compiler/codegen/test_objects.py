"""Compiling kernels one by one, on several threads, and reusing their code."""

import pytest
import tvm

from compiler.codegen import objects
from compiler.codegen.library import llvm_target
from compiler.kernels.builder import KernelBuilder
from compiler.kernels.expressions import constant
from compiler.targets import TARGETS


def compiled(target="x86-64-v3", **results):
    """The objects of kernels that each return a number."""
    functions = {
        name: KernelBuilder(name, TARGETS[target])
        .finish(constant(result, "int64"))
        .function.with_attr("global_symbol", name)
        for name, result in results.items()
    }
    return objects.kernel_objects(tvm.IRModule(functions), llvm_target(TARGETS[target]))


def test_code_is_reused_only_for_the_same_kernel_and_target():
    with objects.reusing_objects():
        first, second = compiled(a=1, b=2)
        same, changed = compiled(a=1, b=3)
        assert same is first and changed != second
        assert compiled("aarch64", a=1) != [first]
    (fresh,) = compiled(a=1)
    assert fresh == first and fresh is not first


def test_an_error_on_any_thread_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(objects, "usable_cores", lambda: 4)
    monkeypatch.setattr(objects, "object_code", lambda module: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        compiled(a=1, b=2, c=3)
