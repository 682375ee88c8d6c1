"""Infer every type and shape, and compute what does not depend on the inputs' numbers.

The two go together, node by node: a shape may come from a constant that comes from a shape.
"""

import onnx_ir as ir

from compiler.passes.editing import Builder, fresh_name
from compiler.passes.evaluation import evaluate
from compiler.passes.inference import infer_outputs
from compiler.passes.values import constant, dtype_of, kind, operand, operands


def fold_constants(model: ir.Model) -> None:
    for value in model.graph.initializers.values():
        _type_from_tensor(value)
    for node in model.graph:
        _fold(model.graph, node)


def _type_from_tensor(value: ir.Value) -> None:
    if value.const_value is not None:
        value.type = ir.TensorType(value.const_value.dtype)
        value.shape = ir.Shape(value.const_value.shape.numpy())


def _fold(graph: ir.Graph, node: ir.Node) -> None:
    build = Builder(graph, node)
    if kind(node) == "If" and (condition := constant(operand(node, 0))) is not None:
        branch = node.attributes["then_branch" if condition.item() else "else_branch"].as_graph()
        _inline(graph, node, branch)
        return
    if kind(node) == "CastLike" and operand(node, 1).dtype is not None:
        # Only the second operand's type matters, so this folds even where that is an activation.
        build.replace([build.op("Cast", operand(node, 0), to=int(dtype_of(operand(node, 1))))])
        return
    infer_outputs(node)
    results = evaluate(node)
    if results is not None:
        sources = operands(node)
        build.replace([build.constant(array) for array in results])
        for value in sources:  # free the memory as we go
            if value.is_initializer() and not value.uses() and not value.is_graph_output():
                graph.initializers.pop(str(value.name))


def _inline(graph: ir.Graph, choice: ir.Node, branch: ir.Graph) -> None:
    # The copies stand in for the branch's results, which folding may replace.
    copies = [ir.node("Identity", [value], outputs=[ir.val("result")]) for value in branch.outputs]
    branch.outputs.clear()
    for name in list(branch.initializers):
        value = branch.initializers.pop(name)
        value.name = fresh_name(graph, name)
        _type_from_tensor(value)
        graph.register_initializer(value)
    nodes = list(branch)
    branch.remove(nodes)
    nodes += copies
    for node in nodes:
        node.name = fresh_name(graph, node.name or choice.name)
        for value in node.outputs:
            value.name = value.name and fresh_name(graph, value.name)
    graph.insert_before(choice, nodes)
    Builder(graph, choice).replace([copy.outputs[0] for copy in copies])
    for node in nodes:
        _fold(graph, node)
