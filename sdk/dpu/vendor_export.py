"""Exporting a package's regions, for AMD's compiler on another machine or in its container."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from sdk.addresses import is_address
from sdk.archive import sha256
from sdk.dpu import vendor_script
from sdk.dpu.vendor import ARCH_FILE, arch_json
from sdk.errors import InputError, PackageError
from sdk.manifest_dpu import DpuPlan
from sdk.package import Package
from sdk.replacing import replacing
from sdk.text import printable

SCRIPT = "compile.sh"
QUANTIZED_FOLDER, COMPILED_FOLDER = "quantized", "compiled"
EXPORTED_NAME = re.compile(r"region-\d+-[0-9a-f]{16}\.xmodel")
_MAX_SCRIPT_BYTES = 1 << 20


@dataclass(frozen=True)
class Export:
    """What was exported. ``done`` counts the regions whose result is in the folder already."""

    package: str
    folder: str
    fingerprint: str
    regions: int
    done: int
    release: str
    image: str

    def next_steps(self) -> list[str]:
        """Return the lines that tell the user what to run."""
        package, folder = (printable(shlex.quote(path)) for path in (self.package, self.folder))
        attach = f"    sightpack dpu attach {package} {folder}"
        if self.done == self.regions:
            return ["Every region is compiled already. Attach them:", attach]
        return [
            f"Start AMD's container for Vitis AI {self.release}, or for the board's release:",
            f"    docker run --rm -it -v {folder}:/workspace -w /workspace {self.image} bash",
            "In it, compile the regions. After an interruption, the script goes on where it was:",
            f"    conda activate {vendor_script.ENVIRONMENT}",
            f"    sh {SCRIPT}",
            "Back here, attach the results:",
            attach,
        ]


def export_regions(path: str | os.PathLike[str], folder: str | os.PathLike[str]) -> Export:
    """Write a package's quantized xmodels, an arch.json and a script that compiles them.

    Args:
        path: A package that was compiled for a DPU.
        folder: Made if need be. Results in it stay, and count only for the very same regions.
    """
    target = as_path(folder, "the folder to export to")
    with Package(path) as package:
        plan = require_plan(package)
        members = package.read({region.quantized for region in plan.regions})
        names = exported_names(package)
    arch = arch_json(plan.fingerprint)
    sources = {name: members[region.quantized] for name, region in zip(names, plan.regions)}
    digests = {name: sha256(source) for name, source in sources.items()}
    files = {target / ARCH_FILE: arch}
    for name, source in sources.items():
        files[target / QUANTIZED_FOLDER / f"{name}.xmodel"] = source.tobytes()
    try:
        ours = _earlier_checksums(target / SCRIPT) | {sha256(arch), *digests.values()}
        for file in files:
            # A link in our own subfolder is replaced, and what it points to stays.
            is_link = file.is_symlink() and file.name != ARCH_FILE
            if os.path.lexists(file) and not is_link and _checksum_of(file) not in ours:
                raise _foreign(file)
        for subfolder in (QUANTIZED_FOLDER, COMPILED_FOLDER):
            (target / subfolder).mkdir(parents=True, exist_ok=True)
        for file, content in files.items():
            _write(file, content)
        for earlier in set((target / QUANTIZED_FOLDER).iterdir()) - files.keys():
            if EXPORTED_NAME.fullmatch(earlier.name) and _checksum_of(earlier) in ours:
                earlier.unlink()
        # The script last, since the earlier one says which files are ours until they are gone.
        _write(
            target / SCRIPT, vendor_script.script(plan.fingerprint, sha256(arch), digests), 0o755
        )
        results = [target / COMPILED_FOLDER / f"{name}.xmodel" for name in names]
        done = sum(result.is_file() and result.stat().st_size > 0 for result in results)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot export to {printable(str(target))}: {reason}. Choose another folder."
        ) from error
    release = vendor_script.release_of(plan.fingerprint)
    source_path, folder_path = str(Path(path).absolute()), str(target.absolute())
    image = vendor_script.IMAGES[release]
    return Export(source_path, folder_path, plan.fingerprint, len(names), done, release, image)


def require_plan(package: Package) -> DpuPlan:
    plan = package.manifest.dpu
    if plan is None or not plan.regions:
        raise PackageError(
            f"{package.name} has no DPU regions. Compile the model for a board, as in "
            "`sightpack compile MODEL --target kv260 --images DIR`."
        )
    return plan


def exported_names(package: Package) -> list[str]:
    """Name each region after all that its result depends on, so that no stale one can count."""
    plan, members = require_plan(package), package.manifest.members
    keys = (f"{plan.fingerprint} {members[each.quantized].sha256}" for each in plan.regions)
    return [f"region-{number}-{sha256(key.encode())[:16]}" for number, key in enumerate(keys)]


def as_path(value: object, role: str) -> Path:
    if not isinstance(value, (str, os.PathLike)):
        raise InputError(f"Expected a path as {role}, got {type(value).__name__}.")
    if not os.fspath(value):
        raise InputError(f"Expected a path as {role}, got an empty name.")
    if is_address(value):
        raise InputError(f"Expected a path as {role}, got {printable(os.fsdecode(value))}.")
    return Path(os.fsdecode(value))


def _earlier_checksums(script: Path) -> set[str]:
    """Return those of the files that an earlier export wrote."""
    if not os.path.lexists(script):
        return set()
    if _is_plain_file(script) and script.stat().st_size <= _MAX_SCRIPT_BYTES:
        checksums = vendor_script.checksums_in(script.read_bytes())
        if checksums is not None:
            return checksums
    raise _foreign(script)


def _checksum_of(path: Path) -> str | None:
    return sha256(path.read_bytes()) if _is_plain_file(path) else None


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _foreign(path: Path) -> InputError:
    return InputError(
        f"{printable(str(path))} is not as an export wrote it, so it is not replaced. "
        "Move it away, or choose another folder."
    )


def _write(path: Path, content: bytes, mode: int | None = None) -> None:
    if path.is_symlink():  # What it points to is not ours to replace.
        path.unlink()
    with replacing(path, mode) as file:
        file.write(content)
