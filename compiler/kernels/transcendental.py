"""Transcendental functions as branch-free vector code.

The C library computes one lane at a time, so it is used only for rare functions and for types other
than float32.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from compiler.kernels.builder import KernelBuilder
from compiler.kernels.expressions import (
    Expr,
    at_least,
    at_most,
    cast,
    element_type,
    lanes_of,
    like,
    reinterpret,
    select,
)

# ln 2 in two parts; a small integer times the first is exact in float32.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this leaves a float32 rounded to an integer, with that integer plus 127 in its low bits.
_ROUNDER = 1.5 * 2**23 + 127
_EXP_LOWEST, _EXP_HIGHEST = -86.5, math.log(float(np.finfo(np.float32).max))
# Beyond this range the sigmoid is 1 or negligible. Smaller results would become slow subnormals.
_SIGMOID_RANGE = 60.0


def _fit(function: Callable[[float], float], start: float, stop: float, degree: int) -> list[float]:
    """Return the coefficients, constant first, of a function's Chebyshev interpolant."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (start, stop))
    return [float(c) for c in series.convert(kind=np.polynomial.Polynomial).coef]


_HALF_LN2 = math.log(2) / 2
# The offset keeps the middle point of an even-degree fit away from 0 / 0.
_EXPM1_OVER_X = _fit(lambda r: math.expm1(r) / r, -_HALF_LN2, _HALF_LN2 + 1e-6, 4)
_TANH_OVER_X = _fit(lambda s: math.tanh(s**0.5) / s**0.5, 0, 0.25, 4)
_ERF_OVER_X = _fit(lambda s: math.erf(s**0.5) / s**0.5, 0, 1, 6)
_LOG_ERFC = _fit(lambda t: math.log(math.erfc(t + 2.5)), -1.5, 1.5, 8)
_ATANH_OVER_X = _fit(lambda s: math.atanh(s**0.5) / s**0.5, 0, 0.03, 3)

# GELU is x times a distribution function. For t from 0 to the end, that function at -t is
# ((end - t) * polynomial(t)) ** 4, and beyond the end it is negligible.
# The coefficients are a minimax fit, whose error in GELU is at most 4e-7 before rounding.
_GELU_END = 5.625
_NORMAL_TAIL = (
    *(0.149492696, -0.00324279466, -0.00950099435, -0.000861644687),
    *(0.000520793197, 8.68187271e-05, -3.93988412e-05, 3.41586133e-06),
)


def exp(kernel: KernelBuilder, x: Expr) -> Expr:
    """Return e to the power of x. Results that would be subnormal are 0."""
    if element_type(x) != "float32":
        return tirx.exp(x)
    bounded = at_most(kernel.let(at_least(x, _EXP_LOWEST)), _EXP_HIGHEST)
    # The power of two is halved here and doubled below, because 2 ** 128 is not a float32.
    fraction, power = _split_exp(kernel, kernel.let(bounded), -1)
    result = fraction * 2.0 * power
    return select(x < _EXP_LOWEST, 0.0, select(x > _EXP_HIGHEST, math.inf, result))


def exp_of_nonpositive(kernel: KernelBuilder, x: Expr) -> Expr:
    """Return e to the power of a float32 that is at most 0, faster than `exp`."""
    # The bits of 2 ** -127 come out as those of 0.
    bounded = kernel.let(at_least(kernel.let(x), -127 * math.log(2)))
    rounded = kernel.let(bounded * (1 / math.log(2)) + _ROUNDER)
    rest = kernel.let(bounded * (1 / math.log(2)) - kernel.let(rounded - _ROUNDER))
    coefficients = [c * math.log(2) ** power for power, c in enumerate([1.0, *_EXPM1_OVER_X])]
    return kernel.let(_polynomial(rest, coefficients)) * _power_of_two(rounded)


def sigmoid(kernel: KernelBuilder, x: Expr) -> Expr:
    """Return 1 / (1 + exp(-x))."""
    if element_type(x) != "float32":
        return 1.0 / (1.0 + tirx.exp(-x))
    fraction, power = _split_exp(kernel, kernel.let(at_most(x, _SIGMOID_RANGE)), sign=-1)
    return select(x < -_SIGMOID_RANGE, 0.0, 1.0 / (fraction * power + 1.0))


def silu(kernel: KernelBuilder, x: Expr) -> Expr:
    """Return x * sigmoid(x).

    The exponential is approximated by a ratio of polynomials, so that it shares one division with
    the sigmoid.
    """
    x = kernel.let(at_least(x, -_SIGMOID_RANGE))
    bounded = kernel.let(at_most(x, _SIGMOID_RANGE))
    # Working with an eighth of the exponent keeps `below` under 1, and x times it finite.
    scale, rounder = 1 / math.log(2) / 8, _ROUNDER / 8
    rounded = kernel.let(bounded * -scale + rounder)
    rest = kernel.let(bounded * -scale - kernel.let(rounded - rounder))
    # Padé's approximant of degree 3: exp(rest / scale) is (even + odd) / (even - odd). Degree 2
    # is within 4 units in the last place, but its bias triples the error of a whole network.
    even = kernel.let(rest * rest + 10 * scale**2)
    odd_over_rest = kernel.let(even * (1 / (12 * scale)) + 25 / 6 * scale)
    above = kernel.let(rest * odd_over_rest + even)
    below = kernel.let(-rest * odd_over_rest + even)
    return x * below / (above * _power_of_two(rounded) + below)


