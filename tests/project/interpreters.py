"""Finds other Python versions. As a program, prints the path of the one named, or fails."""

import os
import subprocess
import sys
from pathlib import Path

from tests import ROOT


def find_python(version):
    """Looks on PATH, among pyenv's versions, and where .ci/run installs them."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    folders = [
        *map(Path, os.get_exec_path()),
        *sorted(pyenv.glob(f"versions/{version}.*/bin")),
        ROOT / "build" / "pythons" / version / "bin",
    ]
    for python in (folder / f"python{version}" for folder in folders):
        # pyenv's shims exist for versions that are not switched on, and Debian splits off venv.
        if os.access(python, os.X_OK):
            trial = subprocess.run([python, "-c", "import ensurepip"], capture_output=True)
            if trial.returncode == 0:
                return python
    return None


if __name__ == "__main__":
    found = find_python(sys.argv[1])
    print(found or f"Python {sys.argv[1]} was not found")
    sys.exit(found is None)
