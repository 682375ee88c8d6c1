"""Putting a bundle together."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Union

from sdk.bundle.boards import Board, choose_board, warnings_for
from sdk.bundle.downloads import download_wheels
from sdk.bundle.errors import BundleError
from sdk.bundle.installer.contents import WHEELS, Contents, sha256_of
from sdk.bundle.installer.service import SYSTEM_PREFIX, UNIT, unit_text
from sdk.bundle.output import new_folder
from sdk.bundle.own_wheel import build_own_wheel
from sdk.bundle.tvm_runtime import GLIBC
from sdk.extras import RUNTIME_EXTRAS
from sdk.package import Package
from sdk.scratch import scratch_folder
from sdk.text import printable, quoted
from sdk.versions import SIGHTPACK_VERSION

_File = Union[str, "os.PathLike[str]"]
_HERE = Path(__file__).parent
# AMD's `xir` and `vart` modules are built against numpy 1, whose last release ends at 3.12.
_NUMPY_FOR_DPU, _LAST_MINOR_FOR_DPU = "numpy<2", 12
_FIRST_MINOR = 9


@dataclass(frozen=True)
class Bundle:
    """What ``make_bundle`` wrote."""

    folder: Path
    board: str
    pythons: tuple[str, ...]
    extras: tuple[str, ...]
    size_bytes: int
    warnings: tuple[str, ...]


def make_bundle(
    package: _File,
    output: _File,
    board: str | None = None,
    *,
    pythons: str | Iterable[str] = (),
    extras: str | Iterable[str] = (),
    wheels: _File | Iterable[_File] = (),
    progress: Callable[[str], object] | None = None,
) -> Bundle:
    """Write a folder whose ``install.sh`` installs the package and the runtime with no network.

    Args:
        package: A ``.sight`` file.
        output: A new or empty folder, or an earlier bundle, which is replaced.
        board: Such as ``"kv260"`` or ``"x86-64"``. By default, the one that the package is for.
        pythons: The target's Python versions, as in ``"3.10"``. By default, the board's usual ones.
        extras: Runtime extras besides ``serve``. A signed package also gets ``sign``.
        wheels: Wheel files to add with their dependencies, such as a decoder's plug-in.
        progress: Takes a line of text before each slow step.
    """
    with Package(package) as opened:
        machine = choose_board(board, opened.name, opened.manifest.variants)
        opened.require_compatible_runtime()
        warnings = warnings_for(machine, opened.name, opened.manifest)
        is_signed = bool(opened.read_signatures())
        versions = _python_versions(_several(pythons), machine)
        chosen = _extras([*_several(extras), "serve", *["sign"] * is_signed])
        added = [_wheel_file(Path(wheel)) for wheel in _several(wheels)]
        opened.read(())
    say = progress or (lambda _: None)
    with new_folder(Path(output)) as folder, scratch_folder() as scratch:
        # The server names a model by its file, and skips hidden ones.
        name = f"{Path(package).name.removesuffix('.sight').lstrip('.') or 'model'}.sight"
        shutil.copyfile(package, folder / name)
        say(f"Making Sightpack's wheel for {machine.architecture}")
        own = build_own_wheel(machine.architecture, scratch)
        requirements = [f"sightpack[{','.join(chosen)}] @ {own.as_uri()}", *added]
        requirements += [_NUMPY_FOR_DPU] * machine.has_dpu
        say(f"Downloading wheels for Python {', '.join(versions)}")
        needed = _collect_wheels(requirements, versions, machine, scratch, folder / WHEELS)
        _write_installer(folder, machine, name, needed)
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return Bundle(Path(output), machine.name, versions, chosen, size, tuple(warnings))


def _several(given: object) -> list[str]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        return [str(each) for each in given]
    return [str(given)]


def _python_versions(given: Sequence[str], board: Board) -> tuple[str, ...]:
    minors = set()
    for version in given or board.pythons:
        found = re.fullmatch(r"3\.([0-9]{1,2})(\.[0-9]+)?", version)
        if found is None or int(found[1]) < _FIRST_MINOR:
            raise BundleError(
                f"Sightpack does not run on Python {quoted([version])}. Give 3.{_FIRST_MINOR} or "
                "later, as `python3 -V` on the target prints it: --python 3.10."
            )
        if board.has_dpu and int(found[1]) > _LAST_MINOR_FOR_DPU:
            raise BundleError(
                f"AMD's modules need numpy 1, which has no wheel for Python {version}. Give "
                f"3.{_LAST_MINOR_FOR_DPU} or older, or --board aarch64 to do without the DPU."
            )
        minors.add(int(found[1]))
    return tuple(f"3.{minor}" for minor in sorted(minors))


def _extras(names: Sequence[str]) -> tuple[str, ...]:
    if unknown := [name for name in names if name not in RUNTIME_EXTRAS]:
        raise BundleError(
            f"A bundle has no extra {quoted(unknown)}. Choose from: {', '.join(RUNTIME_EXTRAS)}."
        )
    return tuple(sorted(set(names)))


def _wheel_file(path: Path) -> str:
    if path.suffix != ".whl" or not os.access(path, os.R_OK):
        raise BundleError(
            f"{printable(str(path))} is not a wheel file. Make one with `pip wheel --no-deps`."
        )
    return path.resolve().as_uri()


def _collect_wheels(
    requirements: Sequence[str], pythons: Sequence[str], board: Board, scratch: Path, folder: Path
) -> dict[str, list[str]]:
    """Return the names that each Python needs. A wheel that several take is stored once."""

    def download(python: str) -> list[Path]:
        return download_wheels(requirements, python, board.architecture, scratch / python)

    with ThreadPoolExecutor() as pool:
        found = dict(zip(pythons, pool.map(download, pythons)))
    folder.mkdir()
    for name, wheel in {wheel.name: wheel for each in found.values() for wheel in each}.items():
        shutil.copyfile(wheel, folder / name)
    return {python: [wheel.name for wheel in wheels] for python, wheels in found.items()}


def _write_installer(
    folder: Path, board: Board, package: str, wheels: dict[str, list[str]]
) -> None:
    (folder / "installer").mkdir()
    for module in (_HERE / "installer").glob("*.py"):
        shutil.copyfile(module, folder / "installer" / module.name)
    script = (_HERE / "install.sh").read_text("utf-8").replace("@PYTHONS@", " ".join(wheels))
    script = script.replace("@HAS_DPU@", str(board.has_dpu).lower())
    (folder / "install.sh").write_text(script, "utf-8")
    (folder / "install.sh").chmod(0o755)
    (folder / UNIT).write_text(unit_text(SYSTEM_PREFIX, [package]), "ascii")
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    Contents(
        sightpack=SIGHTPACK_VERSION,
        board=board.name,
        architecture=board.architecture,
        glibc=list(GLIBC),
        has_dpu=board.has_dpu,
        package=package,
        wheels=wheels,
        sha256={path.relative_to(folder).as_posix(): sha256_of(path) for path in files},
    ).write(folder)
