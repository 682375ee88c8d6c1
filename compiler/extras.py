"""The extras that bring the source frameworks."""

from __future__ import annotations

import importlib.util
from typing import NamedTuple


class Extra(NamedTuple):
    formats: str
    modules: tuple[str, ...]


EXTRAS = {
    "tensorflow": Extra("TensorFlow and Keras models", ("tensorflow", "tf2onnx")),
    "tflite": Extra("TFLite models", ("ai_edge_litert",)),
    "torch": Extra("PyTorch models", ("torch", "onnxscript")),
    "hub": Extra("hf:// repositories", ("huggingface_hub",)),
}


def is_installed(extra: str) -> bool:
    return all(importlib.util.find_spec(module) for module in EXTRAS[extra].modules)
