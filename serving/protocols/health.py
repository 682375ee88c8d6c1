"""gRPC's standard health service."""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from contextlib import suppress

from sdk.text import quoted
from serving.drain import Drain
from serving.errors import ServerError
from serving.models.repository import Repository
from serving.protocols.calls import Calls, Conversation, Methods, service
from serving.wire.health_pb2 import HealthCheckRequest, HealthCheckResponse

NAME = "grpc.health.v1.Health"
_WATCH_SECONDS = 0.25


class Health:
    def __init__(self, repository: Repository, drain: Drain, services: Collection[str]) -> None:
        self._repository, self._drain, self._services = repository, drain, services

    def handlers(self, calls: Calls) -> Methods:
        return service(
            NAME,
            {
                "Check": calls.query(HealthCheckRequest, self.Check, is_probe=True),
                "Watch": calls.conversation(self.Watch, is_probe=True),
            },
        )

    def Check(self, request: HealthCheckRequest) -> HealthCheckResponse:
        status = self._status(request.service)
        if status == HealthCheckResponse.SERVICE_UNKNOWN:
            raise ServerError("NOT_FOUND", f"No service or model is {quoted([request.service])}.")
        return HealthCheckResponse(status=status)

    async def Watch(self, talk: Conversation) -> None:
        name, told = (await talk.only_request(HealthCheckRequest)).service, None
        while True:
            if (status := self._status(name)) != told:
                await talk.say(HealthCheckResponse(status=status))
                told = status
            elif self._drain.begun.is_set():
                return
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._drain.begun.wait(), _WATCH_SECONDS)

    def _status(self, name: str) -> HealthCheckResponse.ServingStatus:
        if not name or name in self._services:
            is_ready = self._repository.is_ready
        elif self._repository.expects(name):
            is_ready = self._repository.get(name) is not None
        else:
            return HealthCheckResponse.SERVICE_UNKNOWN
        is_serving = is_ready and not self._drain.begun.is_set()
        return HealthCheckResponse.SERVING if is_serving else HealthCheckResponse.NOT_SERVING
