"""Reading a node's attributes and constant operands."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from compiler.dims import Dim, Shape, canonical
from compiler.passes.values import SUFFIX
from compiler.shapes import DOMAIN, known_shape, sizes_of
from sdk.text import printable

_DTYPES = frozenset(
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()
)


class UnsupportedFormError(Exception):
    """A known operator in a form that has no kernel. The message completes "Conv with ..."."""


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def operand(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def constant_of(value: ir.Value | None) -> NDArray[Any] | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def constant_list(node: ir.Node, position: int, role: str) -> list[Any] | None:
    """An operand that must be known at compile time, or None where it is left out."""
    value = operand(node, position)
    if value is None:
        return None
    array = constant_of(value)
    if array is None:
        raise UnsupportedFormError(f"{role} computed at run time")
    return list(array.reshape(-1).tolist())


def size_list(node: ir.Node, position: int, role: str) -> list[Dim] | None:
    """An operand whose elements are constants or sizes, or None where it is left out."""
    value = operand(node, position)
    if value is None:
        return None
    sizes = sizes_of(value)
    if sizes is None:
        raise UnsupportedFormError(f"{role} computed at run time")
    return [canonical(size) for size in sizes.flat]


def dtype_of_value(value: ir.Value) -> str:
    if value.dtype is None:
        raise UnsupportedFormError("a value that is not a tensor")
    name = "string" if value.dtype == ir.DataType.STRING else value.dtype.numpy().name
    if name not in _DTYPES:
        raise UnsupportedFormError(f"{name} tensors")
    return name


def shape_of(value: ir.Value) -> Shape:
    shape = known_shape(value)
    if shape is None:
        raise UnsupportedFormError("a shape that cannot be worked out")
    return shape


def is_standard(node: ir.Node) -> bool:
    return node.domain in ("", "ai.onnx")


def kind_of(node: ir.Node) -> str:
    return node.op_type if is_standard(node) else f"{node.domain}.{node.op_type}"


def name_of(node: ir.Node) -> str:
    name = node.name or next((value.name for value in node.outputs), None) or ""
    return printable(SUFFIX.sub("", name))


def describe_node(node: ir.Node) -> str:
    """Our own operators are named after the node that they were made for."""
    return f"{'Node' if node.domain == DOMAIN else f'{node.op_type} node'} '{name_of(node)}'"
