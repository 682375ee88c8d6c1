"""Converts the operators of one TFLite graph.

A quantized tensor is held as float32 "steps": the stored integers less the zero point. Sums of
their products are exact in any order, so a model gives the same integers on every machine.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from compiler.frontends.tflite.model import Array, Model, Operator, Tensor, UnsupportedFormError
from compiler.frontends.tflite.writer import Value, Writer
from sdk.text import printable

# What a rule makes of quantized tensors. "real": it works on the numbers that they stand for.
# "moved" and "mixed": it copies or averages elements, so it works on steps where all of its tensors
# have one scale. "stored": it takes and gives the integers themselves.
Units = Literal["real", "moved", "mixed", "stored"]
Convert = Callable[["Call"], Value | list[Value]]

# By the number of a fused activation: none, ReLU, ReLU from -1 to 1, ReLU6.
_ACTIVATION_RANGES = {0: (-np.inf, np.inf), 1: (0, np.inf), 2: (-1, 1), 3: (0, 6)}


class Rule(NamedTuple):
    convert: Convert
    units: Units


RULES: dict[str, Rule] = {}


def converts(kinds: str, units: Units = "real") -> Callable[[Convert], Convert]:
    def register(convert: Convert) -> Convert:
        RULES.update(dict.fromkeys(kinds.split(), Rule(convert, units)))
        return convert

    return register


class Scope:
    def __init__(self, model: Model, writer: Writer, problems: list[str], is_main: bool) -> None:
        self.model, self.writer, self.problems = model, writer, problems
        # Only in the main graph do values take their tensors' names: others may be written twice.
        self._is_main = is_main
        self._stored: dict[Tensor, Value] = {}
        self._steps: dict[Tensor, Value] = {}

    def run(self, operators: Sequence[Operator]) -> None:
        for operator in operators:
            self.writer.stem = operator.outputs[0].name
            try:
                if operator.kind in RULES:
                    self._convert(operator, RULES[operator.kind])
                    continue
                detail = ": a TensorFlow operator" if operator.kind.startswith("Flex") else ""
            except UnsupportedFormError as form:
                detail = f" with {form}"
            node = f"{operator.kind} node '{operator.outputs[0].name}'"
            self.problems.append(printable(node + detail))
            self._stored.update({tensor: tensor.name for tensor in operator.outputs})

    def bind(self, tensor: Tensor, stored: Value) -> None:
        self._stored[tensor] = stored
        self.writer.keep_names()

    def stored(self, tensor: Tensor) -> Value:
        found = self._stored[tensor] if tensor in self._stored else tensor.constant()
        if found is None:
            raise UnsupportedFormError("a tensor that keeps state between runs, or has no data")
        return found

    def steps(self, tensor: Tensor) -> Value:
        if tensor in self._steps:
            return self._steps[tensor]
        numbers = self.writer.cast(self.stored(tensor), np.float32)
        assert tensor.quantization is not None
        zero_point = tensor.quantization.zero_point
        if isinstance(numbers, str):
            return self.writer.op("Sub", numbers, zero_point)
        return np.asarray(numbers - zero_point)

    def real(self, tensor: Tensor) -> Value:
        if tensor.quantization is None:
            return self.stored(tensor)
        steps, scale = self.steps(tensor), tensor.quantization.scale
        if not isinstance(steps, str):
            return np.asarray(steps * scale)
        # Max changes nothing, but keeps the product from fusing with a sum on some machines only.
        return self.writer.op("Max", self.writer.op("Mul", steps, scale), np.finfo(np.float32).min)

    def _convert(self, operator: Operator, rule: Rule) -> None:
        tensors = [tensor for tensor in (*operator.inputs, *operator.outputs) if tensor]
        scales = [t.quantization for t in tensors if t.dtype.kind != "b" and t.quantization]
        one_scale = all(each.equals(operator.outputs[0].quantization) for each in scales)
        units = rule.units if rule.units == "stored" or (scales and one_scale) else "real"
        call = Call(self, operator, units)
        results = rule.convert(call)
        results = results if isinstance(results, list) else [results]
        activation = getattr(operator.stored.builtinOptions, "fusedActivationFunction", 0)
        if activation not in _ACTIVATION_RANGES:
            raise UnsupportedFormError("a fused activation other than a ReLU")
        for tensor, value in zip(operator.outputs, results, strict=True):
            if tensor.quantization and call.units != "stored":
                value = self._quantized(tensor, value, call.units, activation)
            elif activation == 1:
                value = self.writer.op("Relu", value)
            elif activation:
                ends = np.array(_ACTIVATION_RANGES[activation], tensor.dtype)
                value = self.writer.op("Clip", value, *ends)
            if self._is_main and isinstance(value, str):
                value = self.writer.named(value, tensor.name)
            self.bind(tensor, value)

    def _quantized(self, tensor: Tensor, value: Value, units: Units, activation: int) -> Value:
        """Keeps the steps for later operators, and returns the integers."""
        assert tensor.quantization is not None
        op, scale, zero = self.writer.op, tensor.quantization.scale, tensor.quantization.zero_point
        if scale.ndim:
            raise UnsupportedFormError("a result that is quantized per axis")
        if units == "real":
            value = op("Div", value, scale)
        if units != "moved" or activation:
            limits = np.iinfo(tensor.dtype)
            ends = np.array(_ACTIVATION_RANGES[activation], np.float32) / scale
            ends = np.trunc(ends + np.copysign(0.5, ends))
            ends = np.clip(ends, limits.min - zero, limits.max - zero).astype(np.float32)
            value = op("Clip", op("Round", value), *ends)
        self._steps[tensor] = value
        return self.writer.cast(op("Add", value, zero), tensor.dtype)


@dataclass
class Call:
    """One operator, as its rule sees it."""

    scope: Scope
    operator: Operator
    # Of what `input` gives and of the results. A rule that scales its result itself sets "mixed".
    units: Units

    @property
    def writer(self) -> Writer:
        return self.scope.writer

    @property
    def kind(self) -> str:
        return self.operator.kind

    @property
    def result(self) -> Tensor:
        return self.operator.outputs[0]

    def option(self, name: str, default: Any = 0) -> Any:
        return getattr(self.operator.stored.builtinOptions, name, default)

    def op(self, kind: str, *operands: Any, **attributes: Any) -> Value:
        return self.writer.op(kind, *operands, **attributes)

    def has(self, index: int) -> bool:
        return any(self.operator.inputs[index : index + 1])

    def tensor(self, index: int) -> Tensor:
        tensor = self.operator.inputs[index]
        if tensor is None:
            raise UnsupportedFormError("a missing input")
        return tensor

    def rank(self, index: int = 0) -> int:
        return len(self.tensor(index).shape)

    def input(self, index: int = 0) -> Value:
        tensor = self.tensor(index)
        if self.units == "stored" or tensor.quantization is None:
            return self.scope.stored(tensor)
        return self.scope.real(tensor) if self.units == "real" else self.scope.steps(tensor)

    def inputs(self) -> list[Value]:
        return [self.input(index) for index in range(len(self.operator.inputs))]

    def sizes(self, index: int) -> Value:
        """An input as a flat list of int64."""
        sizes = self.writer.cast(self.input(index), np.int64)
        if not isinstance(sizes, str):
            return sizes.ravel()
        return sizes if self.rank(index) == 1 else self.op("Reshape", sizes, [-1])

    def constant(self, index: int, meaning: str) -> Array:
        value = self.input(index)
        if isinstance(value, str):
            raise UnsupportedFormError(f"{meaning} computed at run time")
        return value

    def axis(self, index: int) -> int:
        return int(self.constant(index, "an axis").item())
