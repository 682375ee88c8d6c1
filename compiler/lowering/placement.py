"""Decides where each result is written: if possible, directly into its Concat or model output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from compiler.graph import dims
from compiler.graph.shapes import known_shape
from compiler.graph.values import attribute, dtype_name_of, kind_of, shape_of
from compiler.kernels.views import View, inverse_permutation
from compiler.lowering.builder import ProgramBuilder


class ResultAllocator:
    """Allocates results by looking ahead through Concat, Transpose and Reshape nodes."""

    def __init__(self, graph: ir.Graph, builder: ProgramBuilder) -> None:
        self._graph = graph
        self._builder = builder
        self._outputs: dict[ir.Value, View] = {}
        self._concatenations: dict[ir.Node, View] = {}
        # The Concat nodes that extend a loop-carried value in place.
        self.appends: set[ir.Node] = set()

    def place(self, value: ir.Value, order: Sequence[int]) -> View:
        """Return memory for a value whose producer writes contiguously along ``order[-1]``."""
        destination = self._destination(value, tuple(order))
        if destination is not None and (not order or destination.strides[order[-1]] in (0, 1)):
            return destination
        return View.allocate(dtype_name_of(value), shape_of(value), order)

    def final_order(self, value: ir.Value, order: Sequence[int]) -> Sequence[int]:
        """Return the axis order that spares a value a copy, or else ``order``.

        That is the order of the output or the Concat that it ends up in, if nothing else reads it.
        """
        is_passed_on = len(value.uses()) + value.is_graph_output() == 1
        destination = self._destination(value, tuple(order)) if is_passed_on and order else None
        if destination is None or destination.strides[order[-1]] in (0, 1):
            return order
        return destination.order if 1 in destination.strides else order

    def output(self, value: ir.Value) -> View:
        """Return the row-major array for one of the model's outputs."""
        if value not in self._outputs:
            self._outputs[value] = View.allocate(dtype_name_of(value), shape_of(value))
        return self._outputs[value]

    def concatenation(self, node: ir.Node, order: Sequence[int]) -> View:
        """Return a Concat's whole result. The first caller decides its axis order."""
        if node not in self._concatenations:
            # Long chains, as in DenseNet, are allocated from their far end to avoid deep recursion.
            chain = [node]
            while (follower := self._next_concat(chain[-1])) is not None:
                chain.append(follower)
            for link in reversed(chain):
                self.require_fitting_parts(link)
                (whole,) = link.outputs
                self._concatenations[link] = self.place(whole, self.final_order(whole, order))
        return self._concatenations[node]

    def require_fitting_parts(self, node: ir.Node) -> None:
        """Check a Concat's input shapes.

        This must precede the first write into its result, which may be long before the Concat
        itself.
        """
        axis, whole = attribute(node, "axis"), shape_of(node.outputs[0])
        for value in filter(None, node.inputs):
            self._builder.require_valid(value, node)
            part = shape_of(value)
            for other in set(range(len(whole))) - {axis}:
                fits = dims.any_of(dims.equal(part[other], whole[other]), dims.equal(part[axis], 0))
                message = f"its parts differ on axis {other}: {{}} and {{}}."
                self._builder.require(fits, message, part[other], whole[other], node=node)

    def _next_concat(self, node: ir.Node) -> ir.Node | None:
        readers = self._readers(node.outputs[0])
        followers = [reader for reader, _ in readers if reader.op_type == "Concat"]
        return followers[0] if followers and followers[0] not in self._concatenations else None

    def _destination(self, value: ir.Value, order: tuple[int, ...]) -> View | None:
        """Return the part of an output or a Concat that the value ends up in, if there is one."""
        if value.is_graph_output() and value.graph is self._graph:
            return self.output(value)
        for reader, position in self._readers(value):
            destination, result = None, reader.outputs[0]
            if reader.op_type == "Concat":
                destination = concat_slots(reader, self.concatenation(reader, order))[position]
            elif reader.op_type == "Transpose":
                back = inverse_permutation(attribute(reader, "perm"))
                moved = self._destination(result, tuple(back[axis] for axis in order))
                destination = moved and moved.transpose(back)
            elif reader.op_type == "Reshape" and position == 0:
                dense = View.allocate(dtype_name_of(value), shape_of(value), order)
                if dense.size == dims.product(shape_of(result)):
                    self._builder.require_valid(result, reader)
                    reshaped = dense.reshape(shape_of(result))
                    moved = reshaped and self._destination(result, reshaped.order)
                    destination = moved and moved.reshape(shape_of(value))
            if destination is not None:
                return destination
        return None

    def _readers(self, value: ir.Value) -> list[tuple[ir.Node, int]]:
        """Return the layout-only readers that always run, and whose shapes are known by now."""
        return [
            (node, position)
            for node, position in value.uses()
            if kind_of(node) in ("Concat", "Transpose", "Reshape")
            and node.graph is value.graph
            and node not in self.appends
            and all(map(self._has_bound_shape, filter(None, (*node.inputs, node.outputs[0]))))
        ]

    def _has_bound_shape(self, value: ir.Value) -> bool:
        shape = known_shape(value)
        return shape is not None and self._builder.is_bound(*shape)


def concat_slots(node: ir.Node, whole: View) -> list[View]:
    """Return the slice of a Concat's result that each of its inputs occupies."""
    axis = attribute(node, "axis")
    slots, start = [], 0
    for value in node.inputs:
        assert value is not None
        shape = shape_of(value)
        slots.append(replace(whole.slice(axis, start, shape[axis]), shape=shape))
        start += shape[axis]
    return slots
