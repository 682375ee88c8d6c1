"""Reading a node's attributes and constant operands."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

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


def dtype_of_value(value: ir.Value) -> str:
    if value.dtype is None:
        raise UnsupportedFormError("a value that is not a tensor")
    name = "string" if value.dtype == ir.DataType.STRING else value.dtype.numpy().name
    if name not in _DTYPES:
        raise UnsupportedFormError(f"{name} tensors")
    return name


def has_static_shape(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.is_static()


def shape_of(value: ir.Value) -> tuple[Any, ...]:
    if value.shape is None or not value.shape.is_static():
        raise UnsupportedFormError("a shape that is only known at run time")
    return tuple(value.shape)


def is_standard(node: ir.Node) -> bool:
    return node.domain in ("", "ai.onnx")
