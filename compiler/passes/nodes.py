"""Changes to one node."""

from typing import Any

import onnx_ir as ir

from compiler import dims
from compiler.dims import Dim
from compiler.passes.values import BINDS, subgraphs


def set_attributes(node: ir.Node, **attributes: Any) -> None:
    """Set attributes in place; None removes one."""
    for name, item in attributes.items():
        if item is None:
            node.attributes.pop(name, None)
        else:
            node.attributes[name] = ir.convenience.convert_attribute(name, item)


def remove(node: ir.Node) -> None:
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)
    for graph in subgraphs(node):
        release(graph)
    assert node.graph is not None
    node.graph.remove(node)


def release(graph: ir.Graph) -> None:
    """A discarded subgraph's nodes would otherwise stay on as users of the values they capture."""
    for user in graph.all_nodes():
        for index in range(len(user.inputs)):
            user.replace_input_with(index, None)


def bind(node: ir.Node, label: str, typical: int = 100, signed: bool = False) -> Dim:
    """A new symbol, whose value is known once the node has run."""
    symbol = dims.symbol(label, typical, signed)
    node.meta[BINDS] = node.meta.get(BINDS, frozenset()) | {symbol}
    return symbol
