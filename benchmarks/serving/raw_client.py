"""A gRPC caller that can stop in mid-message and leave replies unread, as no real client will."""

from __future__ import annotations

import select
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from urllib.parse import unquote

import h2.connection
import h2.events
import h2.exceptions

from serving.errors import STATUS_NUMBERS

INFER = "/inference.GRPCInferenceService/ModelInfer"
STREAM = "/inference.GRPCInferenceService/ModelStreamInfer"


def framed(message: bytes) -> bytes:
    return b"\0" + len(message).to_bytes(4, "big") + message


class RawClient:
    """One connection. It takes only the first 64 KiB of replies, unless ``reads`` is set."""

    def __init__(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        self.socket = socket.create_connection((host, int(port)))
        self.reads = False
        # By stream: the status and its message, once the call has ended, and the bytes received.
        self.outcomes: dict[int, tuple[str, str]] = {}
        self.received: dict[int, bytearray] = {}
        self._unsent: dict[int, deque[memoryview]] = {}
        self._unacknowledged: list[tuple[int, int]] = []
        self._http2 = h2.connection.H2Connection()
        self._http2.initiate_connection()

    def __enter__(self) -> RawClient:
        return self

    def __exit__(self, *exception: object) -> None:
        self.socket.close()

    @property
    def has_sent_all(self) -> bool:
        return not any(self._unsent.values())

    def call(self, method: str, *data: bytes | memoryview) -> int:
        """Start a call, and return its stream. The data leaves as ``step`` is called."""
        stream = self._http2.get_next_available_stream_id()
        target = {":method": "POST", ":scheme": "http", ":authority": "test", ":path": method}
        self._http2.send_headers(stream, {**target, "content-type": "application/grpc"}.items())
        self._unsent[stream], self.received[stream] = deque(), bytearray()
        self.send(stream, *data)
        return stream

    def send(self, stream: int, *data: bytes | memoryview) -> None:
        self._unsent[stream].extend(map(memoryview, data))

    def step(self) -> bool:
        """Send and receive what is possible now. Returns whether anything moved."""
        has_received = bool(select.select([self.socket], [], [], 0)[0])
        if has_received:
            for event in self._http2.receive_data(self.socket.recv(1 << 20)):
                self._handle(event)
        while self.reads and self._unacknowledged:
            self._http2.acknowledge_received_data(*self._unacknowledged.pop())
        for stream, unsent in self._unsent.items():
            with suppress(h2.exceptions.StreamClosedError):
                self._send_a_frame(stream, unsent)
        self.socket.sendall(data := self._http2.data_to_send())
        return has_received or bool(data)

    def _send_a_frame(self, stream: int, unsent: deque[memoryview]) -> None:
        if unsent and (window := self._http2.local_flow_control_window(stream)):
            size, first = min(window, self._http2.max_outbound_frame_size), unsent.popleft()
            self._http2.send_data(stream, first[:size])
            if len(first) > size:
                unsent.appendleft(first[size:])

    def _handle(self, event: h2.events.Event) -> None:
        if isinstance(event, h2.events.DataReceived):
            self.received[event.stream_id] += event.data
            self._unacknowledged.append((event.flow_controlled_length, event.stream_id))
        elif isinstance(event, (h2.events.ResponseReceived, h2.events.TrailersReceived)):
            headers = dict(event.headers)
            if b"grpc-status" in headers:
                code = list(STATUS_NUMBERS)[int(headers[b"grpc-status"])]
                self.outcomes[event.stream_id] = code, unquote(headers.get(b"grpc-message", b""))
                self._unsent[event.stream_id].clear()


def run_until(clients: Sequence[RawClient], is_done: Callable[[], object], seconds: float) -> bool:
    """Step the clients until the condition holds, or the time is over. Returns which it was."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if sum(client.step() for client in clients):
            continue
        if is_done():
            return True
        select.select([client.socket for client in clients], [], [], 0.02)
    return False
