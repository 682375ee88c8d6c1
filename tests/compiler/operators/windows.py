"""Random convolutions, pools, resizes and matrix products."""

import numpy as np

from tests.compiler.operators.draws import between, chance, pick

# Around the vector widths (4, 8, 16) and their multiples.
CHANNELS = (1, 2, 3, 4, 5, 7, 8, 12, 15, 16, 17, 24, 32, 33, 48, 65)


def _window(g, rank, dilated=True):
    kernel = [pick(g, 1, 2, 3, 3, 5) for _ in range(rank)]
    dilations = [pick(g, 1, 1, 1, 2, 3) if dilated else 1 for _ in kernel]
    strides = [pick(g, 1, 1, 2, 3) for _ in kernel]
    spare = 24 // rank
    sizes = [(k - 1) * d + between(g, 1, spare) for k, d in zip(kernel, dilations)]
    pads = [between(g, 0, k - 1) for k in kernel * 2]
    return sizes, {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}


def _maybe_auto_pad(g, window):
    if max(window["dilations"]) == 1 and chance(g, 0.3):
        del window["pads"]
        window["auto_pad"] = pick(g, "SAME_UPPER", "SAME_LOWER", "VALID")
    return window


def _convolve(g, groups, inputs, outputs, rank=2):
    sizes, window = _window(g, rank)
    x = g.input(pick(g, 1, 1, 2, 3), groups * inputs, *sizes)
    weights = g.weights(groups * outputs, inputs, *window["kernel_shape"])
    bias = [g.weights(groups * outputs)] if chance(g, 0.7) else []
    return g.Conv(x, weights, *bias, group=groups, **_maybe_auto_pad(g, window))


def dense_conv(g):
    return _convolve(g, 1, pick(g, *CHANNELS), pick(g, *CHANNELS))


def pointwise_conv(g):
    inputs, outputs = pick(g, *CHANNELS, 130), pick(g, *CHANNELS, 100)
    x = g.input(pick(g, 1, 2), inputs, between(g, 1, 15), between(g, 1, 30))
    stride = pick(g, 1, 1, 2)
    return g.Conv(x, g.weights(outputs, inputs, 1, 1), g.weights(outputs), strides=[stride] * 2)


def plain_3x3_conv(g):
    inputs, outputs = pick(g, 16, 32, 40, 64, 128), pick(g, 16, 24, 64, 96)
    x = g.input(pick(g, 1, 2), inputs, between(g, 3, 30), between(g, 3, 30))
    return g.Conv(x, g.weights(outputs, inputs, 3, 3), g.weights(outputs), pads=[pick(g, 0, 1)] * 4)


def grouped_conv(g):
    return _convolve(g, pick(g, 2, 3, 4, 8), pick(g, 2, 3, 4, 8, 16), pick(g, 1, 2, 4, 5, 16))


def depthwise_conv(g):
    return _convolve(g, pick(g, *CHANNELS), 1, pick(g, 1, 1, 1, 2, 3))


def separable_block(g, declared=None):
    """A depthwise convolution with pointwise neighbours, large enough for them to be fused."""
    widens, narrows = pick(g, (True, True), (True, True), (True, False), (False, True))
    wide = pick(g, 16, 32, 48, 80)
    channels = pick(g, 3, 8, 16, 20) if widens else wide
    kernel = [pick(g, 3, 3, 3, 2, 5) for _ in range(2)]
    strides = [pick(g, 1, 1, 2) for _ in kernel]
    pads = [between(g, 0, k - 1) for k in kernel * 2]
    if keeps_size := chance(g, 0.4):
        kernel, strides, pads = [3, 3], [1, 1], [1] * 4
    shape = pick(g, 1, 2), channels, 20 * kernel[0] - between(g, 0, 9), between(g, 28, 45)
    x = y = g.input(*shape, declared=declared and (declared[0], channels, *declared[1:]))

    def layer(y, filters, depth, *window, **attributes):
        y = g.Conv(y, g.weights(filters, depth, *window), g.weights(filters), **attributes)
        if chance(g, 0.3):
            y = g.PRelu(y, g.weights(filters, 1, 1))
        return pick(g, g.Relu, g.HardSwish, lambda y: g.Mul(y, g.Sigmoid(y)), lambda y: y)(y)

    if widens:
        y = layer(y, wide, channels, 1, 1)
    y = layer(y, wide, 1, *kernel, group=wide, strides=strides, pads=pads)
    if narrows and keeps_size:
        return g.Add(layer(y, channels, wide, 1, 1), x)
    return layer(y, pick(g, *CHANNELS[3:]), wide, 1, 1) if narrows else y


