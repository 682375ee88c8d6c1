"""Temporary files and folders that do not outlive the process, however it ends."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# The pipe closes when this process dies, even of SIGKILL.
_REMOVE_AT_END_OF_INPUT = 'read -r _; rm -rf -- "$1"'


@contextmanager
def memory_file(content: bytes = b"") -> Iterator[Path]:
    """Yield the path of a file that has no name and takes no disk space.

    The path's last part is a descriptor, which a child process must inherit to use the path.
    """
    with ExitStack() as undo:
        try:
            file = undo.enter_context(os.fdopen(os.memfd_create("sightpack"), "wb"))
        except OSError:  # Some sandboxes forbid the call.
            file = undo.enter_context(tempfile.TemporaryFile("wb"))
        file.write(content)
        file.flush()
        yield Path(f"/proc/self/fd/{file.fileno()}")


@contextmanager
def scratch_folder(parent: Path | None = None, prefix: str = "sightpack-") -> Iterator[Path]:
    """Yield a new private folder, by default in TMPDIR, for tools that need files with names."""
    folder = Path(parent or _temporary_root(), prefix + os.urandom(8).hex()).absolute()
    with ExitStack() as undo:
        # Without a shell, only a killed process leaves the folder behind.
        with suppress(OSError):
            cleaner = subprocess.Popen(
                ["/bin/sh", "-c", _REMOVE_AT_END_OF_INPUT, "sightpack-cleaner", folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                # A signal to the whole process group must not reach it.
                start_new_session=True,
            )
            # A line, since a forked child may hold the pipe open.
            undo.callback(cleaner.communicate, b"\n")
        undo.callback(shutil.rmtree, folder, ignore_errors=True)
        folder.mkdir(0o700)
        yield folder


def _temporary_root() -> str:
    try:
        return tempfile.gettempdir()
    except FileNotFoundError:
        # No candidate took a write. Using the first brings up the real cause, such as a full disk.
        return os.environ.get("TMPDIR") or "/tmp"
