"""The source's own answers, from LiteRT."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from compiler.errors import CompileError
from compiler.frontends.imported import Tensors
from compiler.frontends.tflite.model import DETECTION, Array, Model, Operator, Tensor
from sdk.text import printable

# LiteRT's integer kernels for these work in short fixed-point numbers or coarse tables, and miss
# the right answer by more than a step. Between forced tensors they run in floats.
_APPROXIMATED = frozenset(
    "DIV HARD_SWISH L2_NORMALIZATION RESIZE_BILINEAR RSQRT SQUARED_DIFFERENCE".split()
)
_APPROXIMATED_IN_16_BITS = frozenset("EXP GELU LOG LOG_SOFTMAX LOGISTIC SOFTMAX TANH".split())


class LiteRtReference:
    """Runs the operators that lead to the tensors asked for, on LiteRT's built-in kernels."""

    framework = "LiteRT"

    def __init__(self, model: Model, main: int) -> None:
        self._model, self._main = model, main
        self._graph = model.graphs[main]
        self._by_name = {tensor.name: tensor for tensor in self._graph.tensors}
        self._excerpts: dict[object, _Excerpt] = {}
        self.last_refusal = ""

    def run(
        self, feeds: Tensors, names: Sequence[str], forced: Tensors, patience: float | None = None
    ) -> dict[str, Array]:
        """LiteRT cannot be interrupted, so `patience` has no effect."""
        wanted = [self._by_name[name] for name in dict.fromkeys(names)]
        if not wanted:
            return {}
        key = tuple(names), tuple(forced)
        if key not in self._excerpts:
            stand_ins = [self._by_name[name] for name in forced]
            self._excerpts = {key: _Excerpt(self._model, self._main, wanted, stand_ins)}
        try:
            return self._excerpts[key].run(feeds, forced)
        except (RuntimeError, ValueError) as error:
            self.last_refusal = printable(" ".join(str(error).split()))
            raise CompileError(
                "LiteRT, the reference for verification, cannot run the source model: "
                f"{self.last_refusal} Fix the model, or pass --no-verify to compile it "
                "unchecked."
            ) from error


class _Excerpt:
    """A copy of the model with other outputs, and a further input for each forced tensor."""

    def __init__(
        self, model: Model, main: int, wanted: Sequence[Tensor], forced: Sequence[Tensor]
    ) -> None:
        source = model.graphs[main]
        self._model = copy.copy(model.stored)
        self._model.operatorCodes = list(self._model.operatorCodes)
        self._graph = graph = schema.SubGraphT()
        graph.tensors, graph.operators = [tensor.stored for tensor in source.tensors], []
        self._wanted = {tensor.name: tensor.index for tensor in wanted}
        self._inputs = {tensor.name: tensor.index for tensor in source.inputs}
        self._forced = {tensor.name: self._add_tensor(tensor) for tensor in forced}
        graph.inputs = [*self._inputs.values(), *self._forced.values()]
        graph.outputs = list(self._wanted.values())
        operators = source.leading_to(wanted, set(forced))
        for operator in operators:
            self._add_operator(operator)
        self._detections = [t.index for op in operators if op.kind == DETECTION for t in op.outputs]

        # The excerpt comes first, as the graph that runs. Only If and While need any other.
        subgraphs = list(self._model.subgraphs)
        has_calls = any(operator.kind in ("IF", "WHILE") for operator in operators)
        self._model.subgraphs = [graph, *(subgraphs[1:] if has_calls else ())]
        self._model.signatureDefs = self._model.metadata = None
        used = {op.opcodeIndex for each in self._model.subgraphs for op in each.operators or ()}
        self._model.operatorCodes = [
            code if index in used else schema.OperatorCodeT()
            for index, code in enumerate(self._model.operatorCodes)
        ]
        builder = flatbuffers.Builder()
        builder.Finish(self._model.Pack(builder), file_identifier=b"TFL3")
        self._content = bytes(builder.Output())

    def run(self, feeds: Tensors, forced: Tensors) -> dict[str, Array]:
        interpreter = Interpreter(
            model_content=self._content,
            num_threads=1,
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
            experimental_preserve_all_tensors=bool(self._detections),
        )
        arrays = _by_index(self._inputs, feeds) | _by_index(self._forced, forced)
        for index, array in arrays.items():
            interpreter.resize_tensor_input(index, np.array(array.shape, np.int32))
        interpreter.allocate_tensors()
        for index, array in arrays.items():
            interpreter.set_tensor(index, array)
        for index in self._detections:  # fast NMS leaves unused rows as it finds them
            interpreter.tensor(index)().fill(0)
        interpreter.invoke()
        return {name: np.asarray(interpreter.get_tensor(i)) for name, i in self._wanted.items()}

    def _add_operator(self, operator: Operator) -> None:
        stored = copy.copy(operator.stored)
        stored.inputs = [self._forced.get(t.name, t.index) if t else -1 for t in operator.inputs]
        result = operator.outputs[0]
        in_floats = bool(self._forced) and _is_approximated(operator)
        for place, tensor in enumerate(operator.inputs):
            # LiteRT would otherwise quantize the data of a layer that has integer weights.
            if tensor and (
                tensor is operator.quantized_weights or (in_floats and tensor.is_quantized)
            ):
                real = self._add_tensor(tensor, as_float=True)
                self._convert(schema.BuiltinOperator.DEQUANTIZE, stored.inputs[place], real)
                stored.inputs[place] = real
        self._graph.operators.append(stored)
        if in_floats:
            stored.outputs = [self._add_tensor(result, as_float=True)]
            self._convert(schema.BuiltinOperator.QUANTIZE, stored.outputs[0], result.index)

    def _add_tensor(self, like: Tensor, as_float: bool = False) -> int:
        tensor = copy.copy(like.stored)
        tensor.buffer = 0
        if as_float:
            tensor.type, tensor.quantization = schema.TensorType.FLOAT32, None
        self._graph.tensors.append(tensor)
        return len(self._graph.tensors) - 1

    def _convert(self, builtin: int, source: int, result: int) -> None:
        code: Any = schema.OperatorCodeT()
        code.builtinCode = code.deprecatedBuiltinCode = builtin
        operator: Any = schema.OperatorT()
        operator.opcodeIndex = len(self._model.operatorCodes)
        operator.inputs, operator.outputs = [source], [result]
        self._model.operatorCodes.append(code)
        self._graph.operators.append(operator)


def _is_approximated(operator: Operator) -> bool:
    result = operator.outputs[0]
    in_16_bits = result.stored.type == schema.TensorType.INT16
    listed = operator.kind in _APPROXIMATED_IN_16_BITS and in_16_bits
    return result.is_quantized and (listed or operator.kind in _APPROXIMATED)


def _by_index(indices: Mapping[str, int], arrays: Tensors) -> dict[int, Array]:
    return {i: np.asarray(arrays[name], order="C") for name, i in indices.items() if name in arrays}
