"""Writing ``.sight`` packages."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from sdk.base import versions
from sdk.base.errors import PackageError
from sdk.base.files import write_failure
from sdk.base.memory import Bytes, BytesLike, as_bytes
from sdk.base.text import printable
from sdk.package.archive import LimitError, check_totals, describe, sha256, write_archive
from sdk.package.contents import BuiltDpu, BuiltVariant, Reference
from sdk.package.manifest import (
    DpuPlan,
    Manifest,
    Member,
    Quantization,
    StoredDpuReference,
    StoredReference,
    TensorSpec,
    UndecidedRecipe,
    Variant,
    Versions,
)
from sdk.package.recipe import Recipe
from sdk.package.tensor_files import Stored, encode
from sdk.package.weights import join_tensors

MANIFEST = "manifest.json"
MANIFEST_CHECKSUM = "manifest.sha256"
WEIGHTS = "weights.bin"
MAX_MANIFEST_BYTES = 64 << 20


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
    undecided: UndecidedRecipe | None = None,
) -> None:
    """Write a package. Whatever goes wrong, ``path`` holds the old file or the whole new one."""
    contents = _Contents()
    contents.add_weights(variants)
    manifest = Manifest(
        format_version=versions.FORMAT_VERSION,
        versions=Versions(
            runtime_functions=max([_needed_to_decode(recipe), *map(_functions_needed, variants)])
        ),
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
        undecided=undecided,
    ).to_json()
    write_members(path, manifest, contents.data)


def _needed_to_decode(recipe: Recipe | None) -> int:
    """An older SDK would pass over these options, and so give wrong results."""
    decoder, options = (recipe.decoder, recipe.options) if recipe else ("", {})
    if options.get("keypoints") or options.get("oriented"):
        return 5
    is_newer = {
        "classification": options.get("binary"),
        "end2end": options.get("box_format", "xyxy") != "xyxy",
        "detr": options.get("masks")
        or (options.get("no_object") and options.get("activation") == "sigmoid"),
        "segmentation": options.get("holds") == "foreground",
    }
    return 4 if is_newer.get(decoder) else 1


def _functions_needed(variant: BuiltVariant) -> int:
    """Return the oldest version of the runtime functions that can run the variant."""
    if variant.accelerator is not None:
        return versions.DPU_RUNTIME_FUNCTIONS_VERSION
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
    """Return the content of the manifest's checksum member, in the format of sha256sum."""
    return f"{sha256(manifest)}  {MANIFEST}\n".encode()


class _Contents:
    """Collects the members of a package that is being written. Equal ones are stored once."""

    def __init__(self) -> None:
        self.data: dict[str, Bytes] = {}
        self.members: dict[str, Member] = {}

    def add_weights(self, variants: Sequence[BuiltVariant]) -> None:
        tensors = {name: data for built in variants for name, data in built.weights.items()}
        self._add(WEIGHTS, join_tensors(tensors))

    def add_variant(self, index: int, built: BuiltVariant) -> Variant:
        error, gpu, folder = built.relative_error, built.gpu, f"variants/{index}"
        variant = Variant(
            target=built.target,
            architecture=built.architecture,
            cpu_features=tuple(built.cpu_features),
            executor=built.executor,
            code=self._add(f"{folder}/code.so", built.code),
            weights=WEIGHTS,
            arena_bytes=built.arena_bytes,
            verification=built.verification,
            relative_error=error if error is not None and math.isfinite(error) else None,
            accelerator=built.accelerator,
            loaded_bytes=built.loaded_bytes,
        )
        if gpu is None:
            return variant
        return replace(
            variant,
            gpu=gpu.plan,
            gpu_source=self._add(f"{folder}/kernels.{gpu.source_suffix}", gpu.source),
            gpu_binary=self._add(f"{folder}/kernels.cubin", gpu.binary) if gpu.binary else None,
        )

    def add_reference(self, reference: Reference) -> StoredReference:
        return StoredReference(
            self._add_tensors("input", {**reference.inputs, **reference.patterns}),
            self._add_tensors("output", reference.outputs),
            reference.tolerance,
            reference.target,
            reference.tolerances_elsewhere,
            self._add_tensors("scores", reference.scores),
            reference.score_places,
        )

    def add_dpu(self, built: BuiltDpu) -> DpuPlan:
        for name, content in built.xmodels.items():
            self.data[name] = as_bytes(content)
            self.members[name] = describe(self.data[name])
        if (reference := built.answer) is None:
            return built.plan
        stored = StoredDpuReference(
            self._add_tensors("dpu-input", {**reference.inputs, **reference.patterns}),
            self._add_tensors("dpu-region-input", reference.region_inputs),
            self._add_tensors("dpu-output", reference.outputs),
            reference.tolerance,
        )
        return replace(built.plan, reference=stored)

    def _add_tensors(self, kind: str, tensors: Mapping[str, Stored]) -> dict[str, str]:
        return {
            name: self._add(f"reference/{kind}-{index}.npy", encode(tensor))
            for index, (name, tensor) in enumerate(tensors.items())
        }

    def _add(self, name: str, content: BytesLike) -> str:
        data = as_bytes(content)
        member = describe(data)
        for other_name, other in self.members.items():
            if other == member:
                return other_name
        self.data[name], self.members[name] = data, member
        return name
