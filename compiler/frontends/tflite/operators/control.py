"""If and While."""

from collections.abc import Sequence

import numpy as np
import onnx

from compiler.frontends.tflite.scope import Call, Scope, converts
from compiler.frontends.tflite.writer import Value, Writer, declare


def _inlined(call: Call, writer: Writer, option: str, arguments: Sequence[Value]) -> list[Value]:
    graph = call.scope.model.graphs[call.option(option)]
    scope = Scope(call.scope.model, writer, call.scope.problems, is_main=False)
    for tensor, value in zip(graph.inputs, arguments, strict=True):
        scope.bind(tensor, value)
    scope.run(graph.leading_to(graph.outputs))
    return [scope.stored(tensor) for tensor in graph.outputs]


def _results(call: Call, writer: Writer, values: Sequence[Value]) -> list[onnx.ValueInfoProto]:
    pairs = zip(values, call.operator.outputs, strict=True)
    return [declare(str(writer.op("Identity", value)), tensor.dtype) for value, tensor in pairs]


@converts("IF", "stored")
def _if(call: Call) -> list[Value]:
    condition, *arguments = call.inputs()
    branches = {}
    for side in ("then", "else"):
        writer = Writer(call.writer.numbers)
        results = _inlined(call, writer, f"{side}SubgraphIndex", arguments)
        branches[f"{side}_branch"] = writer.graph([], _results(call, writer, results))
    return call.writer.ops("If", len(call.operator.outputs), condition, **branches)


@converts("WHILE", "stored")
def _while(call: Call) -> list[Value]:
    def goes_on(writer: Writer, values: Sequence[Value]) -> Value:
        return writer.op("Reshape", *_inlined(call, writer, "condSubgraphIndex", values), [])

    first, body = call.inputs(), Writer(call.writer.numbers)
    inputs = [declare(body.fresh(), dtype, ()) for dtype in (np.int64, np.bool_)]
    inputs += [declare(body.fresh(), tensor.dtype) for tensor in call.operator.outputs]
    carried = _inlined(call, body, "bodySubgraphIndex", [value.name for value in inputs[2:]])
    outputs = [declare(str(goes_on(body, carried)), np.bool_), *_results(call, body, carried)]
    condition = goes_on(call.writer, first)
    return call.writer.ops(
        "Loop", len(first), None, condition, *first, body=body.graph(inputs, outputs)
    )
