"""Questions that passes ask about values and nodes."""

import re
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from compiler import dims
from compiler.dims import Shape
from compiler.errors import CompileError
from compiler.shapes import DOMAIN, known_shape

Array = NDArray[Any]
SIZES_NODE, READ_NODE, REQUIRE_NODE = (f"{DOMAIN}.{n}" for n in ("Sizes", "ReadSizes", "Require"))
# Ends the names that passes make.
SUFFIX = re.compile(r"#\d+$")
# Keys of a node's `meta`: the new symbols in its outputs, and why it was left unresolved.
BINDS, REFUSAL = "binds", "refusal"


class ShapeError(CompileError):
    """A node cannot run on inputs of these shapes."""


class OpenFormError(Exception):
    """A node's result has no rank that we can know. The message completes "Reshape with ..."."""


def kind(node: ir.Node | None) -> str:
    """The operator's name, qualified unless it is a standard one."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def operand(node: ir.Node, index: int) -> ir.Value:
    value = optional_operand(node, index)
    if value is None:
        raise ValueError(f"{node.op_type} node {node.name!r} lacks input {index}")
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def label_of(node: ir.Node) -> str:
    return f"{node.op_type} node {SUFFIX.sub('', node.name or '')!r}"


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def attributes(node: ir.Node) -> dict[str, Any]:
    """All attributes, in the form that `Builder.op` takes to make a similar node."""
    return dict(node.attributes)


def constant(value: ir.Value | None) -> Array | None:
    """The value's numbers, where they are known at compile time. Do not write to them."""
    if value is None or value.const_value is None:
        return None
    return np.asarray(value.const_value.numpy())


def integers(value: ir.Value | None) -> list[int] | None:
    array = constant(value)
    return None if array is None else [int(item) for item in array.reshape(-1)]


def is_static(value: ir.Value) -> bool:
    return value.dtype is not None and value.shape is not None and value.shape.is_static()


def is_known(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and known_shape(value) is not None


def is_resolved(node: ir.Node) -> bool:
    """Whether every tensor around the node has a shape. Rewrites leave other nodes alone."""
    named_outputs = [value for value in node.outputs if value.name]
    return all(is_known(value) for value in (*operands(node), *named_outputs))


def shape_of(value: ir.Value) -> Shape:
    shape = known_shape(value)
    if shape is None:
        raise ValueError(f"the shape of {value.name!r} is unknown")
    return shape


def size_of(value: ir.Value) -> dims.Dim:
    return dims.product(shape_of(value))


def rank_of(value: ir.Value) -> int:
    return len(shape_of(value))


def dtype_of(value: ir.Value) -> ir.DataType:
    if value.dtype is None:
        raise ValueError(f"the type of {value.name!r} is unknown")
    return value.dtype


def axis_of(node: ir.Node, default: int) -> int:
    """The `axis` attribute, counted from the front of the first operand."""
    axis = int(attribute(node, "axis", default))
    return axis + rank_of(operand(node, 0)) if axis < 0 else axis


def producer(value: ir.Value, *kinds: str) -> ir.Node | None:
    """The node that makes the value, if it is resolved and of one of these kinds."""
    node = value.producer()
    return node if node is not None and kind(node) in kinds and is_resolved(node) else None


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def has_one_use(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    graphs: list[ir.Graph] = []
    for item in node.attributes.values():
        if item.type == ir.AttributeType.GRAPH:
            graphs.append(item.as_graph())
        elif item.type == ir.AttributeType.GRAPHS:
            graphs.extend(item.as_graphs())
    return graphs
