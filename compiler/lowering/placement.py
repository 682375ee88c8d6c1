"""Decides where each result is written: where possible, straight into its Concat or output."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from compiler.lowering.nodes import (
    attribute,
    dtype_of_value,
    has_static_shape,
    is_standard,
    shape_of,
)
from compiler.views import View, inverse_permutation


class Placement:
    def __init__(self) -> None:
        self._outputs: dict[ir.Value, View] = {}
        self._concatenations: dict[ir.Node, View] = {}

    def place(self, value: ir.Value, order: Sequence[int]) -> View:
        """Memory for a value whose producer writes fastest along the last axis of ``order``."""
        home = self._home(value, tuple(order))
        if home is not None and (not order or abs(home.strides[order[-1]]) in (0, 1)):
            return home
        return View.allocate(dtype_of_value(value), shape_of(value), order)

    def output(self, value: ir.Value) -> View:
        """The caller's row-major array for one of the graph's outputs."""
        if value not in self._outputs:
            self._outputs[value] = View.allocate(dtype_of_value(value), shape_of(value))
        return self._outputs[value]

    def concatenation(self, node: ir.Node, order: Sequence[int]) -> View:
        """A Concat's whole result. The first to ask decides its order."""
        if node not in self._concatenations:
            # Long chains, as in DenseNet, are settled from their far end to keep the stack flat.
            chain = [node]
            while (follower := self._next_concat(chain[-1])) is not None:
                chain.append(follower)
            for link in reversed(chain):
                self._concatenations[link] = self.place(link.outputs[0], order)
        return self._concatenations[node]

    def _next_concat(self, node: ir.Node) -> ir.Node | None:
        followers = [
            reader for reader, _ in _readers(node.outputs[0]) if reader.op_type == "Concat"
        ]
        return followers[0] if followers and followers[0] not in self._concatenations else None

    def _home(self, value: ir.Value, order: tuple[int, ...]) -> View | None:
        if value.is_graph_output():
            return self.output(value)
        for reader, position in _readers(value):
            home = None
            if reader.op_type == "Concat":
                home = concat_slots(reader, self.concatenation(reader, order))[position]
            elif reader.op_type == "Transpose":
                back = inverse_permutation(attribute(reader, "perm"))
                moved = self._home(reader.outputs[0], tuple(back[axis] for axis in order))
                home = moved and moved.transpose(back)
            elif reader.op_type == "Reshape" and position == 0:
                dense = View.allocate(dtype_of_value(value), shape_of(value), order)
                reshaped = dense.reshape(shape_of(reader.outputs[0]))
                moved = reshaped and self._home(reader.outputs[0], reshaped.order)
                home = moved and moved.reshape(shape_of(value))
            if home is not None:
                return home
        return None


def concat_slots(node: ir.Node, whole: View) -> list[View]:
    axis = attribute(node, "axis")
    slots, start = [], 0
    for value in node.inputs:
        assert value is not None
        slots.append(whole.slice(axis, start, shape_of(value)[axis]))
        start += shape_of(value)[axis]
    return slots


def _readers(value: ir.Value) -> list[tuple[ir.Node, int]]:
    return [
        (node, position)
        for node, position in value.uses()
        if is_standard(node) and has_static_shape(node.outputs[0])
    ]
