"""One gRPC call: reading its messages within the budget, writing replies, and its status."""

from __future__ import annotations

import asyncio
import io
import math
import re
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol, Union
from urllib.parse import quote

import h2.connection
import h2.exceptions

from serving.budget import Budget, Claim, Use
from serving.errors import STATUS_NUMBERS, ServerError

# A reply is sent from the buffers that hold it, so that a large tensor is never copied.
Pieces = list[Union[bytes, memoryview]]

_PREFIX_BYTES = 5
_CHUNK_BYTES = 256 << 10
# What a call costs by itself, with its task and its headers.
_OWN_BYTES = 12 << 10
# A message has stalled once it has not advanced by this much for a while.
_PROGRESS_BYTES = 32 << 10
# After this long it gives way to anyone who needs its memory.
_GRACE_SECONDS = 1.0
_TIMEOUT = re.compile(r"([0-9]{1,8})([HMSmun])")
_TIMEOUT_UNITS = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_ENCODINGS = ("gzip", "deflate")
_HEADERS = [
    (b":status", b"200"),
    (b"content-type", b"application/grpc"),
    (b"grpc-accept-encoding", b"identity,deflate,gzip"),
]
_READ_HEADERS = ("authorization", "grpc-encoding", "triton_grpc_error")
_UNESCAPED = bytes(range(32, 127)).replace(b"%", b"")


@dataclass
class Limits:
    """What all calls of a server share."""

    budget: Budget
    stall_seconds: float
    # The messages that are on their way in or out.
    transfers: set[Transfer] = field(default_factory=set)
    # What has been received and not yet read.
    unread_bytes: int = 0

    @property
    def window(self) -> int:
        """What a stream may send before it is read. A photo that fits saves a round trip."""
        return min(max(self.budget.limit >> 12, 64 << 10), 1 << 20)

    @property
    def has_too_much_unread(self) -> bool:
        return self.unread_bytes > self.budget.limit // 8


class Reading(NamedTuple):
    """How a method's requests are read."""

    # Raises for a message that is too long, before that is received.
    check_size: Callable[[int], None]
    # A stream may be silent between messages, and waits for memory as long as it takes.
    in_stream: bool = False
    # A message of up to this size never waits.
    free_bytes: int = 0


class Link(Protocol):
    """What a call needs of its connection."""

    @property
    def http2(self) -> h2.connection.H2Connection: ...

    def flush(self) -> None: ...

    def room_for(self, call: Call) -> int: ...

    def forget(self, call: Call) -> None: ...


class Transfer:
    """The progress of one message, which its peer may hold up."""

    def __init__(self, call: Call, claim: Claim, failure: str) -> None:
        self._call, self._claim, self._failure = call, claim, failure
        self._moved, self.is_over = 0, False
        self.advance(_PROGRESS_BYTES)

    def advance(self, size: int) -> None:
        self._moved += size
        if self._moved >= _PROGRESS_BYTES:
            self._moved, self._moved_at = 0, time.monotonic()
            self._claim.evictable_at = self._moved_at + _GRACE_SECONDS

    def check_progress(self, now: float, seconds: float) -> None:
        if now - self._moved_at > seconds:
            message = f"{self._failure} for {seconds:g} s, the server's --stall-seconds."
            self._call.abort(ServerError("DEADLINE_EXCEEDED", message))

    def evict(self) -> None:
        if not self.is_over:
            message = f"{self._failure}, and others needed its memory. Try again."
            self._call.abort(ServerError("RESOURCE_EXHAUSTED", message))


