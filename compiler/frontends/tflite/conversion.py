"""From a TFLite file to an ONNX graph with the same inputs and outputs."""

from __future__ import annotations

import difflib
import hashlib
import struct
from collections import Counter
from collections.abc import Sequence

import onnx

from compiler.errors import CompileError, UnsupportedOperatorError, summarize
from compiler.frontends.imported import Imported, Request, outline
from compiler.frontends.inputs import find_name, list_names
from compiler.frontends.tflite import operators as _rules  # noqa: F401
from compiler.frontends.tflite.metadata import describe_tensors, read_metadata
from compiler.frontends.tflite.model import (
    TYPE_NAMES,
    Graph,
    Model,
    Operator,
    Tensor,
    UnsupportedFormError,
    text,
)
from compiler.frontends.tflite.reference import LiteRtReference
from compiler.frontends.tflite.scope import Scope
from compiler.frontends.tflite.writer import Writer, declare

_OPSET, _IR_VERSION = 21, 10
# What reading beyond a flatbuffer's end, or an operator with the wrong operands, comes to.
_DAMAGE = (struct.error, ValueError, TypeError, LookupError, AttributeError, RecursionError)


def convert(name: str, data: bytes, request: Request) -> Imported:
    try:
        model = Model(data)
        main = _choose_graph(model, request)
        graph = model.graphs[main]
        _make_names_unique(graph)
        outputs = list(dict.fromkeys(_find_outputs(graph, request.outputs)))
        operators = graph.leading_to(outputs)
        scope, proto = _write(model, graph, operators, outputs)
        metadata = describe_tensors([*graph.inputs, *outputs], operators)
    except UnsupportedFormError as form:
        raise UnsupportedOperatorError([f"an input or output with {form}"]) from None
    except _DAMAGE as error:
        raise CompileError(
            f"{name!r} is not a whole TFLite model: it is truncated or damaged "
            f"({summarize(error)}). Download or convert it again."
        ) from error
    results = (tensor for operator in operators for tensor in operator.outputs)
    computed = [tensor for tensor in results if isinstance(scope.stored(tensor), str)]
    return Imported(
        name,
        hashlib.sha256(data).hexdigest(),
        proto,
        LiteRtReference(model, main),
        read_metadata(model, data, request.say) | metadata,
        is_cut=True,
        tensor_names=frozenset(tensor.name for tensor in (*graph.inputs, *computed)),
        operators=Counter(operator.kind for operator in operators),
        quantized=tuple(tensor.name for tensor in computed if tensor.is_quantized),
    )


def _choose_graph(model: Model, request: Request) -> int:
    """Also gives the graph's inputs and outputs the names that they have in its signature."""
    signatures = {text(each.signatureKey): each for each in model.stored.signatureDefs or ()}
    key, listed = request.signature, list_names(list(signatures))
    if key is None and not signatures:
        return 0
    if key is None:
        key = "serving_default" if "serving_default" in signatures else next(iter(signatures))
        if len(signatures) > 1:
            request.say(f"Using the signature {key!r} of {listed}; --signature picks another.")
    if key not in signatures:
        raise CompileError(
            f"The model has no signature {key!r}. "
            + (f"Choose one of {listed}." if signatures else "It has none: leave --signature out.")
        )
    signature = signatures[key]
    for entry in (*(signature.outputs or ()), *(signature.inputs or ())):
        model.graphs[signature.subgraphIndex].tensors[entry.tensorIndex].name = text(entry.name)
    return int(signature.subgraphIndex)


def _make_names_unique(graph: Graph) -> None:
    taken = {""}
    for tensor in dict.fromkeys((*graph.inputs, *graph.outputs, *graph.tensors)):
        while tensor.name in taken:
            tensor.name = f"{tensor.name or 'tensor'}_{tensor.index}"
        taken.add(tensor.name)


def _find_outputs(graph: Graph, wanted: Sequence[str]) -> list[Tensor]:
    tensors = {text(tensor.stored.name): tensor for tensor in graph.tensors}
    tensors |= {tensor.name: tensor for tensor in graph.tensors}
    found = []
    for name in wanted:
        spelling = find_name(name, tensors)
        if spelling is None:
            close = difflib.get_close_matches(name, tensors)
            raise CompileError(
                f"--output names {name!r}, but the model has no such tensor. "
                + (f"Similar names: {list_names(close)}. " if close else "")
                + f"Its outputs are {list_names([tensor.name for tensor in graph.outputs])}."
            )
        found.append(tensors[spelling])
    return found or graph.outputs


def _write(
    model: Model, graph: Graph, operators: Sequence[Operator], outputs: Sequence[Tensor]
) -> tuple[Scope, onnx.ModelProto]:
    writer = Writer()
    scope = Scope(model, writer, [], is_main=True)
    for tensor in graph.inputs:
        scope.bind(tensor, tensor.name)
    scope.run(operators)
    if scope.problems:
        error = UnsupportedOperatorError(list(dict.fromkeys(scope.problems)))
        fed, made = (
            [(t.name, TYPE_NAMES.get(t.stored.type, "unknown"), t.shape) for t in tensors]
            for tensors in (graph.inputs, outputs)
        )
        error.outline = outline(fed, made, Counter(operator.kind for operator in operators))
        raise error
    for tensor in outputs:
        if not isinstance(constant := scope.stored(tensor), str):
            writer.named(constant, tensor.name)
    written = writer.graph(
        [declare(tensor.name, tensor.dtype, tensor.shape) for tensor in graph.inputs],
        [declare(tensor.name, tensor.dtype) for tensor in outputs],
    )
    opsets = [onnx.helper.make_opsetid("", _OPSET)]
    return scope, onnx.helper.make_model(written, opset_imports=opsets, ir_version=_IR_VERSION)
