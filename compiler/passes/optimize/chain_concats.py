"""Let a Concat extend an earlier one, instead of joining the same parts again.

Each layer of a dense block joins all the features before it. A part can be written directly into
only one Concat, so the copies would grow with the square of the block's length. A chain needs none.
"""

import onnx_ir as ir

from compiler.graph.builder import resolved_nodes
from compiler.graph.shapes import SIZES
from compiler.graph.values import attribute, kind_of, operands, shape_of


def chain_concats(model: ir.Model) -> None:
    """Turn ``Concat(a, b, c)`` into ``Concat(Concat(a, b), c)``, if the inner one exists already.

    Needs duplicates to be merged, and must follow the passes that look at a Concat's parts.
    """
    joined: dict[tuple[object, ...], ir.Value] = {}
    for build, node in resolved_nodes(model.graph):
        if kind_of(node) != "Concat" or SIZES in node.outputs[0].meta:
            continue
        result, parts, axis = node.outputs[0], operands(node), attribute(node, "axis")
        scope = node.graph, axis
        for count in range(len(parts) - 1, 1, -1):
            if (start := joined.get((scope, *parts[:count]))) is not None:
                result = build.shaped(shape_of(result), "Concat", start, *parts[count:], axis=axis)
                build.replace([result])
                break
        # An output has memory of its own, so it would have to be copied as well.
        if not result.is_graph_output():
            joined[(scope, *parts)] = result
