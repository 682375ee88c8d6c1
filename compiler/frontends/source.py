"""Loads a model in any format as a `Source`, which is all that later stages see of it."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from compiler.errors import CompileError
from compiler.frontends.base.imported import Imported, Request
from compiler.frontends.base.reference import Reference
from compiler.frontends.inputs import match_shapes, shape_inputs
from compiler.frontends.locating import hub
from compiler.frontends.locating.archives import import_file_or_archive
from compiler.frontends.locating.folders import import_folder
from compiler.frontends.onnx import graph as onnx_graph
from compiler.frontends.onnx.class_labels import cut_labelling
from compiler.frontends.onnx.detaching import detach_weights
from compiler.frontends.onnx.quantizers import Quantizer, find_quantizers
from compiler.frontends.onnx.reference import OnnxReference
from compiler.frontends.readers import import_bytes, import_object
from compiler.graph.operators import SATURATING_REDUCTIONS
from compiler.graph.values import label_of
from compiler.metadata.exporters import find_exporter
from compiler.progress import silenced
from sdk.base.addresses import HUB_SCHEME, is_address
from sdk.base.errors import SightpackError
from sdk.base.text import printable


@dataclass(frozen=True)
class Source:
    """A model's graph, ready for the passes, and the reference that runs the original.

    Attributes:
        name: The model's name, for messages and the manifest.
        sha256: A hash of the files or weights that it was read from.
        metadata: Its metadata entries, from which recipes take labels and preprocessing. They
            include `source_format`, and `exporter` where the file shows which tool wrote it.
        model: The graph. Every input has a shape, and every constant has its array.
        half_precision: Whether the model computes in 16-bit floats.
        tolerance: The relative error that verification accepts, or None for the default.
        tensor_names: The inputs and node outputs that `run_reference` can return and force.
        quantized: The computed tensors that are quantized, in a TFLite model.
        quantizers: Those and an ONNX model's, each with what shows how it was rounded.
        producers: The node outputs among `tensor_names` in order, each with its node's label.
    """

    name: str
    sha256: str
    metadata: dict[str, str]
    model: ir.Model
    half_precision: bool
    tolerance: float | None
    tensor_names: frozenset[str]
    _output_names: tuple[str, ...]
    _reference: Reference
    _may_print: bool = True
    quantized: tuple[str, ...] = ()
    quantizers: Mapping[str, Quantizer] = field(default_factory=dict)
    producers: Mapping[str, str] = field(default_factory=dict)
    # This imports the graph again with other outputs.
    _read_again: Callable[[Sequence[str]], ir.Model] | None = None

    @property
    def framework(self) -> str:
        """The name of the framework that runs the reference."""
        return self._reference.framework

    def run_reference(
        self,
        feeds: Mapping[str, NDArray[Any]],
        names: Sequence[str] | None = None,
        forced: Mapping[str, NDArray[Any]] | None = None,
        timeout: float | None = None,
        exact: bool = False,
    ) -> dict[str, NDArray[Any]]:
        """Run the unchanged model in its own framework, and return tensors by name.

        Args:
            feeds: The inputs, by name.
            names: The tensors to return. The default is the model's outputs.
            forced: Arrays to use in place of these tensors wherever a node reads them. Asking for
                such a tensor in `names` still returns what its own node computes.
            timeout: The number of seconds after which the run fails, if the framework can stop it.
            exact: Whether to use a slower form that rounds less: float64 within each operator, or
                LiteRT's reference kernels.

        Raises:
            CompileError: The framework cannot run the model on these inputs.
        """
        wanted = self._output_names if names is None else names
        with silenced(unless=self._may_print):
            return self._reference.run(feeds, wanted, forced or {}, timeout, exact)

    @property
    def can_expose(self) -> bool:
        """Whether `with_outputs` works, which it does for TFLite and for quantized ONNX."""
        return self._read_again is not None

    def with_outputs(self, names: Sequence[str]) -> ir.Model:
        """Return a new copy of the graph, with these tensors as its outputs."""
        assert self._read_again is not None
        return self._read_again(names)

    def last_error(self) -> str:
        """Return the framework's error message for the latest input that it could not run."""
        return self._reference.last_error


def load_source(
    source: Any,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    outputs: Sequence[str] | None = None,
    say: Callable[[str], None] = lambda _: None,
    static: bool = False,
    **settings: Any,
) -> Source:
    """Read a model in any supported format, and prepare its graph for the passes.

    Args:
        source: The path of a file, folder or archive, an hf://owner/name address, the bytes of a
            file, or an ONNX, Keras or PyTorch model in memory.
        shapes: Shapes for inputs, by name. A string in a shape names a dynamic dimension.
        outputs: The tensors at which to cut the graph. The default is the model's own outputs.
        say: Receives a line for each assumption that is made.
        static: Whether to give dynamic dimensions a size where one can be guessed.
        **settings: Further fields of a `Request`.

    Raises:
        CompileError: The model cannot be read, or the shapes or outputs do not fit it.

    Example:
        >>> source = load_source("model.onnx", shapes={"images": ["batch", 3, 640, 640]})
        >>> expected = source.run_reference({"images": images})
    """
    wanted = [outputs] if isinstance(outputs, str) else outputs or ()
    request = Request(shapes or {}, wanted, say=say, **settings)
    return as_source(read_model(source, request), request, static)


