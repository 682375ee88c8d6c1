"""The request that every front end is given, and the result that it returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import onnx

from compiler.frontends.base.reference import Reference, Tensors


@dataclass(frozen=True)
class Request:
    """The user's options for reading a model."""

    shapes: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    # Which signature of a SavedModel or a TFLite model to compile.
    signature: str | None = None
    # Whether loading may unpickle, or run code that the model brings.
    trust_code: bool = False
    # Whether the frameworks' own logs are shown.
    verbose: bool = False
    # Whether a label file beside the model must be readable, because the user gave no other.
    needs_labels: bool = False
    # Receives a line for each assumption that is made.
    say: Callable[[str], None] = lambda _: None


@dataclass(frozen=True)
class Imported:
    """A model of any format, converted to ONNX. Its inputs and outputs keep the source's names."""

    name: str
    sha256: str
    proto: onnx.ModelProto
    # None where ONNX Runtime is to run `proto` itself.
    reference: Reference | None
    # Recipes read labels and preprocessing from this and from the proto's own metadata.
    metadata: Mapping[str, str] = field(default_factory=dict)
    source_format: Literal["onnx", "tensorflow", "keras", "tflite", "pytorch"] = "onnx"
    # The ONNX file, beside which its external data lies.
    path: Path | None = None
    # Whether the front end has already cut the graph at the requested outputs.
    is_cut: bool = False
    # The values that equal the source's tensor of the same name, so that the reference can return
    # and force them. None means all values.
    tensor_names: frozenset[str] | None = None
    # The relative error that verification accepts, if not the default for fp32 or fp16.
    tolerance: float | None = None
    # For formats other than ONNX, the number of nodes of each of the source's own operators.
    operators: Mapping[str, int] | None = None
    # The computed tensors that are quantized. Verification checks them layer by layer.
    quantized: tuple[str, ...] = ()
    # The arrays of the initializers whose data was taken out of `proto`.
    detached: Tensors = field(default_factory=dict)


# A tensor's name, type and shape. None is a dynamic dimension.
Spec = tuple[str, str, Sequence[int | None]]


def outline(
    inputs: Iterable[Spec], outputs: Iterable[Spec], operators: Mapping[str, int]
) -> dict[str, Any]:
    """Summarise a model that cannot be converted, for `UnsupportedOperatorError.outline`."""

    def described(specs: Iterable[Spec]) -> list[dict[str, Any]]:
        return [
            {"name": name, "dtype": dtype, "shape": ["?" if n is None else int(n) for n in sizes]}
            for name, dtype, sizes in specs
        ]

    tensors = {"inputs": described(inputs), "outputs": described(outputs)}
    return {**tensors, "operators": dict(operators)}
