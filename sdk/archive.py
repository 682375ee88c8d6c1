"""The zip container of a package: aligned, atomic writing and checked, parallel reading."""

from __future__ import annotations

import hashlib
import os
import struct
import threading
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import numpy as np

from sdk.archive_limits import LOCAL_HEADER, check_directory, check_room, open_zip
from sdk.cpu import usable_cores
from sdk.manifest import Member
from sdk.memory import ALIGNMENT, Bytes, allocate_pages
from sdk.replacing import replacing

PIECE_BYTES = 4 << 20
_MAX_READERS = 8
# Small enough that what was just read is still in the cache when it is hashed.
_READ_BYTES = 512 << 10
_PADDING_FIELD = struct.Struct("<HH")
_PADDING_ID = 0xD935
_ZIP64_FIELD_BYTES = 20


class DamageError(Exception):
    """The archive does not hold what its manifest says."""


# All that zipfile and its decompressors raise on bad data.
READ_ERRORS = (
    DamageError,
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
    ValueError,
)


def describe(data: Bytes) -> Member:
    """Return the manifest's entry for a member."""
    starts = range(0, data.size, PIECE_BYTES) if data.size > PIECE_BYTES else ()
    pieces = tuple(sha256(data[start : start + PIECE_BYTES]) for start in starts)
    return Member(data.size, sha256(data), pieces)


def sha256(data: Bytes | bytes) -> str:
    return hashlib.sha256(data if isinstance(data, bytes) else data.data).hexdigest()


def write_archive(path: Path, members: Mapping[str, Bytes], mode: int | None = None) -> None:
    """Write members uncompressed and aligned. Equal members give an equal file."""
    with replacing(path, mode) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            info = zipfile.ZipInfo(name)
            info.external_attr = 0o100644 << 16
            large = data.size >= 1 << 30
            header = LOCAL_HEADER.size + len(name.encode()) + _PADDING_FIELD.size
            padding = -(file.tell() + header + large * _ZIP64_FIELD_BYTES) % ALIGNMENT
            info.extra = _PADDING_FIELD.pack(_PADDING_ID, padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=large) as member:
                member.write(data.data)


