"""Opening a ``.sight`` package, and reading its members with their checksums verified."""

from __future__ import annotations

import contextlib
import json
import os
import re
import stat
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from numpy.typing import NDArray

from sdk.base import versions
from sdk.base.addresses import is_address
from sdk.base.errors import PackageError, SightpackError, SignatureError
from sdk.base.memory import Bytes
from sdk.base.text import printable, quoted
from sdk.package import signatures
from sdk.package.archive import READ_ERRORS, Archive, DamageError, LimitError, sha256
from sdk.package.compact.pattern import Pattern
from sdk.package.compact.residues import Residues
from sdk.package.compact.sketch import Sketch
from sdk.package.contents import DpuReference, Reference
from sdk.package.keys import TrustedKeys, public_keys
from sdk.package.manifest import Manifest, Versions
from sdk.package.signatures import SIGNATURES, Signature
from sdk.package.tensor_files import decode
from sdk.package.writing import MANIFEST, MANIFEST_CHECKSUM, MAX_MANIFEST_BYTES, checksum_line

_HEAD_BYTES = 64
_MAX_CHECKSUM_BYTES = 1024
# Folders, and what macOS adds to a zip. Rewriting a package leaves them out without complaint.
_LITTER = re.compile(r"/$|(^|/)(__MACOSX/|\.DS_Store$|\._[^/]*$)")
_UPGRADE = "Upgrade Sightpack, or compile the model again with this release."


