import pytest
import tvm
from tvm import tirx

from compiler.codegen.library import llvm_target
from compiler.kernels.builder import KernelBuilder
from compiler.targets import host_target


@pytest.mark.parametrize("count", [1, 37, 5000])
def test_scratch_starts_on_a_cache_line(count):
    kernel = KernelBuilder("offsets", host_target())
    offsets = 0
    for dtype in ("uint8", "float32", "int64", "uint8"):
        address = tirx.reinterpret("uint64", kernel.scratch(dtype, count).address(0))
        offsets = kernel.let(address.astype("int64") % 64 + offsets)
    function = kernel.finish(offsets).function.with_attr("global_symbol", "main")
    built = tirx.build(tvm.IRModule({"main": function}), llvm_target(host_target()), "sightpack")
    assert built["main"](1) == 0


def test_a_kernels_buffers_together_fit_a_stack_of_one_megabyte():
    kernel = KernelBuilder("buffers", host_target())
    for count in [300_000] * 5 + [100]:
        kernel.scratch("uint8", count)
    buffers = [each for each in kernel.finish().function.body.seq if type(each) is tirx.AllocBuffer]
    on_stack = [bool(each.annotations) for each in buffers]
    assert on_stack == [True, True, True, False, False, True]
