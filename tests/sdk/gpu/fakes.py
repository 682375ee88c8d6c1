"""Devices and variants that are only described."""

from dataclasses import replace

from sdk.devices.gpu import GpuBackend
from sdk.gpu.base import Survey
from sdk.gpu.cuda import CudaDevice
from sdk.gpu.opencl import OpenClDevice
from sdk.package.contents import GpuCode
from sdk.package.manifest import GpuPlan
from tests.sdk.helpers import variant

PLAN = GpuPlan("opencl", None, "fp32", {"b": 64, "a": 128}, 1, ("x",), 3, {"top_k": 2}, 1, 2)


def gpu_variant(target="opencl", **changes):
    backend, _, architecture = target.partition(":")
    plan = replace(PLAN, backend=backend, architecture=architecture or None, **changes)
    binary = architecture.encode() or None
    return variant(target=target, gpu=GpuCode(plan, target.encode(), binary))


def nvidia(capability, index=0):
    return CudaDevice(index, "Card", 1 << 30, False, False, None, 0, divmod(capability, 10), "12.4")


def opencl_device(index=0, software=False, integrated=False, defect=None):
    limits = 1 << 28, 256, 1 << 15, True, defect
    return OpenClDevice(
        index, "Chip", 1 << 30, software, integrated, None, 0, 0, "Maker", ("1",) * 3, *limits
    )


def install(monkeypatch, *devices):
    """Make these the machine's devices. Returns a list of the back ends that get asked."""
    asked = []

    def survey(backend):
        backend = backend.name
        asked.append(backend)
        own = tuple(device for device in devices if device.backend == backend)
        return Survey(own) if own else Survey((), f"no {backend} driver", "Install one.")

    monkeypatch.setattr(GpuBackend, "survey", survey)
    return asked
