"""Random elementwise work, reductions and normalisations."""

import numpy as np
from onnx import helper

from tests.compiler.operators.draws import (
    any_axis,
    any_shape,
    between,
    broadcastable,
    chance,
    pick,
    some_axes,
)

ACTIVATIONS = {
    **{
        name: {}
        for name in [
            "Neg",
            "Abs",
            "Exp",
            "Erf",
            "Sin",
            "Cos",
            "Tanh",
            "Sigmoid",
            "Relu",
            "HardSwish",
            "Mish",
        ]
    },
    **{name: {} for name in ["Softplus", "Softsign", "Floor", "Ceil", "Round", "Sign", "Identity"]},
    **{name: {"alpha": 0.3} for name in ["LeakyRelu", "Elu", "Celu", "ThresholdedRelu", "Swish"]},
    "Selu": {"alpha": 1.5, "gamma": 1.1},
    "HardSigmoid": {"alpha": 0.4, "beta": 0.3},
    "Gelu": {"approximate": "tanh"},
}


def every_activation(g):
    x = g.input(*any_shape(g), low=-9, high=9)
    results = [g.op(name, x) for name in ACTIVATIONS]
    results += [g.op(name, x, **settings) for name, settings in ACTIVATIONS.items() if settings]
    positive = g.input(*any_shape(g), low=0.01, high=50)
    results += [g.op(name, positive) for name in ("Sqrt", "Log", "Reciprocal")]
    return [
        *results,
        g.Clip(x, -1.0, 2.0),
        g.Clip(x, None, 1.0),
        g.Clip(x, 0.5),
        g.Clip(x, 2.0, 1.0),
    ]


def saturating_activations(g):
    x = g.feed(np.float32([-1e30, -1e4, -200, -90, -20, -1e-20, 0, 1e-20, 20, 90, 200, 1e4, 1e30]))
    bounded = [g.op(name, x) for name in ("Sigmoid", "Tanh", "Erf", "Softsign", "HardSigmoid")]
    growing = ("Softplus", "Mish", "Elu", "Swish", "Exp", "Selu")
    halves = g.feed(np.float32([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 8388609]))
    masked = g.feed(np.float32([[-np.inf, 1, 2], [-1e4, -1e4, -1e4], [1e4, 0, 1e4]]))
    holes = g.feed(np.float32([1, np.nan, np.inf, -np.inf]))
    return [
        *bounded,
        *(g.Tanh(g.op(name, x)) for name in growing),
        *(g.Sub(g.Round(halves), halves), g.Softmax(masked), g.IsNaN(holes)),
        *(g.IsInf(holes), g.IsInf(holes, detect_negative=0)),
    ]


def _pair(g, **numbers):
    shape = any_shape(g, lowest_rank=0)
    return g.input(*broadcastable(g, shape), **numbers), g.input(
        *pick(g, shape, shape[-1:]), **numbers
    )


def float_arithmetic(g):
    left, right = _pair(g, low=0.2, high=3)
    names = [
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Pow",
        "Min",
        "Max",
        "Sum",
        "Mean",
        "Less",
        "LessOrEqual",
        "Greater",
        "GreaterOrEqual",
    ]
    signed = g.Sub(left, 1.5)
    return [
        *(g.op(name, left, right) for name in names),
        *(g.op(name, left, right, 1.0) for name in ("Min", "Max", "Sum", "Mean")),
        g.Mod(signed, right, fmod=1),
        g.Pow(signed, pick(g, 2.0, 3.0, 2, 3)),
        g.Pow(left, pick(g, 0.5, -0.75, -1.0, 0.0)),
    ]


def integer_arithmetic(g):
    dtype = pick(g, np.int32, np.int64)
    left, right = _pair(g, dtype=dtype, low=-20, high=20)
    odd = g.Add(g.Mul(right, dtype(2)), dtype(1))
    return [
        *(g.op(name, left, right) for name in ["Add", "Sub", "Mul", "Min", "Max", "Equal", "Less"]),
        *(g.op(name, left) for name in ("Neg", "Abs", "Sign")),
        *(g.Div(left, odd), g.Mod(left, odd), g.Mod(left, odd, fmod=1)),
        g.Clip(left, dtype(-3), dtype(7)),
    ]


