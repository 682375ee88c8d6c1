"""The ``.npy`` members of a package. One holds a tensor, or one record with its compact form."""

from __future__ import annotations

import io
import math
from collections.abc import Callable
from dataclasses import fields
from tokenize import TokenError
from typing import Any, Union

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from sdk.base.memory import Bytes, available_bytes
from sdk.package.archive import DamageError, LimitError
from sdk.package.compact.pattern import Pattern
from sdk.package.compact.residues import Residues
from sdk.package.compact.sketch import Sketch

Stored = Union[NDArray[Any], Pattern, Residues, Sketch]

# The fields that are Python numbers, by their annotations, and how each is read from its array.
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "int": lambda array: int(array.item()),
    "float": lambda array: float(array.item()),
    "tuple[int, ...]": lambda array: tuple(map(int, array)),
}
# For each element, while a pattern is generated.
_GENERATING_BYTES = 24


def encode(stored: Stored) -> bytes:
    """Return the content of the member for a tensor or its compact form."""
    if isinstance(stored, (Pattern, Residues, Sketch)):
        parts = {field.name: np.asarray(getattr(stored, field.name)) for field in fields(stored)}
        layout = [(name, part.dtype, part.shape) for name, part in parts.items()]
        stored = np.array(tuple(parts.values()), layout)
    file = io.BytesIO()
    np.save(file, stored, allow_pickle=False)
    return file.getvalue()


def decode(member: str, content: Bytes, form: type[Any] | None = None) -> Any:
    """Return a member's tensor, or the compact ``form`` that may stand for it there.

    A pattern is returned as the tensor that it generates.
    """
    array = _read_array(member, content)
    if array.dtype.names is None:
        return array
    if form is None or array.shape or array.dtype.names != tuple(f.name for f in fields(form)):
        raise DamageError(f"{member} holds a record of an unknown kind")
    try:
        parts = [_CONVERSIONS.get(str(f.type), np.array)(array[f.name]) for f in fields(form)]
        compact = form(*parts)
    except (OverflowError, TypeError, ValueError) as error:
        raise DamageError(f"{member} is malformed ({error})") from error
    if not isinstance(compact, Pattern):
        return compact
    if math.prod(compact.shape) * _GENERATING_BYTES > available_bytes():
        raise LimitError(f"{member} describes a tensor that does not fit in the free memory")
    return compact.tensor()


def _read_array(member: str, content: Bytes) -> NDArray[Any]:
    """Read a .npy file. Its header is checked first, as numpy allocates whatever that claims."""
    file = io.BytesIO(content.data)
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    try:
        shape, _, dtype = read_header(file)
        held = content.size - file.tell()
        kinds = {dtype[name].base.kind for name in dtype.names} if dtype.names else {dtype.kind}
        if not kinds <= set("biuf") or math.prod(shape) * dtype.itemsize != held:
            raise DamageError(f"{member} does not hold the numbers that its header describes")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
    except (IndexError, MemoryError, SyntaxError, TokenError, TypeError) as error:
        raise DamageError(f"{member} has a header that numpy cannot follow") from error
