"""Infer every type and shape, and compute what does not depend on the inputs' numbers.

The two go together, node by node: a shape may come from a constant that comes from a shape. Control
flow and sequences are rewritten on the way, because their results have no shapes until they are.
"""

from collections.abc import Iterable, Sequence
from functools import partial

import onnx_ir as ir

from compiler.passes import (
    rewrite_control_flow,
    rewrite_open_forms,
    rewrite_sequences,
    split_sequences,
)
from compiler.passes.branches import DEPTH, EITHER, build_if, either_of, is_ready, settle
from compiler.passes.editing import Builder, Rule, apply_rule, fresh_name, remove
from compiler.passes.inference import infer_outputs
from compiler.passes.reading import CUTS
from compiler.passes.scopes import copy_nodes
from compiler.passes.values import (
    REFUSAL,
    OpenFormError,
    dtype_of,
    is_known,
    is_resolved,
    kind,
    operand,
    operands,
    subgraphs,
)
from compiler.shapes import DECLARED_RANK, DOMAIN

# After this many nodes that run for either of two ranks, one rank is assumed.
_MOST_NODES_OF_TWO_RANKS = 6


def fold_constants(model: ir.Model) -> None:
    graph = model.graph
    _gather_constants(graph)
    ranks = [value.meta.get(DECLARED_RANK) for value in graph.outputs]
    # What these require of the inputs' sizes simplifies arithmetic that comes before them.
    readers = (node for value in graph.inputs for node in value.consumers())
    _fold_nodes(graph, [node for node in readers if kind(node) == "Conv" and node.graph is graph])
    _fold_graph(graph, graph)
    for value, rank in zip(list(graph.outputs), ranks, strict=True):
        if placeholder := either_of(value):
            build = Builder(graph, placeholder)
            build.replace([settle(build, value, rank)])
    _gather_constants(graph)


def _gather_constants(graph: ir.Graph) -> None:
    """The main graph holds them all, also those that folding freed and a later copy reads."""
    for inner in graph.subgraphs():
        for name in list(inner.initializers):
            inner.initializers.pop(name)
    for value in (value for node in graph.all_nodes() for value in operands(node)):
        if value.const_value is not None and not value.is_initializer():
            value.name = fresh_name(graph, value.name)
            graph.register_initializer(value)
    for value in graph.initializers.values():
        if value.const_value is not None and not is_known(value):
            value.type = ir.TensorType(value.const_value.dtype)
            value.shape = ir.Shape(value.const_value.shape.numpy())


def _fold_graph(graph: ir.Graph, scope: ir.Graph) -> None:
    scope.meta[CUTS] = {}
    _fold_nodes(graph, scope)
    del scope.meta[CUTS]


def _fold_nodes(graph: ir.Graph, nodes: Iterable[ir.Node]) -> None:
    for node in nodes:
        try:
            if REFUSAL not in node.meta and EITHER not in node.meta:
                _fold(Builder(graph, node), node)
        except OpenFormError as form:
            node.meta[REFUSAL] = str(form)


def _fold(build: Builder, node: ir.Node) -> None:
    if is_resolved(node):
        for inner in subgraphs(node):
            _fold_graph(build.graph, inner)
    elif all(map(is_ready, operands(node))):
        if any(map(either_of, node.inputs)) and apply_rule(build, _fold_for_either_rank):
            return
        if apply_rule(build, _rule_for(node)):
            return
    if kind(node) == "CastLike" and operand(node, 1).dtype is not None:
        # Only the second operand's type matters, so this folds even where that is an activation.
        build.replace([build.op("Cast", operand(node, 0), to=int(dtype_of(operand(node, 1))))])
        return
    infer_outputs(build, node)
    results = build.precompute(node)
    if results is not None:
        sources = operands(node)
        build.replace(results)
        for value in sources:  # free the memory as we go
            if value.is_initializer() and not value.uses() and not value.is_graph_output():
                build.graph.initializers.pop(str(value.name))


def _rule_for(node: ir.Node) -> Rule | None:
    name, on_tensors = kind(node), all(map(is_known, operands(node)))
    if name in rewrite_control_flow.RULES:
        return partial(rewrite_control_flow.RULES[name], _call)
    if name == "Identity" and not on_tensors:
        return lambda _, node: operand(node, 0)
    rule = rewrite_sequences.RULES.get(name) or split_sequences.RULES.get(name)
    return rule or (rewrite_open_forms.RULES.get(name) if on_tensors else None)


def _call(build: Builder, template: ir.Graph, inputs: Sequence[ir.Value]) -> list[ir.Value]:
    given = dict(zip(template.inputs, inputs, strict=True))
    return _add_copies(build, list(template), given, template.outputs)


def _add_copies(
    build: Builder,
    nodes: Sequence[ir.Node],
    copies: dict[ir.Value, ir.Value],
    results: Sequence[ir.Value],
) -> list[ir.Value]:
    made = copy_nodes(build.graph, nodes, copies)
    assert build.anchor.graph is not None
    build.anchor.graph.insert_before(build.anchor, made)
    # It follows the results as folding replaces them.
    user = build.node("Results", *(copies[value] for value in results), outputs=0, domain=DOMAIN)
    for node in made:
        if kind(node) == "Identity":
            Builder(build.graph, node).replace(operands(node))
        else:
            _fold_nodes(build.graph, [node])
    resolved = operands(user)
    remove(user)
    return resolved


def _fold_for_either_rank(build: Builder, node: ir.Node) -> list[ir.Value] | None:
    """Run the node under the condition that picks its input's rank, or else settle that rank."""
    placeholders = {value: found for value in operands(node) if (found := either_of(value))}
    depth = max(found.meta[EITHER] for found in placeholders.values())
    if kind(node) == "Identity":
        return operands(node)
    if (
        depth > _MOST_NODES_OF_TWO_RANKS
        or subgraphs(node)
        or kind(node).startswith(("Shape", "Seq"))
    ):
        build.set_inputs(*(value and settle(build, value) for value in node.inputs))
        return None
    condition = operand(next(iter(placeholders.values())), 0)

    def branch(side: int, inner: Builder) -> list[ir.Value]:
        chosen = {
            value: operand(found, 1 + side)
            for value, found in placeholders.items()
            if operand(found, 0) is condition
        }
        return _add_copies(inner, [node], chosen, [value for value in node.outputs if value.name])

    node.meta[DEPTH] = depth
    results = iter(build_if(build, condition, partial(branch, 0), partial(branch, 1)))
    return [next(results) if value.name else value for value in node.outputs]
