"""Branches and loop bodies under construction, and copies of the source's subgraphs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir

from compiler.dims import Dim
from compiler.passes.editing import Builder, fresh_name
from compiler.passes.nodes import bind, release
from compiler.passes.reading import CUTS
from compiler.passes.values import BINDS
from compiler.shapes import DOMAIN, as_ir_shape


class Scope:
    """A subgraph for the builder's anchor. `build` adds nodes at its end."""

    def __init__(self, outer: Builder) -> None:
        self._outer = outer
        # Named like the anchor, since messages and new nodes take after it.
        self._end = ir.Node(DOMAIN, outer.anchor.op_type, [], num_outputs=0, name=outer.anchor.name)
        self.graph = ir.Graph([], [], nodes=[self._end], name=fresh_name(outer.graph, "scope"))
        self.graph.meta[CUTS] = {}
        self.build = Builder(outer.graph, self._end)
        self.is_kept = False

    def add_input(self, dtype: ir.DataType, shape: Sequence[Dim | None]) -> ir.Value:
        """With a new symbol for each None."""
        value = ir.val(fresh_name(self.build.graph, self._end.name), dtype)
        value.shape = as_ir_shape(bind(self._end, "size") if s is None else s for s in shape)
        self.graph.inputs.append(value)
        return value

    def symbols(self) -> set[Dim]:
        """Those that its inputs and nodes bind, and that mean nothing outside it."""
        return {symbol for node in self.graph for symbol in node.meta.get(BINDS, ())}

    def close(self, results: Sequence[ir.Value]) -> ir.Graph:
        for value in results:
            if value.producer() is None or value.graph is not self.graph or value.is_graph_output():
                (copy,) = self.build.node("Identity", value).outputs
                copy.type, copy.shape, value = value.type, value.shape, copy
            self.graph.outputs.append(value)
        self.graph.remove(self._end)
        del self.graph.meta[CUTS]
        self.is_kept = True
        return self.graph

    def inline(self) -> None:
        """Move the nodes out, to just before the anchor."""
        nodes = list(self.graph)[:-1]
        self.graph.remove(nodes)
        assert self._outer.anchor.graph is not None
        self._outer.anchor.graph.insert_before(self._outer.anchor, nodes)
        self.is_kept = True


@contextmanager
def open_scope(outer: Builder) -> Iterator[Scope]:
    """Unless it is closed or inlined, the scope is only a trial."""
    scope = Scope(outer)
    try:
        yield scope
    finally:
        if not scope.is_kept:
            release(scope.graph)


def copy_nodes(
    main: ir.Graph, nodes: Sequence[ir.Node], copies: dict[ir.Value, ir.Value]
) -> list[ir.Node]:
    """Untyped copies under new names. `copies` maps values to their copies, and grows."""
    made = []
    for node in nodes:
        inputs = [value and copies.get(value, value) for value in node.inputs]
        settings = [
            ir.AttrGraph(name, _copy_graph(main, item.as_graph(), copies))
            if item.type == ir.AttributeType.GRAPH
            else item
            for name, item in node.attributes.items()
        ]
        outputs = [ir.Value(name=v.name and fresh_name(main, v.name)) for v in node.outputs]
        name = fresh_name(main, node.name)
        made.append(
            ir.Node(node.domain, node.op_type, inputs, settings, outputs=outputs, name=name)
        )
        made[-1].meta.update(node.meta)
        for old, new in zip(node.outputs, outputs, strict=True):
            new.meta.update(old.meta)
            copies[old] = new
    return made


def _copy_graph(main: ir.Graph, graph: ir.Graph, copies: dict[ir.Value, ir.Value]) -> ir.Graph:
    inputs = [
        ir.Value(name=value.name, type=value.type, shape=value.shape) for value in graph.inputs
    ]
    copies.update(zip(graph.inputs, inputs, strict=True))
    nodes = copy_nodes(main, list(graph), copies)
    return ir.Graph(
        inputs, [copies[value] for value in graph.outputs], nodes=nodes, name=graph.name
    )
