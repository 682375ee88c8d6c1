"""Replace the copies that roll tokens and cut them into windows, or undo that, by one Gather."""

import itertools

import numpy as np
import onnx_ir as ir

from compiler.graph import dims
from compiler.graph.builder import resolved_nodes
from compiler.graph.inference.slices import spans_of
from compiler.graph.operators import ELEMENTWISE
from compiler.graph.values import (
    Array,
    attribute,
    has_one_use,
    is_static,
    kind_of,
    operands,
    producer,
    shape_of,
)
from compiler.passes.optimize.tokens import is_linear_input, is_linear_result

_MOVES = ("Reshape", "Transpose", "Slice", "Concat")


def merge_token_moves(model: ir.Model) -> None:
    """Merge each run of nodes that only rearrange the tokens of one tensor.

    Needs merged views. Ensures that a Gather replaces at least two passes over the tensor, counting
    the elementwise node after it, which becomes its epilogue. Shapes must be static.
    """
    for build, node in resolved_nodes(model.graph):
        if not _moves_tokens(node) or any(map(_moves_tokens, node.outputs[0].consumers())):
            continue
        result = node.outputs[0]
        moves = _moves_before(node)
        sources = {v for move in moves for v in _data(move) if v.producer() not in moves}
        if len(sources) > 1 or _passes(moves, result) < 2:
            continue
        (source,) = sources
        if is_linear_result(source) or is_linear_input(result):
            numbers = np.arange(np.prod(shape_of(source)[:-1]), dtype=np.int32)
            tokens = build.reshape(source, (len(numbers), shape_of(source)[-1]))
            indices = _moved(result, {source: numbers.reshape(*shape_of(source)[:-1], 1)})
            build.replace([build.op("Gather", tokens, indices[..., 0], axis=0)])


def _data(node: ir.Node) -> list[ir.Value]:
    return operands(node) if node.op_type == "Concat" else operands(node)[:1]


def _moves_tokens(node: ir.Node) -> bool:
    """Return whether the node rearranges a tensor, and leaves its last axis as it is."""
    if kind_of(node) not in _MOVES or producer(node.outputs[0], *_MOVES) is None:
        return False
    values = [*_data(node), node.outputs[0]]
    if not all(is_static(v) and len(shape_of(v)) > 1 and 0 not in shape_of(v) for v in values):
        return False
    if node.op_type == "Transpose":
        return bool(attribute(node, "perm")[-1] == len(shape_of(values[0])) - 1)
    if node.op_type == "Slice":
        spans = spans_of(node)
        return dims.is_static(*itertools.chain(*spans)) and spans[-1] == (
            0,
            shape_of(values[0])[-1],
            1,
        )
    return len({shape_of(value)[-1] for value in values}) == 1


def _moves_before(last: ir.Node) -> list[ir.Node]:
    """Return the last node, and the moves that serve nothing else."""
    moves = [last]
    for move in moves:
        for value in _data(move):
            node = value.producer()
            is_private = not value.is_graph_output() and set(value.consumers()) <= set(moves)
            if node and node not in moves and is_private and _moves_tokens(node):
                moves.append(node)
    return moves


def _passes(moves: list[ir.Node], result: ir.Value) -> int:
    """Estimate how many passes over the tensor the moves take, with the node after them."""
    concats = sum(move.op_type == "Concat" for move in moves)
    reshapes = [move for move in moves if move.op_type == "Reshape"]
    copies = any(producer(_data(move)[0], "Transpose") in moves for move in reshapes)
    is_followed = has_one_use(result) and kind_of(result.consumers()[0]) in ELEMENTWISE
    return concats + copies + is_followed


def _moved(value: ir.Value, known: dict[ir.Value, Array]) -> Array:
    """Return the source's token at each of the value's positions, with a last axis of size 1."""
    if value not in known:
        node = value.producer()
        assert node is not None
        first, *others = (_moved(source, known) for source in _data(node))
        if node.op_type == "Concat":
            first = np.concatenate([first, *others], attribute(node, "axis"))
        elif node.op_type == "Transpose":
            first = first.transpose(attribute(node, "perm"))
        elif node.op_type == "Slice":
            for axis, (start, length, step) in enumerate(spans_of(node)[:-1]):
                first = first.take(start + step * np.arange(length), axis)
        known[value] = first.reshape(*shape_of(value)[:-1], 1)
    return known[value]
