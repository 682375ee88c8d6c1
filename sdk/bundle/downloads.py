"""Downloading wheels for another machine, with pip, which knows the user's index."""

from __future__ import annotations

import errno
import importlib.util
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from sdk.bundle.errors import BundleError
from sdk.bundle.tvm_runtime import GLIBC, NoRuntimeError, fetch_runtime, pip_environment
from sdk.bundle.tvm_runtime import platform_tag as tag_for
from sdk.scratch import scratch_folder
from sdk.text import printable

# pip's --python-version and --platform choose among files, but it still judges a dependency's
# markers by the Python that runs it. PEP 508 defines the markers by these functions.
_PIP_AS_ON_THE_TARGET = """
import sys
del sys.path[0]
import platform, runpy
pip_wheel, version, machine = sys.argv[1:4]
del sys.argv[1:4]
sys.path[:0] = [pip_wheel] if pip_wheel else []
platform.python_version = lambda: version + ".0"
platform.python_version_tuple = lambda: (*version.split("."), "0")
platform.machine = lambda: machine
runpy.run_module("pip", run_name="__main__", alter_sys=True)
"""
_OLDEST_GLIBC_MINOR = 17
_SHOWN_LINES = 12


def download_wheels(
    requirements: Sequence[str], python: str, architecture: str, folder: Path
) -> list[Path]:
    """Put the requirements and all that they need on that Python into an empty folder."""
    minors = range(GLIBC[1], _OLDEST_GLIBC_MINOR - 1, -1)
    tags = [*(tag_for(architecture, minor) for minor in minors), f"manylinux2014_{architecture}"]
    arguments = ["download", "--only-binary=:all:", "--implementation=cp"]
    arguments += [f"--python-version={python}", f"--abi=cp{python.replace('.', '')}"]
    arguments += [*(f"--platform={tag}" for tag in tags), f"--dest={folder}"]
    if failure := _pip([*arguments, "--", *requirements], python, architecture):
        raise BundleError(
            f"{failure}\nCould not download the wheels for Python {python} on {architecture}; "
            "pip's message is above. Name your index in pip.conf or PIP_INDEX_URL, or choose "
            "other versions with --python."
        )
    return sorted(folder.glob("*.whl"))


def download_runtime(architecture: str, scratch: Path) -> dict[str, bytes]:
    """Return TVM's runtime library for that architecture and its licences, by name."""
    failure = None

    def pip(arguments: list[str]) -> bool:
        nonlocal failure
        failure = _pip(arguments, "3.11", architecture)
        return failure is None

    try:
        return fetch_runtime(architecture, scratch, pip)
    except NoRuntimeError as error:
        raise BundleError(f"{failure}\n{error}" if failure else str(error)) from None


def _pip(arguments: Sequence[str], python: str, architecture: str) -> str | None:
    """Return the end of pip's message if it fails."""
    command = [sys.executable, "-c", _PIP_AS_ON_THE_TARGET, _pip_wheel(), python, architecture]
    settings = {"PIP_NO_INPUT": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_DEPS": "0"}
    # A pip that is stopped leaves its own temporary folders behind.
    with scratch_folder() as folder:
        done = subprocess.run(
            [*command, *arguments],
            env={**pip_environment(), **settings, "TMPDIR": str(folder)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
    if done.returncode == 0:
        return None
    for number in (errno.ENOSPC, errno.EDQUOT):
        # pip would show it as a traceback.
        if f"[Errno {number}]".encode() in done.stderr:
            raise OSError(number, os.strerror(number))
    lines = done.stderr.decode(errors="replace").strip().splitlines()[-_SHOWN_LINES:]
    return "\n".join(map(printable, lines)) or f"pip ended with the status {done.returncode}."


def _pip_wheel() -> str:
    """Return "" where pip is installed. uv's environments lack it, but Python carries a copy."""
    if importlib.util.find_spec("pip") is not None:
        return ""
    spec = importlib.util.find_spec("ensurepip")
    folders = [
        Path(folder, "_bundled") for folder in (spec and spec.submodule_search_locations) or ()
    ]
    # Where Debian and Fedora move that copy.
    for folder in (*folders, Path(sys.base_prefix, "share", "python-wheels")):
        for wheel in folder.glob("pip-*.whl"):
            return os.fspath(wheel)
    raise BundleError(
        "Bundling downloads wheels with pip, which this Python does not have. Add it to the "
        "environment, as with `uv pip install pip`, and try again."
    )
