"""The zip container of a package.

Writing is atomic, and aligns the members. Reading first checks the headers against limits, so that
a hostile zip can do no harm, and then checks every member against its SHA-256 on several threads.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
import struct
import threading
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import numpy as np

from sdk.base import memory
from sdk.base.cpu import usable_cores
from sdk.base.errors import DeviceError
from sdk.base.files import replacing
from sdk.base.memory import ALIGNMENT, Bytes, allocate_pages
from sdk.package.manifest import MAX_PACKAGE_BYTES, Member

MAX_MEMBERS = 10_000
MAX_NAME_LENGTH = 1024
MAX_DIRECTORY_BYTES = 4 << 20
# These two stop zip bombs. Trained weights deflate by only a few percent, but a small member of
# zeros shrinks a thousandfold, so the ratio applies only to large packages.
MAX_COMPRESSION_RATIO = 100
ALWAYS_ALLOWED_BYTES = 256 << 20
# A member's own header: its magic number, and the lengths of the name and extra field after it.
LOCAL_HEADER = struct.Struct("<4s22xHH")
_PATH_TRAVERSAL = re.compile(r"^[/\\]|^[A-Za-z]:|(^|[/\\])\.\.([/\\]|$)|\0")
_ENCRYPTED_FLAG, _UTF8_FLAG = 0x1, 0x800


# A large member has a checksum for each piece of this size, so that threads can share the hashing.
PIECE_BYTES = 4 << 20
_MAX_READERS = 8
# Small enough that what was just read is still in the cache when it is hashed.
_READ_BYTES = 512 << 10
# An extra field in the header pads each member to an aligned offset.
_PADDING_FIELD = struct.Struct("<HH")
_PADDING_ID = 0xD935
_ZIP64_FIELD_BYTES = 20
# Code deflates to about a quarter, but inflating it slows loading, so small code stays as it is.
_CODE_SUFFIXES, _MAX_STORED_CODE_BYTES = (".so", ".cl", ".ptx", ".cubin"), 768 << 10


class DamageError(Exception):
    """The archive does not hold what its manifest says."""


class LimitError(Exception):
    """The archive exceeds a limit, or has unsafe, ambiguous or unsupported members."""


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
    """Return the SHA-256 in hexadecimal."""
    return hashlib.sha256(data if isinstance(data, bytes) else data.data).hexdigest()


def write_archive(path: Path, members: Mapping[str, Bytes], mode: int | None = None) -> None:
    """Write members aligned, and uncompressed except for large code.

    Equal members give an equal file.
    """
    with replacing(path, mode) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            info = zipfile.ZipInfo(name)
            info.external_attr = 0o100644 << 16
            if name.endswith(_CODE_SUFFIXES) and data.size > _MAX_STORED_CODE_BYTES:
                info.compress_type = zipfile.ZIP_DEFLATED
            large = data.size >= 1 << 30
            header = LOCAL_HEADER.size + len(name.encode()) + _PADDING_FIELD.size
            zip64 = _ZIP64_FIELD_BYTES if large else 0
            padding = -(file.tell() + header + zip64) % ALIGNMENT
            info.extra = _PADDING_FIELD.pack(_PADDING_ID, padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=large) as member:
                member.write(data.data)


class Archive:
    """Reads members from an open file, however a zip tool has stored them."""

    def __init__(self, file: BinaryIO) -> None:
        self._descriptor = file.fileno()
        self._zip = _open_zip(file)
        self._folder = ""
        self._data_offsets: dict[str, int] = {}

    def check_limits(self) -> None:
        """Refuse members that escape or inflate without bound. Call this before reading any."""
        self._data_offsets = _check_directory(self._zip.infolist(), self._descriptor)

    def enter_folder_of(self, name: str) -> bool:
        """Make names relative to the folder that holds this member, and return whether it exists.

        A package that was unpacked and zipped again often has a folder around its members.
        """
        found = [entry for entry in self._zip.namelist() if entry.rpartition("/")[2] == name]
        if found:
            self._folder = min(found, key=len)[: -len(name)]
        return bool(found)

    def has(self, name: str) -> bool:
        """Return whether the member exists."""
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
        """Return a member that has no checksum, unless it is larger than ``limit`` bytes."""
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
        """Check the SHA-256 of each member or of its pieces, and return those in ``keep``.

        What is returned is the very memory that was hashed, so a later change to the file cannot
        reach it. ``meanwhile`` runs on this thread while others read.
        """
        _check_free_memory([self._info(name) for name in keep])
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
        # zipfile's readers share one position in the file, so they must run one at a time.
        tasks.insert(0, lambda: _run_each(compressed))
        total = sum(member.size for member in members.values())
        _run_on_threads(tasks, min(usable_cores(), _MAX_READERS, total // PIECE_BYTES), meanwhile)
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
    """A part of a member that has its own SHA-256."""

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


def _run_on_threads(
    tasks: list[Callable[[], None]], cores: int, meanwhile: Callable[[], object] | None
) -> None:
    """Run tasks on ``cores`` threads, of which this one joins in after ``meanwhile``.

    ThreadPoolExecutor cannot do this job. It refuses work once the main thread has ended, when
    other threads and exit handlers may still load a model. It also takes a lock that fork() takes,
    which can deadlock with a caller that holds ``no_fork``.
    """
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


def _open_zip(file: BinaryIO) -> zipfile.ZipFile:
    """Open a zip, unless parsing its directory would itself be too much work."""
    guarded: Any = _GuardedFile(file)
    archive = zipfile.ZipFile(guarded)
    guarded.read = file.read
    return archive


class _GuardedFile:
    """Limits the size of a read. zipfile asks for its whole directory at once, without a limit."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def read(self, size: int = -1) -> bytes:
        if size > MAX_DIRECTORY_BYTES:
            raise LimitError(f"its zip directory is larger than {MAX_DIRECTORY_BYTES >> 20} MiB")
        return self._file.read(size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def check_totals(sizes: Sequence[int]) -> None:
    """Raise ``LimitError`` if members of these sizes are too many or too large."""
    if len(sizes) > MAX_MEMBERS:
        raise LimitError(f"it has {len(sizes):,} members, and the limit is {MAX_MEMBERS:,}")
    if sum(sizes) > MAX_PACKAGE_BYTES:
        raise LimitError(f"its members take more than {MAX_PACKAGE_BYTES >> 30} GiB")


def _check_directory(entries: Sequence[zipfile.ZipInfo], descriptor: int) -> dict[str, int]:
    """Check every entry, and return where in the file the data of each starts."""
    check_totals([info.file_size for info in entries])
    file_bytes = os.fstat(descriptor).st_size
    offsets: dict[str, int] = {}
    end = 0
    for info in sorted(entries, key=lambda info: info.header_offset):
        _check_entry(info)
        if info.filename in offsets:
            raise LimitError(f"it has two members named {_shown(info)}")
        if info.header_offset < end:
            raise LimitError(f"{_shown(info)} overlaps another member")
        offsets[info.filename] = _data_offset(info, descriptor)
        end = offsets[info.filename] + info.compress_size
        if end > file_bytes:
            raise LimitError(f"{_shown(info)} reaches past the end of the file")
    # The file's own size would not do here, because padding could raise it at no cost.
    packed = sum(info.compress_size for info in entries)
    inflated = sum(info.file_size for info in entries)
    if inflated > max(ALWAYS_ALLOWED_BYTES, MAX_COMPRESSION_RATIO * packed):
        raise LimitError(
            f"it would inflate to {inflated / 1e6:,.0f} MB, more than "
            f"{MAX_COMPRESSION_RATIO} times its size"
        )
    return offsets


def _check_free_memory(kept: Sequence[zipfile.ZipInfo]) -> None:
    """Refuse to inflate more than fits in memory, which would have the system end the process."""
    needed = sum(info.file_size for info in kept if info.compress_type != zipfile.ZIP_STORED)
    if needed and needed > (free := memory.available_bytes()):
        raise DeviceError(
            f"Not enough memory: the package inflates to {needed / 1e6:,.0f} MB, and "
            f"{free / 1e6:,.0f} MB are free. Free some memory, or use a smaller model."
        )


def _check_entry(info: zipfile.ZipInfo) -> None:
    if max(len(info.orig_filename), len(info.filename)) > MAX_NAME_LENGTH:
        raise LimitError(f"a member's name is longer than {MAX_NAME_LENGTH:,} characters")
    # The two differ after a NUL, and where an extra field gives the member a second name.
    if _PATH_TRAVERSAL.search(info.orig_filename) or _PATH_TRAVERSAL.search(info.filename):
        raise LimitError(f"the name {_shown(info)} leads out of the package")
    if stat.S_ISLNK(info.external_attr >> 16):
        raise LimitError(f"{_shown(info)} is a link, which could lead out of the package")
    if info.flag_bits & _ENCRYPTED_FLAG:
        raise LimitError(f"{_shown(info)} is encrypted")
    # zipfile decompresses other methods without a bound on the output.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise LimitError(f"{_shown(info)} is compressed with a method other than deflate")
    if info.compress_type == zipfile.ZIP_STORED and info.file_size != info.compress_size:
        raise LimitError(f"{_shown(info)} has two different sizes")


def _data_offset(info: zipfile.ZipInfo, descriptor: int) -> int:
    """Return where a member's data starts, after checking its own header against the directory.

    Tools that unzip a stream take the name from that header.
    """
    name = info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_FLAG else "cp437")
    header = os.pread(descriptor, LOCAL_HEADER.size + len(name), info.header_offset)
    magic, name_bytes, extra_bytes = LOCAL_HEADER.unpack_from(header)
    if (magic, name_bytes, header[LOCAL_HEADER.size :]) != (b"PK\3\4", len(name), name):
        raise LimitError(f"the header of {_shown(info)} disagrees with the zip directory")
    return info.header_offset + len(header) + int(extra_bytes)


def _shown(info: zipfile.ZipInfo) -> str:
    return f"'{info.orig_filename[:200]}'"