def read_model(source: Any, request: Request) -> Imported:
    """Find the model that the user named or passed, and import it as ONNX."""
    if isinstance(source, bytes | bytearray | memoryview):
        return import_bytes(bytes(source), request)
    if not isinstance(source, str | os.PathLike):
        return import_object(source, request)
    if isinstance(source, str) and source.startswith(HUB_SCHEME):
        return hub.import_hub(source, request)
    if is_address(source):
        raise CompileError(
            f"Cannot read the model {printable(os.fsdecode(source))}. Download it first: only "
            "hf://owner/name addresses are fetched."
        )
    path = Path(source)
    # Unlike Path.is_dir, this returns False for a name that the system rejects.
    if not os.path.isdir(path):  # noqa: PTH112
        return import_file_or_archive(path, request)
    if hub.is_pretrained_folder(path):
        return hub.import_pretrained_folder(path, request)
    return import_folder(path, request)


def _metadata(imported: Imported) -> dict[str, str]:
    proto = imported.proto
    found = {str(entry.key): str(entry.value) for entry in proto.metadata_props}
    found["producer_name"] = str(proto.producer_name)
    names = [str(name) for node in proto.graph.node for name in (node.name, *node.input)]
    names += [str(output.name) for output in proto.graph.output]
    if exporter := find_exporter(found["producer_name"], names):
        found["exporter"] = exporter
    return {**found, **imported.metadata, "source_format": imported.source_format}


def as_source(imported: Imported, request: Request, static: bool = False) -> Source:
    """Normalise an imported graph, cut it and shape its inputs. This modifies `imported.proto`."""
    return _normalised(*_detached(imported), request, static)


def _detached(imported: Imported) -> tuple[Imported, Reference]:
    """Return the model with any large weights apart, and its reference, which may share them."""
    with _refusing_invalid(imported.name):
        weights = detach_weights(imported.proto, imported.path)
    data = imported.proto.SerializeToString()
    if weights:
        imported = replace(imported, proto=onnx.ModelProto.FromString(data), detached=weights)
    return imported, imported.reference or OnnxReference(data, imported.path, weights)


@contextmanager
def _refusing_invalid(name: str) -> Iterator[None]:
    try:
        yield
    except SightpackError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise CompileError(
            f"{name!r} is not a valid ONNX model: {printable(str(cause))}. Export it again."
        ) from error


def _normalised(imported: Imported, reference: Reference, request: Request, static: bool) -> Source:
    name, proto = imported.name, imported.proto
    metadata = _metadata(imported)
    is_onnx = isinstance(reference, OnnxReference)
    found = find_quantizers(proto.graph) if is_onnx else {}
    # TFLite's inner tensors lose their names to the layout passes, unless they are outputs.
    is_kept = bool(found) or imported.source_format == "tflite"
    untouched = copy.deepcopy(proto) if is_kept else proto

    def read_again(outputs: Sequence[str]) -> ir.Model:
        whole = replace(imported, proto=copy.deepcopy(untouched), is_cut=False, quantized=())
        return _normalised(whole, reference, Request(request.shapes, outputs), static).model

    with _refusing_invalid(name):
        if not request.outputs:
            metadata = cut_labelling(proto.graph, request.say) | metadata
        model = onnx_graph.import_model(proto)
        graph = model.graph
        graph.meta[SATURATING_REDUCTIONS] = is_onnx
        given = match_shapes(graph.inputs, request.shapes)
        if request.outputs and not imported.is_cut:
            onnx_graph.choose_outputs(graph, request.outputs)
        onnx_graph.prune(graph, drop_inputs=bool(request.outputs))
        values = (*graph.inputs, *(value for node in graph for value in node.outputs))
        tensor_names = frozenset(value.name for value in values if value.name)
        if imported.tensor_names is not None:
            tensor_names &= imported.tensor_names
        onnx_graph.remember_links(graph, tensor_names)
        made = ((str(value.name), node) for node in graph for value in node.outputs)
        producers = {name: label_of(node) for name, node in made if name in tensor_names}
        onnx_graph.inline_functions(model)
        shape_inputs(graph.inputs, given, metadata, request.say, static)
        onnx_graph.load_tensors(graph, imported.path, imported.detached)
    quantizers = dict.fromkeys(imported.quantized, Quantizer())
    quantizers |= {name: each for name, each in found.items() if name in tensor_names}
    return Source(
        name=name,
        sha256=imported.sha256,
        metadata=metadata,
        model=model,
        half_precision=onnx_graph.computes_in_half_precision(graph),
        tolerance=imported.tolerance,
        tensor_names=tensor_names,
        _output_names=tuple(str(value.name) for value in graph.outputs),
        _reference=reference,
        _may_print=request.verbose or is_onnx,
        quantized=imported.quantized,
        quantizers=quantizers,
        producers=producers,
        _read_again=read_again if is_kept else None,
    )
