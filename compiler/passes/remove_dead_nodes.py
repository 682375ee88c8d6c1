"""Remove the nodes, constants and optional results that no output depends on."""

import onnx_ir as ir

from compiler.passes.editing import remove, set_attributes
from compiler.passes.values import is_used, kind


def remove_dead_nodes(model: ir.Model) -> None:
    graph = model.graph
    for node in reversed(graph):
        if not any(is_used(value) for value in node.outputs):
            remove(node)
        elif kind(node) in ("MaxPool", "Dropout") and not any(map(is_used, node.outputs[1:])):
            node.resize_outputs(1)
            set_attributes(node, storage_order=None)
    for name, value in list(graph.initializers.items()):
        if not is_used(value):
            del graph.initializers[name]
