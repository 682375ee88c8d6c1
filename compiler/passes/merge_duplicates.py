"""Compute once what the graph computes twice."""

from collections.abc import Hashable

import onnx_ir as ir

from compiler.passes.editing import resolved_nodes
from compiler.passes.operators import CORE
from compiler.passes.values import constant, kind

# Constants up to this many elements are compared by content, larger ones by identity.
_LARGEST_COMPARED = 1024


def merge_duplicates(model: ir.Model) -> None:
    seen: dict[Hashable, ir.Node] = {}
    for build, node in resolved_nodes(model.graph):
        if kind(node) not in CORE - {"Identity"} or len(node.outputs) > 1:
            continue
        # repr keeps 0.0 apart from -0.0.
        settings = frozenset((name, repr(item.value)) for name, item in node.attributes.items())
        first = seen.setdefault((node.op_type, settings, *map(_identity, node.inputs)), node)
        if first is not node:
            build.replace(first.outputs)


def _identity(value: ir.Value | None) -> Hashable:
    array = constant(value)
    if array is None or array.size > _LARGEST_COMPARED:
        return value
    return array.dtype, array.shape, array.tobytes()
