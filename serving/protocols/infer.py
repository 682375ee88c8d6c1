"""From a ModelInferRequest to what its model is to do, and from there to the reply."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from sdk.errors import InputError
from sdk.executor import Tensors
from sdk.tensors import selected_outputs
from serving.errors import too_large
from serving.execution.dispatch import Plan
from serving.execution.work import TensorWork, Work
from serving.models.served import ServedModel
from serving.protocols import parameters, picture_outputs, tensors
from serving.protocols.classification import best_classes
from serving.protocols.descriptions import has_batch_axis
from serving.protocols.parsing import as_field
from serving.protocols.tensors import PICTURE_INPUT, InferRequest, RawTensor, raw_bytes, raw_tensor
from serving.transport.call import Pieces
from serving.wire.inference_pb2 import (
    ModelInferRequest,
    ModelInferResponse,
    ModelStreamInferResponse,
)

MOST_PICTURES = 64


def plan_inference(
    inference: InferRequest, in_stream: bool, limit: int, model: ServedModel
) -> Plan:
    """``limit`` is that of a message, in bytes."""
    request = inference.message
    serialized = partial(_serialized, model.name, model.version, request.id, in_stream)
    timeout = parameters.timeout_seconds(request)
    if len(request.inputs) > len(model.manifest.inputs) + 1:
        raise InputError(
            f"The request has {len(request.inputs)} inputs, and the model "
            f"{len(model.manifest.inputs)}."
        )
    if any(map(_is_picture, request.inputs)):
        works = _picture_works(inference, model, limit)
    else:
        works = [_tensor_work(inference, model, limit)]
    return Plan(
        works, lambda parts: serialized(picture_outputs.concatenated(parts)), timeout, raw_bytes
    )


def places_needed(request: ModelInferRequest) -> int:
    """Return how many places in the queue the request takes, if it is valid."""
    if len(request.inputs) != 1 or not _is_picture(request.inputs[0]):
        return 1
    return min(max(math.prod(request.inputs[0].shape[:8]), 1), MOST_PICTURES)


def _is_picture(tensor: tensors.Input) -> bool:
    return tensor.name == PICTURE_INPUT and tensor.datatype == tensors.BYTES


def _picture_works(inference: InferRequest, model: ServedModel, limit: int) -> list[Work]:
    request = inference.message
    if len(request.inputs) > 1:
        raise InputError(f"Send the picture in '{PICTURE_INPUT}' alone, or else only tensors.")
    predictor = model.predictor(parameters.picture_options(request, model.manifest.recipe))
    requested = parameters.requested_outputs(request, len(picture_outputs.NAMES))
    picture_outputs.check_requested(requested)
    pictures = tensors.read_strings(inference, MOST_PICTURES)
    if not pictures:
        raise InputError(f"Input '{PICTURE_INPUT}' is empty. Give one picture the shape [1].")
    is_several = len(pictures) > 1
    room = picture_outputs.ReplyRoom(limit, model.budget.largest_reply if is_several else math.inf)
    encode = partial(picture_outputs.outputs_of, requested=requested, is_one_of_many=is_several)
    return [
        model.picture_work(predictor, picture, partial(encode, take_room=partial(room.take, place)))
        for place, picture in enumerate(pictures)
    ]


def _tensor_work(inference: InferRequest, model: ServedModel, limit: int) -> Work:
    request, specs = inference.message, model.inputs
    parameters.refuse_picture_options(request)
    tensors.check_inputs(inference, specs, limit)
    read = partial(tensors.read_inputs, inference, specs)
    return TensorWork(read, specs, model.batches_tensors, _selection(request, model, limit))


def _selection(
    request: ModelInferRequest, model: ServedModel, limit: int
) -> Callable[[Tensors], dict[str, RawTensor]]:
    manifest = model.manifest
    # Twice, since a name may be spelled with or without ":0".
    requested = parameters.requested_outputs(request, 2 * len(manifest.outputs) + 1)
    names = selected_outputs(
        list(requested) or [o.name for o in manifest.outputs], manifest.outputs
    )

    def select(outputs: Tensors) -> dict[str, RawTensor]:
        selected = {}
        for name, asked in names.items():
            selected[asked] = outputs[name]
            if count := requested.get(asked):
                batched = has_batch_axis(manifest)
                selected[asked] = best_classes(outputs[name], count, batched, manifest.labels)
        if (size := sum(array.nbytes for array in selected.values())) > limit:
            raise too_large("The outputs", size, limit, "Ask for fewer, send a smaller batch")
        return {name: raw_tensor(array) for name, array in selected.items()}

    return select


def _serialized(
    name: str, version: str, id_: str, in_stream: bool, outputs: dict[str, RawTensor]
) -> Pieces:
    """The tensors' contents follow the rest of the message, since protobuf would copy them."""
    reply = ModelInferResponse(model_name=name, model_version=version, id=id_)
    contents: list[bytes | memoryview] = []
    for output, tensor in outputs.items():
        reply.outputs.add(name=output, datatype=tensor.datatype, shape=tensor.shape)
        contents += as_field(ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, tensor.pieces)
    if not in_stream:
        return [reply.SerializeToString(), *contents]
    mark_final(reply)
    number = ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
    return as_field(number, [reply.SerializeToString(), *contents])


def mark_final(reply: ModelInferResponse) -> None:
    reply.parameters["triton_final_response"].bool_param = True
