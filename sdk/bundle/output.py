"""Writing the bundle's folder whole or not at all, and never over anything else."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sdk.addresses import is_address
from sdk.bundle.errors import BundleError
from sdk.bundle.installer.contents import DESCRIPTION, Contents, InstallError, sha256_of
from sdk.replacing import copy_permissions
from sdk.scratch import scratch_folder
from sdk.text import printable, quoted


@contextmanager
def new_folder(output: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of ``output`` if the block succeeds."""
    name = printable(str(output))
    if is_address(output):
        raise BundleError(f"{name} is an address. Name a folder for the bundle.")
    try:
        target = Path(os.path.realpath(output))
        _require_replaceable(target, name)
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(target.parent, ".sightpack-bundle-") as holder:
            (holder / "new").mkdir()
            yield holder / "new"
            # Again, since downloads take a while.
            _require_replaceable(target, name)
            for path in (*(holder / "new").rglob("*"), holder / "new"):
                copy_permissions(target / path.relative_to(holder / "new"), path)
            _swap(holder / "new", target, holder / "old")
    except OSError as error:
        raise BundleError(
            f"Cannot write the bundle {name}: {error.strerror or error}. Check the folder, and the "
            "room in it and in TMPDIR."
        ) from error


def _swap(new: Path, target: Path, old: Path) -> None:
    try:
        if target.exists():
            target.rename(old)
        new.rename(target)
    except BaseException:
        if old.exists() and not target.exists():
            old.rename(target)
        raise


def _require_replaceable(target: Path, name: str) -> None:
    if not os.path.lexists(target):
        return
    if not target.is_dir():
        raise BundleError(f"{name} is not a folder. Name a new folder for the bundle.")
    if foreign := _foreign_file(target):
        raise BundleError(
            f"{name} holds {quoted([foreign])}, which `sightpack bundle` did not write that way. "
            "Name a new folder, or move that file away."
        )
    if Path.cwd().is_relative_to(target):
        raise BundleError(f"{name} is replaced as a whole, so run the command from outside it.")


def _foreign_file(folder: Path) -> str | None:
    """Return a file that an earlier bundle does not account for. An edited one is the user's."""
    try:
        written: dict[str, str | None] = {**Contents.read(folder).sha256, DESCRIPTION: None}
    except InstallError:
        written = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if path.is_dir() and not path.is_symlink():
            if not any(each.startswith(f"{name}/") for each in written):
                return name
        elif (
            name not in written
            or not path.is_file()
            or written[name] not in (None, sha256_of(path))
        ):
            return name
    return None
