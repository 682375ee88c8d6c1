"""Writes an opset 11 graph one node at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Writer:
    """Tensors are names. Any other operand becomes a constant; Python's floats become float32."""

    def __init__(self, inputs: list[onnx.ValueInfoProto], prefix: str = "") -> None:
        self.inputs = inputs
        self.nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._prefix = prefix

    def op(self, op_type: str, *operands: Any, results: int = 1, **attributes: Any) -> str:
        """Returns the name of the node's last result."""
        name = f"{self._prefix}{op_type}_{len(self.nodes)}"
        inputs = [item if isinstance(item, str) else self._constant(item) for item in operands]
        outputs = [f"{name}:{index}" for index in range(results)]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs[-1]

    def graph(self, outputs: Sequence[onnx.ValueInfoProto]) -> onnx.GraphProto:
        name = f"{self._prefix}graph"
        return helper.make_graph(self.nodes, name, self.inputs, outputs, self._constants)

    def model(self, outputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", 11)]
        return helper.make_model(self.graph(outputs), opset_imports=opsets, ir_version=6)

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        name = f"{self._prefix}constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(array, name))
        return name
