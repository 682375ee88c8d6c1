"""Decides where each result is written: where possible, straight into its Concat or output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import onnx_ir as ir

from compiler import dims
from compiler.lowering.nodes import attribute, dtype_of_value, is_standard, shape_of
from compiler.shapes import known_shape
from compiler.views import View, inverse_permutation

if TYPE_CHECKING:
    from compiler.lowering.context import Lowering


class Placement:
    def __init__(self, graph: ir.Graph, lowering: Lowering) -> None:
        self._graph = graph
        self._lowering = lowering
        self._outputs: dict[ir.Value, View] = {}
        self._concatenations: dict[ir.Node, View] = {}
        # Concats that extend a loop-carried value where it lies.
        self.appends: set[ir.Node] = set()

    def place(self, value: ir.Value, order: Sequence[int]) -> View:
        """Memory for a value whose producer writes fastest along the last axis of ``order``."""
        home = self._home(value, tuple(order))
        if home is not None and (not order or home.strides[order[-1]] in (0, 1)):
            return home
        return View.allocate(dtype_of_value(value), shape_of(value), order)

    def output(self, value: ir.Value) -> View:
        """The row-major array for one of the model's outputs."""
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
                self.require_fitting_parts(link)
                self._concatenations[link] = self.place(link.outputs[0], order)
        return self._concatenations[node]

    def require_fitting_parts(self, node: ir.Node) -> None:
        """Comes before the first part is written, which may be long before the Concat's turn."""
        axis, whole = attribute(node, "axis"), shape_of(node.outputs[0])
        for value in filter(None, node.inputs):
            self._lowering.require_valid(value, node)
            part = shape_of(value)
            for other in set(range(len(whole))) - {axis}:
                fits = dims.any_of(dims.equal(part[other], whole[other]), dims.equal(part[axis], 0))
                message = f"its parts differ on axis {other}: {{}} and {{}}."
                self._lowering.require(fits, message, part[other], whole[other], node=node)

    def _next_concat(self, node: ir.Node) -> ir.Node | None:
        readers = self._readers(node.outputs[0])
        followers = [reader for reader, _ in readers if reader.op_type == "Concat"]
        return followers[0] if followers and followers[0] not in self._concatenations else None

    def _home(self, value: ir.Value, order: tuple[int, ...]) -> View | None:
        if value.is_graph_output() and value.graph is self._graph:
            return self.output(value)
        for reader, position in self._readers(value):
            home, result = None, reader.outputs[0]
            if reader.op_type == "Concat":
                home = concat_slots(reader, self.concatenation(reader, order))[position]
            elif reader.op_type == "Transpose":
                back = inverse_permutation(attribute(reader, "perm"))
                moved = self._home(result, tuple(back[axis] for axis in order))
                home = moved and moved.transpose(back)
            elif reader.op_type == "Reshape" and position == 0:
                dense = View.allocate(dtype_of_value(value), shape_of(value), order)
                if dense.size == dims.product(shape_of(result)):
                    self._lowering.require_valid(result, reader)
                    reshaped = dense.reshape(shape_of(result))
                    moved = reshaped and self._home(result, reshaped.order)
                    home = moved and moved.reshape(shape_of(value))
            if home is not None:
                return home
        return None

    def _readers(self, value: ir.Value) -> list[tuple[ir.Node, int]]:
        """Those that are sure to run, and whose shapes can be worked out by now."""
        return [
            (node, position)
            for node, position in value.uses()
            if is_standard(node)
            and node.op_type in ("Concat", "Transpose", "Reshape")
            and node.graph is value.graph
            and node not in self.appends
            and all(map(self._is_settled, filter(None, (*node.inputs, node.outputs[0]))))
        ]

    def _is_settled(self, value: ir.Value) -> bool:
        shape = known_shape(value)
        return shape is not None and self._lowering.is_bound(*shape)


def concat_slots(node: ir.Node, whole: View) -> list[View]:
    axis = attribute(node, "axis")
    slots, start = [], 0
    for value in node.inputs:
        assert value is not None
        shape = shape_of(value)
        slots.append(replace(whole.slice(axis, start, shape[axis]), shape=shape))
        start += shape[axis]
    return slots
