"""Writing ``.sight`` packages."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdk import versions
from sdk.archive import describe, sha256, write_archive
from sdk.archive_limits import LimitError, check_totals
from sdk.errors import PackageError
from sdk.full_disk import write_failure
from sdk.gpu.base import GpuCode
from sdk.manifest import (
    Manifest,
    Member,
    Quantization,
    StoredReference,
    TensorSpec,
    Variant,
    Verification,
    Versions,
)
from sdk.manifest_dpu import DpuPlan, DpuReference
from sdk.memory import Bytes, BytesLike, as_bytes
from sdk.recipe import Recipe
from sdk.text import printable

MANIFEST = "manifest.json"
MANIFEST_CHECKSUM = "manifest.sha256"
MAX_MANIFEST_BYTES = 64 << 20


@dataclass(frozen=True)
class BuiltVariant:
    """One build of a model, as the compiler hands it over."""

    target: str
    architecture: str
    cpu_features: tuple[str, ...]
    executor: str
    code: bytes
    weights: BytesLike
    arena_bytes: int
    verification: Verification
    relative_error: float | None
    gpu: GpuCode | None = None
    accelerator: str | None = None


@dataclass(frozen=True)
class Reference:
    """An input, the source framework's answer to it, and the relative error allowed."""

    inputs: dict[str, NDArray[Any]]
    outputs: dict[str, NDArray[Any]]
    tolerance: float
    # An int8 package holds the answer of this variant instead. Others round differently, so they
    # are held to a tolerance for each output that can be compared at all.
    target: str | None = None
    tolerances_elsewhere: dict[str, float] = field(default_factory=dict)

    def tolerances(self, target: str) -> dict[str, float]:
        """Return the relative error allowed in each output of a variant."""
        if self.target in (None, target):
            return dict.fromkeys(self.outputs, self.tolerance)
        return {n: t for n, t in self.tolerances_elsewhere.items() if n in self.outputs}


@dataclass(frozen=True)
class DpuAnswer:
    """One run of the simulation: the model's tensors, and the bytes that each region was given."""

    inputs: dict[str, NDArray[Any]]
    region_inputs: dict[str, NDArray[Any]]
    outputs: dict[str, NDArray[Any]]
    tolerance: float


@dataclass(frozen=True)
class BuiltDpu:
    plan: DpuPlan
    # The members that its regions name.
    xmodels: dict[str, bytes]
    answer: DpuAnswer | None


def write_package(
    path: str | os.PathLike[str],
    *,
    source_name: str,
    source_sha256: str,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    recipe: Recipe | None,
    labels: Sequence[str] | None,
    variants: Sequence[BuiltVariant],
    reference: Reference | None,
    quantization: Quantization | None = None,
    dpu: BuiltDpu | None = None,
) -> None:
    """Write a package. Whatever goes wrong, ``path`` holds the old file or the whole new one."""
    contents = _Contents()
    manifest = Manifest(
        format_version=versions.FORMAT_VERSION,
        versions=Versions(runtime_functions=max(map(_functions_needed, variants), default=1)),
        source_name=source_name,
        source_sha256=source_sha256,
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        recipe=recipe,
        labels=None if labels is None else tuple(labels),
        variants=tuple(contents.add_variant(*numbered) for numbered in enumerate(variants)),
        reference=None if reference is None else contents.add_reference(reference),
        members=contents.members,
        quantization=quantization,
        dpu=None if dpu is None else contents.add_dpu(dpu),
    ).to_json()
    write_members(path, manifest, contents.data)


def _functions_needed(variant: BuiltVariant) -> int:
    if variant.accelerator is not None:
        return versions.RUNTIME_FUNCTIONS_VERSION
    if variant.gpu is not None:
        return versions.GPU_RUNTIME_FUNCTIONS_VERSION
    return versions.CPU_RUNTIME_FUNCTIONS_VERSION


def write_members(
    path: str | os.PathLike[str],
    manifest: bytes,
    members: Mapping[str, Bytes],
    mode: int | None = None,
) -> None:
    """Write a manifest, its checksum and the other members, unless no reader would take them."""
    problem = f"Cannot write {printable(os.fspath(path))}"
    if len(manifest) > MAX_MANIFEST_BYTES:
        raise PackageError(f"{problem}: its labels take more than {MAX_MANIFEST_BYTES >> 20} MiB.")
    head = {MANIFEST: as_bytes(manifest), MANIFEST_CHECKSUM: as_bytes(checksum_line(manifest))}
    everything = {**head, **members}
    try:
        check_totals([data.size for data in everything.values()])
        write_archive(Path(path), everything, mode)
    except (LimitError, OSError, ValueError) as error:
        raise PackageError(f"{problem}: {write_failure(error)}") from error


def checksum_line(manifest: bytes) -> bytes:
    return f"{sha256(manifest)}  {MANIFEST}\n".encode()


class _Contents:
    """The members of a package being written. Equal ones are stored once."""

    def __init__(self) -> None:
        self.data: dict[str, Bytes] = {}
        self.members: dict[str, Member] = {}

    def add_variant(self, index: int, built: BuiltVariant) -> Variant:
        error, gpu, folder = built.relative_error, built.gpu, f"variants/{index}"
        variant = Variant(
            target=built.target,
            architecture=built.architecture,
            cpu_features=tuple(built.cpu_features),
            executor=built.executor,
            code=self._add(f"{folder}/code.so", built.code),
            weights=self._add(f"{folder}/weights.bin", built.weights),
            arena_bytes=built.arena_bytes,
            verification=built.verification,
            relative_error=error if error is not None and math.isfinite(error) else None,
            accelerator=built.accelerator,
        )
        if gpu is None:
            return variant
        suffix = "ptx" if gpu.plan.backend == "cuda" else "cl"
        return replace(
            variant,
            gpu=gpu.plan,
            gpu_source=self._add(f"{folder}/kernels.{suffix}", gpu.source),
            gpu_binary=self._add(f"{folder}/kernels.cubin", gpu.binary) if gpu.binary else None,
            gpu_weights=self._add(f"{folder}/gpu-weights.bin", gpu.weights),
        )

    def add_reference(self, reference: Reference) -> StoredReference:
        return StoredReference(
            self._add_tensors("input", reference.inputs),
            self._add_tensors("output", reference.outputs),
            reference.tolerance,
            reference.target,
            reference.tolerances_elsewhere,
        )

    def add_dpu(self, built: BuiltDpu) -> DpuPlan:
        for name, content in built.xmodels.items():
            self.data[name] = as_bytes(content)
            self.members[name] = describe(self.data[name])
        if (answer := built.answer) is None:
            return built.plan
        stored = DpuReference(
            self._add_tensors("dpu-input", answer.inputs),
            self._add_tensors("dpu-region-input", answer.region_inputs),
            self._add_tensors("dpu-output", answer.outputs),
            answer.tolerance,
        )
        return replace(built.plan, reference=stored)

    def _add_tensors(self, kind: str, tensors: Mapping[str, NDArray[Any]]) -> dict[str, str]:
        members = {}
        for index, (name, tensor) in enumerate(tensors.items()):
            file = io.BytesIO()
            np.save(file, tensor, allow_pickle=False)
            members[name] = self._add(f"reference/{kind}-{index}.npy", file.getvalue())
        return members

    def _add(self, name: str, content: BytesLike) -> str:
        data = as_bytes(content)
        member = describe(data)
        for other_name, other in self.members.items():
            if other == member:
                return other_name
        self.data[name], self.members[name] = data, member
        return name
