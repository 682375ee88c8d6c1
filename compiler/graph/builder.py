"""`Builder`, which adds typed nodes to a graph, and the functions that apply rewrite rules.

A rule gets a builder that is anchored at a node, and returns what replaces the node's outputs::

    def _swish(build: Builder, node: ir.Node) -> ir.Value:
        source = operand(node, 0)
        return build.op("Mul", source, build.op("Sigmoid", source))
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from compiler.graph import dims, shapes
from compiler.graph.dims import Dim
from compiler.graph.editing import Operand, fresh_name, is_fresh, remove
from compiler.graph.inference.constant_folding import evaluate
from compiler.graph.inference.data_propagation import propagate_data
from compiler.graph.inference.infer import infer_outputs
from compiler.graph.inference.lower_bounds import lower_bounds_of
from compiler.graph.inference.slices import SPANS, Span, as_span
from compiler.graph.shapes import ShapeError
from compiler.graph.values import (
    Array,
    dtype_of,
    is_known,
    is_resolved,
    is_static,
    is_used,
    kind_of,
    label_of,
    producer,
    shape_of,
    subgraphs,
)

# Returns the values that replace the node's outputs, or None to keep the node.
Rule = Callable[["Builder", ir.Node], ir.Value | Sequence[ir.Value] | None]


class Builder:
    """Adds nodes just before an anchor node, and names them after it.

    The graph stays topologically sorted. New nodes get types and shapes at once, and are folded
    where their results are known at compile time. `graph` is the model's main graph, which holds
    every constant; the anchor may be in a subgraph.
    """

    def __init__(self, graph: ir.Graph, anchor: ir.Node) -> None:
        self.graph = graph
        self.anchor = anchor
        self.lower_bounds = lower_bounds_of(graph)

    def constant(self, array: Array) -> ir.Value:
        """Add the array as an initializer of the main graph."""
        name = fresh_name(self.graph, self.anchor.name)
        # A transposed matrix stays a view, so that tied weights are held and stored once.
        order: Literal["C", "F"] = "F" if np.isfortran(np.asarray(array)) else "C"
        tensor = ir.tensor(np.asarray(array, order=order), name=name)
        value = ir.val(name, tensor.dtype, np.shape(array), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def sizes(self, items: Any, dtype: ir.DataType = ir.DataType.INT64) -> ir.Value:
        """Return a tensor that holds one dimension, or nested lists of dimensions.

        The tensor is a constant if all the dimensions are static.
        """
        array = np.array(items, object)
        array.flat[:] = [dims.canonical(item) for item in array.flat]
        if dims.is_static(*array.flat):
            return self.constant(array.astype(np.int64).astype(dtype.numpy()))
        if dtype not in (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL):
            return self.cast(self.sizes(array), dtype)
        (value,) = self.node("Sizes", domain=shapes.DOMAIN).outputs
        value.dtype, value.shape, value.meta[shapes.SIZES] = dtype, ir.Shape(array.shape), array
        return value

    def require(self, condition: Dim, problem: str, *values: Dim) -> None:
        """Require a condition: raise `ShapeError` if it is false, or check it at run time.

        `problem` continues a sentence that starts with the node's name, and each "{}" in it is
        replaced by one of `values`.
        """
        condition, label = dims.canonical(condition), label_of(self.anchor)
        if condition == 0:
            shown = (value if dims.is_static(value) else "?" for value in values)
            raise ShapeError(
                f"{label} {problem.format(*shown)}. If you passed --shape, the model may have "
                "been exported for one size only."
            )
        if not dims.is_static(condition) and not self.lower_bounds.implies(condition):
            if self.anchor.graph is self.graph:
                self.lower_bounds.learn(condition)
            message = f"{label.replace('{', '(').replace('}', ')')} {problem}."
            requirement = shapes.Requirement(condition, message, tuple(map(dims.canonical, values)))
            node = self.node("Require", domain=shapes.DOMAIN, outputs=0)
            node.meta[shapes.REQUIREMENT] = requirement

    def node(
        self, op_type: str, *inputs: Operand, outputs: int = 1, domain: str = "", **attributes: Any
    ) -> ir.Node:
        """Add a node without inferring its outputs. Attributes that are None are omitted."""
        name = fresh_name(self.graph, self.anchor.name)
        given = {key: item for key, item in attributes.items() if item is not None}
        results = [ir.val(fresh_name(self.graph, name) if i else name) for i in range(outputs)]
        node = ir.node(
            op_type, self._values(inputs), given, domain=domain, name=name, outputs=results
        )
        assert self.anchor.graph is not None
        self.anchor.graph.insert_before(self.anchor, node)
        return node

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """Add a node with one output, infer it, and return the output or its folded equivalent."""
        return self.ops(op_type, 1, *inputs, **attributes)[0]

    def ops(self, op_type: str, count: int, *inputs: Operand, **attributes: Any) -> list[ir.Value]:
        """Like `op`, for a node with `count` outputs."""
        node = self.node(op_type, *inputs, outputs=count, **attributes)
        infer_outputs(Builder(self.graph, node), node)
        return self._folded(node)

    def shaped(
        self, shape: Sequence[Dim], op_type: str, *inputs: Operand, **attributes: Any
    ) -> ir.Value:
        """Like `op`, but give the result this shape and the first operand's type."""
        return self._folded(self._shaped(shape, op_type, inputs, attributes))[0]

    def _shaped(
        self, shape: Sequence[Dim], op_type: str, inputs: Sequence[Operand], attributes: Any
    ) -> ir.Node:
        node = self.node(op_type, *inputs, **attributes)
        assert node.inputs[0] is not None
        node.outputs[0].dtype = dtype_of(node.inputs[0])
        node.outputs[0].shape = shapes.as_ir_shape(shape)
        return node

    def precompute(self, node: ir.Node) -> list[ir.Value] | None:
        """Return constants or `Sizes` equal to the node's outputs, if their elements are known."""
        if (results := evaluate(node)) is not None:
            return [self.constant(array) for array in results]
        tracked = propagate_data(Builder(self.graph, node), node)
        return None if tracked is None else [self.sizes(tracked, dtype_of(node.outputs[0]))]

    def _folded(self, node: ir.Node) -> list[ir.Value]:
        results = self.precompute(node)
        if results is not None:
            remove(node)
        return results or list(node.outputs)

    def _values(self, items: Sequence[Operand]) -> list[ir.Value | None]:
        values: list[ir.Value | None] = []
        for item in items:
            values.append(self._value(item, values[0] if values else None))
        while values and values[-1] is None:
            values.pop()
        return values

    def _value(self, item: Operand, first: ir.Value | None) -> ir.Value | None:
        if item is None or isinstance(item, ir.Value):
            return item
        if isinstance(item, np.ndarray) and item.dtype != object:
            return self.constant(item)
        if isinstance(item, np.ndarray | Sequence):
            return self.sizes(item)
        assert first is not None
        if isinstance(item, int | float):
            return self.constant(np.array(item, dtype_of(first).numpy()))
        return self.sizes(item, dtype_of(first))

    def set_inputs(self, *inputs: Operand) -> None:
        """Replace the anchor's inputs."""
        values = self._values(inputs)
        self.anchor.resize_inputs(len(values))
        for index, value in enumerate(values):
            self.anchor.replace_input_with(index, value)

    def reshape(self, value: ir.Value, shape: Sequence[Dim]) -> ir.Value:
        """Reshape the value, bypassing any Reshapes that produced it."""
        shape = tuple(map(dims.canonical, shape))
        while shape_of(value) != shape and (earlier := producer(value, "Reshape")):
            value = earlier.inputs[0] or value
        if shape_of(value) == shape:
            return value
        if dims.is_static(*shape, *shape_of(value)):
            return self.op("Reshape", value, shape, allowzero=1 if 0 in shape else None)
        return self.shaped(shape, "Reshape", value)

    def expand(self, value: ir.Value | Array, shape: Sequence[Dim]) -> ir.Value:
        """Broadcast the value to exactly this shape."""
        shape = tuple(map(dims.canonical, shape))
        return self.shaped(shape, "Expand", value, shape if dims.is_static(*shape) else None)

    def transpose(self, value: ir.Value, perm: Sequence[int]) -> ir.Value:
        """Transpose the value, merging with any Transposes that produced it."""
        while (earlier := producer(value, "Transpose")) and "perm" in earlier.attributes:
            perm = [earlier.attributes["perm"].as_ints()[axis] for axis in perm]
            value = earlier.inputs[0] or value
        if list(perm) == sorted(perm):
            return value
        return self.op("Transpose", value, perm=list(perm))

    def slice(self, value: ir.Value, ranges: Mapping[int, range | Span]) -> ir.Value:
        """Take the given indices along each given axis. The indices must be in range."""
        shape = shape_of(value)
        spans = [as_span(ranges.get(axis, Span(0, size))) for axis, size in enumerate(shape)]
        bounds = [
            (span.start, span.end(size), axis, span.step)
            for axis, (span, size) in enumerate(zip(spans, shape, strict=True))
            if span != Span(0, size)
        ]
        if not bounds:
            return value
        starts, ends, axes, steps = zip(*bounds, strict=True)
        inputs = (value, starts, ends if dims.is_static(*ends) else None, axes, steps)
        node = self._shaped([span.length for span in spans], "Slice", inputs, {})
        node.meta[SPANS] = spans
        return self._folded(node)[0]

    def arange(self, count: Dim, trailing: int = 0) -> ir.Value:
        """Return the int64 numbers 0 to `count - 1`, with `trailing` more axes of size 1."""
        indices = self.shaped((count,), "Range", *map(self.sizes, (0, count, 1)))
        return self.reshape(indices, (count, *[1] * trailing))

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Convert the value, unless it already has this type."""
        return value if value.dtype == dtype else self.op("Cast", value, to=int(dtype))

    def replace(self, results: Sequence[ir.Value]) -> None:
        """Remove the anchor, and make its users read `results`, which must be equivalent."""
        for old, new in zip(self.anchor.outputs, results, strict=False):
            if is_used(old):
                self._redirect_uses(old, new)
        remove(self.anchor)

    def _redirect_uses(self, old: ir.Value, new: ir.Value) -> None:
        if is_known(old) and is_known(new) and (old.dtype, old.shape) != (new.dtype, new.shape):
            if old.dtype != new.dtype or (is_static(old) and is_static(new)):
                raise ValueError(f"{new} cannot replace {old}")
            # The shapes are equal but are different expressions. Later nodes use the old ones.
            new = self.reshape(new, shape_of(old))
        is_local = new.producer() is not None and new.graph is self.anchor.graph
        if old.is_graph_output() and (not is_local or new.is_graph_output()):
            # Each graph output must be written by its own node in that graph.
            (copy,) = self.node("Identity", new).outputs
            copy.type, copy.shape, new = new.type, new.shape, copy
        if old.is_graph_output() or (
            is_fresh(self.graph, new.name)
            and not is_fresh(self.graph, old.name)
            and self.anchor.graph is self.graph
        ):
            new.name = old.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)


def resolved_nodes(
    graph: ir.Graph, scope: ir.Graph | None = None
) -> Iterator[tuple[Builder, ir.Node]]:
    """Yield each node whose shapes are known, in order, with a builder anchored at it.

    The nodes of a subgraph come before the node that owns it. Nodes that are added before the
    current one are not visited.
    """
    for node in graph if scope is None else scope:
        if is_resolved(node):
            for inner in subgraphs(node):
                yield from resolved_nodes(graph, inner)
            yield Builder(graph, node), node


def apply_rule(build: Builder, rule: Rule | None) -> bool:
    """Apply the rule to the builder's anchor, and return whether that replaced the anchor."""
    result = rule(build, build.anchor) if rule else None
    if result is None:
        return False
    results = [result] if isinstance(result, ir.Value) else result
    if any(is_used(value) for value in build.anchor.outputs[len(results) :]):
        return False
    build.replace(results)
    return True


def apply_rules(graph: ir.Graph, rules: Mapping[str, Rule]) -> None:
    """Apply to each resolved node the rule, if any, that `rules` has for its operator."""
    for build, node in resolved_nodes(graph):
        apply_rule(build, rules.get(kind_of(node)))