class Package:
    """An open package whose manifest has been checked. Use it in a ``with`` block.

    Args:
        path: The ``.sight`` file.
        trusted_keys: If given, one of them must have signed the manifest. That covers every
            member, because ``read`` checks each against its checksum in the manifest.

    Attributes:
        name: The path, in a form that is safe to show in messages.
        manifest: The description of the package.

    Raises:
        PackageError: The file is missing, damaged, or not a package.
        SignatureError: No trusted key signed the package as it is.
    """

    def __init__(
        self, path: str | os.PathLike[str], trusted_keys: TrustedKeys | None = None
    ) -> None:
        if not isinstance(path, (str, os.PathLike)):
            raise PackageError(f"Expected the path of a .sight package, got {type(path).__name__}.")
        self.name = printable(os.fsdecode(path))
        self._trusted = None if trusted_keys is None else public_keys(trusted_keys)
        # The fingerprints of the trusted keys whose signatures hold.
        self.verified_signers: list[str] = []
        self._file = self._open(Path(path))
        try:
            with self._reporting_damage():
                self._archive = self._open_archive()
                self.manifest_bytes = self._archive.read_small(MANIFEST, MAX_MANIFEST_BYTES)
                if self._trusted is None:
                    self.manifest = self._parse_manifest()
                else:
                    self.manifest = self._parse_signed_manifest(self._trusted)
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
        """Return the input and the expected outputs that the compile stored, if it did."""
        stored = self.manifest.reference
        if stored is None:
            return None
        inputs, outputs, scores = self._read_tensors(
            (stored.inputs, Pattern), (stored.outputs, Sketch), (stored.scores, None)
        )
        limits = stored.tolerance, stored.target, stored.tolerances_elsewhere
        return Reference(inputs, outputs, *limits, scores, stored.score_places)

    def read_dpu_reference(self) -> DpuReference | None:
        """Return the run of the DPU's simulation that the compile stored, if it did."""
        stored = self.manifest.dpu.reference if self.manifest.dpu else None
        if stored is None:
            return None
        inputs, region_inputs, outputs = self._read_tensors(
            (stored.inputs, Pattern), (stored.region_inputs, Residues), (stored.outputs, Sketch)
        )
        return DpuReference(inputs, region_inputs, outputs, stored.tolerance)

    def read_reference_inputs(self) -> dict[str, NDArray[Any]] | None:
        """Return the inputs of whichever reference the package has, if it has one."""
        reference = self.read_reference() or self.read_dpu_reference()
        return None if reference is None else reference.inputs

    def _read_tensors(self, *groups: tuple[dict[str, str], type | None]) -> list[dict[str, Any]]:
        """Read groups of members. Each group comes with the compact form that it may have."""
        data = self.read({member for members, _ in groups for member in members.values()})
        with self._reporting_damage():
            return [
                {name: decode(member, data[member], form) for name, member in members.items()}
                for members, form in groups
            ]

    def read_signatures(self) -> list[Signature]:
        """Return the signatures that the package claims, without verifying any."""
        if not self._archive.has(SIGNATURES):
            return []
        with self._reporting_damage():
            return signatures.parse(self._archive.read_small(SIGNATURES, signatures.MAX_BYTES))

    def unlisted_members(self) -> list[str]:
        """Return the names in the zip that no signature would cover."""
        own = {MANIFEST, MANIFEST_CHECKSUM, SIGNATURES}
        return self._archive.names_besides(own | self.manifest.members.keys())

    def require_only_listed_members(self, consequence: str, action: str) -> None:
        """Refuse to rewrite a zip that holds other files. The arguments complete the message."""
        if extra := [name for name in self.unlisted_members() if not _LITTER.search(name)]:
            raise PackageError(
                f"{self.name} holds {quoted(extra[:5])}, which its manifest does not list and "
                f"{consequence}. Remove that with `zip -d PACKAGE NAME`, then {action}."
            )

    def _open(self, path: Path) -> BinaryIO:
        try:
            mode = path.stat().st_mode
            if stat.S_ISREG(mode):
                return path.open("rb")
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            hint = " Download it first: addresses are not fetched." if is_address(path) else ""
            raise PackageError(f"Cannot open the package {self.name}: {reason}.{hint}") from error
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
        archive.check_limits()
        return archive

    def _parse_signed_manifest(self, trusted: Collection[bytes]) -> Manifest:
        text = self.manifest_bytes
        self.verified_signers = signatures.require(self.name, text, self.read_signatures(), trusted)
        self.manifest = self._parse_manifest()
        if self._archive.read_small(MANIFEST_CHECKSUM, _MAX_CHECKSUM_BYTES) != checksum_line(text):
            raise DamageError(f"{MANIFEST_CHECKSUM} is not as it was signed")
        if added := self.unlisted_members():
            more = f" and {len(added) - 1} more" if len(added) > 1 else ""
            raise SignatureError(
                f"{self.name} was altered after it was signed: the signature does not cover "
                f"{quoted(added[:1])}{more}. Use the file as it was signed."
            )
        return self.manifest

    def _parse_manifest(self) -> Manifest:
        data = json.loads(self.manifest_bytes)
        version = data.get("format_version") if isinstance(data, dict) else None
        if not isinstance(version, int) or version < 1:
            raise self._not_a_package(f"a zip whose {MANIFEST} gives no valid format version")
        # The version is checked before the checksum, which a later format may keep elsewhere.
        if version > versions.FORMAT_VERSION:
            raise PackageError(
                f"{self.name} has format version {version}, newer than the version "
                f"{versions.FORMAT_VERSION} that this release reads. {_UPGRADE}"
            )
        checksum = self._archive.read_small(MANIFEST_CHECKSUM, _MAX_CHECKSUM_BYTES)
        if checksum[:64] != sha256(self.manifest_bytes).encode():
            raise DamageError(f"{MANIFEST} does not match its checksum")
        # Every release writes this key. Code from before it would misread four-byte pixels.
        if "dpu" not in data:
            raise PackageError(
                f"{self.name} was written before Sightpack's first release, and would give wrong "
                "results. Compile the model again."
            )
        try:
            return Manifest.from_dict(data)
        except (KeyError, TypeError, ValueError) as error:
            missing = "it lacks " if isinstance(error, KeyError) else ""
            raise DamageError(f"{MANIFEST} is malformed ({missing}{error})") from error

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
        """Turn the errors of reading a bad zip into one that names the package."""
        refusal = PackageError if self._trusted is None else SignatureError
        try:
            yield
        except SightpackError:
            raise
        except LimitError as error:
            raise refusal(
                f"{self.name} is damaged or unsafe to open: {printable(str(error))}. "
                "Use the file as `sightpack compile` or `sightpack sign` wrote it."
            ) from error
        except READ_ERRORS as error:
            raise refusal(
                f"{self.name} is damaged or was altered: {printable(str(error))}. "
                "Copy it again, or compile the model again."
            ) from error


def is_intact_package(path: str | os.PathLike[str]) -> bool:
    """Return whether the file is a package that holds what Sightpack wrote, and nothing else."""
    with contextlib.suppress(PackageError), Package(path) as package:
        package.read(())
        return not package.unlisted_members()
    return False


def is_meant_as_package(path: str) -> bool:
    """Return whether a file is a package rather than a source model, by its name or content."""
    if path.lower().endswith(".sight"):
        return True
    with contextlib.suppress(PackageError), Package(path):
        return True
    return False
