"""The Open Inference Protocol's service, with Triton's extensions."""

from __future__ import annotations

import asyncio
from functools import partial

from sdk.errors import InputError
from sdk.text import quoted
from sdk.versions import SIGHTPACK_VERSION
from serving.budget import Claim
from serving.drain import Drain
from serving.errors import ServerError
from serving.execution.dispatch import Address, Arrival, Dispatcher
from serving.models.repository import Repository
from serving.protocols import descriptions
from serving.protocols.calls import Calls, Methods, service
from serving.protocols.infer import mark_final, places_needed, plan_inference
from serving.protocols.streams import Start, Taken, refusing
from serving.protocols.tensors import InferRequest, parsed_inference
from serving.settings import Settings
from serving.transport.call import Call, Pieces
from serving.wire import inference_pb2 as wire

NAME = "inference.GRPCInferenceService"
_EXTENSIONS = "classification model_configuration model_repository parameters statistics".split()
_PROBES = ("ServerLive", "ServerReady")


class Inference:
    """Methods have the names of their calls."""

    def __init__(
        self, repository: Repository, dispatcher: Dispatcher, settings: Settings, drain: Drain
    ) -> None:
        self._repository, self._dispatcher = repository, dispatcher
        self._settings, self._drain = settings, drain

    def handlers(self, calls: Calls) -> Methods:
        handlers = {
            "ModelInfer": calls.inference(self.ModelInfer),
            "ModelStreamInfer": calls.inference_stream(self.ModelStreamInfer),
        }
        for method in wire.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods:
            if method.name not in handlers:
                kind, answer = getattr(wire, method.input_type.name), getattr(self, method.name)
                handlers[method.name] = calls.query(kind, answer, method.name in _PROBES)
        return service(NAME, handlers)

    def ModelInfer(self, data: bytes, claim: Claim) -> Start:
        return partial(self._start, parsed_inference(data, claim), in_stream=False)

    def ModelStreamInfer(self, data: bytes, claim: Claim, call: Call) -> Taken:
        try:
            request = parsed_inference(data, claim)
        except (InputError, ServerError) as error:
            return Taken(refusing(error), partial(_stream_failure, call, ""))
        start = partial(self._start, request, in_stream=True)
        on_error = partial(_stream_failure, call, request.message.id)
        return Taken(start, on_error, places_needed(request.message))

    def ServerLive(self, _: object) -> wire.ServerLiveResponse:
        return wire.ServerLiveResponse(live=True)

    def ServerReady(self, _: object) -> wire.ServerReadyResponse:
        is_ready = self._repository.is_ready and not self._drain.begun.is_set()
        return wire.ServerReadyResponse(ready=is_ready)

    def ModelReady(self, request: wire.ModelReadyRequest) -> wire.ModelReadyResponse:
        model = self._repository.get(request.name, request.version)
        return wire.ModelReadyResponse(ready=model is not None)

    def ServerMetadata(self, _: object) -> wire.ServerMetadataResponse:
        return wire.ServerMetadataResponse(
            name=descriptions.PLATFORM, version=SIGHTPACK_VERSION, extensions=_EXTENSIONS
        )

    def ModelMetadata(self, request: wire.ModelMetadataRequest) -> wire.ModelMetadataResponse:
        model = self._repository.find(request.name, request.version)
        versions = [request.version] if request.version else self._repository.versions(model.name)
        return descriptions.metadata(model, versions)

    def ModelConfig(self, request: wire.ModelConfigRequest) -> wire.ModelConfigResponse:
        model = self._repository.find(request.name, request.version)
        return wire.ModelConfigResponse(config=descriptions.configuration(model, self._settings))

    def ModelStatistics(self, request: wire.ModelStatisticsRequest) -> wire.ModelStatisticsResponse:
        if request.name:
            self._repository.find(request.name, request.version)
        return wire.ModelStatisticsResponse(
            model_stats=[
                descriptions.statistics(self._repository.find(name, version))
                for name in ([request.name] if request.name else self._repository.names())
                for version in self._repository.versions(name)
                if request.version in ("", version)
            ]
        )

    def RepositoryIndex(self, request: wire.RepositoryIndexRequest) -> wire.RepositoryIndexResponse:
        _require_the_one_repository(request.repository_name)
        index, slots = wire.RepositoryIndexResponse(), self._repository.slots
        for key in self._repository.keys_in_order():
            if slots[key].model or not request.ready:
                index.models.add(**key._asdict(), state=slots[key].state, reason=slots[key].reason)
        return index

    async def RepositoryModelLoad(
        self, request: wire.RepositoryModelLoadRequest
    ) -> wire.RepositoryModelLoadResponse:
        name = self._name_to_change(request)
        if request.parameters:
            raise InputError(
                "Loading takes no parameters. A package holds native code, so it is never "
                "uploaded: copy it into the server's folder."
            )
        # A caller who gives up must not leave a change half made.
        await asyncio.shield(self._repository.load(name))
        return wire.RepositoryModelLoadResponse()

    async def RepositoryModelUnload(
        self, request: wire.RepositoryModelUnloadRequest
    ) -> wire.RepositoryModelUnloadResponse:
        await self._repository.unload(self._name_to_change(request))
        return wire.RepositoryModelUnloadResponse()

    def _start(
        self, request: InferRequest, arrival: Arrival, in_stream: bool
    ) -> asyncio.Future[Pieces]:
        message = request.message
        address = Address(message.model_name, message.model_version, message.id)
        plan = partial(plan_inference, request, in_stream, self._settings.message_bytes)
        return self._dispatcher.start(address, arrival, plan)

    def _name_to_change(
        self, request: wire.RepositoryModelLoadRequest | wire.RepositoryModelUnloadRequest
    ) -> str:
        if not self._settings.allow_load:
            raise ServerError(
                "PERMISSION_DENIED",
                "Loading and unloading are off. Start the server with --allow-load.",
            )
        _require_the_one_repository(request.repository_name)
        name = request.model_name
        if "/" in name or name in ("", ".", ".."):
            raise InputError(f"Give a model's name as the index has it, not {quoted([name])}.")
        return name


def _require_the_one_repository(name: str) -> None:
    if name:
        raise InputError("This server has one repository. Leave repository_name empty.")


def _stream_failure(call: Call, id_: str, error: ServerError) -> bytes:
    if call.metadata.get("triton_grpc_error", "").lower() == "true":
        raise error
    failure = wire.ModelStreamInferResponse(error_message=f"{error.code}: {error}")
    failure.infer_response.id = id_
    mark_final(failure.infer_response)
    return failure.SerializeToString()
