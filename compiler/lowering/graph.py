"""Lowers a simplified graph to a `Program`, or reports every node that has no kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import onnx_ir as ir

from compiler.errors import CompileError, UnsupportedFormError, UnsupportedOperatorError, summarize
from compiler.graph.dims import estimate
from compiler.graph.elementwise import FORMULAS
from compiler.graph.operators import CORE, FOLDED
from compiler.graph.shapes import FIND_CUT, known_shape
from compiler.graph.values import (
    HAS_REWRITE,
    REFUSAL,
    describe_node,
    dtype_name_of,
    is_static,
    is_used,
    kind_of,
    name_of,
    operands,
    shape_of,
    subgraphs,
)
from compiler.kernels.gpu.builder import HOST_TYPES
from compiler.kernels.views import View
from compiler.lowering.context import Lowering
from compiler.lowering.fusion import OBSERVED, FusionGroup, group_nodes
from compiler.lowering.operators import OPERATORS
from compiler.lowering.program import Program
from compiler.lowering.residency import place_copies
from compiler.lowering.stitching import StitchedGroup, stitch
from compiler.targets import Target
from sdk.base.text import printable

_NAMES_SHOWN = 8

_Problems = dict[str, list[ir.Node]]


def lower_graph(graph: ir.Graph, target: Target, fuse: bool = True) -> Program:
    """Choose kernels and memory layouts for a graph that `compiler.passes.simplify` produced.

    With ``fuse=False``, every node's result is stored, so that verification can inspect it.

    Raises `UnsupportedOperatorError`, which lists all unsupported nodes at once, or `CompileError`
    if the shapes can never fit.
    """
    problems: _Problems = defaultdict(list)
    lowering = Lowering(graph, target, partial(_lower_nodes, problems=problems, fuse=fuse))
    _define_placeholders(lowering, graph.inputs)
    lowering.lower(graph)
    if problems:
        refused = {name_of(node) for nodes in problems.values() for node in nodes}
        cut = graph.meta[FIND_CUT](refused) if FIND_CUT in graph.meta else None
        raise UnsupportedOperatorError([_describe(*item) for item in problems.items()], cut)

    program = lowering.program
    for value in (*graph.inputs, *graph.outputs):
        if not _is_known(value):
            raise CompileError(
                f"The model's input or output '{printable(str(value.name))}' is not a tensor of "
                "numbers or bools with a known rank. Export the model with such tensors only."
            )
    program.inputs = [lowering.view(value) for value in graph.inputs]
    program.outputs = [lowering.allocator.output(value) for value in graph.outputs]
    for value, output in zip(graph.outputs, program.outputs, strict=True):
        lowering.copy(lowering.view(value), output)
    if target.gpu:
        place_copies(program)
    return program


def _lower_nodes(lowering: Lowering, graph: ir.Graph, problems: _Problems, fuse: bool) -> None:
    def may_fuse(node: ir.Node) -> bool:
        # A node whose type GPUs lack would move its whole group to the host.
        return fuse and not (lowering.target.gpu and any(map(_has_host_type, _values_of(node))))

    groups = group_nodes(list(graph), _takes_epilogue, may_fuse)
    for group in stitch(groups) if fuse and not lowering.target.gpu else groups:
        found = [(node, problem) for node in group.nodes if (problem := _problem_of(node))]
        last = group.nodes[-1]
        if not found and all(_is_known(v) for node in group.nodes for v in _values_of(node)):
            try:
                _lower_group(lowering, group)
                if not fuse or any(OBSERVED in value.meta for value in last.outputs):
                    lowering.fusion_chains.clear()
                continue
            except UnsupportedFormError as form:
                found = [(group.nodes[0], f"{group.nodes[0].op_type} with {form}")]
            except Exception as error:
                # After an unsupported node, other errors may only be its consequences.
                if not problems and isinstance(error, CompileError):
                    raise
                if not problems:
                    named = describe_node(group.nodes[0])
                    raise CompileError(f"Lowering {named} failed: {summarize(error)}") from error
        elif REFUSAL not in last.meta and (kind_of(last) in CORE or HAS_REWRITE in last.meta):
            inner = [node for sub in subgraphs(last) for node in sub.all_nodes()]
            found = [(n, problem) for n in inner if (problem := _problem_of(n))] or found
        for node, problem in found:
            problems[problem].append(node)
        # Placeholders let the nodes after an unsupported one be checked too.
        _define_placeholders(lowering, last.outputs)


def _define_placeholders(lowering: Lowering, values: Iterable[ir.Value]) -> None:
    """Give values memory that no kernel writes, as for the model's inputs."""
    for value in filter(_is_known, values):
        lowering.define(value, View.allocate(dtype_name_of(value), shape_of(value)))
        lowering.mark_bound(*shape_of(value))


