"""Move Transposes toward the outputs until they meet their inverses and cancel.

A channels-last export wraps each convolution in a pair of Transposes. The operators in between
work in any layout, so they are moved to the convolutions' own, and the pairs vanish.
"""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from compiler.graph.builder import Builder, resolved_nodes
from compiler.graph.dims import Shape
from compiler.graph.inference.slices import spans_of
from compiler.graph.operators import CONVOLUTIONS, ELEMENTWISE, RARE_ELEMENTWISE, REDUCTIONS
from compiler.graph.values import (
    attribute,
    attributes,
    integers,
    is_resolved,
    kind_of,
    operand,
    operands,
    optional_operand,
    producer,
    rank_of,
    shape_of,
)
from compiler.passes.optimize.merge_views import keeps_order
from compiler.passes.optimize.tokens import is_linear_result

# Takes the permutation that was applied to the node's input, and returns the node's replacement.
_Sink = Callable[[Builder, ir.Node, list[int]], ir.Value | None]


def sink_transposes(model: ir.Model) -> None:
    """Move each Transpose past the operators in `_SINKS`.

    Needs explicit permutations and non-negative axes. Ensures that a Transpose moves only where
    that adds no other Transpose that costs a copy.
    """
    seeds = [_transpose_at_input(model.graph, value) for value in model.graph.inputs]
    for build, node in resolved_nodes(model.graph):
        sink = _SINKS.get(kind_of(node))
        if sink is None or node in seeds:
            continue
        data = operands(node) if sink in (_elementwise, _concat) else [operand(node, 0)]
        perm = _permutation_to_sink(node, data)
        result = None if perm is None else sink(build, node, perm)
        if result is not None:
            build.replace([result])


def _transpose_at_input(graph: ir.Graph, value: ir.Value) -> ir.Node | None:
    """Insert a Transpose and its inverse at a channels-last input, and return the inverse.

    As the inverse sinks, the operators before the first convolution change layout too.
    """
    perm = _permutation_before_convolution(value)
    if perm is None:
        return None
    uses, build = list(value.uses()), Builder(graph, graph[0])
    restored = build.op("Transpose", build.transpose(value, perm), perm=_inverse(perm))
    for user, index in uses:
        user.replace_input_with(index, restored)
    return restored.producer()


def _permutation_before_convolution(start: ir.Value) -> list[int] | None:
    pending, seen = list(start.consumers()), set()
    while pending:
        node = pending.pop()
        if node in seen or kind_of(node) not in _SINKS or not is_resolved(node):
            continue
        seen.add(node)
        result, perm = node.outputs[0], _permutation(node)
        if rank_of(result) != rank_of(start):
            continue
        if perm is None:
            pending += result.consumers()
        elif any(kind_of(user) in CONVOLUTIONS for user in result.consumers()):
            return None if perm == sorted(perm) else perm
    return None


def _inverse(perm: Sequence[int]) -> list[int]:
    return [perm.index(axis) for axis in range(len(perm))]


def _permutation(node: ir.Node | None) -> list[int] | None:
    perm = attribute(node, "perm") if node is not None and kind_of(node) == "Transpose" else None
    return None if perm is None else list(perm)


def _padded_shape(value: ir.Value, rank: int) -> Shape:
    return (1,) * (rank - rank_of(value)) + shape_of(value)


def _permutation_to_sink(node: ir.Node, data: list[ir.Value]) -> list[int] | None:
    """Return an input's permutation that can move past the node without adding Transposes."""
    rank = max(map(rank_of, data))
    for value in data:
        perm = _permutation(producer(value, "Transpose"))
        if perm is None or len(perm) != rank:
            continue
        inverse, result = _inverse(perm), node.outputs[0]
        undone_next = not result.is_graph_output() and all(
            _permutation(user) == inverse for user in result.consumers()
        )
        # Convolutions write channels last, so one's result can join a linear layer's epilogue.
        is_residual = perm == [0, 3, 1, 2] and _is_transposed_linear_result(value)
        others = [other for other in data if not (is_residual and producer(other, "Conv"))]
        if undone_next or all(_is_free_to_undo(other, perm) for other in others):
            return perm
    return None


def _is_transposed_linear_result(value: ir.Value) -> bool:
    transpose = producer(value, "Transpose")
    return transpose is not None and is_linear_result(operand(transpose, 0))


