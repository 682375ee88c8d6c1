"""Errors that carry a gRPC status."""

from __future__ import annotations

from typing import Any

from sdk.errors import InputError, SightpackError
from serving import logs

# A status travels in a header, escaped to three times its length, and clients allow 8 KB.
_LONGEST_MESSAGE_BYTES = 2000
_STATUSES = (
    "OK CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS "
    "PERMISSION_DENIED RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED "
    "INTERNAL UNAVAILABLE DATA_LOSS UNAUTHENTICATED"
)
STATUS_NUMBERS = {name: number for number, name in enumerate(_STATUSES.split())}


class ServerError(SightpackError):
    """A server refused a call or cannot be reached. ``code`` is the gRPC status, by its name."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, str(self))


def for_caller(error: BaseException) -> ServerError:
    """Return what a caller may be told. Any other error may hold paths, so it is only logged."""
    if isinstance(error, (ServerError, InputError)):
        code = error.code if isinstance(error, ServerError) else "INVALID_ARGUMENT"
        text = str(error).encode(errors="replace")
        more = "..." * (len(text) > _LONGEST_MESSAGE_BYTES)
        return ServerError(code, text[:_LONGEST_MESSAGE_BYTES].decode(errors="ignore") + more)
    logs.error("internal_error", error)
    if isinstance(error, MemoryError):
        return ServerError("RESOURCE_EXHAUSTED", "The server has too little memory for this.")
    return ServerError("INTERNAL", "The server failed on this request. Its log has the cause.")


def too_large(
    what: str, size: int, limit: float, way_out: str, flag: str = "--max-message-mb"
) -> ServerError:
    return ServerError(
        "RESOURCE_EXHAUSTED",
        f"{what} would take {size / 2**20:,.1f} MiB, over the limit of {limit / 2**20:,.4g} MiB. "
        f"{way_out}, or raise the server's {flag}.",
    )