class Call:
    """``read`` and ``write`` are for its task. Aborting cancels that, and sets ``failure``."""

    def __init__(self, link: Link, stream: int, headers: dict[str, str], limits: Limits) -> None:
        self.stream, self.method = stream, headers.get(":path", "")
        self.metadata = {name: headers[name] for name in _READ_HEADERS if name in headers}
        self.is_grpc = headers.get("content-type", "").startswith("application/grpc")
        self.task: asyncio.Task[Any] | None = None
        self.failure: ServerError | None = None
        # Since when it has waited for its caller to begin a message; None while it does not.
        self.silent_since: float | None = None
        self.is_writing = False
        self.budget = limits.budget
        self._link, self._limits, self._loop = link, limits, asyncio.get_running_loop()
        self._readable, self._writable = asyncio.Event(), asyncio.Event()
        self._unread: deque[memoryview] = deque()
        self._unread_bytes, self._window = 0, limits.window
        self._has_ended = self._is_reset = self._has_headers = False
        self._claim = limits.budget.claim(Use.KEPT)
        self._claim.add(_OWN_BYTES + sum(map(len, (self.method, *self.metadata.values()))))
        self._deadline: asyncio.TimerHandle | None = None
        if timeout := _TIMEOUT.fullmatch(headers.get("grpc-timeout", "")):
            seconds = int(timeout[1]) * _TIMEOUT_UNITS[timeout[2]]
            self._deadline = self._loop.call_later(seconds, self._expire)

    @property
    def seconds_left(self) -> float:
        return math.inf if self._deadline is None else self._deadline.when() - self._loop.time()

    @contextmanager
    def claim(self) -> Iterator[Claim]:
        """Lend a claim for a message."""
        claim = self.budget.claim(Use.MESSAGE)
        try:
            yield claim
        finally:
            claim.close()

    async def read(self, claim: Claim, rules: Reading) -> bytes | None:
        """Return the next message, or None at the end. ``claim`` then covers it and one copy."""
        if not await self._wait_for_message(claim, rules.in_stream):
            return None
        prefix = await self._receive(_PREFIX_BYTES, claim)
        size = int.from_bytes(prefix[1:], "big")
        rules.check_size(size)
        if size <= rules.free_bytes:
            claim.set(2 * size)
        elif not claim.try_resize(2 * size):
            await self._wait_for_memory(claim, 2 * size, rules.in_stream)
        data = await self._receive(size, claim)
        return await self._decompressed(data, claim, rules) if prefix[0] else data

    async def write(self, pieces: Pieces, claim: Claim, is_last: bool = False) -> None:
        """Send a message, which ``claim`` covers. The last leaves with the status.

        This empties ``pieces``, so that no future or traceback keeps them after their claim.
        """
        if not self._has_headers:
            self._link.http2.send_headers(self.stream, _HEADERS)
            self._has_headers = True
        size = sum(map(len, pieces))
        pieces.insert(0, b"\0" + size.to_bytes(4, "big"))
        if size < _CHUNK_BYTES:
            pieces[:] = [b"".join(pieces)]
        unsent = deque(memoryview(piece) for piece in pieces if len(piece))
        pieces.clear()
        self._send_some(unsent)
        if unsent:
            await self._send_rest(unsent, claim)
        if not is_last:
            self._link.flush()

    def finish(self, failure: ServerError | None) -> None:
        """Send the status, and free what the call holds."""
        if self._deadline is not None:
            self._deadline.cancel()
        self._count_unread(-self._unread_bytes)
        self._unread.clear()
        self._claim.close()
        self._link.forget(self)
        self.task = self.silent_since = None
        if self._is_reset:
            return
        trailers = [(b"grpc-status", b"%d" % STATUS_NUMBERS[failure.code if failure else "OK"])]
        if failure is not None:
            trailers.append((b"grpc-message", quote(str(failure), _UNESCAPED).encode()))
        if not self._has_headers:
            trailers = (_HEADERS if self.is_grpc else [(b":status", b"415")]) + trailers
        with suppress(h2.exceptions.ProtocolError):
            self._link.http2.send_headers(self.stream, trailers, end_stream=True)
            if not self._has_ended:
                self._link.http2.reset_stream(self.stream)
        self._link.flush()

    def abort(self, failure: ServerError) -> None:
        if self.task is not None and self.failure is None:
            self.failure, self.silent_since = failure, None
            self.task.cancel()

    def on_data(self, data: bytes, counted: int) -> None:
        self._window -= counted
        # Each buffer costs more than a few bytes of data, so those are joined.
        if self._unread and len(self._unread[-1]) < 1024:
            self._unread.append(memoryview(b"".join([self._unread.pop(), data])))
        else:
            self._unread.append(memoryview(data))
        self._count_unread(len(data))
        self._readable.set()
        if self._limits.has_too_much_unread:
            # By then its task has read this, if it was going to.
            self._loop.call_soon(self._refuse_if_unread)

    def on_end(self) -> None:
        self._has_ended = True
        self._readable.set()

    def on_reset(self) -> None:
        self._is_reset = True
        self.abort(ServerError("CANCELLED", "The caller has gone."))

    def wake_writer(self) -> None:
        self._writable.set()

    async def _wait_for_message(self, claim: Claim, in_stream: bool) -> bool:
        if not self._unread_bytes and not self._has_ended:
            self.silent_since = time.monotonic()
            with self._transfer(claim, "" if in_stream else "No request was sent"):
                while not self._unread_bytes and not self._has_ended:
                    await self._more_data(0)
            self.silent_since = None
        return bool(self._unread_bytes)

    async def _wait_for_memory(self, claim: Claim, size: int, in_stream: bool) -> None:
        answers: asyncio.Queue[ServerError | None] = asyncio.Queue()
        claim.ask(size, partial(self._from_any_thread, answers.put_nowait))
        seconds = self._limits.stall_seconds
        busy = ServerError(
            "RESOURCE_EXHAUSTED",
            f"The server had no memory for the request for {seconds:g} s. Try again later, or "
            "raise its --max-memory-mb.",
        )
        timer = self._loop.call_later(math.inf if in_stream else seconds, answers.put_nowait, busy)
        try:
            if refusal := await answers.get():
                raise refusal
        finally:
            timer.cancel()

    async def _receive(self, size: int, claim: Claim) -> bytes:
        if self._unread_bytes >= size:
            return b"".join(self._take(size))
        # It grows in place, its value is not a copy, and closing frees it whoever refers to it.
        with (
            io.BytesIO() as message,
            self._transfer(claim, "The request stopped arriving") as transfer,
        ):
            while True:
                for piece in self._take(size - message.tell()):
                    transfer.advance(message.write(piece))
                if message.tell() == size:
                    return message.getvalue()
                if self._has_ended:
                    raise ServerError("INVALID_ARGUMENT", "The call ended in mid-message.")
                await self._more_data(size - message.tell())

    def _take(self, size: int) -> list[memoryview]:
        pieces = _cut(self._unread, size)
        self._count_unread(-sum(map(len, pieces)))
        return pieces

    async def _more_data(self, claimed: int) -> None:
        """Let the peer send what memory is claimed for, and the start of the next message."""
        usual = self._limits.window
        wanted = min(claimed, 1 << 30) + usual
        if self._window < wanted - usual // 2:
            self._link.http2.increment_flow_control_window(wanted - self._window, self.stream)
            self._window = wanted
            self._link.flush()
        self._readable.clear()
        await self._readable.wait()

    async def _decompressed(self, data: bytes, claim: Claim, rules: Reading) -> bytes:
        if self.metadata.get("grpc-encoding") not in _ENCODINGS:
            raise ServerError("UNIMPLEMENTED", "Compress with gzip or deflate, or not at all.")
        # This setting takes both of their headers.
        inflater, message = zlib.decompressobj(32 + zlib.MAX_WBITS), io.BytesIO()
        compressed = io.BytesIO(data)
        with suppress(zlib.error):
            while not inflater.eof:
                if not claim.try_resize(len(data) + 2 * (message.tell() + _CHUNK_BYTES)):
                    raise ServerError(
                        "RESOURCE_EXHAUSTED",
                        "The server has no memory to decompress the request. Try again later, "
                        "or raise its --max-memory-mb.",
                    )
                part = inflater.unconsumed_tail or compressed.read(_CHUNK_BYTES)
                if not message.write(inflater.decompress(part, _CHUNK_BYTES)) and not part:
                    break
                rules.check_size(message.tell())
                await asyncio.sleep(0)
        if not inflater.eof:
            raise ServerError("INVALID_ARGUMENT", "The request cannot be decompressed.")
        return message.getvalue()

    def _send_some(self, unsent: deque[memoryview]) -> int:
        sent = 0
        while unsent and sent < _CHUNK_BYTES and (room := self._link.room_for(self)):
            for piece in _cut(unsent, min(room, _CHUNK_BYTES)):
                self._link.http2.send_data(self.stream, piece)
                sent += len(piece)
        return sent

    async def _send_rest(self, unsent: deque[memoryview], claim: Claim) -> None:
        self.is_writing = True
        try:
            with self._transfer(claim, "The reply was not read") as transfer:
                while unsent:
                    self._link.flush()
                    # Other calls get their turn between two chunks.
                    await asyncio.sleep(0)
                    self._writable.clear()
                    if sent := self._send_some(unsent):
                        transfer.advance(sent)
                    else:
                        await self._writable.wait()
        finally:
            self.is_writing = False
            unsent.clear()

    @contextmanager
    def _transfer(self, claim: Claim, failure: str) -> Iterator[Transfer]:
        """Watch the peer's progress, unless there is no ``failure`` to report."""
        transfer = Transfer(self, claim, failure)
        if failure:
            self._limits.transfers.add(transfer)
        if claim.size:
            claim.offer(partial(self._from_any_thread, transfer.evict))
        try:
            yield transfer
        finally:
            transfer.is_over = True
            self._limits.transfers.discard(transfer)
            claim.offer(None)

    def _from_any_thread(self, function: Any, *arguments: object) -> None:
        with suppress(RuntimeError):  # The server has stopped.
            self._loop.call_soon_threadsafe(function, *arguments)

    def _count_unread(self, size: int) -> None:
        self._unread_bytes += size
        self._limits.unread_bytes += size
        self._claim.add(size)

    def _expire(self) -> None:
        self.abort(ServerError("DEADLINE_EXCEEDED", "The call's deadline has passed."))

    def _refuse_if_unread(self) -> None:
        if self._unread_bytes and self._limits.has_too_much_unread:
            message = "Too many requests wait for memory. Try again later."
            self.abort(ServerError("RESOURCE_EXHAUSTED", message))


def _cut(buffers: deque[memoryview], size: int) -> list[memoryview]:
    """Remove and return up to ``size`` bytes from the front."""
    pieces = []
    while buffers and size:
        pieces.append(buffers.popleft())
        if len(pieces[-1]) > size:
            buffers.appendleft(pieces[-1][size:])
            pieces[-1] = pieces[-1][:size]
        size -= len(pieces[-1])
    return pieces
