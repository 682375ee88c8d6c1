"""Evaluates the formulas of `compiler.graph.elementwise` as TIR expressions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir
from tvm import tirx

from compiler.kernels import expressions, transcendental
from compiler.kernels.builder import KernelBuilder
from compiler.kernels.cpu.quantize import nearest_byte
from compiler.kernels.expressions import Expr, cast, element_type


def _equal(a: Expr, b: Expr) -> Expr:
    if element_type(a) == "bool":  # TVM would compare bools as floats.
        a, b = cast(a, "uint8"), cast(b, "uint8")
    return tirx.EQ(a, b)


# Primitives that are a single expression.
_EXPRESSIONS: dict[str, Callable[..., Expr]] = {
    "equal": _equal,
    "and": tirx.And,
    "or": tirx.Or,
    "not": tirx.Not,
    "is_nan": expressions.is_nan,
    "min": expressions.at_most,
    "max": expressions.at_least,
    "div": tirx.Div,
    "mod": tirx.Mod,
    "abs": tirx.abs,
    "ceil": tirx.ceil,
    "floor": tirx.floor,
    "round": tirx.nearbyint,
    "sqrt": tirx.sqrt,
    "pow": tirx.pow,
    "sin": tirx.sin,
    "cos": tirx.cos,
}
# Primitives that add statements to the kernel.
_ROUTINES: dict[str, Callable[[KernelBuilder, Expr], Expr]] = {
    "exp": transcendental.exp,
    "log": transcendental.log,
    "tanh": transcendental.tanh,
    "erf": transcendental.erf,
    "sigmoid": transcendental.sigmoid,
    "silu": transcendental.silu,
    "gelu": transcendental.gelu,
    "round_to_uint8": nearest_byte,
}


@dataclass
class TirMath:
    """The `Math` that writes one node's formula into a CPU or GPU kernel."""

    kernel: KernelBuilder
    node: ir.Node

    dtype = staticmethod(element_type)
    like = staticmethod(expressions.like)
    cast = staticmethod(expressions.cast)
    select = staticmethod(expressions.select)

    def let(self, x: Expr) -> Expr:
        return self.kernel.let(x)

    def call(self, function: str, *operands: Expr) -> Expr:
        if function in _EXPRESSIONS:
            return _EXPRESSIONS[function](*operands)
        if function in ("add", "sub", "mul"):
            return self.kernel.wrapping(getattr(operator, function))(*operands)
        (x,) = operands
        if function in _ROUTINES:
            return _ROUTINES[function](self.kernel, x)
        return transcendental.from_c_library(self.kernel, function, x)
