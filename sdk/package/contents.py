"""What a package holds besides its manifest, as objects in memory: code, weights and tensors."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from sdk.base.memory import Bytes, BytesLike
from sdk.package.compact.pattern import Pattern
from sdk.package.compact.residues import Residues
from sdk.package.compact.sketch import Expected
from sdk.package.manifest import ArenaPlace, DpuPlan, GpuPlan, Verification


@dataclass(frozen=True)
class GpuCode:
    """The GPU's part of a variant. ``source`` is OpenCL C or PTX, and ``binary`` is a cubin."""

    plan: GpuPlan
    source: bytes
    binary: bytes | None
    # Loading makes these. Only a package of format version 1 stores them.
    weights: BytesLike = b""

    @property
    def source_suffix(self) -> str:
        """The ending of the name of the member that holds ``source``."""
        return "ptx" if self.plan.backend == "cuda" else "cl"


@dataclass(frozen=True)
class BuiltVariant:
    """One build of a model, as the compiler hands it over."""

    target: str
    architecture: str
    cpu_features: tuple[str, ...]
    executor: str
    code: bytes
    # The tensors that the code loads, by `sdk.package.weights.tensor_name`.
    weights: dict[str, Bytes]
    arena_bytes: int
    verification: Verification
    relative_error: float | None
    gpu: GpuCode | None = None
    accelerator: str | None = None
    loaded_bytes: int | None = None


@dataclass(frozen=True)
class Reference:
    """An input, the source framework's answer to it, and the relative error allowed."""

    inputs: dict[str, NDArray[Any]]
    outputs: dict[str, Expected]
    tolerance: float
    # An int8 package stores the outputs of this variant, not the source's. Other variants round
    # differently, so they have their own tolerance for each output that can be compared at all.
    target: str | None = None
    tolerances_elsewhere: dict[str, float] = field(default_factory=dict)
    # Where the outputs prove too little, the quantiles of the tensors before a selection such as
    # NMS, and for each target the places of those tensors.
    scores: dict[str, NDArray[Any]] = field(default_factory=dict)
    score_places: dict[str, dict[str, ArenaPlace]] = field(default_factory=dict)
    # What is written in place of the inputs that these generate.
    patterns: dict[str, Pattern] = field(default_factory=dict)

    def tolerances(self, target: str) -> dict[str, float]:
        """Return the relative error allowed in each output of a variant."""
        if self.target in (None, target):
            return dict.fromkeys(self.outputs, self.tolerance)
        return {n: t for n, t in self.tolerances_elsewhere.items() if n in self.outputs}


@dataclass(frozen=True)
class DpuReference:
    """One run of the DPU's simulation: the model's tensors, and the input of each region."""

    inputs: dict[str, NDArray[Any]]
    region_inputs: dict[str, NDArray[Any] | Residues]
    outputs: dict[str, Expected]
    tolerance: float
    # What is written in place of the inputs that these generate.
    patterns: dict[str, Pattern] = field(default_factory=dict)


@dataclass(frozen=True)
class BuiltDpu:
    """The DPU's part of a package, as the compiler hands it over."""

    plan: DpuPlan
    # The members that its regions name.
    xmodels: dict[str, bytes]
    answer: DpuReference | None