def logic(g):
    left, right = _pair(g, dtype=bool)
    results = [g.op(name, left, right) for name in ("And", "Or", "Xor", "Equal")]
    shape = g.feeds[right].shape
    chosen = g.Where(left, g.input(*shape), g.weights(*broadcastable(g, shape)))
    return [*results, g.Not(left), chosen]


def cast(g):
    dtypes = (np.float32, np.float64, np.int32, np.int64, np.uint8, np.int8, np.bool_)
    x = g.input(*any_shape(g), dtype=pick(g, *dtypes), low=0, high=100)
    target = np.dtype(pick(g, *dtypes))
    if chance(g, 0.3):
        return g.CastLike(x, g.input(1, dtype=target, low=0))
    return g.Cast(x, to=helper.np_dtype_to_tensor_dtype(target))


def prelu(g):
    shape = any_shape(g)
    return g.PRelu(g.input(*shape), g.weights(*broadcastable(g, shape)))


def quantization(g):
    shape, dtype = any_shape(g), pick(g, np.int8, np.uint8)
    axis = any_axis(g, shape)
    count = pick(g, (), (shape[axis],))
    scale = g.weights(*count, low=0.005, high=0.05)
    zero = g.weights(*count, low=0, high=100, dtype=dtype)
    quantized = g.QuantizeLinear(g.input(*shape), scale, zero, axis=axis)
    return [quantized, g.DequantizeLinear(quantized, scale, zero, axis=axis)]


def _reduce(g, op_type, **numbers):
    shape = any_shape(g)
    axes = [some_axes(g, shape)] if chance(g, 0.85) else []
    return g.op(op_type, g.input(*shape, **numbers), *axes, keepdims=pick(g, 0, 1))


def reduction(g):
    if chance(g, 0.15):
        return _reduce(g, "ReduceProd", low=0.9, high=1.1)
    if chance(g, 0.2):
        return _reduce(g, pick(g, "ReduceSum", "ReduceMax", "ReduceMin"), dtype=np.int32, high=99)
    return _reduce(g, pick(g, "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"))


def composite_reduction(g):
    name = pick(g, "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
    return _reduce(g, f"Reduce{name}", low=0.1 if name == "LogSum" else -200, high=200)


def arg_reduction(g):
    shape = any_shape(g)
    with_ties = g.Round(g.input(*shape))
    settings = {"keepdims": pick(g, 0, 1), "select_last_index": pick(g, 0, 1)}
    return g.op(pick(g, "ArgMax", "ArgMin"), with_ties, axis=any_axis(g, shape), **settings)


def softmax(g):
    shape = any_shape(g)
    x = g.input(*shape, low=-30, high=30)
    return g.op(pick(g, "Softmax", "Softmax", "LogSoftmax"), x, axis=any_axis(g, shape))


def channel_normalization(g):
    groups = pick(g, 1, 2, 3)
    channels = groups * pick(g, 1, 3, 8)
    x = g.input(pick(g, 1, 2), channels, between(g, 2, 9), between(g, 2, 9))
    scale, bias = g.weights(channels), g.weights(channels)
    return [
        g.BatchNormalization(x, scale, bias, g.weights(channels), g.weights(channels, low=0.1)),
        g.InstanceNormalization(x, scale, bias, epsilon=0.01),
        g.GroupNormalization(x, scale, bias, num_groups=groups),
        g.LRN(x, size=pick(g, 3, 5), alpha=0.2, beta=pick(g, 0.75, 0.5), bias=2.0),
    ]


def layer_normalization(g):
    shape = [*any_shape(g)[:3], pick(g, 5, 16, 50)]
    axis, x = any_axis(g, shape), g.input(*shape)
    scale, bias = g.weights(*shape[axis:]), g.weights(*shape[axis:])
    return [
        *g.LayerNormalization(x, scale, *pick(g, [], [bias]), axis=axis, outputs=pick(g, 1, 3)),
        g.RMSNormalization(x, scale, axis=axis),
        g.LpNormalization(g.Relu(x), axis=axis, p=pick(g, 1, 2)),
    ]


CASES = [
    *(every_activation, saturating_activations, float_arithmetic, integer_arithmetic, logic),
    *(cast, prelu, quantization, reduction, composite_reduction, arg_reduction, softmax),
    *(channel_normalization, layer_normalization),
]
