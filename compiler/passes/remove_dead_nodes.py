"""Remove the nodes, constants and optional results that no output depends on."""

import onnx_ir as ir

from compiler import dims
from compiler.dims import Dim
from compiler.passes.editing import remove, set_attributes
from compiler.passes.geometry import PADS
from compiler.passes.values import BINDS, REQUIRE_NODE, is_used, kind, subgraphs
from compiler.shapes import REQUIREMENT, SIZES, known_shape


def remove_dead_nodes(model: ir.Model) -> None:
    graph = model.graph
    _remove_in(graph, set())
    for name, value in list(graph.initializers.items()):
        if not is_used(value):
            del graph.initializers[name]


def _remove_in(graph: ir.Graph, needed: set[Dim]) -> None:
    """`needed` collects the symbols that live nodes use: their binders are live too."""
    for node in reversed(graph):
        is_live = kind(node) == REQUIRE_NODE or not needed.isdisjoint(node.meta.get(BINDS, ()))
        if not is_live and not any(map(is_used, node.outputs)):
            remove(node)
            continue
        if kind(node) in ("MaxPool", "Dropout") and not any(map(is_used, node.outputs[1:])):
            node.resize_outputs(1)
            set_attributes(node, storage_order=None)
        needed |= dims.symbols_of(*_dimensions_of(node))
        for inner in subgraphs(node):
            _remove_in(inner, needed)


def _dimensions_of(node: ir.Node) -> list[Dim]:
    found = list(node.meta.get(PADS, ()))
    if requirement := node.meta.get(REQUIREMENT):
        found += [requirement.condition, *requirement.values]
    for value in (*node.outputs, *(value for inner in subgraphs(node) for value in inner.inputs)):
        found += known_shape(value) or ()
        if SIZES in value.meta:
            found += value.meta[SIZES].reshape(-1).tolist()
    return found
