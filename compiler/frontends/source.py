"""A model as the user gave it: its graph, ready for the passes, and its own answers."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from compiler.errors import CompileError
from compiler.frontends import onnx_graph
from compiler.frontends.formats import parse_onnx, read_file
from compiler.frontends.inputs import match_shapes, shape_inputs
from compiler.frontends.reference import OnnxReference
from sdk.errors import SightpackError
from sdk.text import printable

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto


@dataclass(frozen=True)
class Source:
    name: str
    sha256: str
    metadata: dict[str, str]
    model: ir.Model
    half_precision: bool
    # The inputs and node results that the source itself has, and `run_reference` can return.
    tensor_names: frozenset[str]
    _output_names: tuple[str, ...]
    _reference: OnnxReference

    def run_reference(
        self,
        feeds: Mapping[str, NDArray[Any]],
        names: Sequence[str] | None = None,
        forced: Mapping[str, NDArray[Any]] | None = None,
        patience: float | None = None,
    ) -> dict[str, NDArray[Any]]:
        """These tensors, by default the outputs, as the unchanged source computes them.

        Nodes that read a tensor in `forced` read the given array instead. Asking for that tensor
        still returns what its own node computes. After `patience` seconds, the run fails.
        """
        wanted = self._output_names if names is None else names
        return self._reference.run(feeds, wanted, forced or {}, patience)

    def last_refusal(self) -> str:
        """The source framework's own words for the latest input that it could not run."""
        return self._reference.last_refusal


def load_source(
    source: ModelSource,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    outputs: Sequence[str] | None = None,
    say: Callable[[str], None] = lambda _: None,
    static: bool = False,
) -> Source:
    """Read a model, cut it at `outputs` and give its inputs shapes.

    `static` fixes the open sizes that can be guessed, and `say` hears what was assumed.
    """
    name, data, path = _read(source)
    proto = parse_onnx(data, name)
    metadata = {str(entry.key): str(entry.value) for entry in proto.metadata_props}
    metadata["producer_name"] = str(proto.producer_name)
    try:
        model = onnx_graph.import_model(proto)
        graph = model.graph
        given = match_shapes(graph.inputs, shapes or {})
        if outputs:
            onnx_graph.choose_outputs(graph, [outputs] if isinstance(outputs, str) else outputs)
        onnx_graph.prune(graph, drop_inputs=bool(outputs))
        values = (*graph.inputs, *(value for node in graph for value in node.outputs))
        tensor_names = frozenset(value.name for value in values if value.name)
        onnx_graph.inline_functions(model)
        shape_inputs(graph.inputs, given, metadata, say, static)
        onnx_graph.load_tensors(graph, path)
    except SightpackError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise CompileError(
            f"{name!r} is not a valid ONNX model: {printable(str(cause))}. Export it again."
        ) from error
    return Source(
        name=name,
        sha256=hashlib.sha256(data).hexdigest(),
        metadata=metadata,
        model=model,
        half_precision=onnx_graph.computes_in_half_precision(graph),
        tensor_names=tensor_names,
        _output_names=tuple(str(value.name) for value in graph.outputs),
        _reference=OnnxReference(data, path),
    )


def _read(source: ModelSource) -> tuple[str, bytes, Path | None]:
    """The model's name, its bytes, and its path if it has one."""
    if isinstance(source, onnx.ModelProto):
        return "model.onnx", source.SerializeToString(), None
    if isinstance(source, bytes | bytearray | memoryview):
        return "model.onnx", bytes(source), None
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        return path.name, read_file(path), path.absolute()
    raise CompileError(
        f"Cannot compile a {type(source).__name__}. Only ONNX compiles today: pass the path of an "
        "ONNX file, its bytes or an onnx.ModelProto (torch.onnx.export writes one from PyTorch)."
    )
