"""The devices "cuda" and "opencl". A driver is loaded only when something asks for its GPUs."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

from sdk.base.errors import DeviceError
from sdk.base.forking import no_fork
from sdk.base.text import quoted
from sdk.devices.backend import (
    Backend,
    Choice,
    Diagnosis,
    host_obstacle,
    read_members,
    start_executor,
)
from sdk.gpu import cuda, opencl
from sdk.gpu.base import GpuDevice, Survey
from sdk.package.contents import GpuCode, Reference
from sdk.package.manifest import Variant
from sdk.package.reading import Package
from sdk.runtime.executor import Executor


class GpuBackend(Backend):
    """Runs variants whose host code launches kernels through one GPU driver."""

    is_numbered = True
    _survey: Survey | None = None

    @abstractmethod
    def ask_driver(self) -> Survey:
        """Load the driver, and list its GPUs."""

    def survey(self) -> Survey:
        """Return the driver's GPUs.

        The driver is asked once. A forked child keeps its parent's answer, so it makes the same
        choice without calling the driver.
        """
        with no_fork:
            if self._survey is None:
                self._survey = self.ask_driver()
            return self._survey

    def named(self, device: str) -> list[GpuDevice]:
        """Return the GPU that "name:N" stands for, or all of them for the bare name."""
        return [gpu for gpu in self.survey().devices if device in (self.name, gpu.name)]

    def find(self, architecture: str | None) -> GpuDevice | None:
        """Return the best GPU that can run code for the architecture."""
        able = [gpu for gpu in self.survey().devices if gpu.obstacle(architecture) is None]
        return max(able, key=GpuDevice.preference, default=None)

    def runs(self, variant: Variant) -> bool:
        plan = variant.gpu
        return plan is not None and plan.backend == self.name and variant.accelerator is None

    def diagnose(self) -> list[Diagnosis]:
        gpus, absence, fix = self.survey()
        found = []
        for gpu in gpus:
            defect = gpu.obstacle(gpu.architecture)
            detail = defect or gpu.describe()
            found.append(Diagnosis(f"device {gpu.name}", not defect, detail, required=False))
        return found or [Diagnosis(f"device {self.name}", False, absence, fix, required=False)]

    def obstacle(self, variant: Variant) -> str | None:
        architecture, (gpus, absence, _) = _architecture(variant), self.survey()
        if self.find(architecture) is not None:
            return None
        reasons = "; ".join(str(gpu.obstacle(architecture)) for gpu in gpus)
        return f"has no device: {absence or reasons}"

    def advice(self, variants: Sequence[Variant]) -> str:
        if all(map(host_obstacle, variants)) or not self.survey().fix:
            return ""
        return f"{self.survey().fix} Or: "

    def absence(self, device: str) -> str | None:
        gpus, absence, fix = self.survey()
        if not gpus:
            return f"{absence}. {fix}"
        if self.named(device):
            return None
        listed = ", ".join(map(str, gpus))
        return f"this machine's {gpus[0].title} devices are {listed}. Use one of them."

    def choose(self, package_name: str, variants: Sequence[Variant], device: str) -> Choice:
        """Return the best pair of a GPU and a variant, or raise with each pair's obstacle."""
        if absence := self.absence(device):
            raise DeviceError(f"The device {quoted([device])} is not available: {absence}")
        gpus = self.named(device)
        pairs = [(variant, gpu) for variant in variants for gpu in gpus]
        if able := [pair for pair in pairs if not _obstacle_on(*pair)]:
            variant, gpu = max(able, key=lambda pair: _rank(*pair))
            return Choice(variant, gpu.name, gpu.is_software)
        reasons = dict.fromkeys(
            f"variant {quoted([variant.target])} {_obstacle_on(variant, gpu)}"
            for variant, gpu in pairs
        )
        raise DeviceError(
            f"{package_name} cannot run on {' or '.join(gpu.name for gpu in gpus)}: "
            f"{'; '.join(reasons)}. Compile the model here with --target "
            f"{self.target_hint(device)}, or use another device."
        )

    def load(self, package: Package, choice: Choice, threads: int) -> Executor:
        variant, (gpu,) = choice.variant, self.named(choice.device)
        assert variant.gpu and variant.gpu_source is not None
        members = read_members(package, variant)
        source = members[variant.gpu_source].tobytes()
        weights = b"" if variant.gpu_weights is None else members[variant.gpu_weights]
        binary = None if variant.gpu_binary is None else members[variant.gpu_binary].tobytes()
        code = GpuCode(variant.gpu, source, binary, weights)
        return start_executor(package.manifest, variant, members, threads, gpu=code, device=gpu)

    def tolerances(self, reference: Reference, variant: Variant) -> dict[str, float]:
        if variant.gpu is not None and variant.gpu.tolerance is not None:
            return dict.fromkeys(reference.outputs, variant.gpu.tolerance)
        return super().tolerances(reference, variant)


class CudaBackend(GpuBackend):
    """NVIDIA's GPUs, through CUDA's driver API."""

    name, priority = "cuda", 20

    def ask_driver(self) -> Survey:
        return cuda.survey()

    def target_hint(self, device: str) -> str:
        gpus = self.named(device)
        return f"cuda:{gpus[0].architecture if gpus else 'sm_NN'}"


class OpenClBackend(GpuBackend):
    """Any device with an OpenCL 1.2 driver."""

    name, priority = "opencl", 10

    def ask_driver(self) -> Survey:
        return opencl.survey()


def _architecture(variant: Variant) -> str | None:
    return None if variant.gpu is None else variant.gpu.architecture


def _obstacle_on(variant: Variant, gpu: GpuDevice) -> str | None:
    misfit = gpu.obstacle(_architecture(variant))
    return host_obstacle(variant) or (misfit and f"does not fit: {misfit}")


def _rank(variant: Variant, gpu: GpuDevice) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    return gpu.preference(), gpu.fitness(_architecture(variant)), len(variant.cpu_features)
