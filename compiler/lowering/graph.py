"""Lowers a simplified graph to a program, or lists everything in it that has no kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import onnx_ir as ir

from compiler import passes
from compiler.dims import estimate
from compiler.errors import CompileError, UnsupportedOperatorError, summarize
from compiler.lowering.context import Lowering, Program
from compiler.lowering.formulas import FORMULAS
from compiler.lowering.fusion import Group, group_nodes
from compiler.lowering.nodes import (
    UnsupportedFormError,
    dtype_of_value,
    has_static_shape,
    is_standard,
    shape_of,
)
from compiler.lowering.operators import OPERATORS
from compiler.targets import Target
from compiler.views import View
from sdk.text import printable

_NAMES_SHOWN = 8


def lower_graph(graph: ir.Graph, target: Target, fuse: bool = True) -> Program:
    problems: dict[str, list[ir.Node]] = defaultdict(list)
    lowering = Lowering(graph, target)
    for group in group_nodes(list(graph), _takes_epilogue, fuse):
        found = [(node, problem) for node in group.nodes if (problem := _problem_of(node))]
        if not found and all(map(_is_known, _values_of(group))):
            try:
                _lower_group(lowering, group)
                continue
            except UnsupportedFormError as form:
                found = [(group.nodes[0], f"{group.nodes[0].op_type} with {form}")]
            except Exception as error:
                named = describe_node(group.nodes[0])
                raise CompileError(f"Lowering {named} failed: {summarize(error)}") from error
        for node, problem in found:
            problems[problem].append(node)
        # A placeholder lets the nodes behind a refused one be tried too.
        for value in filter(_is_known, group.nodes[-1].outputs):
            lowering.define(value, View.allocate(dtype_of_value(value), shape_of(value)))
    if problems:
        raise UnsupportedOperatorError([_describe(*item) for item in problems.items()])

    for value in graph.outputs:
        lowering.copy(lowering.view(value), lowering.placement.output(value))
    return lowering.finish()


def describe_node(node: ir.Node) -> str:
    return f"{node.op_type} node '{_name_of(node)}'"


def _lower_group(lowering: Lowering, group: Group) -> None:
    lowering.group = group
    shape = shape_of(group.output)
    if 0 in shape:
        lowering.result(group.output, range(len(shape)))
    elif group.head is not None:
        OPERATORS[group.head.op_type].lower(lowering, group.head)
    else:
        operands = [lowering.view(value) for value in group.operands]
        computed = [view for view in operands if lowering.array(view) is None]
        largest = max(computed, key=lambda view: estimate(view.size), default=None)
        order = largest.order if largest and largest.shape == shape else range(len(shape))
        lowering.write(lowering.epilogue(order))


def _takes_epilogue(node: ir.Node) -> bool:
    return (
        is_standard(node) and node.op_type in OPERATORS and OPERATORS[node.op_type].takes_epilogue
    )


def _values_of(group: Group) -> Iterable[ir.Value]:
    for node in group.nodes:
        yield from (value for value in (*node.inputs, node.outputs[0]) if value is not None)


def _is_known(value: ir.Value) -> bool:
    try:
        dtype_of_value(value)
    except UnsupportedFormError:
        return False
    return has_static_shape(value)


def _problem_of(node: ir.Node) -> str | None:
    """What is wrong with the node itself; unknown shapes behind another's fault are not its own."""
    if not is_standard(node):
        return f"{node.domain}.{node.op_type}"
    lowered = node.op_type in OPERATORS or node.op_type in FORMULAS
    if not lowered and node.op_type not in passes.REWRITTEN | passes.FOLDED:
        return node.op_type
    inputs = [value for value in node.inputs if value is not None]
    sources = [value for value in inputs if value.producer() is not None]
    if not all(map(_is_known, sources)):
        return None
    if node.op_type in passes.FOLDED and not lowered:
        return f"{node.op_type} on values that are only known at run time"
    try:
        for value in (*inputs, node.outputs[0]):
            dtype_of_value(value)
            shape_of(value)
    except UnsupportedFormError as form:
        return f"{node.op_type} with {form}"
    return None if lowered else f"{node.op_type} in this form"


def _describe(problem: str, nodes: list[ir.Node]) -> str:
    names = ", ".join(f"'{_name_of(node)}'" for node in nodes[:_NAMES_SHOWN])
    more = f" and {len(nodes) - _NAMES_SHOWN} more" if len(nodes) > _NAMES_SHOWN else ""
    return f"{printable(problem)}: {'nodes' if len(nodes) > 1 else 'node'} {names}{more}"


def _name_of(node: ir.Node) -> str:
    return printable(node.name or node.outputs[0].name or "")
