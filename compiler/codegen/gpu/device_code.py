"""What a package holds for a GPU: its kernels, and the plan that describes them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from compiler.codegen.bytecode.executable import DevicePart
from compiler.codegen.gpu.nvrtc import compile_cuda
from compiler.codegen.gpu.source import kernel_source
from compiler.kernels.builder import Kernel
from compiler.kernels.gpu.builder import GpuKernel
from compiler.lowering.program import Location, Program, Read, Transfer, all_steps, storages_of
from compiler.targets import Target
from sdk.package.contents import GpuCode
from sdk.package.manifest import GpuPlan, TensorSpec


def device_code(
    target: Target, part: DevicePart, program: Program, inputs: Sequence[TensorSpec]
) -> GpuCode:
    """Generate the GPU's code: OpenCL source, or PTX and a cubin for CUDA."""
    gpu = target.gpu
    assert gpu is not None
    plan = _plan(target, part, program, inputs)
    source = kernel_source(gpu, part.kernels, part.threads)
    if gpu.architecture is None:
        return GpuCode(plan, source.encode(), None)
    compiled = compile_cuda(source, gpu.architecture)
    return GpuCode(plan, compiled.ptx, compiled.cubin)


def _plan(
    target: Target, part: DevicePart, program: Program, inputs: Sequence[TensorSpec]
) -> GpuPlan:
    assert target.gpu is not None
    steps = list(all_steps(program.steps))
    on_host = [s for s in steps if isinstance(s, Kernel | Read) and not isinstance(s, GpuKernel)]
    read = {storage for step in on_host for storage in storages_of(step)}
    copies = Counter(step.to for step in steps if isinstance(step, Transfer))
    pairs = zip(inputs, program.inputs, strict=True)
    return GpuPlan(
        backend=target.gpu.backend,
        architecture=target.gpu.architecture,
        precision="fp16" if target.fp16 else "fp32",
        kernels=part.threads,
        segments=part.segments,
        host_inputs=tuple(spec.name for spec, view in pairs if view.storage in read),
        device_steps=sum(isinstance(step, GpuKernel) for step in steps),
        host_steps=dict(Counter(step.name for step in on_host if isinstance(step, Kernel))),
        uploads=copies[Location.DEVICE],
        downloads=copies[Location.HOST],
        tolerance=target.tolerance,
    )
