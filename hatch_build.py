"""Bundles TVM's 3 MB runtime library, so that running a package does not need `apache-tvm`."""

from __future__ import annotations

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

TVM_VERSION = "0.27.0.post1"
TVM_WHEEL_SHA256 = {
    "x86_64": "f503fc903b6e16fda5daacac6698ecb8bc38937f57da7aa29f6c7ab169d08657",
    "aarch64": "4acfdb7653e4e1ba7a707bdf2833db72eb8fda7d04d99141f2a4e1da43171fb7",
}
PLATFORM = "manylinux_2_28_{architecture}"
LIBRARY_FOLDER = "sdk/_lib"
BUNDLED = {
    "tvm/lib/libtvm_runtime.so": "libtvm_runtime.so",
    "tvm/LICENSE": "LICENSE",
    "tvm/NOTICE": "NOTICE",
    "tvm/licenses/LICENSE.builtin_fp16.txt": "LICENSE.builtin_fp16.txt",
}
PIP_SETTING_FOR_UV_SETTING = {
    "UV_INDEX_URL": "PIP_INDEX_URL",
    "UV_DEFAULT_INDEX": "PIP_INDEX_URL",
    "UV_EXTRA_INDEX_URL": "PIP_EXTRA_INDEX_URL",
    "UV_FIND_LINKS": "PIP_FIND_LINKS",
}


def target_architecture() -> str:
    """The machine that the wheel is for: this one, unless SIGHTPACK_ARCHITECTURE names another."""
    architecture = os.environ.get("SIGHTPACK_ARCHITECTURE")
    if not architecture:
        architecture = platform.machine()
        if sys.platform != "linux":
            architecture += f" {sys.platform}"
        elif sys.maxsize < 2**32:
            architecture += " with a 32-bit Python"
    if architecture not in TVM_WHEEL_SHA256:
        raise SystemExit(
            f"Sightpack runs on 64-bit Linux, not on {architecture}. To build a wheel for another "
            f"machine, set SIGHTPACK_ARCHITECTURE to {' or '.join(TVM_WHEEL_SHA256)}."
        )
    return architecture


def pip_environment() -> dict[str, str]:
    environment = dict(os.environ)
    for uv_name, pip_name in PIP_SETTING_FOR_UV_SETTING.items():
        if environment.get(uv_name):
            environment.setdefault(pip_name, environment[uv_name].replace(",", " "))
    # Nothing is installed, and the hash is checked below.
    return {**environment, "PIP_REQUIRE_VIRTUALENV": "0", "PIP_REQUIRE_HASHES": "0"}


def download_tvm_wheel(architecture: str, folder: Path) -> Path:
    """Asks pip, which knows the user's index, proxy and certificates, and keeps a cache."""
    tag = PLATFORM.format(architecture=architecture)
    # The library does not depend on Python, but its wheel is offered only to 3.10 and later.
    command = [sys.executable, "-m", "pip", "download", f"apache-tvm=={TVM_VERSION}"]
    command += ["--no-deps", "--only-binary=:all:", "--python-version=3.11", f"--platform={tag}"]
    command += ["--no-input", "--disable-pip-version-check", f"--dest={folder}"]
    if subprocess.run(command, env=pip_environment(), check=False).returncode:
        raise SystemExit(
            f"Could not download apache-tvm {TVM_VERSION} for {tag}, whose runtime library "
            "Sightpack bundles; pip's message is above. Name your index in pip.conf or "
            "PIP_INDEX_URL (a command-line option does not reach this step), or set "
            "SIGHTPACK_TVM_WHEEL to a copy of that wheel."
        )
    return next(folder.glob("*.whl"))


def extract_runtime(wheel: Path, architecture: str, folder: Path) -> None:
    if not wheel.is_file():
        raise SystemExit(f"SIGHTPACK_TVM_WHEEL names {wheel}, which is not a file.")
    found = hashlib.sha256(wheel.read_bytes()).hexdigest()
    if found != TVM_WHEEL_SHA256[architecture]:
        raise SystemExit(
            f"{wheel.name} is not the official apache-tvm {TVM_VERSION} wheel for {architecture}: "
            f"its SHA-256 is {found}, not {TVM_WHEEL_SHA256[architecture]}. Download it again."
        )
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(wheel) as archive:
        for member, name in BUNDLED.items():
            # Writing in place would crash a running process that has the old library mapped.
            partial = folder / f"{name}.{os.getpid()}.partial"
            partial.write_bytes(archive.read(member))
            partial.replace(folder / name)


class BundleRuntime(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        architecture = target_architecture()
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + PLATFORM.format(architecture=architecture)
        self.scratch = Path(tempfile.mkdtemp(prefix="sightpack-build-"))
        if version == "editable":
            folder = Path(self.root, LIBRARY_FOLDER)
        else:
            # Kept out of the checkout, so that a cross build does not break an editable install.
            folder = self.scratch / "bundled"
            for name in BUNDLED.values():
                build_data["force_include"][str(folder / name)] = f"{LIBRARY_FOLDER}/{name}"
        try:
            given = os.environ.get("SIGHTPACK_TVM_WHEEL")
            wheel = Path(given) if given else download_tvm_wheel(architecture, self.scratch)
            extract_runtime(wheel, architecture, folder)
        except BaseException:
            shutil.rmtree(self.scratch)
            raise

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self.scratch)
