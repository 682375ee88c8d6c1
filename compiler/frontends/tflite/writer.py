"""Writes the nodes of one ONNX graph."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray

# A tensor's name, or a constant.
Value = str | NDArray[Any]


class Writer:
    """Operands may also be numpy scalars, or Python integers and lists of them, as int64."""

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self.numbers = numbers or itertools.count()
        # What new nodes and values are called after.
        self.stem = ""
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._renamable: str | None = None

    def fresh(self) -> str:
        return f"{self.stem}~{next(self.numbers)}"

    def ops(self, kind: str, count: int, *operands: Any, **attributes: Any) -> list[Value]:
        inputs = [self._name_of(operand) for operand in operands]
        outputs = [self.fresh() for _ in range(count)]
        self._nodes.append(onnx.helper.make_node(kind, inputs, outputs, outputs[0], **attributes))
        self._renamable = outputs[0]
        return [*outputs]

    def op(self, kind: str, *operands: Any, **attributes: Any) -> Value:
        return self.ops(kind, 1, *operands, **attributes)[0]

    def named(self, value: Value, name: str) -> str:
        """The value under this name. If it was only just made, its old name is gone."""
        if not (isinstance(value, str) and value == self._renamable):
            self.op("Identity", value)
        self._nodes[-1].output[0] = name
        self.keep_names()
        return name

    def keep_names(self) -> None:
        self._renamable = None

    def cast(self, value: Value, dtype: DTypeLike) -> Value:
        if not isinstance(value, str):
            return value.astype(dtype)
        return self.op("Cast", value, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        if not isinstance(value, str):
            return value.transpose(order)
        return self.op("Transpose", value, perm=list(order)) if len(order) > 1 else value

    def item(self, sizes: Value, index: int) -> Value:
        """One of a list of sizes, as a list."""
        return self.op("Gather", sizes, [index]) if isinstance(sizes, str) else sizes[[index]]

    def join(self, *parts: Value | list[int]) -> Value:
        """One list of sizes."""
        if any(isinstance(part, str) for part in parts):
            return self.op("Concat", *parts, axis=0)
        return np.concatenate([np.asarray(part, np.int64) for part in parts])

    def graph(
        self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
    ) -> onnx.GraphProto:
        return onnx.helper.make_graph(self._nodes, self.fresh(), inputs, outputs, self._constants)

    def _name_of(self, operand: Any) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        is_typed = isinstance(operand, np.ndarray | np.generic)
        array = np.asarray(operand, None if is_typed else np.int64)
        self._constants.append(onnx.numpy_helper.from_array(array, self.fresh()))
        return str(self._constants[-1].name)


def declare(
    name: str, dtype: DTypeLike, shape: Sequence[int | None] | None = None
) -> onnx.ValueInfoProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return onnx.helper.make_tensor_value_info(name, element, shape)
