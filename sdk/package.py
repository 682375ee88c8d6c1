"""Writing and opening ``.sight`` packages."""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
import stat
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from sdk import versions
from sdk.archive import READ_ERRORS, Archive, DamageError, describe, sha256, write_archive
from sdk.errors import PackageError, SightpackError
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
from sdk.memory import Bytes, BytesLike, as_bytes
from sdk.recipe import Recipe
from sdk.text import printable

MANIFEST = "manifest.json"
MANIFEST_CHECKSUM = "manifest.sha256"
MAX_MANIFEST_BYTES = 64 << 20
_HEAD_BYTES = 64
_UPGRADE = "Upgrade Sightpack, or compile the model again with this release."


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
) -> None:
    """Write a package. Whatever goes wrong, ``path`` holds the old file or the whole new one."""
    contents = _Contents()
    manifest = Manifest(
        format_version=versions.FORMAT_VERSION,
        versions=Versions(),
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
    ).to_json()
    problem = f"Cannot write {printable(os.fspath(path))}"
    if len(manifest) > MAX_MANIFEST_BYTES:
        raise PackageError(f"{problem}: its labels take more than {MAX_MANIFEST_BYTES >> 20} MiB.")
    checksum = f"{sha256(manifest)}  {MANIFEST}\n".encode()
    head = {MANIFEST: as_bytes(manifest), MANIFEST_CHECKSUM: as_bytes(checksum)}
    try:
        write_archive(Path(path), {**head, **contents.data})
    except OSError as error:
        raise PackageError(f"{problem}: {error.strerror or error}.") from error


class _Contents:
    """The members of a package being written. Equal ones are stored once."""

    def __init__(self) -> None:
        self.data: dict[str, Bytes] = {}
        self.members: dict[str, Member] = {}

    def add_variant(self, index: int, built: BuiltVariant) -> Variant:
        error = built.relative_error
        return Variant(
            target=built.target,
            architecture=built.architecture,
            cpu_features=tuple(built.cpu_features),
            executor=built.executor,
            code=self._add(f"variants/{index}/code.so", built.code),
            weights=self._add(f"variants/{index}/weights.bin", built.weights),
            arena_bytes=built.arena_bytes,
            verification=built.verification,
            relative_error=error if error is not None and math.isfinite(error) else None,
        )

    def add_reference(self, reference: Reference) -> StoredReference:
        return StoredReference(
            self._add_tensors("input", reference.inputs),
            self._add_tensors("output", reference.outputs),
            reference.tolerance,
            reference.target,
            reference.tolerances_elsewhere,
        )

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


class Package:
    """An open package whose manifest has been checked. Use it in a ``with`` block."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, (str, os.PathLike)):
            raise PackageError(f"Expected the path of a .sight package, got {type(path).__name__}.")
        self.name = printable(os.fsdecode(path))
        self._file = self._open(Path(path))
        try:
            with self._reporting_damage():
                self._archive = self._open_archive()
                self.manifest = self._read_manifest()
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Package:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def read(
        self, names: Collection[str], meanwhile: Callable[[], object] | None = None
    ) -> dict[str, Bytes]:
        """Check all members and return the named ones, calling ``meanwhile`` during the wait."""
        with self._reporting_damage():
            return self._archive.read_checked(self.manifest.members, names, meanwhile)

    def read_reference(self) -> Reference | None:
        stored = self.manifest.reference
        if stored is None:
            return None
        data = self.read({*stored.inputs.values(), *stored.outputs.values()})

        def tensors(members: dict[str, str]) -> dict[str, NDArray[Any]]:
            return {
                name: np.load(io.BytesIO(data[member].data), allow_pickle=False)
                for name, member in members.items()
            }

        with self._reporting_damage():
            return Reference(
                tensors(stored.inputs),
                tensors(stored.outputs),
                stored.tolerance,
                stored.target,
                stored.tolerances_elsewhere,
            )

    def _open(self, path: Path) -> BinaryIO:
        try:
            mode = path.stat().st_mode
            if stat.S_ISREG(mode):
                return path.open("rb")
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise PackageError(f"Cannot open the package {self.name}: {reason}.") from error
        raise self._not_a_package("a folder" if stat.S_ISDIR(mode) else "not a regular file")

    def _open_archive(self) -> Archive:
        head = self._file.read(_HEAD_BYTES)
        if not head:
            raise DamageError("it is empty")
        if head.startswith(b"version https://git-lfs"):
            raise PackageError(f"{self.name} is a Git LFS pointer. Fetch it with `git lfs pull`.")
        try:
            archive = Archive(self._file)
        except READ_ERRORS as error:
            if b"PK".startswith(head[:2]):
                raise DamageError("it is truncated, or its zip directory is broken") from error
            raise self._not_a_package("another kind of file") from error
        if not archive.enter_folder_of(MANIFEST):
            raise self._not_a_package(f"a zip without {MANIFEST}")
        return archive

    def _read_manifest(self) -> Manifest:
        text = self._archive.read_small(MANIFEST, MAX_MANIFEST_BYTES)
        data = json.loads(text)
        version = data.get("format_version") if isinstance(data, dict) else None
        if not isinstance(version, int) or version < 1:
            raise self._not_a_package(f"a zip whose {MANIFEST} gives no valid format version")
        # Before the checksum, which a later format may keep elsewhere.
        if version > versions.FORMAT_VERSION:
            raise PackageError(
                f"{self.name} has format version {version}, newer than the version "
                f"{versions.FORMAT_VERSION} that this release reads. {_UPGRADE}"
            )
        if self._archive.read_small(MANIFEST_CHECKSUM, 1024)[:64] != sha256(text).encode():
            raise DamageError(f"{MANIFEST} does not match its checksum")
        try:
            return Manifest.from_dict(data)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DamageError(f"{MANIFEST} is malformed ({error!r})") from error

    def require_compatible_runtime(self) -> None:
        """Refuse code that was built for a newer runtime than this release has."""
        built, ours = self.manifest.versions, Versions()
        for part, needed, present in (
            ("TVM", built.tvm, ours.tvm),
            ("tvm-ffi", built.tvm_ffi, ours.tvm_ffi),
            ("runtime functions", built.runtime_functions, ours.runtime_functions),
        ):
            if versions.release_numbers(str(needed)) > versions.release_numbers(str(present)):
                raise PackageError(
                    f"{self.name} needs {part} version {printable(str(needed))}, newer than "
                    f"this release's {present}. {_UPGRADE}"
                )

    def _not_a_package(self, what: str) -> PackageError:
        return PackageError(
            f"{self.name} is not a Sightpack package: it is {what}. "
            "Make a package from a model with `sightpack compile MODEL -o MODEL.sight`."
        )

    @contextlib.contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except SightpackError:
            raise
        except READ_ERRORS as error:
            raise PackageError(
                f"{self.name} is damaged or was altered: {printable(str(error))}. "
                "Copy it again, or compile the model again."
            ) from error


def is_meant_as_package(path: str) -> bool:
    """Tell a package from a source model, by its name or else by opening it."""
    if path.lower().endswith(".sight"):
        return True
    with contextlib.suppress(PackageError), Package(path):
        return True
    return False
