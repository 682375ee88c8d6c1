"""Compute once what the graph computes twice."""

from collections import ChainMap
from collections.abc import Hashable

import onnx_ir as ir

from compiler.passes.editing import Builder, remove
from compiler.passes.geometry import PADS
from compiler.passes.operators import CORE
from compiler.passes.values import (
    BINDS,
    REQUIRE_NODE,
    SIZES_NODE,
    constant,
    is_resolved,
    kind,
    shape_of,
    subgraphs,
)
from compiler.shapes import REQUIREMENT, SIZES

# Constants up to this many elements are compared by content, larger ones by identity.
_LARGEST_COMPARED = 1024
_MERGED = (CORE | {SIZES_NODE}) - {"Identity", "If", "Loop"}


def merge_duplicates(model: ir.Model) -> None:
    _merge(model.graph, model.graph, ChainMap())


def _merge(graph: ir.Graph, scope: ir.Graph, seen: ChainMap[Hashable, ir.Node]) -> None:
    for node in filter(is_resolved, scope):
        for inner in subgraphs(node):
            _merge(graph, inner, seen.new_child())
        if kind(node) == REQUIRE_NODE:
            if seen.setdefault(node.meta[REQUIREMENT].condition, node) is not node:
                remove(node)
        elif kind(node) in _MERGED and len(node.outputs) == 1 and BINDS not in node.meta:
            result = node.outputs[0]
            sizes = tuple(result.meta[SIZES].flat) if SIZES in result.meta else None
            details = result.dtype, shape_of(result), sizes, tuple(node.meta.get(PADS, ()))
            first = seen.setdefault((signature(node), details), node)
            if first is not node:
                Builder(graph, node).replace(first.outputs)


def signature(node: ir.Node) -> Hashable:
    # repr keeps 0.0 apart from -0.0.
    settings = frozenset((name, repr(item.value)) for name, item in node.attributes.items())
    return node.op_type, settings, *map(_identity, node.inputs)


def _identity(value: ir.Value | None) -> Hashable:
    array = constant(value)
    if array is None or array.size > _LARGEST_COMPARED:
        return value
    return array.dtype, array.shape, array.tobytes()
