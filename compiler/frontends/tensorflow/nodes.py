"""One TensorFlow node as its handler sees it, and the table of handlers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import tensorflow as tf
from numpy.typing import NDArray

from compiler.frontends.tensorflow.writer import Writer

if TYPE_CHECKING:
    from compiler.frontends.tensorflow.scopes import Scope


class UnsupportedFormError(Exception):
    """The message completes "Conv2D node 'x' with ..."."""


class Node(Writer):
    """Writes into its scope's graph."""

    def __init__(self, scope: Scope, operation: Any, inputs: list[Any]) -> None:
        super().__init__(scope.writer.tables)
        self.nodes = scope.writer.nodes
        self.scope = scope
        self.operation = operation
        self.type: str = operation.type
        # Names of ONNX values; tuples of them for tensor arrays and handles.
        self.inputs = inputs

    def attribute(self, name: str, default: Any = None) -> Any:
        try:
            value = self.operation.get_attr(name)
        except ValueError:
            return default
        return value.decode() if isinstance(value, bytes) else value

    def constant(self, index: int) -> NDArray[Any] | None:
        return self.scope.constant(self.operation.inputs[index])

    def fixed(self, index: int, what: str) -> Any:
        """A constant input, as Python's numbers."""
        array = self.constant(index)
        if array is None:
            raise UnsupportedFormError(f"{what} only known at run time")
        return array.tolist()

    def integers(self, index: int) -> str:
        """An input as int64."""
        array = self.scope.constants.known(self.inputs[index])
        return self.cast(self.inputs[index] if array is None else array)

    def shape(self, index: int) -> list[int | None] | None:
        """What TensorFlow knows of an input's shape."""
        shape = self.operation.inputs[index].shape
        return None if shape.rank is None else list(shape.as_list())

    def rank(self, value: str) -> str:
        """As a list of one number. The passes know it even where TensorFlow does not."""
        return self.sizes(self.sizes(value))

    def dtype(self, index: int = 0) -> np.dtype[Any]:
        return numpy_type(self.operation.inputs[index].dtype)

    def number(self, value: Any, like: int = 0) -> NDArray[Any]:
        return np.array(value, self.dtype(like))

    def as_result(self, value: Any, index: int = 0) -> str:
        return self.cast(value, onnx_type(self.operation.outputs[index].dtype))


def numpy_type(dtype: Any) -> np.dtype[Any]:
    if dtype in (tf.string, tf.variant, tf.resource) or dtype.is_complex:
        raise UnsupportedFormError(f"tensors of type {dtype.name}")
    found: np.dtype[Any] = np.dtype(
        dtype.name.removeprefix("q") if dtype.is_quantized else dtype.as_numpy_dtype
    )
    return found


def onnx_type(dtype: Any) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(numpy_type(dtype))


# Returns the node's result, or a list of its first results.
Handler = Callable[[Node], Any]
HANDLERS: dict[str, Handler] = {}


def converts(names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names.split(), handler))
        return handler

    return register