class Archive:
    """Reads members from an open file, however a zip tool has stored them."""

    def __init__(self, file: BinaryIO) -> None:
        self._descriptor = file.fileno()
        self._zip = open_zip(file)
        self._folder = ""
        self._data_offsets: dict[str, int] = {}

    def check_limits(self) -> None:
        """Refuse members that escape or inflate without bound. Call this before reading any."""
        self._data_offsets = check_directory(self._zip.infolist(), self._descriptor)

    def enter_folder_of(self, name: str) -> bool:
        """Find a member, also if the folder around it was zipped too; say whether it exists."""
        found = [entry for entry in self._zip.namelist() if entry.rpartition("/")[2] == name]
        if found:
            self._folder = min(found, key=len)[: -len(name)]
        return bool(found)

    def has(self, name: str) -> bool:
        return self._folder + name in self._data_offsets

    def names_besides(self, names: Collection[str]) -> list[str]:
        """Return all entries except the named members and the empty entries for their folders."""
        known = {self._folder + name for name in names if self.has(name)}
        folders = {f"{folder}/" for name in known for folder in PurePosixPath(name).parents}
        return [
            info.filename
            for info in self._zip.infolist()
            if info.filename not in known
            and (info.file_size or (info.filename.removeprefix("./") or "./") not in folders)
        ]

    def read_small(self, name: str, limit: int) -> bytes:
        info = self._info(name)
        if info.file_size > limit:
            raise DamageError(f"{name} is larger than {limit:,} bytes")
        with self._zip.open(info) as member:
            return member.read(info.file_size)

    def read_checked(
        self,
        members: Mapping[str, Member],
        keep: Collection[str],
        meanwhile: Callable[[], object] | None = None,
    ) -> dict[str, Bytes]:
        """Check every member against its SHA-256 and return those in ``keep``.

        What is returned is the very memory that was hashed, so a later change to the file cannot
        reach it. ``meanwhile`` runs on this thread while others read.
        """
        check_room([self._info(name) for name in keep])
        kept: dict[str, Bytes] = {}
        tasks: list[Callable[[], None]] = []
        compressed: list[Callable[[], None]] = []
        for name, member in members.items():
            info = self._info(name)
            if info.file_size != member.size:
                raise DamageError(f"{name} has {info.file_size:,} bytes, not {member.size:,}")
            if name in keep:
                kept[name] = allocate_pages(member.size)
            pieces = _pieces(name, member, kept.get(name))
            if info.compress_type == zipfile.ZIP_STORED:
                offset = self._data_offsets[info.filename]
                tasks += [partial(self._check_stored, offset, piece) for piece in pieces]
            else:
                compressed.append(partial(self._check_compressed, info, pieces))
        # zipfile's readers share one position in the file, so they take turns.
        tasks.insert(0, lambda: _run_each(compressed))
        total = sum(member.size for member in members.values())
        _run_shared(tasks, min(usable_cores(), _MAX_READERS, total // PIECE_BYTES), meanwhile)
        return kept

    def _info(self, name: str) -> zipfile.ZipInfo:
        try:
            return self._zip.getinfo(self._folder + name)
        except KeyError:
            raise DamageError(f"{name} is missing") from None

    def _check_stored(self, offset: int, piece: _Piece) -> None:
        piece.check(lambda part, start: os.preadv(self._descriptor, [part], offset + start))

    def _check_compressed(self, info: zipfile.ZipInfo, pieces: list[_Piece]) -> None:
        with self._zip.open(info) as member:
            for piece in pieces:
                piece.check(lambda part, _: member.readinto(part))  # type: ignore[attr-defined]


class _Piece:
    """A stretch of a member that has its own SHA-256."""

    def __init__(self, name: str, span: range, digest: str, destination: Bytes | None) -> None:
        self._name, self._span, self._digest, self._destination = name, span, digest, destination

    def check(self, read: Callable[[memoryview, int], int]) -> None:
        hasher = hashlib.sha256()
        for start in self._span[::_READ_BYTES]:
            size = min(_READ_BYTES, self._span.stop - start)
            if self._destination is None:
                part = np.empty(size, np.uint8).data
            else:
                part = self._destination[start : start + size].data
            if read(part, start) != size:
                raise DamageError(f"{self._name} ends early")
            hasher.update(part)
        if hasher.hexdigest() != self._digest:
            raise DamageError(f"{self._name} does not match its checksum")


def _pieces(name: str, member: Member, destination: Bytes | None) -> list[_Piece]:
    whole = range(member.size)
    if not member.piece_sha256:
        return [_Piece(name, whole, member.sha256, destination)]
    starts = whole[::PIECE_BYTES]
    if len(starts) != len(member.piece_sha256):
        raise DamageError(f"{name} has the wrong number of checksums")
    return [
        _Piece(name, whole[start : start + PIECE_BYTES], digest, destination)
        for start, digest in zip(starts, member.piece_sha256)
    ]


def _run_each(tasks: list[Callable[[], None]]) -> None:
    for task in tasks:
        task()


def _run_shared(
    tasks: list[Callable[[], None]], cores: int, meanwhile: Callable[[], object] | None
) -> None:
    """Run tasks on ``cores`` threads, of which this one joins in after ``meanwhile``."""
    waiting = deque(tasks)
    failures: list[Exception] = []

    def work() -> None:
        while not failures:
            try:
                task = waiting.popleft()
            except IndexError:
                return
            try:
                task()
            except Exception as error:
                failures.append(error)

    readers = [threading.Thread(target=work, name="sightpack-reader") for _ in range(cores - 1)]
    try:
        for reader in readers:
            reader.start()
        if meanwhile:
            meanwhile()
        work()
    finally:
        waiting.clear()
        for reader in readers:
            if reader.is_alive():
                reader.join()
    if failures:
        raise failures[0]
