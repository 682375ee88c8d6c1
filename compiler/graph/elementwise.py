"""The elementwise operators, each declared once as a formula.

To add one, add a line to `COMMON` or `RARE`. Shape inference, constant folding, the layout passes,
fusion and the CPU and GPU kernels all take their lists of elementwise operators from here.

A formula takes a `Math` and the operator's inputs, and returns its output. It combines them with
Python's arithmetic and comparison operators and the methods of `Math`. It runs at compile time, on
expressions rather than numbers, so it must choose between values with `Math.select`, not `if`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx_ir as ir

from compiler.graph.values import attribute, constant_of, dtype_name_of, kind_of

# A scalar or vector expression of the back end.
Expr: TypeAlias = Any
Formula: TypeAlias = Callable[..., Expr]


class Math(Protocol):
    """What a formula may use. `compiler.lowering.tir_math` implements it for TVM."""

    # The node whose formula is being evaluated.
    node: ir.Node

    def dtype(self, x: Expr) -> str:
        """Return numpy's name for the element type."""

    def like(self, number: float, x: Expr) -> Expr:
        """Return a constant with the type and the vector width of `x`."""

    def cast(self, x: Expr, dtype: str) -> Expr:
        """Convert to another element type."""

    def let(self, x: Expr) -> Expr:
        """Compute `x` once. Use it for an expression that appears more than once."""

    def select(self, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
        """Choose lane by lane. One of the two choices may be a plain number."""

    def call(self, function: str, *operands: Expr) -> Expr:
        """Apply a primitive, or any function of one float in C's math library, such as "tan".

        The primitives are `equal`, `and`, `or`, `not`, `is_nan`, `min`, `max` (which keep a NaN
        only in their first operand), `add`, `sub`, `mul` (which wrap integers, as Python's
        operators here do not), `div`, `mod` (which truncate, as in C), `abs`, `ceil`, `floor`,
        `round`, `sqrt`, `pow`, `sin`, `cos`, `exp`, `log`, `tanh`, `erf`, `sigmoid`, `silu`,
        `gelu` (the last two for float32 only) and `round_to_uint8`.
        """


def _call(function: str) -> Formula:
    return lambda m, *operands: m.call(function, *operands)


def _python(function: Callable[..., Expr]) -> Formula:
    return lambda m, *operands: function(*operands)


def _number(m: Math, name: str, default: float) -> float:
    return float(attribute(m.node, name, default))


def _is_float(m: Math, x: Expr) -> bool:
    return m.dtype(x).startswith("float")


def _is_unsigned(m: Math, x: Expr) -> bool:
    return m.dtype(x).startswith("uint")


def _safe_divisor(m: Math, divisor: Expr) -> Expr:
    """Replace 0 and -1 by 1. Integer division traps on 0, and on the lowest value over -1."""
    traps = m.call("equal", divisor, m.like(0, divisor))
    if m.dtype(divisor).startswith("int"):
        traps = m.call("or", traps, m.call("equal", divisor, m.like(-1, divisor)))
    return m.let(m.select(traps, 1, divisor))


def _divide(m: Math, a: Expr, b: Expr) -> Expr:
    if _is_float(m, a):
        return a / b
    quotient = m.call("div", a, _safe_divisor(m, b))
    # Where the divisor was replaced, multiplying by it gives 0 for 0, and -a for -1.
    return m.call("mul", quotient, m.select(m.call("equal", b, _safe_divisor(m, b)), 1, b))


def _multiply(m: Math, a: Expr, b: Expr) -> Expr:
    """Multiply, and recognise x * Sigmoid(x), which is how exporters write SiLU.

    If nothing else reads the sigmoid, LLVM then removes it.
    """
    for x, value, gate in zip((a, b), m.node.inputs, m.node.inputs[::-1], strict=True):
        source = None if gate is None else gate.producer()
        is_silu = source is not None and kind_of(source) == "Sigmoid" and source.inputs[0] is value
        if is_silu and m.dtype(x) == "float32":
            return m.call("silu", x)
    return m.call("mul", a, b)


def _modulo(m: Math, a: Expr, b: Expr) -> Expr:
    rest = m.let(m.call("mod", a, b if _is_float(m, a) else _safe_divisor(m, b)))
    if attribute(m.node, "fmod", 0):
        return rest
    signs_differ = m.call("or", m.call("and", rest < 0, b > 0), m.call("and", rest > 0, b < 0))
    return m.select(signs_differ, m.call("add", rest, b), rest)


def _power(m: Math, base: Expr, exponent: Expr) -> Expr:
    known, dtype = constant_of(m.node.inputs[1]), m.dtype(base)
    power = float(known.item()) if known is not None and known.size == 1 else None
    # ONNX Runtime raises integers to higher powers in float64, where they do not wrap.
    if power in (1, 2, 3) or (power == 4 and _is_float(m, base)):
        return reduce(partial(m.call, "mul"), [base] * int(power))
    if dtype != "float32" or power is None or not math.isfinite(power):
        wide = "float32" if dtype == "float32" else "float64"
        return m.cast(m.call("pow", m.cast(base, wide), m.cast(exponent, wide)), dtype)
    if power == 0.5:
        return m.call("sqrt", base)
    if power.is_integer():
        return m.call("pow", base, m.like(power, base))
    return m.call("exp", m.let(m.call("log", base) * power))


def _min_or_max(function: str) -> Formula:
    """Return the formula of Min or Max, which take any number of inputs and propagate NaN."""

    def formula(m: Math, *values: Expr) -> Expr:
        def combine(a: Expr, b: Expr) -> Expr:
            result = m.call(function, a, b)
            return m.let(m.select(m.call("is_nan", b), b, result) if _is_float(m, a) else result)

        return reduce(combine, values)

    return formula


def _clip(m: Math, x: Expr, low: Expr = None, high: Expr = None) -> Expr:
    x = x if low is None else m.let(m.call("max", x, low))
    return x if high is None else m.call("min", x, high)


def _hard_sigmoid(m: Math, x: Expr, alpha: float, beta: float) -> Expr:
    return _clip(m, m.let(x * alpha + beta), 0.0, 1.0)


def _hard_swish(m: Math, x: Expr) -> Expr:
    # On interleaved vectors, LLVM takes two instructions for a maximum with +0, and one with -0.
    return x * _clip(m, m.let(x * (1 / 6) + 0.5), -0.0, 1.0)


def _elu(m: Math, x: Expr, alpha: float, input_scale: float = 1.0) -> Expr:
    negative = m.call("exp", m.let(x * input_scale)) - 1.0
    return m.select(x > 0.0, x, negative * alpha)


def _gelu(m: Math, x: Expr) -> Expr:
    if attribute(m.node, "approximate", "none") == "tanh":
        inner = m.let(x * (x * x * 0.044715 + 1.0) * (2 * math.sqrt(2 / math.pi)))
        return x * m.call("sigmoid", inner)
    if m.dtype(x) == "float32":
        return m.call("gelu", x)
    return x * (m.call("erf", m.let(x * math.sqrt(0.5))) * 0.5 + 0.5)


def _softplus(m: Math, x: Expr) -> Expr:
    small = m.let(m.call("exp", m.let(-m.call("abs", x))))
    rounded = m.let(small + 1.0)
    # The second term restores what was lost in rounding 1 + small.
    log1p = m.call("log", rounded) + (small - (rounded - 1.0)) / rounded
    return m.call("max", x, 0.0) + log1p


def _mish(m: Math, x: Expr) -> Expr:
    """Compute x * tanh(softplus(x)) with a single exponential."""
    e = m.let(m.call("exp", m.let(m.call("min", x, 20.0))))
    n = m.let(e * (e + 2.0))
    return x * (n / (n + 2.0))


def _negate(m: Math, x: Expr) -> Expr:
    return -x if _is_float(m, x) else m.call("sub", m.like(0, x), x)


def _absolute(m: Math, x: Expr) -> Expr:
    if _is_float(m, x):
        return m.call("abs", x)
    return x if _is_unsigned(m, x) else m.select(x < 0, _negate(m, x), x)


def _sign(m: Math, x: Expr) -> Expr:
    return m.select(x > 0, 1, x if _is_unsigned(m, x) else m.select(x < 0, -1, x))


def _is_infinite(m: Math, x: Expr) -> Expr:
    result = m.like(False, m.call("equal", x, x))
    for flag, infinity in (("detect_positive", math.inf), ("detect_negative", -math.inf)):
        if attribute(m.node, flag, 1):
            result = m.call("or", result, m.call("equal", x, m.like(infinity, x)))
    return result


def _shift(m: Math, x: Expr, amount: Expr) -> Expr:
    """Shift as ONNX does, also by the type's width or more, which LLVM leaves undefined."""
    last = np.iinfo(m.dtype(x)).bits - 1
    fits = m.let(m.call("and", amount >= 0, amount <= last))
    amount = m.let(m.select(fits, amount, last))
    if attribute(m.node, "direction") == "LEFT":
        return m.select(fits, x << amount, 0)
    return m.select(fits, x >> amount, 0) if _is_unsigned(m, x) else x >> amount


def _shrink(m: Math, x: Expr) -> Expr:
    real = x if _is_float(m, x) else m.let(m.cast(x, "float64"))
    bias, bound = _number(m, "bias", 0.0), _number(m, "lambd", 0.5)
    shrunk = m.select(real < -bound, real + bias, m.select(real > bound, real - bias, 0.0))
    return m.cast(shrunk, m.dtype(x))


def _to_byte(m: Math, x: Expr, inverse_scale: Expr, offset: Expr) -> Expr:
    return m.call("round_to_uint8", m.let(x * inverse_scale + offset))


# int8 quantization may keep the inputs of these operators as bytes.
COMMON: dict[str, Formula] = {
    "Abs": _absolute,
    "Add": _call("add"),
    "And": _call("and"),
    "Cast": lambda m, x: m.cast(x, dtype_name_of(m.node.outputs[0])),
    "Ceil": _call("ceil"),
    "Celu": lambda m, x: _elu(m, x, _number(m, "alpha", 1.0), 1 / _number(m, "alpha", 1.0)),
    "Clip": _clip,
    "Cos": _call("cos"),
    "Div": _divide,
    "Elu": lambda m, x: _elu(m, x, _number(m, "alpha", 1.0)),
    "Equal": _call("equal"),
    "Erf": _call("erf"),
    "Exp": _call("exp"),
    "Floor": _call("floor"),
    "Gelu": _gelu,
    "Greater": _python(operator.gt),
    "GreaterOrEqual": _python(operator.ge),
    "HardSigmoid": lambda m, x: _hard_sigmoid(
        m, x, _number(m, "alpha", 0.2), _number(m, "beta", 0.5)
    ),
    "HardSwish": _hard_swish,
    "Identity": lambda m, x: x,
    "IsInf": _is_infinite,
    "IsNaN": _call("is_nan"),
    "LeakyRelu": lambda m, x: m.select(x < 0.0, x * _number(m, "alpha", 0.01), x),
    "Less": _python(operator.lt),
    "LessOrEqual": _python(operator.le),
    "Log": _call("log"),
    "Max": _min_or_max("max"),
    "Min": _min_or_max("min"),
    "Mish": _mish,
    "Mod": _modulo,
    "Mul": _multiply,
    "Neg": _negate,
    "Not": _call("not"),
    "Or": _call("or"),
    "PRelu": lambda m, x, slope: m.select(x < 0, m.call("mul", x, slope), x),
    "Pow": _power,
    "Reciprocal": lambda m, x: 1.0 / x,
    "Relu": lambda m, x: m.call("max", x, 0),
    "Round": _call("round"),
    "Selu": lambda m, x: (
        _elu(m, x, _number(m, "alpha", 1.6732631921768188))
        * _number(m, "gamma", 1.0507010221481323)
    ),
    "Sigmoid": _call("sigmoid"),
    "Sign": _sign,
    "Sin": _call("sin"),
    "Softplus": _softplus,
    "Softsign": lambda m, x: x / (m.call("abs", x) + 1.0),
    "Sqrt": _call("sqrt"),
    "Sub": _call("sub"),
    "Tanh": _call("tanh"),
    "ThresholdedRelu": lambda m, x: m.select(x > _number(m, "alpha", 1.0), x, 0.0),
    "Where": lambda m, condition, x, y: m.select(condition, x, y),
    "Xor": lambda m, a, b: m.call("not", m.call("equal", a, b)),
}

# These compile like the others, with one difference: int8 quantization leaves their inputs as
# floats. An operator that ONNX Runtime cannot run at the compiler's opset belongs here, because
# an int8 build is verified by running the `COMMON` operators there.
RARE: dict[str, Formula] = {
    **{
        name: _call(name.lower())
        for name in "Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Expm1 Log1p".split()
    },
    "BitShift": _shift,
    "BitwiseAnd": _python(operator.and_),
    "BitwiseNot": _python(operator.invert),
    "BitwiseOr": _python(operator.or_),
    "BitwiseXor": _python(operator.xor),
    "Shrink": _shrink,
}

# Every operator that lowering can fuse. ToByte is not ONNX: `compiler.quantize` inserts it.
FORMULAS: dict[str, Formula] = {**COMMON, **RARE, "ToByte": _to_byte}
