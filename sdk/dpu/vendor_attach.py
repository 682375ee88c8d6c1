"""Finishing a package with the files that AMD's compiler made of its regions."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from sdk import signatures
from sdk.archive import describe
from sdk.dpu.vendor_check import CompiledFileError, check_compiled, read_compiled
from sdk.dpu.vendor_export import (
    COMPILED_FOLDER,
    EXPORTED_NAME,
    SCRIPT,
    as_path,
    exported_names,
    require_plan,
)
from sdk.errors import InputError, PackageError
from sdk.manifest_dpu import DpuPlan, compiled_member
from sdk.memory import Bytes, as_bytes
from sdk.package import Package
from sdk.package_writing import write_members
from sdk.signing import LITTER, permissions_of
from sdk.text import printable, quoted

MAX_TOTAL_BYTES = 4 << 30
_SHOWN_FAULTS, _SHOWN_REGIONS = 5, 10


@dataclass(frozen=True)
class Attachment:
    """What was written, and the fingerprints of the keys whose signatures had to go."""

    package: str
    fingerprint: str
    regions: int
    replaced: bool
    dropped_signers: tuple[str, ...]


def attach_regions(
    path: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
) -> Attachment:
    """Check the compiled file of every region, and put them all in the package or none.

    Args:
        path: A package that was compiled for a DPU. Signatures are dropped if it changes.
        folder: That of ``export_regions`` after its script has run, or its subfolder "compiled".
            Files compiled by hand are named region-0.xmodel, region-1.xmodel and so on.
        output: Where to write the finished package; by default, over ``path``.
    """
    results = as_path(folder, "the folder of compiled files")
    with Package(path) as package:
        destination = as_path(path if output is None else output, "the output")
        plan = require_plan(package)
        _require_only_listed_members(package)
        files = _find_files(results, exported_names(package))
        members = package.read(package.manifest.members)
        signed = []
        with contextlib.suppress(PackageError):  # Unreadable signatures are as good as none.
            signed = package.read_signatures()
    compiled = _read_checked(files, plan, members)
    earlier = {region.compiled for region in plan.regions} - {None}
    members = {name: data for name, data in members.items() if name not in earlier} | compiled
    manifest = _finished_manifest(package.manifest_bytes, compiled)
    if signed and manifest == package.manifest_bytes:
        members[signatures.SIGNATURES] = as_bytes(signatures.serialize(signed))
        signed = []
    mode = permissions_of(Path(path))
    write_members(destination, manifest, members, mode)
    dropped = tuple(signature.signer for signature in signed)
    return Attachment(str(destination), plan.fingerprint, len(files), bool(earlier), dropped)


def _require_only_listed_members(package: Package) -> None:
    if extra := [name for name in package.unlisted_members() if not LITTER.search(name)]:
        raise PackageError(
            f"{package.name} holds {quoted(extra[:5])}, which its manifest does not list and "
            "attaching would lose. Remove that with `zip -d PACKAGE NAME`, then attach."
        )


def _find_files(folder: Path, names: list[str]) -> list[Path]:
    shown = printable(str(folder))
    try:
        present = {file.name: file for file in folder.iterdir()}
        if (folder / COMPILED_FOLDER).is_dir():
            present.update((file.name, file) for file in (folder / COMPILED_FOLDER).iterdir())
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot list {shown}: {getattr(error, 'strerror', error)}. Give the folder of "
            "`sightpack dpu export`, after its script has run."
        ) from error
    found = [
        present.get(f"{name}.xmodel") or present.get(f"region-{number}.xmodel")
        for number, name in enumerate(names)
    ]
    missing = [str(number) for number, file in enumerate(found) if file is None]
    if not missing:
        return [file for file in found if file is not None]
    listed = ", ".join(missing[:_SHOWN_REGIONS]) + ", ..." * (len(missing) > _SHOWN_REGIONS)
    advice = f"Run the exported {SCRIPT} in AMD's container; it goes on where it stopped."
    if len(missing) == len(names) and any(map(EXPORTED_NAME.fullmatch, present)):
        advice = (
            "Those that it has come from another compile, or are for another DPU. Run "
            f"`sightpack dpu export` on this package, and then its {SCRIPT}."
        )
    raise CompiledFileError(
        f"{shown} has no compiled file for region{'s' * (len(missing) > 1)} {listed} "
        f"({len(missing)} of {len(names)}). {advice}"
    )


def _read_checked(
    files: list[Path], plan: DpuPlan, members: Mapping[str, Bytes]
) -> dict[str, Bytes]:
    """Look at every region, so that one more compile can mend all that is wrong."""
    compiled, faults, total = {}, [], 0
    for number, (file, region) in enumerate(zip(files, plan.regions)):
        label, quantized = printable(str(file)), members[region.quantized].tobytes()
        try:
            data = read_compiled(file, label)
            check_compiled(data, region, quantized, plan.fingerprint, label)
        except CompiledFileError as error:
            faults.append(str(error))
            continue
        if (total := total + len(data)) > MAX_TOTAL_BYTES:
            raise CompiledFileError(
                f"The compiled files take more than the limit of {MAX_TOTAL_BYTES >> 20} MiB."
            )
        compiled[compiled_member(number)] = as_bytes(data)
    if faults:
        more = [f"The files of {len(faults)} regions have faults."] * (len(faults) > _SHOWN_FAULTS)
        raise CompiledFileError("\n".join(faults[:_SHOWN_FAULTS] + more))
    return compiled


def _finished_manifest(text: bytes, compiled: Mapping[str, Bytes]) -> bytes:
    """Edit the JSON itself, which keeps the keys that a later release has added."""
    manifest = json.loads(text)
    members, regions = manifest["members"], manifest["dpu"]["regions"]
    for region in regions:
        members.pop(region.get("compiled"), None)
    for region, (name, data) in zip(regions, compiled.items()):
        region["compiled"] = name
        members[name] = asdict(describe(data))
    edited = json.dumps(manifest, indent=1).encode()
    return text if json.loads(edited) == json.loads(text) else edited
