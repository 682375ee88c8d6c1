"""Evaluates elementwise nodes on sample numbers, to recognize an activation by its values.

Exporters spell each activation in many ways, and every spelling gives the same values.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

import numpy as np
import onnx_ir as ir

from compiler.graph.values import Array, attribute, constant_of, kind_of

erf = np.vectorize(math.erf, [float])


def hard_sigmoid(x: Array) -> Array:
    return np.asarray(np.clip(x + 3, 0, 6) / 6)


def sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + np.tanh(x / 2) / 2)


def evaluate(node: ir.Node, known: dict[ir.Value, Array]) -> Array | None:
    """Evaluate an elementwise node of known values and scalar constants, or return None."""
    if (formula := _FORMULAS.get(kind_of(node))) is None:
        return None
    arguments: list[Array | None] = []
    for value in node.inputs:
        array = constant_of(value)
        if value is None or value in known:
            arguments.append(None if value is None else known[value])
        elif array is not None and array.size and (array == array.flat[0]).all():
            arguments.append(np.array(array.flat[0], np.float64))
        else:
            return None
    with np.errstate(all="ignore"):
        return np.asarray(formula(node, *arguments))


_FORMULAS: dict[str, Callable[..., Array]] = {
    "Add": lambda _, a, b: a + b,
    "Sub": lambda _, a, b: a - b,
    "Mul": lambda _, a, b: a * b,
    "Div": lambda _, a, b: a / b,
    "Pow": lambda _, a, b: a**b,
    "Neg": lambda _, x: -x,
    "Max": lambda _, *each: reduce(np.maximum, each),
    "Min": lambda _, *each: reduce(np.minimum, each),
    "Relu": lambda _, x: np.maximum(x, 0),
    "Clip": lambda _, x, low=None, high=None: np.clip(x, -np.inf if low is None else low, high),
    "LeakyRelu": lambda node, x: np.where(x < 0, x * attribute(node, "alpha", 0.01), x),
    "PRelu": lambda _, x, slope: np.where(x < 0, x * slope, x),
    "Sigmoid": lambda _, x: sigmoid(x),
    "Tanh": lambda _, x: np.tanh(x),
    "Erf": lambda _, x: erf(x),
    "HardSigmoid": lambda node, x: np.clip(
        x * attribute(node, "alpha", 0.2) + attribute(node, "beta", 0.5), 0, 1
    ),
    "HardSwish": lambda _, x: x * hard_sigmoid(x),
}