def conv_1d(g):
    groups = pick(g, 1, 1, 3)
    return _convolve(g, groups, pick(g, 1, 4, 9), pick(g, 1, 5, 16), rank=1)


def transposed_conv(g):
    sizes, window = _window(g, pick(g, 1, 2, 2, 2))
    groups, inputs, outputs = pick(
        g, (1, pick(g, *CHANNELS), pick(g, *CHANNELS)), (2, 3, 5), (17, 1, 1), (1, 16, 16)
    )
    window["output_padding"] = [between(g, 0, stride - 1) for stride in window["strides"]]
    if chance(g, 0.3):
        del window["pads"], window["output_padding"]
        if chance(g, 0.5):
            window["auto_pad"] = pick(g, "SAME_UPPER", "SAME_LOWER")
        else:
            window["output_shape"] = [
                max(1, (size - 1) * s + (k - 1) * d + 1 - between(g, 1 - s, 2))
                for size, k, s, d in zip(sizes, *window.values())
            ]
    x = g.input(pick(g, 1, 2), groups * inputs, *sizes)
    weights = g.weights(groups * inputs, outputs, *window["kernel_shape"])
    return g.ConvTranspose(x, weights, g.weights(groups * outputs), group=groups, **window)


def _pool(g, op_type, **attributes):
    sizes, window = _window(g, pick(g, 1, 2, 2, 2), dilated=chance(g, 0.3))
    # A pool's window must hold a real element, which wide strides with SAME do not leave.
    if all(k >= s for k, s in zip(window["kernel_shape"], window["strides"])):
        _maybe_auto_pad(g, window)
    x = g.input(pick(g, 1, 2), pick(g, *CHANNELS), *sizes)
    ceil_mode = pick(g, 0, 1)
    if attributes.get("count_include_pad") and max(window["dilations"]) > 1:
        ceil_mode = 0  # The three together are refused.
    return g.op(op_type, x, ceil_mode=ceil_mode, **window, **attributes)


def max_pool(g):
    return _wide_max_pool(g) if chance(g, 0.3) else _pool(g, "MaxPool")


