"""Well-known TF-Slim and Keras networks, and the normalisation that their weights expect."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

# The first pattern that fits the start of a name counts.
_KERAS_APPLICATIONS = {
    r"resnet\d+v2|inception_|xception|nasnet": "imagenet-minus-1-to-1",
    r"mobilenet|efficientnetv2-[sml]": "imagenet-minus-1-to-1",
    r"resnet(50|101|152)$|vgg1[69]$": "imagenet-caffe",
    r"densenet|convnext|efficientnet": "imagenet",
}
_SLIM_SCOPES = {
    r"(Inception(Resnet)?|Mobilenet)V\d|resnet_v2_\d+": "imagenet-minus-1-to-1",
    r"vgg_(a|16|19)|resnet_v1_\d+": "imagenet-less-mean",
}
_SCALING_LAYERS = ("Rescaling", "Normalization", "TrueDivide", "Divide", "Subtract", "GetItem")


def slim_metadata(nodes: Iterable[Any]) -> dict[str, str]:
    """Only where the input goes straight into the network, and so is normalised already."""
    scopes = {node.name.partition("/")[0] for node in nodes if node.op in ("Conv2D", "Sub", "Mul")}
    for pattern, normalisation in _SLIM_SCOPES.items():
        if len(scopes) == 1 and re.fullmatch(pattern, scope := next(iter(scopes))):
            return _metadata(normalisation, f"it is named as TF-Slim's {scope} is")
    return {}


def keras_metadata(model: Any) -> dict[str, str]:
    names = []
    for step in _steps(model):
        if type(step).__name__ in _SCALING_LAYERS:
            return _metadata("imagenet-0-to-255", "the model starts by scaling its input")
        if hasattr(step, "layers"):
            names.append(step.name)
        elif type(step).__name__.startswith(("Conv", "Separable", "Depthwise", "Dense")):
            break
    for name in reversed(names):
        for pattern, normalisation in _KERAS_APPLICATIONS.items():
            if re.match(pattern, name.lower()):
                return _metadata(normalisation, f"Keras's application {name} expects it")
    return _metadata("imagenet-0-to-1", "most Keras models are trained so")


def _steps(model: Any) -> Iterator[Any]:
    """A model, then its layers and arithmetic in order, through nested models."""
    yield model
    for step in getattr(model, "operations", None) or getattr(model, "layers", ()):
        yield from _steps(step)


def _metadata(normalisation: str, reason: str) -> dict[str, str]:
    return {"normalisation": normalisation, "normalisation_reason": reason}