def _is_free_to_undo(value: ir.Value, perm: list[int]) -> bool:
    inverse = _inverse(perm)
    return (
        value.const_value is not None
        or _permutation(value.producer()) == perm
        or keeps_order(_padded_shape(value, len(perm)), inverse)
        or any(_permutation(user) == inverse for user in value.consumers())
    )


def _undo(build: Builder, value: ir.Value, perm: list[int]) -> ir.Value:
    """Return the value in the layout from before the permutation."""
    if rank_of(value) < len(perm):
        if set(shape_of(value)) <= {1}:
            return value
        value = build.reshape(value, _padded_shape(value, len(perm)))
    return build.transpose(value, _inverse(perm))


def _transpose(build: Builder, node: ir.Node, _: list[int]) -> ir.Value:
    return build.transpose(operand(node, 0), attribute(node, "perm"))


def _elementwise(build: Builder, node: ir.Node, perm: list[int]) -> ir.Value:
    inputs = [None if value is None else _undo(build, value, perm) for value in node.inputs]
    return build.transpose(build.op(node.op_type, *inputs, **attributes(node)), perm)


def _concat(build: Builder, node: ir.Node, perm: list[int]) -> ir.Value:
    """Sink past Concat or Softmax, which keep the rank and have one `axis`."""
    inputs = [_undo(build, value, perm) for value in operands(node)]
    moved = build.op(node.op_type, *inputs, axis=perm[attribute(node, "axis")])
    return build.transpose(moved, perm)


def _slice(build: Builder, node: ir.Node, perm: list[int]) -> ir.Value:
    source = _undo(build, operand(node, 0), perm)
    return build.transpose(build.slice(source, dict(zip(perm, spans_of(node), strict=True))), perm)


def _expand(build: Builder, node: ir.Node, perm: list[int]) -> ir.Value | None:
    shape = shape_of(node.outputs[0])
    if len(shape) != len(perm):
        return None
    source = _undo(build, operand(node, 0), perm)
    return build.transpose(build.expand(source, [shape[axis] for axis in _inverse(perm)]), perm)


def _per_axis(build: Builder, node: ir.Node, perm: list[int]) -> ir.Value | None:
    """Sink past Pad or Resize, whose other operands list one or two numbers for each axis."""
    inputs: list[ir.Value | None] = [_undo(build, operand(node, 0), perm)]
    inverse = _inverse(perm)
    for value in node.inputs[1:]:
        if value is not None and rank_of(value) > 0:
            rows = range(0, shape_of(value)[0], len(perm))
            value = build.op("Gather", value, [row + i for row in rows for i in inverse], axis=0)
        inputs.append(value)
    shape = [shape_of(node.outputs[0])[axis] for axis in inverse]
    return build.transpose(build.shaped(shape, node.op_type, *inputs, **attributes(node)), perm)


def _resize(build: Builder, node: ir.Node, perm: list[int]) -> ir.Value | None:
    # Runtimes resample the last axes; a Transpose that puts the right ones there stays.
    before, after = shape_of(operand(node, 0)), shape_of(node.outputs[0])
    resized = [axis for axis, old, new in zip(perm, before, after, strict=True) if old != new]
    return _per_axis(build, node, perm) if min(resized, default=0) >= 2 else None


def _reduction(build: Builder, node: ir.Node, perm: list[int]) -> ir.Value | None:
    source = _undo(build, operand(node, 0), perm)
    if node.op_type in REDUCTIONS:
        axes = integers(optional_operand(node, 1))
        if axes is None:
            return None
        moved = build.op(node.op_type, source, sorted(perm[a] for a in axes), **attributes(node))
    else:
        axes = [attribute(node, "axis")]
        moved = build.op(node.op_type, source, **attributes(node) | {"axis": perm[axes[0]]})
    if attribute(node, "keepdims", 1):
        return build.transpose(moved, perm)
    kept = [axis for position, axis in enumerate(perm) if position not in axes]
    return build.transpose(moved, [sorted(kept).index(axis) for axis in kept])


_SINKS: dict[str, _Sink] = {
    **dict.fromkeys((ELEMENTWISE | RARE_ELEMENTWISE) - {"Identity"}, _elementwise),
    **dict.fromkeys(REDUCTIONS | {"ArgMax", "ArgMin"}, _reduction),
    "Transpose": _transpose,
    "Concat": _concat,
    "Softmax": _concat,
    "Slice": _slice,
    "Expand": _expand,
    "Pad": _per_axis,
    "Resize": _resize,
}
