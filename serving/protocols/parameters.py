"""The parameters of an inference request and of its outputs."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from sdk.decoders.plugins import OWN_OPTIONS
from sdk.errors import InputError
from sdk.recipe import Recipe
from sdk.text import quoted
from serving.vision_messages import MOST_OPTION_TEXT
from serving.wire.inference_pb2 import InferParameter, ModelInferRequest

_PICTURE_OPTIONS = (
    "score_threshold",
    "iou_threshold",
    "max_detections",
    "top_k",
    "input_size",
    "bits",
)
# Clients send these by themselves, and they ask nothing of a model without state.
_RESERVED = frozenset(
    "timeout priority sequence_id sequence_start sequence_end headers binary_data_output "
    "content_type".split()
)
_MOST_PARAMETERS = 64


def picture_options(request: ModelInferRequest, recipe: Recipe | None) -> dict[str, Any]:
    """Return ``predict``'s options. Text stands for what the protocol has no type for."""
    if len(request.parameters) > _MOST_PARAMETERS:
        raise InputError(f"A request may have at most {_MOST_PARAMETERS} parameters.")
    own = recipe.options.get(OWN_OPTIONS, {}) if recipe else {}
    options = {}
    for name in request.parameters:
        if name not in _RESERVED and not name.startswith("triton_"):
            value = _value(request.parameters[name])
            if isinstance(value, str) and len(value) > MOST_OPTION_TEXT:
                raise InputError(f"A parameter may have at most {MOST_OPTION_TEXT:,} characters.")
            is_spelled = isinstance(value, str) and not isinstance(own.get(name), str)
            options[name] = _from_text(value) if is_spelled else value
    return options


def refuse_picture_options(request: ModelInferRequest) -> None:
    if given := [name for name in _PICTURE_OPTIONS if name in request.parameters]:
        raise InputError(
            f"The parameter {quoted(given[:1])} applies only to a picture, in a BYTES input named "
            "'image'. A request of tensors gets the model's own outputs."
        )


def timeout_seconds(request: ModelInferRequest) -> float | None:
    microseconds = _whole_number(request.parameters, "timeout", least=0)
    return microseconds / 1e6 if microseconds else None


def requested_outputs(request: ModelInferRequest, most: int) -> dict[str, int | None]:
    """Return each output that is asked for, with the number of its best classes that are."""
    if len(request.outputs) > most:
        raise InputError(f"The request asks for {len(request.outputs)} outputs; there are {most}.")
    requested = {}
    for output in request.outputs:
        if output.name in requested:
            raise InputError(f"The output {quoted([output.name])} is asked for twice.")
        if "shared_memory_region" in output.parameters:
            raise InputError("Shared memory is not offered. Take the tensor from the reply.")
        requested[output.name] = _whole_number(output.parameters, "classification", least=1)
    return requested


def _whole_number(parameters: Mapping[str, InferParameter], name: str, least: int) -> int | None:
    if name not in parameters:
        return None
    value = _value(parameters[name])
    if type(value) is not int or value < least:
        raise InputError(f"The parameter '{name}' must be a whole number, {least} or more.")
    return value


def _value(parameter: InferParameter) -> Any:
    field = parameter.WhichOneof("parameter_choice")
    return None if field is None else getattr(parameter, field)


def _from_text(text: str) -> Any:
    """JSON, or a list without its brackets as in "480,640". The model refuses anything else."""
    for spelling in (text, f"[{text}]"):
        try:
            return json.loads(spelling)
        except (RecursionError, ValueError):
            continue
    return text
