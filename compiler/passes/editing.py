"""Changing a graph while keeping it sorted, typed and truthfully named."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from compiler.passes.evaluation import evaluate
from compiler.passes.inference import infer_outputs
from compiler.passes.values import (
    Array,
    dtype_of,
    is_resolved,
    is_static,
    is_used,
    kind,
    producer,
    shape_of,
    subgraphs,
)

# A number takes the type of the first operand; a list or tuple of integers is int64.
Operand = ir.Value | Array | Sequence[int] | float | None
# Returns what replaces the node's outputs, or None to leave the node.
Rule = Callable[["Builder", ir.Node], ir.Value | Sequence[ir.Value] | None]

_SUFFIX = re.compile(r"#\d+$")


class _Names:
    """Hands out names that nothing in the source has, in any of its subgraphs."""

    def __init__(self, graph: ir.Graph) -> None:
        self._taken = {node.name for node in graph.all_nodes()}
        for scope in (graph, *graph.subgraphs()):
            self._taken.update(scope.initializers, (value.name for value in scope.inputs))
            self._taken.update(value.name for node in scope for value in node.outputs)
        self._counter = itertools.count(1)
        self.issued: set[str] = set()

    def fresh(self, stem: str | None) -> str:
        stem = _SUFFIX.sub("", stem or "")
        name = next(n for i in self._counter if (n := f"{stem}#{i}") not in self._taken)
        self.issued.add(name)
        return name


def _names(graph: ir.Graph) -> _Names:
    if "names" not in graph.meta:
        graph.meta["names"] = _Names(graph)
    names: _Names = graph.meta["names"]
    return names


def fresh_name(graph: ir.Graph, stem: str | None) -> str:
    return _names(graph).fresh(stem)


class Builder:
    """Adds nodes just before an anchor node, and names them after it."""

    def __init__(self, graph: ir.Graph, anchor: ir.Node) -> None:
        self.graph = graph
        self._anchor = anchor

    def constant(self, array: Array) -> ir.Value:
        name = fresh_name(self.graph, self._anchor.name)
        tensor = ir.tensor(np.asarray(array, order="C"), name=name)
        value = ir.val(name, tensor.dtype, np.shape(array), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """One typed result: a constant where the inputs are. None attributes are left out."""
        values: list[ir.Value | None] = []
        for item in inputs:
            values.append(self._value(item, values[0] if values else None))
        while values[-1] is None:
            values.pop()
        name = fresh_name(self.graph, self._anchor.name)
        given = {key: item for key, item in attributes.items() if item is not None}
        node = ir.node(op_type, values, given, name=name, outputs=[ir.val(name)])
        assert self._anchor.graph is not None
        self._anchor.graph.insert_before(self._anchor, node)
        infer_outputs(node)
        if (results := evaluate(node)) is not None:
            remove(node)
            return self.constant(results[0])
        return node.outputs[0]

    def _value(self, item: Operand, first: ir.Value | None) -> ir.Value | None:
        if item is None or isinstance(item, ir.Value):
            return item
        if isinstance(item, int | float):
            assert first is not None
            return self.constant(np.array(item, dtype_of(first).numpy()))
        return self.constant(item if isinstance(item, np.ndarray) else np.array(item, np.int64))

    def set_inputs(self, *inputs: Operand) -> None:
        """Give the anchor these inputs."""
        values = [self._value(item, self._anchor.inputs[0]) for item in inputs]
        while values[-1] is None:
            values.pop()
        self._anchor.resize_inputs(len(values))
        for index, value in enumerate(values):
            self._anchor.replace_input_with(index, value)

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        while earlier := producer(value, "Reshape"):
            value = earlier.inputs[0] or value
        if shape_of(value) == tuple(shape):
            return value
        return self.op("Reshape", value, list(shape), allowzero=1 if 0 in shape else None)

    def transpose(self, value: ir.Value, perm: Sequence[int]) -> ir.Value:
        while (earlier := producer(value, "Transpose")) and "perm" in earlier.attributes:
            perm = [earlier.attributes["perm"].as_ints()[axis] for axis in perm]
            value = earlier.inputs[0] or value
        if list(perm) == sorted(perm):
            return value
        return self.op("Transpose", value, perm=list(perm))

    def slice(self, value: ir.Value, ranges: Mapping[int, range]) -> ir.Value:
        """Take these indices along these axes."""
        shape = shape_of(value)
        bounds = []
        for axis, indices in sorted(ranges.items()):
            if indices == range(shape[axis]):
                continue
            if not indices:
                bounds.append((0, 0, axis, 1))
            elif len(indices) == 1 or indices.step > 0:
                step = indices.step if len(indices) > 1 else 1
                bounds.append((indices[0], indices[-1] + 1, axis, step))
            else:
                # Going backwards, -1 would mean the last element, not "past the first".
                end = indices[-1] - 1 if indices[-1] else -shape[axis] - 1
                bounds.append((indices[0], end, axis, indices.step))
        return self.op("Slice", value, *zip(*bounds, strict=True)) if bounds else value

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else self.op("Cast", value, to=int(dtype))

    def replace(self, results: Sequence[ir.Value]) -> None:
        """Remove the anchor in favour of values that hold the same numbers as its outputs."""
        for old, new in zip(self._anchor.outputs, results, strict=False):
            if is_used(old):
                self._take_over(old, new)
        remove(self._anchor)

    def _take_over(self, old: ir.Value, new: ir.Value) -> None:
        if is_static(old) and is_static(new) and (old.dtype, old.shape) != (new.dtype, new.shape):
            raise ValueError(f"{new} cannot replace {old}")
        if old.is_graph_output() and (new.producer() is None or new.is_graph_output()):
            # An output needs a node of its own to write it.
            name = fresh_name(self.graph, self._anchor.name)
            copy = ir.Value(name=name, type=new.type, shape=new.shape)
            self.graph.insert_before(
                self._anchor, ir.node("Identity", [new], name=name, outputs=[copy])
            )
            new = copy
        issued = _names(self.graph).issued
        if old.is_graph_output() or (new.name in issued and old.name not in issued):
            new.name = old.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)


def set_attributes(node: ir.Node, **attributes: Any) -> None:
    """Set attributes in place; None removes one."""
    for name, item in attributes.items():
        if item is None:
            node.attributes.pop(name, None)
        else:
            node.attributes[name] = ir.convenience.convert_attribute(name, item)


def remove(node: ir.Node) -> None:
    # Nodes in a subgraph would otherwise stay on as users of the values they capture.
    for user in (node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())):
        for index in range(len(user.inputs)):
            user.replace_input_with(index, None)
    assert node.graph is not None
    node.graph.remove(node)


def resolved_nodes(graph: ir.Graph) -> Iterator[tuple[Builder, ir.Node]]:
    """Each node with static tensors, in order. Nodes added before the current one are not met."""
    for node in graph:
        if is_resolved(node):
            yield Builder(graph, node), node


def apply_rules(graph: ir.Graph, rules: Mapping[str, Rule]) -> None:
    for build, node in resolved_nodes(graph):
        rule = rules.get(kind(node))
        result = rule(build, node) if rule else None
        if result is None:
            continue
        results = [result] if isinstance(result, ir.Value) else result
        if not any(is_used(value) for value in node.outputs[len(results) :]):
            build.replace(results)
