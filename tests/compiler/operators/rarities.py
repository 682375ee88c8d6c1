"""Random operators that few models use."""

import numpy as np

from tests.compiler.operators.draws import any_shape, broadcastable, pick, some_axes


def rare_functions(g):
    shape = any_shape(g)
    small, large = g.input(*shape, low=-0.99, high=0.99), g.input(*shape, low=1, high=9)
    return [
        *(g.op(name, small) for name in ("Tan", "Asin", "Acos", "Atanh")),
        *(g.op(name, large) for name in ("Atan", "Sinh", "Cosh", "Asinh", "Acosh")),
        g.Mul(g.Sinh(g.Mul(small, 1e-6)), 1e6),
        g.Shrink(small, bias=0.1, lambd=0.3),
        g.Shrink(g.input(*shape, dtype=np.int32, low=-9, high=9), bias=1.5, lambd=2.5),
    ]


def bits(g):
    shape, dtype = any_shape(g), pick(g, np.uint8, np.uint32, np.uint64)
    a, b = (g.input(*s, dtype=dtype, low=0, high=256) for s in (shape, broadcastable(g, shape)))
    amounts = g.input(*broadcastable(g, shape), dtype=dtype, low=0, high=8)
    return [
        *(g.op(f"Bitwise{name}", a, b) for name in ("And", "Or", "Xor")),
        *(g.BitShift(a, amounts, direction=direction) for direction in ("LEFT", "RIGHT")),
        g.BitwiseNot(a),
    ]


def any_and_all(g):
    shape = any_shape(g)
    rare = g.Greater(g.input(*shape), 1.8)
    axes = some_axes(g, shape)
    return [g.Not(g.ReduceMax(rare, axes)), g.ReduceMin(g.Not(rare), axes, keepdims=0)]


CASES = [rare_functions, bits, any_and_all]
