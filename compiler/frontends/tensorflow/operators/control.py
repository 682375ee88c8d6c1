"""Loops, branches and calls: TensorFlow 1's, made of Switch and Merge, and 2's, of functions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from tensorflow.python.ops.control_flow_util_v2 import get_func_graph

from compiler.frontends.tensorflow.frames import entry_of, origin_of
from compiler.frontends.tensorflow.nodes import Node, UnsupportedFormError, converts
from compiler.frontends.tensorflow.writer import Writer

Branch = Callable[[Writer], list[Any]]
Step = Callable[[Writer, list[Any]], list[Any]]


def _flat(values: Iterable[Any]) -> list[str]:
    return [name for value in values for name in ([value] if isinstance(value, str) else value)]


def _regroup(names: Iterator[str], models: Iterable[Any]) -> list[Any]:
    return [next(names) if isinstance(m, str) else tuple(next(names) for _ in m) for m in models]


def write_if(writer: Writer, condition: str, then: Branch, otherwise: Branch) -> list[Any]:
    graphs = {}
    for name, branch in (("then_branch", then), ("else_branch", otherwise)):
        inner = Writer(writer.tables)
        results = branch(inner)
        graphs[name] = inner.subgraph([], _flat(results))
    return _regroup(iter(writer.ops(len(_flat(results)), "If", condition, **graphs)), results)


def write_while(writer: Writer, initial: list[Any], condition: Step, body: Step) -> list[Any]:
    inner, starts = Writer(writer.tables), _flat(initial)
    names = [writer.tables.fresh_name() for _ in range(2 + len(starts))]
    after = body(inner, _regroup(iter(names[2:]), initial))
    graph = inner.subgraph(names, [*condition(inner, after), *_flat(after)])
    ends = writer.ops(len(starts), "Loop", None, *condition(writer, initial), *starts, body=graph)
    return _regroup(iter(ends), initial)


@converts("Enter NextIteration LoopCond")
def _pass_on(node: Node) -> Any:
    return node.inputs[0]


@converts("OptionalNone OptionalFromValue")
def _optional(_: Node) -> Any:
    """What a branch keeps for its gradient. Reading it back has no handler."""
    return ()


@converts("Switch")
def _switch(node: Node) -> Any:
    return [node.inputs[0]] * 2


@converts("Exit")
def _exit(node: Node) -> Any:
    scope, frames = node.scope, node.scope.frames
    frame = frames.owners[node.operation.name]
    merges = frames.variables[frame]

    def step(tensors: Sequence[Any], writer: Writer, values: list[Any]) -> list[Any]:
        bound = {merge.outputs[0].name: v for merge, v in zip(merges, values, strict=True)}
        return list(map(scope.inside((frame, None), writer, bound).value, tensors))

    initial = [scope.value(entry_of(merge).inputs[0]) for merge in merges]
    nexts = [t for merge in merges for t in merge.inputs if t.op.type != "Enter"]
    condition = partial(step, [frames.conditions[frame]])
    ends = write_while(node, initial, condition, partial(step, nexts))
    for exit_node, merge in frames.exits[frame]:
        scope.values[exit_node.outputs[0].name] = ends[merges.index(merge)]
    return scope.values[node.operation.outputs[0].name]


@converts("Merge")
def _merge(node: Node) -> Any:
    scope, frames, operation = node.scope, node.scope.frames, node.operation
    if len(operation.inputs) == 1:
        return [scope.value(operation.inputs[0]), node.value(np.int32(0))]
    if operation.name not in frames.owners:
        raise UnsupportedFormError("inputs that are not the two sides of one condition")
    key = frames.owners[operation.name]
    # One If gives all the results of a branching, unless one of them needs another.
    merges = [operation] if key in scope.open else frames.merges[key]
    predicate = frames.graph.get_tensor_by_name(key[0])

    def branch(side: int, writer: Writer) -> list[Any]:
        inner = scope.inside((key[0], side), writer, {})
        tensors = (t for m in merges for t in m.inputs if (key[0], side) in frames.guards_of(t))
        return list(map(inner.value, tensors))

    scope.open.add(key)
    if (known := scope.constant(predicate)) is not None:
        results = branch(int(known), node)
    else:
        results = write_if(node, scope.value(predicate), partial(branch, 1), partial(branch, 0))
    scope.open.discard(key)
    for merge, result in zip(merges, results, strict=True):
        scope.values[merge.outputs[0].name] = result
    return scope.values[operation.outputs[0].name]


def _function(node: Node, name: str, tensors: Iterable[Any]) -> Any:
    return get_func_graph(node.operation, [tensor.shape for tensor in tensors], name)


@converts("PartitionedCall StatefulPartitionedCall")
def _call(node: Node) -> Any:
    name = node.attribute("f").name if node.type.endswith("PartitionedCall") else node.type
    return node.scope.call(_function(node, name, node.operation.inputs), node, node.inputs)


def _branch(node: Node, name: str) -> Branch:
    function = _function(node, name, node.operation.inputs[1:])
    return lambda writer: node.scope.call(function, writer, node.inputs[1:])


@converts("If StatelessIf")
def _if(node: Node) -> Any:
    then, otherwise = (_branch(node, node.attribute(f"{s}_branch").name) for s in ("then", "else"))
    if (known := node.constant(0)) is not None:
        return then(node) if known else otherwise(node)
    condition = node.inputs[0]
    if node.dtype() != np.bool_:
        condition = node.op("Not", node.op("Equal", condition, node.number(0)))
    return write_if(node, condition, then, otherwise)


@converts("Case StatelessCase")
def _case(node: Node) -> Any:
    """The last branch also takes every index that is out of range."""
    branches = [_branch(node, function.name) for function in node.attribute("branches")]

    def choose(index: int, writer: Writer) -> list[Any]:
        if index == len(branches) - 1:
            return branches[index](writer)
        is_chosen = writer.op("Equal", node.inputs[0], node.number(index))
        return write_if(writer, is_chosen, branches[index], partial(choose, index + 1))

    return choose(0, node)


@converts("While StatelessWhile")
def _while(node: Node) -> Any:
    condition, body = (
        _function(node, node.attribute(name).name, node.operation.outputs)
        for name in ("cond", "body")
    )
    # What the body captures is handed on unchanged, and stays a constant if it is one.
    changing = [i for i, end in enumerate(body.outputs) if origin_of(end) is not body.inputs[i]]
    changing = [
        i for i in changing if not _is_unread_list(node.operation.outputs[i], body, condition, i)
    ]

    def with_captures(values: Sequence[Any]) -> list[Any]:
        changed = dict(zip(changing, values, strict=True))
        return [changed.get(index, value) for index, value in enumerate(node.inputs)]

    def go_on(writer: Writer, values: list[Any]) -> list[Any]:
        return node.scope.call(condition, writer, with_captures(values))

    def turn(writer: Writer, values: list[Any]) -> list[Any]:
        wanted = [body.outputs[index] for index in changing]
        return node.scope.call(body, writer, with_captures(values), wanted)

    return with_captures(write_while(node, [node.inputs[i] for i in changing], go_on, turn))


def _is_unread_list(result: Any, body: Any, condition: Any, index: int) -> bool:
    """Such as those in which a loop keeps each turn's values for a gradient."""
    maker = origin_of(body.outputs[index]).op
    return (
        maker.type == "TensorListPushBack"
        and body.inputs[index].consumers() == [maker]
        and all(user.type == "Identity" for user in maker.outputs[0].consumers())
        and not (result.consumers() or condition.inputs[index].consumers())
        and not any(result is end for end in getattr(result.graph, "outputs", ()))
    )
