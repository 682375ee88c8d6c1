"""Writes the nodes of one ONNX graph. A value is its name."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

OPSET = 18
INT64, INT32, FLOAT = onnx.TensorProto.INT64, onnx.TensorProto.INT32, onnx.TensorProto.FLOAT
# A value, None for one that is left out, or a constant: Python's numbers are int64 or float32.
Operand = Any


class Tables:
    """What a graph shares with the graphs inside it."""

    def __init__(self) -> None:
        self.constants: dict[str, NDArray[Any]] = {}
        # Names that are made up start with this: the source node's, so that messages lead there.
        self.stem = "graph"
        self._count = 0

    def fresh_name(self) -> str:
        self._count += 1
        return f"{self.stem}#{self._count}"


class Writer:
    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self.nodes: list[onnx.NodeProto] = []

    def value(self, operand: Operand) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        array = np.asarray(operand)
        if not isinstance(operand, np.ndarray | np.generic) and array.dtype == np.float64:
            array = array.astype(np.float32 if array.size else np.int64)
        name = self.tables.fresh_name()
        self.tables.constants[name] = array
        return name

    def ops(self, count: int, op_type: str, *operands: Operand, **attributes: Any) -> list[str]:
        results = [self.tables.fresh_name() for _ in range(count)]
        inputs = [self.value(operand) for operand in operands]
        node = onnx.helper.make_node(op_type, inputs, results, self.tables.stem, **attributes)
        self.nodes.append(node)
        return results

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> str:
        return self.ops(1, op_type, *operands, **attributes)[0]

    def cast(self, operand: Operand, to: int = INT64) -> str:
        name = self.value(operand)
        if name in self.tables.constants:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(to)
            return self.value(self.tables.constants[name].astype(dtype))
        return self.op("Cast", name, to=to)

    def reshape(self, operand: Operand, shape: Operand) -> str:
        return self.op("Reshape", operand, shape, allowzero=1)

    def join(self, *parts: Operand, axis: int = 0) -> str:
        return self.op("Concat", *parts, axis=axis)

    def sizes(self, value: str, start: int = 0, end: int | None = None) -> str:
        return self.op("Shape", value, start=start, end=end)

    def size(self, value: str, axis: int) -> str:
        return self.op("Gather", self.sizes(value), axis)

    def count_to(self, count: Operand) -> str:
        return self.op("Range", 0, count, 1)

    def subgraph(self, inputs: Iterable[str], results: Sequence[Operand]) -> onnx.GraphProto:
        outputs = [self.op("Identity", result) for result in results]
        return onnx.GraphProto(
            name=self.tables.fresh_name(),
            node=self.nodes,
            input=[onnx.ValueInfoProto(name=name) for name in inputs],
            output=[onnx.ValueInfoProto(name=name) for name in outputs],
        )
