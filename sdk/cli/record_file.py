"""The file of ``sightpack run -o``. Finished records are on disk, under a visible name, at once."""

from __future__ import annotations

import itertools
import os
from contextlib import suppress
from pathlib import Path

from sdk.errors import InputError
from sdk.replacing import copy_permissions, destination
from sdk.text import printable

# With the longest additions, a name stays within a file system's 255 bytes.
_STEM_BYTES, _SUFFIX_BYTES = 200, 20


class RecordFile:
    """Grows as NAME.partial.EXT, and holds whole records and then ``ending`` at every moment."""

    def __init__(self, path: Path, ending: str) -> None:
        _require_replaceable(path)
        self.target = destination(path)
        self._ending, self._size = ending.encode(), 0
        mode = 0o600 if self.target.exists() else 0o666
        self.path, self._descriptor = _create_beside(self.target, "partial", mode)
        copy_permissions(self.target, self._descriptor)

    def append(self, text: str) -> None:
        data = text.encode()
        try:
            self._write_at_end(data + self._ending)
        except BaseException:
            with suppress(OSError):
                os.ftruncate(self._descriptor, self._size + len(self._ending))
                self._write_at_end(self._ending)
            raise
        self._size += len(data)

    def would_replace(self) -> bool:
        """Whether there is an earlier file with something in it."""
        return self.target.exists() and self.target.stat().st_size > 0

    def publish(self, keep_earlier: bool) -> Path | None:
        """Take the target's place. Returns where the earlier file went, if it was kept."""
        os.fsync(self._descriptor)
        copy_permissions(self.target, self._descriptor)
        earlier = None
        if keep_earlier and self.would_replace():
            earlier, reserved = _create_beside(self.target, "earlier", 0o600)
            os.close(reserved)
            self.target.replace(earlier)
        self.path = self.path.replace(self.target)
        return earlier

    def discard(self) -> None:
        with suppress(OSError):
            self.path.unlink()

    def close(self) -> None:
        os.close(self._descriptor)

    def _write_at_end(self, data: bytes) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self._descriptor, data[done:], self._size + done)


def _create_beside(target: Path, word: str, mode: int) -> tuple[Path, int]:
    """Never an existing file, which may hold all that is left of another run."""
    stem = os.fsdecode(os.fsencode(target.stem.lstrip("."))[:_STEM_BYTES]) or "records"
    suffix = os.fsdecode(os.fsencode(target.suffix)[:_SUFFIX_BYTES])
    numbers = itertools.count(2)
    path = target.with_name(f"{stem}.{word}{suffix}")
    while True:
        try:
            return path, os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode)
        except FileExistsError:
            path = target.with_name(f"{stem}.{word}-{next(numbers)}{suffix}")


def _require_replaceable(path: Path) -> None:
    """A slip such as `-o *.jpg` must not cost a photo."""
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or not path.is_file():
        return
    with path.open("rb") as file:
        if file.read(1) not in b"[{":
            raise InputError(
                f"Cannot write {printable(str(path))}: it exists and does not hold JSON. "
                "Choose another name."
            )