def _lower_group(lowering: Lowering, group: FusionGroup) -> None:
    lowering.group = group
    outputs = _used_outputs(group.nodes[-1])
    for value in outputs:
        if lowering.is_bound(*shape_of(value)):
            lowering.require_valid(value)
    is_empty = [0 in shape_of(value) and lowering.is_bound(*shape_of(value)) for value in outputs]
    if outputs and all(is_empty):
        for value in outputs:
            lowering.result(value, range(len(shape_of(value))))
    elif isinstance(group, StitchedGroup):
        group.lower(lowering)
    elif group.head is not None and _resizes_a_constant(group):
        with lowering.at_load():
            OPERATORS["Resize"].lower(lowering, group.head)
    elif group.head is not None:
        OPERATORS[kind_of(group.head)].lower(lowering, group.head)
    else:
        order = lowering.allocator.final_order(group.output, _order_of_operands(lowering, group))
        lowering.write(lowering.epilogue(order))
        lowering.fusion_chains[group.output] = group


def _resizes_a_constant(group: FusionGroup) -> bool:
    """Return whether the group is a Resize of constants, such as a ViT's position embeddings.

    The passes fold other operators on constants, but this one needs its kernel.
    """
    if group.head is None or kind_of(group.head) != "Resize" or not is_static(group.output):
        return False
    return all(value.const_value is not None for value in (*operands(group.head), *group.operands))


def _order_of_operands(lowering: Lowering, group: FusionGroup) -> Sequence[int]:
    """Return the axis order for an elementwise result: that of its largest computed operand."""
    rank = len(shape_of(group.output))
    views = (lowering.program.values.get(value) for value in group.operands)
    computed = [view for view in views if view and view.storage not in lowering.program.constants]
    largest = max(computed, key=lambda view: estimate(view.size), default=None)
    wanted = tuple(map(estimate, shape_of(group.output)))
    fits = largest is not None and tuple(map(estimate, largest.shape)) == wanted
    return largest.order if largest and fits else range(rank)


def _takes_epilogue(node: ir.Node) -> bool:
    return kind_of(node) in OPERATORS and OPERATORS[kind_of(node)].takes_epilogue


def _has_host_type(value: ir.Value) -> bool:
    return _is_known(value) and dtype_name_of(value) in HOST_TYPES


def _used_outputs(node: ir.Node) -> list[ir.Value]:
    used = [value for value in node.outputs if is_used(value)]
    return used or list(node.outputs[:1])


def _values_of(node: ir.Node) -> list[ir.Value]:
    return [*operands(node), *_used_outputs(node)]


def _is_known(value: ir.Value) -> bool:
    try:
        dtype_name_of(value)
    except UnsupportedFormError:
        return False
    return known_shape(value) is not None


def _problem_of(node: ir.Node) -> str | None:
    """Return why a node is unsupported, or None. Unknown input shapes are not its own fault."""
    kind = kind_of(node)
    if refusal := node.meta.get(REFUSAL):
        return f"{kind} with {refusal}"
    lowered = kind in OPERATORS or kind in FORMULAS
    if not lowered and kind not in FOLDED and HAS_REWRITE not in node.meta:
        return kind
    sources = [value for value in operands(node) if not _is_given(value)]
    if not all(map(_is_known, sources)):
        return None
    try:
        for value in _values_of(node):
            dtype_name_of(value)
            shape_of(value)
    except UnsupportedFormError as form:
        return f"{kind} with {form}"
    return None if lowered else f"{kind} in this form"


def _is_given(value: ir.Value) -> bool:
    """Return whether the value is a constant or an input of the model, not of a loop's body."""
    return value.const_value is not None or (value.is_graph_input() and value.type is not None)


def _describe(problem: str, nodes: list[ir.Node]) -> str:
    names = ", ".join(f"'{name_of(node)}'" for node in nodes[:_NAMES_SHOWN])
    more = f" and {len(nodes) - _NAMES_SHOWN} more" if len(nodes) > _NAMES_SHOWN else ""
    return f"{printable(problem)}: {'nodes' if len(nodes) > 1 else 'node'} {names}{more}"
