"""What every call goes through: the token, the limits on calls and messages, and its status."""

from __future__ import annotations

import asyncio
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from google.protobuf.message import Message

from sdk.errors import InputError
from sdk.text import quoted
from serving.budget import Claim, Use
from serving.drain import Drain
from serving.errors import ServerError, for_caller, too_large
from serving.execution.dispatch import Arrival
from serving.protocols.parsing import Request, parsed
from serving.protocols.streams import Start, Take, answer_stream
from serving.security import Token
from serving.settings import Settings
from serving.transport.call import Call, Pieces, Reading
from serving.transport.listener import Handler

# By their paths, or within a service by their names.
Methods = dict[str, Handler]

_LAST_WORD_SECONDS = 0.1
_MOST_QUERY_BYTES = 1 << 20
# So that a probe is answered however full the budget is.
_FREE_QUERY_BYTES = 4 << 10


def service(name: str, handlers: Methods) -> Methods:
    return {f"/{name}/{method}": handler for method, handler in handlers.items()}


async def route(methods: Methods, call: Call) -> None:
    if not call.is_grpc or call.method not in methods:
        raise ServerError("UNIMPLEMENTED", f"There is no gRPC method {quoted([call.method])}.")
    await methods[call.method](call)


class Conversation:
    """A call about the server, whose messages are small."""

    def __init__(self, call: Call) -> None:
        self._call = call

    async def only_request(self, kind: type[Request]) -> Request:
        with self._call.claim(Use.REQUEST) as claim:
            return parsed(kind, await self._call.read(claim, _query(kind)), claim)

    async def answer_each(self, kind: type[Request], answer: Callable[[Request], Message]) -> None:
        while True:
            with self._call.claim(Use.REQUEST) as claim:
                data = await self._call.read(claim, _query(kind)._replace(in_stream=True))
                if data is None:
                    return
                await self.say(answer(parsed(kind, data, claim)))
                del data

    async def say(self, reply: Message, is_last: bool = False) -> None:
        with self._call.claim(Use.REPLY) as claim:
            data = reply.SerializeToString()
            claim.set(2 * len(data))
            await self._call.write([data], claim, is_last)


def _query(kind: type[Message]) -> Reading:
    def check_size(size: int) -> None:
        if size > _MOST_QUERY_BYTES:
            raise InputError(
                f"A {kind.__name__} may have at most {_MOST_QUERY_BYTES:,} bytes. "
                "Only inference calls carry data: packages are never uploaded."
            )

    return Reading(check_size, free_bytes=_FREE_QUERY_BYTES)


class Calls:
    """Makes handlers. Each reads its own request, so a call is refused before that is received."""

    def __init__(self, settings: Settings, token: Token | None, drain: Drain) -> None:
        self._settings, self._token, self._drain = settings, token, drain
        # Idle calls are open and not busy, so they never take another caller's place.
        self._busy = 0
        self.open: Counter[str] = Counter()
        self.ended: Counter[tuple[str, str]] = Counter()

    def query(
        self, kind: type[Request], answer: Callable[[Request], Any], is_probe: bool = False
    ) -> Handler:
        """A call about the server. Probes need no token, which orchestrators cannot send."""

        async def body(call: Call) -> None:
            talk = Conversation(call)
            reply = answer(await talk.only_request(kind))
            await talk.say(await reply if inspect.isawaitable(reply) else reply, is_last=True)

        return partial(self._guarded, answer.__name__, "queries", body, is_probe)

    def conversation(
        self, body: Callable[[Conversation], Awaitable[None]], is_probe: bool = False
    ) -> Handler:
        """A stream about the server, which ends with it."""

        async def until_drain(call: Call) -> None:
            if self.open["conversations"] > self._settings.max_calls:
                raise self._too_many("watches and reflection streams")
            talk = asyncio.ensure_future(body(Conversation(call)))
            drain = asyncio.ensure_future(self._drain.begun.wait())
            try:
                await asyncio.wait([talk, drain], return_when=asyncio.FIRST_COMPLETED)
                await asyncio.wait([talk], timeout=_LAST_WORD_SECONDS)
                if not talk.done():
                    raise ServerError("UNAVAILABLE", "The server is stopping.")
                talk.result()
            finally:
                talk.cancel()
                drain.cancel()

        return partial(self._guarded, body.__name__, "conversations", until_drain, is_probe)

    def inference(self, take: Callable[[bytes, Claim], Start]) -> Handler:
        async def send(call: Call, for_reply: Claim) -> asyncio.Future[Pieces]:
            self._require_place()
            with call.claim(Use.REQUEST) as claim:
                data = await call.read(claim, Reading(self._check_size))
                if data is None:
                    raise InputError("The call ended without a request.")
                self._require_place()
                start, size = take(data, claim), len(data)
                del data  # Starting copies from the request, and the claim covers two copies.
                return start(Arrival(size, call.seconds_left, claim, for_reply))

        async def body(call: Call) -> None:
            with call.claim(Use.REPLY) as for_reply:
                reply = await send(call, for_reply)
                with self._place():
                    pieces = await reply
                await call.write(pieces, for_reply, is_last=True)

        return partial(self._guarded, take.__name__, "calls", body, False)

    def inference_stream(self, take: Take) -> Handler:
        async def body(call: Call) -> None:
            self._require_place()
            rules = Reading(self._check_size, in_stream=True)
            await answer_stream(call, take, rules, self._settings, self._drain)

        return partial(self._guarded, take.__name__, "calls", body, False)

    async def _guarded(
        self, method: str, kind: str, body: Handler, is_probe: bool, call: Call
    ) -> None:
        failure = None
        self.open[kind] += 1
        try:
            if self._token is not None and not is_probe:
                self._token.require(call.metadata)
            await body(call)
        except Exception as error:
            # Once the caller has gone, a write may fail before the task is cancelled.
            failure = call.failure or for_caller(error)
        finally:
            self.open[kind] -= 1
            self.ended[method, getattr(failure or call.failure, "code", "OK")] += 1
        call.failure = failure

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.message_bytes):
            raise too_large("The request", size, limit, "Send less at once")

    def _require_place(self) -> None:
        if self._busy >= self._settings.max_calls:
            raise self._too_many("calls")

    @contextmanager
    def _place(self) -> Iterator[None]:
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1

    def _too_many(self, what: str) -> ServerError:
        return ServerError(
            "RESOURCE_EXHAUSTED",
            f"The server has {self._settings.max_calls} {what} open, its limit. Try again later.",
        )
