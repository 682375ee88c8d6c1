"""A model as the user gave it: its graph, ready for the passes, and its own answers."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from compiler.errors import CompileError
from compiler.frontends import onnx_graph
from compiler.frontends.imported import Imported, Reference, Request
from compiler.frontends.inputs import match_shapes, shape_inputs
from compiler.frontends.readers import read_model
from compiler.frontends.reference import OnnxReference
from compiler.quiet import hushed
from sdk.errors import SightpackError
from sdk.text import printable


@dataclass(frozen=True)
class Source:
    name: str
    sha256: str
    metadata: dict[str, str]
    model: ir.Model
    half_precision: bool
    tolerance: float | None
    # The inputs and node results that the source itself has, and `run_reference` can return.
    tensor_names: frozenset[str]
    _output_names: tuple[str, ...]
    _reference: Reference
    _may_print: bool = True
    quantized: tuple[str, ...] = ()
    # Only of a quantized model: reads it again, with these outputs.
    _read_again: Callable[[Sequence[str]], ir.Model] | None = None

    @property
    def framework(self) -> str:
        return self._reference.framework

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
        with hushed(unless=self._may_print):
            return self._reference.run(feeds, wanted, forced or {}, patience)

    def with_outputs(self, names: Sequence[str]) -> ir.Model:
        """A new copy of a quantized model, which gives these tensors."""
        assert self._read_again is not None
        return self._read_again(names)

    def last_refusal(self) -> str:
        """The source framework's own words for the latest input that it could not run."""
        return self._reference.last_refusal


def load_source(
    source: Any,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    outputs: Sequence[str] | None = None,
    say: Callable[[str], None] = lambda _: None,
    static: bool = False,
    **settings: Any,
) -> Source:
    """Read a model, cut it at `outputs` and give its inputs shapes.

    `static` fixes the open sizes that can be guessed, and `say` hears what was assumed. `settings`
    are further fields of a `Request`.
    """
    wanted = [outputs] if isinstance(outputs, str) else outputs or ()
    request = Request(shapes or {}, wanted, say=say, **settings)
    return as_source(read_model(source, request), request, static)


def as_source(imported: Imported, request: Request, static: bool = False) -> Source:
    name, proto = imported.name, imported.proto
    metadata = {str(entry.key): str(entry.value) for entry in proto.metadata_props}
    metadata |= {"producer_name": str(proto.producer_name), **imported.metadata}
    untouched = copy.deepcopy(proto) if imported.quantized else proto

    def read_again(outputs: Sequence[str]) -> ir.Model:
        whole = replace(imported, proto=copy.deepcopy(untouched), is_cut=False, quantized=())
        return as_source(whole, Request(request.shapes, outputs), static).model

    try:
        model = onnx_graph.import_model(proto)
        graph = model.graph
        given = match_shapes(graph.inputs, request.shapes)
        if request.outputs and not imported.is_cut:
            onnx_graph.choose_outputs(graph, request.outputs)
        onnx_graph.prune(graph, drop_inputs=bool(request.outputs))
        values = (*graph.inputs, *(value for node in graph for value in node.outputs))
        tensor_names = frozenset(value.name for value in values if value.name)
        if imported.tensor_names is not None:
            tensor_names &= imported.tensor_names
        onnx_graph.inline_functions(model)
        shape_inputs(graph.inputs, given, metadata, request.say, static)
        onnx_graph.load_tensors(graph, imported.path)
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
        sha256=imported.sha256,
        metadata=metadata,
        model=model,
        half_precision=onnx_graph.computes_in_half_precision(graph),
        tolerance=imported.tolerance,
        tensor_names=tensor_names,
        _output_names=tuple(str(value.name) for value in graph.outputs),
        _reference=imported.reference,
        _may_print=request.verbose or isinstance(imported.reference, OnnxReference),
        quantized=imported.quantized,
        _read_again=read_again if imported.quantized else None,
    )
