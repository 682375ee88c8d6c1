"""The source's If, Loop and Scan, built anew around resolved copies of their subgraphs."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from compiler import dims
from compiler.passes.branches import build_if
from compiler.passes.editing import Builder
from compiler.passes.loops import build_loop
from compiler.passes.reading import read
from compiler.passes.rewrite_sequences import element_at, insert
from compiler.passes.sequences import holder_of, length_of, listed, tensors_in
from compiler.passes.spans import Span
from compiler.passes.values import (
    OpenFormError,
    attribute,
    operand,
    operands,
    optional_operand,
    rank_of,
    shape_of,
)

# Adds a resolved copy of a subgraph, on these inputs, and returns its results.
Call = Callable[[Builder, ir.Graph, Sequence[ir.Value]], list[ir.Value]]


def _if(call: Call, build: Builder, node: ir.Node) -> list[ir.Value]:
    def branch(name: str, inner: Builder) -> list[ir.Value]:
        return call(inner, attribute(node, name), [])

    then, otherwise = (partial(branch, name) for name in ("then_branch", "else_branch"))
    return build_if(build, operand(node, 0), then, otherwise)


def _loop(call: Call, build: Builder, node: ir.Node) -> list[ir.Value]:
    template: ir.Graph = attribute(node, "body")

    def body(inner: Builder, turn: ir.Value, carried: list[ir.Value]) -> list[ir.Value]:
        # A body runs only while its condition holds. It may declare these two as [1].
        scalars = zip((turn, inner.constant(np.array(True))), template.inputs, strict=False)
        given = [inner.reshape(v, (1,) * len(declared.shape or ())) for v, declared in scalars]
        return call(inner, template, [*given, *carried])

    initial = [operand(node, index) for index in range(2, len(node.inputs))]
    return build_loop(build, optional_operand(node, 0), optional_operand(node, 1), initial, body)


def _scan(call: Call, build: Builder, node: ir.Node) -> list[ir.Value]:
    if node.meta.get("legacy"):
        raise OpenFormError("the batch axis that it had in opset 8")
    count = len(node.inputs) - attribute(node, "num_scan_inputs")
    states, scanned = operands(node)[:count], operands(node)[count:]
    sources = [_scan_axis_first(build, node, index, value) for index, value in enumerate(scanned)]
    length = shape_of(sources[0])[0]
    for other in (shape_of(source)[0] for source in sources[1:]):
        build.require(dims.equal(other, length), "scans {} and {} rows at once", length, other)

    def body(inner: Builder, turn: ir.Value, carried: list[ir.Value]) -> list[ir.Value]:
        row = {0: Span(read(inner, turn)[0], 1)}
        rows = [inner.reshape(inner.slice(each, row), shape_of(each)[1:]) for each in sources]
        results = call(inner, attribute(node, "body"), [*carried, *rows])
        return [inner.constant(np.array(True)), *results]

    results = build_loop(build, build.sizes(length), None, states, body)
    for index, stack in enumerate(results[count:]):
        stack = build.reshape(stack, (length, *shape_of(stack)[1:]))
        stack = _reversed(build, stack) if _setting(node, "output_directions", index) else stack
        perm = list(range(1, rank_of(stack)))
        perm.insert(_setting(node, "output_axes", index) % rank_of(stack), 0)
        results[count + index] = build.transpose(stack, perm)
    return results


def _setting(node: ir.Node, name: str, index: int) -> int:
    given = attribute(node, f"scan_{name}")
    return int(given[index]) if given else 0


def _scan_axis_first(build: Builder, node: ir.Node, index: int, value: ir.Value) -> ir.Value:
    perm = list(range(rank_of(value)))
    moved = build.transpose(value, [perm.pop(_setting(node, "input_axes", index)), *perm])
    return _reversed(build, moved) if _setting(node, "input_directions", index) else moved


def _reversed(build: Builder, value: ir.Value) -> ir.Value:
    length = shape_of(value)[0]
    return build.slice(value, {0: Span(length - 1, length, -1)})


def _sequence_map(call: Call, build: Builder, node: ir.Node) -> list[ir.Value]:
    sequences, length = list(filter(holder_of, operands(node))), length_of(operand(node, 0))
    for other in map(length_of, sequences):
        build.require(dims.equal(other, length), "maps {} and {} tensors at once", length, other)

    def body(inner: Builder, turn: ir.Value, mapped: list[ir.Value]) -> list[ir.Value]:
        (index,) = read(inner, turn)
        inputs = [element_at(inner, v, index) if v in sequences else v for v in operands(node)]
        pairs = zip(mapped, call(inner, attribute(node, "body"), inputs), strict=True)
        return [inner.constant(np.array(True)), *(insert(inner, *pair) for pair in pairs)]

    mapped = [listed(build, []) for _ in node.outputs]
    if tensors_in(sequences[0]) is None:
        return build_loop(build, build.sizes(length), None, mapped, body)
    for index in range(length):
        _, *mapped = body(build, build.sizes(index), mapped)
    return mapped


RULES: dict[str, Callable[[Call, Builder, ir.Node], list[ir.Value]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}
