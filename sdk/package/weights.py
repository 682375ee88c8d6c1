"""The member that holds the weights of all variants, each tensor once.

It starts with the length of an index, and the index: JSON that gives each tensor's offset and
length. Offsets count from the first aligned byte after the index. A tensor is named after its
checksum, so the variants that need the same numbers ask for the same name.
"""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Mapping

from sdk.base import memory
from sdk.base.errors import PackageError
from sdk.base.memory import ALIGNMENT, Bytes
from sdk.base.schema import integer, list_of, map_of
from sdk.package.archive import sha256

_INDEX_LENGTH = struct.Struct("<Q")
_INDEX = map_of(list_of(integer(), range(2, 3)))
_NAME_LENGTH = 20
_SMALL_BYTES = 64 << 10
# Trained weights hardly shrink, and inflating is slow. Masks and tables that constant folding has
# expanded shrink many times over.
_MIN_DEFLATED_BYTES, _MIN_RATIO = 1 << 10, 2
_SAMPLE_BYTES = 1 << 16


def tensor_name(data: Bytes) -> str:
    """Return the name under which a tensor is stored."""
    return sha256(data)[:_NAME_LENGTH]


def join_tensors(tensors: Mapping[str, Bytes]) -> Bytes:
    """Return the member that holds these tensors, in this order but with the small ones last.

    Loading frees the member page by page, and a small tensor that it needs late would keep a page.
    """
    names = sorted(tensors, key=lambda name: tensors[name].size < _SMALL_BYTES)
    parts = {name: _deflated(tensors[name]) for name in names}
    spans, size = {}, 0
    for name, part in parts.items():
        spans[name] = size, part.size
        size += _aligned(part.size)
    index = json.dumps(spans, separators=(",", ":")).encode()
    head = memory.as_bytes(_INDEX_LENGTH.pack(len(index)) + index)
    member = memory.allocate_pages(_aligned(head.size) + size)
    member[: head.size] = head
    for name, (offset, length) in spans.items():
        member[_aligned(head.size) + offset :][:length] = parts[name]
    return member


def split_tensors(member: Bytes) -> dict[str, Bytes]:
    """Return a view of each tensor as it is stored, which `inflated` completes."""
    try:
        (length,) = _INDEX_LENGTH.unpack_from(member.data)
        spans = _INDEX.parse(json.loads(member[_INDEX_LENGTH.size :][:length].tobytes()))
    except (RecursionError, TypeError, ValueError, struct.error):
        raise misfit("their index is malformed") from None
    data = member[_aligned(_INDEX_LENGTH.size + length) :]
    if any(offset % ALIGNMENT or offset + size > data.size for offset, size in spans.values()):
        raise misfit("their index places a tensor where none can be")
    return {name: data[offset : offset + size] for name, (offset, size) in spans.items()}


def inflated(stored: Bytes, size: int) -> Bytes:
    """Return a tensor's ``size`` bytes. One that is stored in fewer has been deflated."""
    if stored.size == size:
        return stored
    try:
        data = zlib.decompressobj().decompress(stored.data, size + 1)
    except zlib.error:
        data = None
    if data is None or len(data) != size:
        raise misfit("a tensor has another size")
    return memory.as_bytes(data)


def misfit(reason: str) -> PackageError:
    """Return the error for weights that pass their checksum, and yet are not the right ones."""
    return PackageError(
        f"The package's weights do not fit its code: {reason}. Compile the model again."
    )


def _deflated(data: Bytes) -> Bytes:
    if data.size < _MIN_DEFLATED_BYTES:
        return data
    sample = data[max(data.size - _SAMPLE_BYTES, 0) // 2 :][:_SAMPLE_BYTES]
    if len(zlib.compress(sample.data, 1)) * _MIN_RATIO > sample.size:
        return data
    packed = memory.as_bytes(zlib.compress(data.data))
    return packed if packed.size * _MIN_RATIO <= data.size else data


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
