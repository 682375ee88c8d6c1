"""The typed service for those who just want to send a picture."""

from __future__ import annotations

import asyncio
from functools import partial

from sdk.errors import InputError
from sdk.results import Result
from sdk.text import quoted
from serving import vision_messages
from serving.budget import Claim
from serving.errors import STATUS_NUMBERS, ServerError
from serving.execution.dispatch import Address, Arrival, Dispatcher, Plan
from serving.models.repository import Repository
from serving.models.served import ServedModel
from serving.protocols.calls import Calls, Methods, service
from serving.protocols.parsing import parsed
from serving.protocols.streams import Start, Taken, refusing
from serving.transport.call import Call, Pieces
from serving.wire import vision_pb2 as wire

NAME = vision_messages.SERVICE


class Vision:
    """Methods have the names of their calls."""

    def __init__(self, repository: Repository, dispatcher: Dispatcher) -> None:
        self._repository, self._dispatcher = repository, dispatcher

    def handlers(self, calls: Calls) -> Methods:
        return service(
            NAME,
            {
                "Predict": calls.inference(self.Predict),
                "PredictStream": calls.inference_stream(self.PredictStream),
                "Describe": calls.query(wire.DescribeRequest, self.Describe),
            },
        )

    def Predict(self, data: bytes, claim: Claim) -> Start:
        return partial(self._start, parsed(wire.PredictRequest, data, claim), in_stream=False)

    def PredictStream(self, data: bytes, claim: Claim, _: Call) -> Taken:
        try:
            request = parsed(wire.PredictRequest, data, claim)
        except (InputError, ServerError) as error:
            return Taken(refusing(error), partial(_stream_failure, ""))
        start = partial(self._start, request, in_stream=True)
        return Taken(start, partial(_stream_failure, request.id))

    def Describe(self, request: wire.DescribeRequest) -> wire.DescribeResponse:
        model = self._repository.find(self._name(request.model), request.version)
        if request.HasField("options"):
            model.predictor(vision_messages.read_options(request.options))
        recipe = model.manifest.recipe
        return wire.DescribeResponse(
            model=model.name,
            version=model.version,
            recipe=recipe.name if recipe else "",
            labels=model.manifest.labels,
        )

    def _start(
        self, request: wire.PredictRequest, arrival: Arrival, in_stream: bool
    ) -> asyncio.Future[Pieces]:
        address = Address(self._name(request.model), request.version, request.id)
        return self._dispatcher.start(address, arrival, partial(_plan, request, in_stream))

    def _name(self, given: str) -> str:
        if given:
            return given
        names = self._repository.names() or sorted({key.name for key in self._repository.slots})
        if len(names) != 1:
            raise InputError(f"Name the model. This server has {quoted(names) or 'none'}.")
        return names[0]


def _plan(request: wire.PredictRequest, in_stream: bool, model: ServedModel) -> Plan:
    predictor = model.predictor(vision_messages.read_options(request.options))
    heading = {"model": model.name, "version": model.version, "id": request.id}

    def encode(result: Result) -> bytes:
        wrapper = wire.PredictStreamResponse(prediction=heading)
        vision_messages.write_result(result, wrapper.prediction)
        return (wrapper if in_stream else wrapper.prediction).SerializeToString()

    work = model.picture_work(predictor, vision_messages.read_picture(request), encode)
    return Plan([work], lambda replies: replies)


def _stream_failure(id_: str, error: ServerError) -> bytes:
    failure = wire.Error(code=STATUS_NUMBERS[error.code], message=str(error), id=id_)
    return wire.PredictStreamResponse(error=failure).SerializeToString()