def gelu(kernel: KernelBuilder, x: Expr) -> Expr:
    """Return x * (1 + erf(x / sqrt(2))) / 2, with no exponential and no division."""
    size = kernel.let(tirx.abs(x))
    step = kernel.let(select(x > 0.0, like(1.0, x), 0.0))
    bounded = kernel.let(at_most(size, _GELU_END))
    root = kernel.let(_polynomial(bounded, _NORMAL_TAIL) * (_GELU_END - bounded))
    square = kernel.let(root * root)
    return size * (step - square * square)


def tanh(kernel: KernelBuilder, x: Expr) -> Expr:
    """Return tanh(x): a polynomial near 0, and a scaled sigmoid elsewhere."""
    if element_type(x) != "float32":
        return from_c_library(kernel, "tanh", x)
    square = kernel.let(x * x)
    far = sigmoid(kernel, kernel.let(x * 2.0)) * 2.0 - 1.0
    return select(square < 0.25, x * _polynomial(square, _TANH_OVER_X), far)


def erf(kernel: KernelBuilder, x: Expr) -> Expr:
    """Return erf(x): a polynomial near 0, and 1 - exp(polynomial) elsewhere."""
    if element_type(x) != "float32":
        return from_c_library(kernel, "erf", x)
    size = kernel.let(at_most(kernel.let(tirx.abs(x)), 4.0))
    log_erfc = _polynomial(kernel.let(size - 2.5), _LOG_ERFC)
    fraction, power = _split_exp(kernel, kernel.let(log_erfc))
    far = kernel.let(1.0 - fraction * power)
    near = x * _polynomial(kernel.let(x * x), _ERF_OVER_X)
    return select(size < 1.0, near, select(x < 0.0, -far, far))


def log(kernel: KernelBuilder, x: Expr) -> Expr:
    """Return the natural logarithm."""
    if element_type(x) != "float32":
        return tirx.log(x)
    is_subnormal = kernel.let(x < float(np.finfo(np.float32).tiny))
    bits = kernel.let(reinterpret(select(is_subnormal, x * 2.0**24, x), "int32"))
    # x = m * 2 ** e with m in [sqrt(1/2), sqrt(2)), and log m = 2 atanh((m - 1) / (m + 1)).
    root_half = int(np.float32(0.5**0.5).view(np.int32))
    exponent = kernel.let((bits - root_half) >> like(23, bits))
    mantissa = kernel.let(reinterpret(bits - (exponent << like(23, bits)), "float32"))
    ratio = kernel.let((mantissa - 1.0) / (mantissa + 1.0))
    power = cast(exponent, "float32") - select(is_subnormal, like(24.0, x), 0.0)
    result = power * math.log(2) + ratio * 2.0 * _polynomial(
        kernel.let(ratio * ratio), _ATANH_OVER_X
    )
    at_the_ends = select(tirx.EQ(x, like(0, x)), -math.inf, select(x < 0.0, math.nan, x))
    return select(tirx.And(x > 0.0, x < math.inf), result, at_the_ends)


def from_c_library(kernel: KernelBuilder, name: str, x: Expr) -> Expr:
    """Call a C math function on each lane. TVM's own versions of these lose precision."""
    dtype, lanes, x = element_type(x), lanes_of(x), kernel.let(x)
    if kernel.target.gpu:  # CUDA and OpenCL overload the name for every type.
        return tirx.call_pure_extern(dtype, name, x)
    symbol = name + "f" if dtype == "float32" else name
    numbers = kernel.scratch(dtype, lanes)
    numbers.store(0, x)
    with kernel.loop(lanes) as lane:
        numbers.store(lane, tirx.call_pure_extern(dtype, symbol, numbers.load(lane)))
    return numbers.load(0, lanes)


def _split_exp(kernel: KernelBuilder, x: Expr, shift: int = 0, sign: int = 1) -> tuple[Expr, Expr]:
    """Return exp(sign * x) * 2 ** shift as two factors: one near 1, and a power of two."""
    rounded = kernel.let(x * (sign / math.log(2)) + (_ROUNDER + shift))
    whole = kernel.let(rounded - (_ROUNDER + shift))
    rest = kernel.let(whole * (-sign * _LN2_LOW) + (whole * (-sign * _LN2_HIGH) + x))
    coefficients = [c * sign**power for power, c in enumerate([1.0, *_EXPM1_OVER_X])]
    return kernel.let(_polynomial(rest, coefficients)), kernel.let(_power_of_two(rounded))


def _power_of_two(rounded: Expr) -> Expr:
    bits = reinterpret(rounded, "int32")
    return reinterpret(bits << like(23, bits), "float32")


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = like(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result
