"""Values that follow from constants alone. TensorFlow computes them, when they are asked for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from compiler.errors import summarize
from compiler.frontends.tensorflow.cutting import load_graph
from compiler.frontends.tensorflow.nodes import UnsupportedFormError, numpy_type
from compiler.frontends.tensorflow.session import open_session
from compiler.frontends.tensorflow.writer import Tables

ALONE = "node"


class Constants:
    def __init__(self, tables: Tables) -> None:
        self._stored = tables.constants
        self._recipes: dict[str, tuple[Any, Sequence[str], int]] = {}
        self._computed: dict[str, NDArray[Any]] = {}

    def known(self, value: Any) -> NDArray[Any] | None:
        """Only what needs no computing."""
        return self._stored.get(value)

    def can_compute(self, operation: Any, inputs: Sequence[Any]) -> bool:
        return (
            all(value in self._stored or value in self._recipes for value in inputs)
            and not operation.op_def.is_stateful
            and not any(item.type.endswith(("func", "func)")) for item in operation.op_def.attr)
        )

    def remember(self, operation: Any, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        if inputs and self.can_compute(operation, inputs):
            for index, result in enumerate(results):
                if isinstance(result, str) and result not in inputs:
                    self._recipes[result] = operation, inputs, index

    def get(self, value: Any) -> NDArray[Any] | None:
        if value in self._stored or value not in self._recipes:
            return self._stored.get(value)
        if value not in self._computed:
            operation, inputs, index = self._recipes[value]
            self._computed[value] = self.compute(operation, inputs)[index]
        return self._computed[value]

    def compute(self, operation: Any, inputs: Sequence[Any]) -> list[NDArray[Any]]:
        types = [numpy_type(tensor.dtype) for tensor in operation.outputs]
        try:
            with open_session(graph_of(operation, list(map(self.get, inputs)))) as session:
                results = session.run([f"{ALONE}:{index}" for index in range(len(types))])
        except (tf.errors.OpError, ValueError) as error:
            raise UnsupportedFormError(f"constants it refuses ({summarize(error)})") from error
        return [np.asarray(array).view(dtype) for array, dtype in zip(results, types, strict=True)]


def graph_of(operation: Any, arrays: Sequence[NDArray[Any] | None]) -> Any:
    """The node alone. Its inputs are named by their positions, and are placeholders where None."""
    graph_def = tf.compat.v1.GraphDef(versions=operation.graph.graph_def_versions)
    for index, (tensor, array) in enumerate(zip(operation.inputs, arrays, strict=True)):
        node = graph_def.node.add(name=str(index), op="Placeholder" if array is None else "Const")
        node.attr["dtype"].type = tensor.dtype.as_datatype_enum
        if array is None:
            node.attr["shape"].shape.CopyFrom(tensor.shape.as_proto())
        else:
            stored = node.attr["value"].tensor
            stored.dtype, stored.tensor_content = tensor.dtype.as_datatype_enum, array.tobytes()
            stored.tensor_shape.CopyFrom(tf.TensorShape(array.shape).as_proto())
    node = graph_def.node.add(name=ALONE, op=operation.type, input=map(str, range(len(arrays))))
    for name, value in operation.node_def.attr.items():
        if not name.startswith("_"):
            node.attr[name].CopyFrom(value)
    return load_graph(graph_def)
