"""A model on a server, which is called as a local one is."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import closing, contextmanager
from typing import Any, NamedTuple, overload

import grpc

from sdk.errors import InputError, SightpackError
from sdk.images import ImageSource, snapshot
from sdk.model import Option, Pictures, is_several
from sdk.originals import Original
from sdk.results import Result
from sdk.streaming.frames import Frame, SourceError, is_live
from sdk.streaming.pipeline import Outcome, delivered
from sdk.streaming.sources import StreamSource, frames_of
from sdk.text import printable
from serving.channels import Pem, error_from, open_channel
from serving.credentials import checked_token
from serving.known_labels import KnownLabels
from serving.requests import Requests, naming_file
from serving.vision_messages import SERVICE, read_result
from serving.wire import vision_pb2 as wire

# How many pictures of a list or a stream are on their way at once.
_WINDOW = 8
_OVERLOAD = grpc.StatusCode.RESOURCE_EXHAUSTED


def connect(
    address: str,
    model: str = "",
    version: str | int = "",
    *,
    token: str | None = None,
    tls: bool = False,
    ca: Pem = None,
    cert: Pem = None,
    key: Pem = None,
    timeout: float | None = 60.0,
) -> RemoteModel:
    """Return a model of a running ``sightpack serve``, after checking that it is there.

    Args:
        address: "host:port".
        model: Its name; not needed if the server has only one.
        version: By default the highest that is ready, at the time of each call.
        token: The server's bearer token.
        tls: Whether to use TLS with the system's authorities. ``ca`` and ``cert`` imply TLS.
        ca: The authority that signed the server's certificate.
        cert: With ``key``, this client's certificate, for mutual TLS.
        timeout: Seconds for each picture; None for no limit.
    """
    metadata = (
        [] if token is None else [("authorization", f"Bearer {checked_token(token, 'token')}")]
    )
    channel = open_channel(address, tls, ca, cert, key)
    try:
        return RemoteModel(channel, address, model, str(version or ""), metadata, timeout)
    except BaseException:
        channel.close()
        raise


class RemoteModel:
    """Made by ``connect``. Any thread may call it; a child process needs its own."""

    def __init__(
        self,
        channel: Any,
        address: str,
        name: str,
        version: str,
        metadata: list[tuple[str, str]],
        timeout: float | None,
    ) -> None:
        self._channel, self._address, self._closed = channel, address, False
        self._call_options = {"metadata": metadata, "timeout": timeout}
        self.name, self.version = name, version
        described = self._describe()
        self.name, self._known = described.model, KnownLabels()
        self._known.add(described.labels)

    @property
    def labels(self) -> list[str] | None:
        """The names of the classes, as the server has them now."""
        return list(self._describe().labels) or None

    @overload
    def predict(self, image: ImageSource, **options: Option) -> Result: ...

    @overload
    def predict(self, image: Pictures, **options: Option) -> list[Result]: ...

    def predict(self, image: Any, **options: Option) -> Result | list[Result]:
        """As ``sdk.Model.predict``. Files travel as they are, and pixels without loss."""
        requests = Requests(self.name, self.version, options)
        if is_several(image):
            return self._predict_several(requests, image)
        call = self._method("Predict", wire.PredictResponse)
        request, original = requests.make(image)
        with self._translating(image):
            reply = call(request, **self._call_options)
        original.hand_over()
        return self._result(reply, original, requests)

    __call__ = predict

    @overload
    async def predict_async(self, image: ImageSource, **options: Option) -> Result: ...

    @overload
    async def predict_async(self, image: Pictures, **options: Option) -> list[Result]: ...

    async def predict_async(self, image: Any, **options: Option) -> Any:
        """``predict`` for asyncio. The event loop goes on meanwhile."""
        return await asyncio.to_thread(self.predict, image, **options)

    def stream(
        self,
        source: StreamSource,
        *,
        every: int = 1,
        on_error: Callable[[SourceError], object] | None = None,
        **options: Option,
    ) -> Generator[Result, None, None]:
        """As ``sdk.Model.stream``. The sources are read on this machine."""
        requests = Requests(self.name, self.version, options)
        frames = frames_of(source, every, requests.bgr)
        # A wrong option is reported here, and not as the fault of every picture.
        self._describe(requests.options)
        return delivered(frames, self._outcomes(frames, requests), on_error)

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def __enter__(self) -> RemoteModel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return printable(f"<RemoteModel {self.name} at {self._address}>")

    def _describe(
        self, options: wire.Options | None = None, version: str = ""
    ) -> wire.DescribeResponse:
        call = self._method("Describe", wire.DescribeResponse)
        request = wire.DescribeRequest(
            model=self.name, version=version or self.version, options=options
        )
        with self._translating():
            reply: wire.DescribeResponse = call(request.SerializeToString(), **self._call_options)
        return reply

    def _result(self, reply: wire.PredictResponse, original: Original, made: Requests) -> Result:
        classes = self._known.classes_of(
            reply, lambda: self._describe(version=reply.version).labels
        )
        return read_result(reply, original, made.bits, classes)

    def _predict_several(self, requests: Requests, images: Iterable[Any]) -> list[Result]:
        is_lazy = isinstance(images, Iterator)
        frames = (Frame(snapshot(image) if is_lazy else image, None) for image in images)
        results = []
        with closing(self._outcomes(frames, requests)) as outcomes:
            for index, outcome in enumerate(outcomes):
                if isinstance(outcome, SourceError):
                    is_only = isinstance(images, Sized) and len(images) == 1
                    raise InputError(f"Item {index} of the list: " * (not is_only) + str(outcome))
                outcome[1].hand_over()
                results.append(outcome[0])
        return results

    def _outcomes(
        self, frames: Iterable[Frame | SourceError], requests: Requests
    ) -> Generator[Outcome, None, None]:
        """A call for each, not one stream: those are balanced and tried again one by one."""
        call = self._method("Predict", wire.PredictResponse)
        pending: deque[_Sent | SourceError] = deque()
        window = _WINDOW

        def collect(wait: bool) -> Iterator[Outcome]:
            nonlocal window
            while pending and (wait or len(pending) >= window or _is_answered(pending[0])):
                first = pending[0]
                if isinstance(first, _Sent) and first.reply.code() == _OVERLOAD:
                    window = max(window // 2, 1)
                    pending[0] = self._sent_again(call, first, pending)
                yield self._outcome(pending[0], requests)
                pending.popleft()

        try:
            for frame in frames:
                pending.append(
                    frame if isinstance(frame, SourceError) else self._send(call, requests, frame)
                )
                yield from collect(wait=is_live(frame))
            yield from collect(wait=True)
        finally:
            for sent in pending:
                if isinstance(sent, _Sent):
                    sent.reply.cancel()

    def _send(self, call: Any, requests: Requests, frame: Frame) -> _Sent | SourceError:
        try:
            request, original = requests.make(frame.image)
        except InputError as error:
            return SourceError(str(error), frame.source)
        return _Sent(frame, original, request, call.future(request, **self._call_options))

    def _sent_again(self, call: Any, sent: _Sent, others: Iterable[_Sent | SourceError]) -> _Sent:
        """Our own calls may be what fills the queue, so it gets one try without them."""
        for other in others:
            if isinstance(other, _Sent):
                other.reply.exception()
        return sent._replace(reply=call.future(sent.request, **self._call_options))

    def _outcome(self, sent: _Sent | SourceError, requests: Requests) -> Outcome:
        if isinstance(sent, SourceError):
            return sent
        frame = sent.frame
        try:
            with self._translating(frame.image):
                result = self._result(sent.reply.result(), sent.original, requests)
        except InputError as error:
            return SourceError(str(error), frame.source)
        result.source, result.frame, result.time = frame.source, frame.number, frame.time
        return result, sent.original

    def _method(self, name: str, reply: Any) -> Any:
        if self._closed:
            raise SightpackError("The connection is closed. Call connect() again.")
        path = f"/{SERVICE}/{name}"
        return self._channel.unary_unary(path, response_deserializer=reply.FromString)

    @contextmanager
    def _translating(self, image: object = None) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            failure = error_from(error.code(), error.details() or "", self._address)
            if isinstance(failure, InputError):
                failure = InputError(naming_file(failure, image))
            raise failure from None


class _Sent(NamedTuple):
    frame: Frame
    original: Original
    request: bytes
    reply: Any


def _is_answered(sent: _Sent | SourceError) -> bool:
    return isinstance(sent, SourceError) or sent.reply.done()
