"""What every front end is asked for, and what it hands back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import onnx
from numpy.typing import NDArray

Tensors = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Request:
    shapes: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    # Of a SavedModel or a TFLite model that has several.
    signature: str | None = None
    # Whether loading may unpickle, or run code that the model brings.
    trust_code: bool = False
    # Whether the frameworks' own logs are shown.
    verbose: bool = False
    # Whether a label file beside the model must be readable, as the user has given no other.
    needs_labels: bool = False
    say: Callable[[str], None] = lambda _: None


class Reference(Protocol):
    """The source framework, running the model as the user gave it."""

    framework: str
    # Its own words for the latest input that it could not run.
    last_refusal: str

    def run(
        self, feeds: Tensors, names: Sequence[str], forced: Tensors, patience: float | None = None
    ) -> dict[str, NDArray[Any]]:
        """See ``Source.run_reference``. Raises CompileError where the framework refuses."""
        ...


@dataclass(frozen=True)
class Imported:
    """A model of any format, as ONNX whose inputs and outputs have the source's names."""

    name: str
    sha256: str
    proto: onnx.ModelProto
    reference: Reference
    # Recipes read labels and preprocessing from this and from the proto's own metadata.
    metadata: Mapping[str, str] = field(default_factory=dict)
    # The ONNX file, beside which its external data lies.
    path: Path | None = None
    # Whether the front end has already ended the graph at the requested outputs.
    is_cut: bool = False
    # The values that equal the source's tensor of that name, and that the reference can return and
    # force. None stands for all of them.
    tensor_names: frozenset[str] | None = None
    # The relative error that passes, where it is not float32's or float16's.
    tolerance: float | None = None
    # How many nodes the source has of each of its own operators, where it is not ONNX.
    operators: Mapping[str, int] | None = None
    # The computed tensors that are quantized. Verification then goes from each to the next.
    quantized: tuple[str, ...] = ()


# A tensor's name, type and sizes, of which None is open.
Spec = tuple[str, str, Sequence[int | None]]


def outline(
    inputs: Iterable[Spec], outputs: Iterable[Spec], operators: Mapping[str, int]
) -> dict[str, Any]:
    """For `UnsupportedOperatorError.outline`."""

    def described(specs: Iterable[Spec]) -> list[dict[str, Any]]:
        return [
            {"name": name, "dtype": dtype, "shape": ["?" if n is None else int(n) for n in sizes]}
            for name, dtype, sizes in specs
        ]

    tensors = {"inputs": described(inputs), "outputs": described(outputs)}
    return {**tensors, "operators": dict(operators)}
