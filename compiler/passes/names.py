"""Names for the values and nodes that passes make."""

import itertools

import onnx_ir as ir

from compiler.passes.values import SUFFIX


class _Names:
    """Hands out names that nothing in the source has, in any of its subgraphs."""

    def __init__(self, graph: ir.Graph) -> None:
        self._taken = {node.name for node in graph.all_nodes()}
        for scope in (graph, *graph.subgraphs()):
            self._taken.update(scope.initializers, (value.name for value in scope.inputs))
            self._taken.update(value.name for node in scope for value in node.outputs)
        self._counter = itertools.count(1)
        self.issued: set[str] = set()

    def fresh(self, stem: str | None) -> str:
        stem = SUFFIX.sub("", stem or "")
        name = next(n for i in self._counter if (n := f"{stem}#{i}") not in self._taken)
        self.issued.add(name)
        return name


def _names(graph: ir.Graph) -> _Names:
    if "names" not in graph.meta:
        graph.meta["names"] = _Names(graph)
    names: _Names = graph.meta["names"]
    return names


def fresh_name(graph: ir.Graph, stem: str | None) -> str:
    return _names(graph).fresh(stem)


def is_fresh(graph: ir.Graph, name: str | None) -> bool:
    return name in _names(graph).issued