def _wide_max_pool(g):
    kernel = [pick(g, 7, 9, 13) for _ in range(2)]
    pads = [between(g, 0, k // 2) for k in kernel * 2]
    x = g.input(pick(g, 1, 2), pick(g, *CHANNELS), *(k + between(g, 0, 9) for k in kernel))
    settings = {"strides": [1, pick(g, 1, 1, 2)], "ceil_mode": pick(g, 0, 1)}
    return g.MaxPool(x, kernel_shape=kernel, pads=pads, **settings)


def average_pool(g):
    return _pool(g, "AveragePool", count_include_pad=pick(g, 0, 1))


def global_pool(g):
    x = g.input(pick(g, 1, 2), pick(g, *CHANNELS), *g.rng.integers(1, 9, pick(g, 1, 2, 2, 3)))
    return g.op(pick(g, "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"), x)


def _resize(g, *transforms, **attributes):
    shape = [pick(g, 1, 2), pick(g, 1, 3, 8, 19), between(g, 2, 12), between(g, 2, 12)]
    attributes["coordinate_transformation_mode"] = pick(
        g, "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", *transforms
    )
    x, sizes = g.input(*shape), [between(g, 1, 25), between(g, 1, 25)]
    if chance(g, 0.5):
        scales = [pick(g, 0.5, 0.6, 0.75, 1.0, 1.5, 1.7, 2.0, 2.0, 3.0) for _ in range(2)]
        return g.Resize(x, None, [1.0, 1.0, *scales], **attributes)
    if chance(g, 0.3):
        return g.Resize(x, None, None, sizes, axes=[2, 3], **attributes)
    return g.Resize(x, None, None, shape[:2] + sizes, **attributes)


def nearest_resize(g):
    rounding = pick(g, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    return _resize(g, "tf_half_pixel_for_nn", mode="nearest", nearest_mode=rounding)


def linear_resize(g):
    return _resize(g, "half_pixel_symmetric", mode="linear")


def cubic_resize(g):
    shape = {"cubic_coeff_a": pick(g, -0.75, -0.5), "exclude_outside": pick(g, 0, 1)}
    return _resize(g, mode="cubic", **shape)


def channels_last_resize(g):
    x = g.input(1, between(g, 2, 9), between(g, 2, 9), pick(g, 3, 16))
    return g.Resize(x, None, [1.0, 2.0, 2.0, 1.0], mode=pick(g, "nearest", "linear"))


def matmul(g):
    rows, inner, columns = (pick(g, *CHANNELS, 100) for _ in range(3))
    left_batch, right_batch = pick(
        g, ((), ()), ((3,), ()), ((), (2,)), ((2, 3), (2, 3)), ((2, 1), (1, 3)), ((2, 3), (3,))
    )
    left = (inner,) if chance(g, 0.1) else (*left_batch, rows, inner)
    right = (inner,) if chance(g, 0.1) else (*right_batch, inner, columns)
    first, second = pick(g, (g.input, g.input), (g.input, g.weights), (g.weights, g.input))
    return g.MatMul(first(*left), second(*right))


def gemm(g):
    rows, inner, columns = (pick(g, *CHANNELS) for _ in range(3))
    flips = {"transA": pick(g, 0, 1), "transB": pick(g, 0, 1)}
    left = g.input(*[rows, inner][:: 1 - 2 * flips["transA"]])
    right = pick(g, g.input, g.weights)(*[inner, columns][:: 1 - 2 * flips["transB"]])
    bias = g.weights(*pick(g, (), (columns,), (rows, 1), (rows, columns)))
    factors = {"alpha": pick(g, 1.0, 0.5), "beta": pick(g, 1.0, 0.0, -2.0)}
    return g.Gemm(left, right, *pick(g, [], [bias]), **flips, **factors)


def einsum(g):
    equation = pick(
        g,
        *[
            "bij,bjk->bik",
            "bhid,bhjd->bhij",
            "bchw,bkc->bkhw",
            "ij,kj",
            "i,j->ji",
            "ij,ij->",
            "ijk->ki",
        ],
        *["bmchw,bnmc->bmhwn", "ij,jk,kl->li", "ijk,j->k", "ij,ij->ij"],
    )
    sizes = {label: pick(g, 1, 2, 3, 5, 8) for label in sorted(set(equation))}
    terms = equation.split("->")[0].split(",")
    if equation.startswith("b"):
        equation = pick(g, equation, equation.replace("b", "..."))
    return g.Einsum(*(g.input(*[sizes[c] for c in term]) for term in terms), equation=equation)


def attention(g):
    groups, share, length, keys, depth = (between(g, 1, most) for most in (2, 3, 9, 9, 8))
    settings = pick(g, {}, {"scale": 0.3}, {"is_causal": 1}, {"softcap": 2.0})
    parts = [(groups * share, length), (groups, keys), (groups, keys)]
    mask = pick(g, [], [g.rng.uniform(-1, 1, (length, keys)).astype(np.float32)])
    if chance(g, 0.5):
        return g.Attention(*(g.input(2, *part, depth) for part in parts), *mask, **settings)
    flat = [g.input(2, count, heads * depth) for heads, count in parts]
    return g.Attention(*flat, *mask, q_num_heads=groups * share, kv_num_heads=groups, **settings)


CASES = [
    *(dense_conv, pointwise_conv, plain_3x3_conv, grouped_conv, depthwise_conv, conv_1d),
    *(separable_block, transposed_conv, max_pool, average_pool, global_pool),
    *(nearest_resize, linear_resize, cubic_resize, channels_last_resize),
    *(matmul, gemm, einsum, attention),
]
