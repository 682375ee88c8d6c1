"""Infer every type and shape, and compute what does not depend on the inputs' numbers.

The two go together, node by node: a shape may come from a constant that comes from a shape.
"""

from collections.abc import Iterable

import onnx_ir as ir

from compiler.passes import rewrite_open_forms
from compiler.passes.editing import Builder, apply_rule, fresh_name
from compiler.passes.inference import infer_outputs
from compiler.passes.reading import CUTS
from compiler.passes.values import (
    REFUSAL,
    OpenFormError,
    constant,
    dtype_of,
    is_known,
    is_resolved,
    kind,
    operand,
    operands,
)


def fold_constants(model: ir.Model) -> None:
    graph = model.graph
    for inner in graph.subgraphs():
        for name in list(inner.initializers):
            value = inner.initializers.pop(name)
            value.name = fresh_name(graph, name)
            graph.register_initializer(value)
    for value in graph.initializers.values():
        if value.const_value is not None:
            value.type = ir.TensorType(value.const_value.dtype)
            value.shape = ir.Shape(value.const_value.shape.numpy())
    _fold_graph(graph, graph)


def _fold_graph(graph: ir.Graph, scope: ir.Graph) -> None:
    scope.meta[CUTS] = {}
    _fold_nodes(graph, scope)
    del scope.meta[CUTS]


def _fold_nodes(graph: ir.Graph, nodes: Iterable[ir.Node]) -> None:
    for node in nodes:
        try:
            _fold(Builder(graph, node), node)
        except OpenFormError as form:
            node.meta[REFUSAL] = str(form)


def _fold(build: Builder, node: ir.Node) -> None:
    graph = build.graph
    if kind(node) == "If" and (condition := constant(operand(node, 0))) is not None:
        branch = node.attributes["then_branch" if condition.item() else "else_branch"].as_graph()
        _inline(graph, node, branch)
        return
    if kind(node) == "CastLike" and operand(node, 1).dtype is not None:
        # Only the second operand's type matters, so this folds even where that is an activation.
        build.replace([build.op("Cast", operand(node, 0), to=int(dtype_of(operand(node, 1))))])
        return
    is_ready = not is_resolved(node) and all(map(is_known, operands(node)))
    if is_ready and apply_rule(build, rewrite_open_forms.RULES.get(kind(node))):
        return
    infer_outputs(build, node)
    results = build.precompute(node)
    if results is not None:
        sources = operands(node)
        build.replace(results)
        for value in sources:  # free the memory as we go
            if value.is_initializer() and not value.uses() and not value.is_graph_output():
                graph.initializers.pop(str(value.name))


def _inline(graph: ir.Graph, choice: ir.Node, branch: ir.Graph) -> None:
    # The copies stand in for the branch's results, which folding may replace.
    copies = [ir.node("Identity", [value], outputs=[ir.val("result")]) for value in branch.outputs]
    branch.outputs.clear()
    nodes = list(branch)
    branch.remove(nodes)
    nodes += copies
    for node in nodes:
        node.name = fresh_name(graph, node.name or choice.name)
        for value in node.outputs:
            value.name = value.name and fresh_name(graph, value.name)
    graph.insert_before(choice, nodes)
    Builder(graph, choice).replace([copy.outputs[0] for copy in copies])
    _fold_nodes(graph, nodes)
