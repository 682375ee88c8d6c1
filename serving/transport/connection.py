"""One client's HTTP/2 connection: its frames, and the calls that they belong to."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from typing import Any, Protocol

import h2.config
import h2.connection
import h2.events
import h2.exceptions
from h2.errors import ErrorCodes
from h2.settings import SettingCodes, Settings
from hyperframe.frame import GoAwayFrame

from serving.budget import Use
from serving.transport.call import Call, Limits
from serving.transport.transfers import Flow

_HIGHEST_STREAM = (1 << 31) - 1
# Streams have windows of their own, so the connection's only has to stay out of the way.
_CONNECTION_WINDOW = 1 << 30
_FRAME_BYTES, _HEADER_BYTES = 64 << 10, 16 << 10
# Calls stop writing long before this. Only a peer that sends and never reads gets here.
_MOST_UNSENT_BYTES = 2 << 20
# What a connection costs by itself. Most of that with TLS is asyncio's buffer.
PLAIN_BYTES, TLS_BYTES = 16 << 10, 128 << 10
_GOODBYE = b"goodbye."
# For a peer to answer our goodbye, and then to hang up.
_GOODBYE_SECONDS = 1.0


class Host(Protocol):
    """What a connection needs of the server that accepted it."""

    limits: Limits

    def start(self, call: Call) -> None: ...

    def forget(self, connection: Connection) -> None: ...


class _Http2(h2.connection.H2Connection):
    # h2 would remember 65,536 of them, which is 8 MB for a busy connection.
    MAX_CLOSED_STREAMS = 1024
    _sweep_at = 0

    @property
    def open_inbound_streams(self) -> int:
        """h2 counts all streams at each new one, so idle streams would slow every call.

        The listener has the limit. Counting also drops closed streams, so it is done now and then.
        """
        if len(self.streams) >= self._sweep_at:
            self._sweep_at = 2 * super().open_inbound_streams + 16
        return 0

    def _receive_goaway_frame(self, frame: GoAwayFrame) -> Any:
        """A client that says goodbye still wants its replies, which h2 would no longer send."""
        return super()._receive_goaway_frame(frame) if frame.error_code else ([], [])


class Connection(asyncio.Protocol):
    def __init__(self, host: Host) -> None:
        self._host, self._limits = host, host.limits
        self.calls: dict[int, Call] = {}
        self.active_at = time.monotonic()
        self.inflow, self.outflow = Flow(), Flow()
        self._claim = self._limits.budget.claim(Use.KEPT)
        self._transport: Any = None
        # Those that wait for room, in order, so that they take turns.
        self._writers: dict[Call, None] = {}
        self._paused_at: float | None = None
        self._goodbye_at: float | None = None
        self._last_stream = _HIGHEST_STREAM
        self.http2 = _Http2(
            h2.config.H2Configuration(
                client_side=False,
                validate_outbound_headers=False,
                normalize_outbound_headers=False,
                validate_inbound_headers=False,
                normalize_inbound_headers=False,
            )
        )

    @property
    def is_busy(self) -> bool:
        return any(call.silent_since is None for call in self.calls.values())

    def connection_made(self, transport: Any) -> None:
        self._transport, http2 = transport, self.http2
        self._own_bytes = TLS_BYTES if transport.get_extra_info("sslcontext") else PLAIN_BYTES
        self._claim.set(self._own_bytes)
        ours = {
            SettingCodes.INITIAL_WINDOW_SIZE: self._limits.window,
            SettingCodes.MAX_FRAME_SIZE: _FRAME_BYTES,
            SettingCodes.MAX_HEADER_LIST_SIZE: _HEADER_BYTES,
        }
        http2.local_settings = Settings(client=False, initial_values=ours)
        http2.max_inbound_frame_size = _FRAME_BYTES
        http2.decoder.max_header_list_size = _HEADER_BYTES
        http2.initiate_connection()
        http2.increment_flow_control_window(_CONNECTION_WINDOW)
        self.flush()

    def connection_lost(self, error: Exception | None) -> None:
        self._end_calls()
        self._claim.close()
        self._host.forget(self)

    def data_received(self, data: bytes) -> None:
        self.active_at = time.monotonic()
        try:
            for event in self.http2.receive_data(data):
                self._handle(event)
            if self.http2.inbound_flow_control_window < _CONNECTION_WINDOW // 2:
                self.http2.increment_flow_control_window(_CONNECTION_WINDOW // 2)
        except h2.exceptions.ProtocolError:
            self.close()
            return
        self.flush()
        partial = self._partial_frame_bytes()
        if self._claim.size != self._own_bytes + partial:
            self._claim.set(self._own_bytes + partial)
        # h2 judges a frame's length only once it has all of it.
        is_overlong = partial > 2 * _FRAME_BYTES
        if is_overlong or self._transport.get_write_buffer_size() > _MOST_UNSENT_BYTES:
            self.abort()

    def pause_writing(self) -> None:
        self._paused_at = time.monotonic()

    def resume_writing(self) -> None:
        self._paused_at = None
        self._wake_writers()

    def flush(self) -> None:
        if (data := self.http2.data_to_send()) and not self._transport.is_closing():
            self._transport.write(data)

    def room_for(self, call: Call) -> int:
        """Return how many bytes the call may send in a frame. At 0, it is woken for more."""
        window = self.http2.local_flow_control_window(call.stream)
        if window > 0 and self._paused_at is None:
            return min(window, self.http2.max_outbound_frame_size)
        self._writers[call] = None
        return 0

    def forget(self, call: Call) -> None:
        self.calls.pop(call.stream, None)
        self._writers.pop(call, None)
        self.active_at = time.monotonic()

    def say_goodbye(self) -> None:
        """Tell the peer to go elsewhere. Calls that are on their way are still taken."""
        self._goodbye_at = time.monotonic()
        self._send_goaway()
        with suppress(h2.exceptions.ProtocolError):
            # Whatever was sent before the peer heard us arrives before its answer to this.
            self.http2.ping(_GOODBYE)
        self.flush()

    def check_progress(self, now: float) -> None:
        """Hang up on a peer that has stalled, or that has no more to do on a stopping server."""
        stalled_since = self._paused_at or (self.active_at if self._partial_frame_bytes() else now)
        if now - stalled_since > self._limits.stall_seconds:
            self.abort()
        elif self._goodbye_at is not None and not self.calls:
            has_lingered = now - max(self._goodbye_at, self.active_at) > _GOODBYE_SECONDS
            if has_lingered or now - self._goodbye_at > self._limits.stall_seconds:
                self.close()

    def close(self) -> None:
        """Hang up after what is written has been sent."""
        self.flush()
        self._end_calls()
        if self._transport.get_write_buffer_size():
            self._paused_at = self._paused_at or time.monotonic()
            self._transport.close()
        else:
            # With TLS, close() would wait for the peer.
            self._transport.abort()

    def abort(self) -> None:
        self._end_calls()
        self._transport.abort()

    def _handle(self, event: h2.events.Event) -> None:
        if isinstance(event, h2.events.RequestReceived):
            self._begin(event)
        elif isinstance(event, (h2.events.WindowUpdated, h2.events.RemoteSettingsChanged)):
            self._wake_writers()
        elif isinstance(event, h2.events.ConnectionTerminated):
            self.close()
        elif isinstance(event, h2.events.PingAckReceived):
            if self._goodbye_at is not None and self._last_stream == _HIGHEST_STREAM:
                self._last_stream = self.http2.highest_inbound_stream_id
                self._send_goaway()
        elif call := self.calls.get(getattr(event, "stream_id", 0)):
            if isinstance(event, h2.events.DataReceived):
                call.on_data(event.data, event.flow_controlled_length)
            elif isinstance(event, h2.events.StreamEnded):
                call.on_end()
            elif isinstance(event, h2.events.StreamReset):
                call.on_reset()

    def _begin(self, event: h2.events.RequestReceived) -> None:
        if event.stream_id > self._last_stream:
            self.http2.reset_stream(event.stream_id, ErrorCodes.REFUSED_STREAM)
            return
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in event.headers}
        call = self.calls[event.stream_id] = Call(self, event.stream_id, headers, self._limits)
        self._host.start(call)

    def _send_goaway(self) -> None:
        """Past h2, which would take the connection for closed and send no more replies."""
        self.flush()
        if not self._transport.is_closing():
            self._transport.write(GoAwayFrame(last_stream_id=self._last_stream).serialize())

    def _partial_frame_bytes(self) -> int:
        return len(self.http2.incoming_buffer._data)

    def _wake_writers(self) -> None:
        for call in self._writers:
            call.wake_writer()
        self._writers.clear()

    def _end_calls(self) -> None:
        for call in list(self.calls.values()):
            call.on_reset()
