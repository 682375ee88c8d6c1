"""Putting a new file in the place of an old one: whole or not at all, and no more readable."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_ACL = "system.posix_acl_access"


@contextmanager
def replacing(path: Path, mode: int | None = None) -> Iterator[BinaryIO]:
    """Open a file that takes the place of ``path`` only once it is complete.

    It keeps the old file's permissions. A new one gets ``mode``, or else what the umask gives.
    """
    with Draft(path, mode) as draft:
        yield draft.file
        draft.publish(draft.path)


class Draft:
    """A file beside ``path`` that has no name yet, so that a killed process leaves nothing.

    On file systems without such files, it has a hidden name.
    """

    def __init__(self, path: Path, mode: int | None = None) -> None:
        self.path, self._mode = destination(path), mode
        self._name = f".sightpack-{os.urandom(6).hex()}.part"
        with ExitStack() as undo:
            self._folder = os.open(self.path.parent, os.O_PATH | os.O_DIRECTORY)
            undo.callback(os.close, self._folder)
            undo.callback(self._remove_name)
            self.file: BinaryIO = os.fdopen(self._create(), "r+b")
            undo.callback(self._close_file)
            self._undo = undo.pop_all()

    def __enter__(self) -> Draft:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def publish(self, path: Path) -> None:
        """Give the file a name in its folder."""
        self.file.flush()
        descriptor = self.file.fileno()
        if not copy_permissions(path, descriptor) and self._mode is not None:
            with suppress(PermissionError):  # FAT has no permissions.
                os.fchmod(descriptor, self._mode)
        os.fsync(descriptor)
        if self._is_unnamed:
            # A link cannot replace a file, so the name comes in two steps.
            os.link(f"/proc/self/fd/{descriptor}", self._name, dst_dir_fd=self._folder)
        os.replace(self._name, path.name, src_dir_fd=self._folder, dst_dir_fd=self._folder)

    def close(self) -> None:
        """Discard the file, unless it was published."""
        self._undo.close()

    def _create(self) -> int:
        mode = 0o600 if self._mode is not None or self.path.exists() else 0o666
        self._is_unnamed = Path("/proc/self/fd").is_dir()
        if self._is_unnamed:
            with suppress(OSError):
                return os.open(".", os.O_TMPFILE | os.O_RDWR, mode, dir_fd=self._folder)
        self._is_unnamed = False
        return os.open(self._name, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode, dir_fd=self._folder)

    def _close_file(self) -> None:
        # On a full disk, closing tries the failed write again.
        with suppress(OSError):
            self.file.close()

    def _remove_name(self) -> None:
        with suppress(OSError):
            os.unlink(self._name, dir_fd=self._folder)


def destination(path: Path) -> Path:
    """Return the file that a name leads to, which is the one to replace."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise OSError("it is not a regular file")
    return path


def copy_permissions(old: Path, new: int | Path) -> bool:
    """Copy the mode and the ACL, and the owner and group where allowed. False without ``old``."""
    try:
        status = old.stat()
    except FileNotFoundError:
        return False
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(new, owner, group)
    mode = stat.S_IMODE(status.st_mode)
    if not stat.S_ISDIR(status.st_mode):
        mode &= 0o777
    with suppress(OSError):  # The folder may have handed one down.
        os.removexattr(new, _ACL)
    if os.stat(new).st_gid == status.st_gid:  # noqa: PTH116 (it may be a descriptor)
        with suppress(OSError):
            os.setxattr(new, _ACL, os.getxattr(old, _ACL))
    else:
        # Members of the new group get no more than they had as outsiders.
        mode &= ~0o070 | (mode & 0o007) << 3
    try:
        os.chmod(new, mode)  # noqa: PTH101 (it may be a descriptor)
    except OSError as error:
        # FAT and some network file systems have no permissions.
        if error.errno not in (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.ENOSYS):
            raise
    return True
