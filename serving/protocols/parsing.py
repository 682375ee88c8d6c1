"""Protobuf's wire format, where the library would allocate more than the budget knows of."""

from __future__ import annotations

from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from sdk.errors import InputError
from serving.budget import Claim
from serving.errors import ServerError
from serving.transport.call import Pieces

Request = TypeVar("Request", bound=Message)

_VARINT, _WITH_LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
# Whatever these hold, they are cheap to parse.
_SMALL_BYTES = 4 << 10
# Real requests have a few dozen fields. Past this many, the worst is assumed of the rest.
_MOST_FIELDS = 2000
# An empty message takes two bytes on the wire.
_WORST_GROWTH, _FIELD_BYTES = 64, 128
# A byte of packed integers may be a number, in an array that doubles as it grows.
_NARROW = FieldDescriptor.TYPE_INT32, FieldDescriptor.TYPE_UINT32, FieldDescriptor.TYPE_BOOL
_WIDE = FieldDescriptor.TYPE_INT64, FieldDescriptor.TYPE_UINT64
_GROWTH = {**dict.fromkeys(_NARROW, 3 * 4), **dict.fromkeys(_WIDE, 3 * 8)}


def parsed(kind: type[Request], data: bytes | None, claim: Claim) -> Request:
    """Return the message, with ``claim`` covering it and ``data``."""
    if data is None:
        raise InputError("The call ended without a request.")
    if len(data) > _SMALL_BYTES:
        # What was claimed for the upload is enough, unless numbers or small fields make it up.
        needed = len(data) + _Survey(data).parsed_bytes(kind.DESCRIPTOR, len(data))
        if needed > claim.size + (1 << 20) and not claim.try_resize(needed):
            raise ServerError(
                "RESOURCE_EXHAUSTED",
                f"Parsing the request may take {needed / 2**20:,.0f} MiB, which the server cannot "
                "spare. Send tensors in raw_input_contents, or raise its --max-memory-mb.",
            )
        claim.set(max(needed, claim.size))
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise InputError(f"The message is not a valid {kind.__name__}.") from None


def as_field(number: int, pieces: Pieces) -> list[bytes | memoryview]:
    """Return bytes, or a message, as a field of another message."""
    return [_varint(number << 3 | _WITH_LENGTH) + _varint(sum(map(len, pieces))), *pieces]


def _varint(value: int) -> bytes:
    *leading, last = (value >> shift & 127 for shift in range(0, value.bit_length() or 1, 7))
    return bytes([*(128 | digit for digit in leading), last])


class _Survey:
    """Walks over a message's fields without reading their contents."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at, self._fields = data, 0, 0

    def parsed_bytes(self, descriptor: Any, end: int) -> int:
        """Return the most that parsing up to ``end`` allocates."""
        total = 0
        while self._at < end and self._fields < _MOST_FIELDS:
            self._fields += 1
            total += _FIELD_BYTES
            number, form = divmod(self._number(), 8)
            if form == _VARINT:
                self._number()
            elif form in _FIXED_BYTES:
                self._at += _FIXED_BYTES[form]
            elif form != _WITH_LENGTH:
                break
            elif (size := self._number()) > end - self._at:
                return total  # Parsing fails here.
            elif (field := descriptor.fields_by_number.get(number % 2**29)) and field.message_type:
                total += self.parsed_bytes(field.message_type, self._at + size)
            else:
                total += size * (_GROWTH.get(field.type, 1) if field else 3)
                self._at += size
        rest, self._at = max(end - self._at, 0), end
        return total + _WORST_GROWTH * rest

    def _number(self) -> int:
        value = 0
        for place, byte in enumerate(self._data[self._at : self._at + 10]):
            value |= (byte & 127) << 7 * place
            self._at += 1
            if byte < 128:
                break
        return value
