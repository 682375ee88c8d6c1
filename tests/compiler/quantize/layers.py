"""Random layers of bytes, whose int32 sums ONNX defines exactly."""

import numpy as np
from onnx.reference import ReferenceEvaluator

from tests.support.graphs import Graph


def random_bytes(g, shape, dtype):
    """Mostly the ends of the range, where pairs of products overflow 16 bits."""
    limits = np.iinfo(dtype)
    numbers = g.rng.integers(limits.min - 200, limits.max + 200, shape)
    return numbers.clip(limits.min, limits.max).astype(dtype)


def integer_layers(seed, count, is_dynamic=False):
    """Convolutions and products of every form, each on an input of its own."""
    g = Graph(seed=seed)

    def pick(*choices):
        return choices[g.rng.integers(len(choices))]

    for number in range(count):
        data_type, weight_type = pick(np.uint8, np.int8), pick(np.int8, np.int8, np.uint8)
        zeros = [random_bytes(g, (), data_type), weight_type(weight_type == np.uint8 and 101)]
        channels, filters = pick(1, 3, 8, 13, 64, 128), pick(1, 7, 16, 40, 70)
        if number % 4 == 3:
            shape = (*pick((), (1,), (29,), (2, 5)), channels)
            declared = [f"size{number}", *shape[1:]] if is_dynamic and len(shape) > 1 else None
            x = g.feed(random_bytes(g, shape, data_type), declared=declared)
            weights = random_bytes(g, (channels, filters), weight_type)
            g.output(g.MatMulInteger(x, weights, *zeros))
            continue
        groups = pick(1, 2) if channels >= 8 and weight_type == np.int8 else 1
        window = pick((1, 1), (3, 3), (3, 3), (1, 5), (4, 2), (3,))
        shape = (pick(1, 2), channels * groups, *g.rng.integers(9, 24, len(window)).tolist())
        declared = [f"n{number}", shape[1], f"h{number}", f"w{number}"][: len(shape)]
        x = g.feed(random_bytes(g, shape, data_type), declared=declared if is_dynamic else None)
        if pick(True, False):
            # This way it comes channels last, as from another layer.
            x = g.MaxPool(x, kernel_shape=[1] * len(window))
        weights = random_bytes(g, (filters * groups, channels, *window), weight_type)
        if weight_type == np.int8:
            weights //= pick(1, 2, 4)  # Smaller ones get faster instructions.
        settings = {name: [pick(1, 1, 2) for _ in window] for name in ("strides", "dilations")}
        pads = [pick(0, size // 2) for size in window * 2]
        g.output(g.ConvInteger(x, weights, *zeros, group=groups, pads=pads, **settings))
    return g


def layers_for_special_kernels(seed, count, is_dynamic=False):
    """By turns, a layer for the integer Winograd kernel and one for the depthwise kernel."""
    g = Graph(seed=seed)

    def pick(*choices):
        return choices[g.rng.integers(len(choices))]

    for number in range(count):
        if number % 2 == 0:
            channels, groups, window, settings = pick(33, 48, 75), 1, (3, 3), {}
            filters = pick(30, 64, 77)
        else:
            channels, groups = 1, pick(2, 7, 16, 24, 45, 96)
            filters, window = groups, pick((3, 3), (3, 3), (5, 5), (2, 7), (1, 1), (6, 1), (3,))
            settings = {name: [pick(1, 1, 2) for _ in window] for name in ("strides", "dilations")}
        data_type = pick(np.uint8, np.int8)
        shape = (pick(1, 2), channels * groups, *g.rng.integers(21, 38, len(window)).tolist())
        declared = [f"n{number}", shape[1], f"h{number}", f"w{number}"][: len(shape)]
        x = g.feed(random_bytes(g, shape, data_type), declared=declared if is_dynamic else None)
        if pick(True, False):
            x = g.MaxPool(x, kernel_shape=[1] * len(window))
        weights = random_bytes(g, (filters, channels, *window), np.int8)
        settings["pads"] = [pick(0, size // 2, size - 1) for size in window * 2]
        zero = random_bytes(g, (), data_type)
        g.output(g.ConvInteger(x, weights, zero, group=groups, **settings))
    return g


def exact_answers(g):
    """ONNX Runtime's own integer kernels saturate on some processors, so ONNX's reference."""
    model = g.model()
    for node in model.graph.node:
        if node.op_type == "MaxPool":
            node.op_type = "Identity"
            node.ClearField("attribute")
    return dict(zip(g.outputs, ReferenceEvaluator(model).run(None, g.feeds)))


def quantized_network(dtype):
    """A residual block as quantizers export it, with a scale for each filter."""
    g = Graph()
    middle = 128 if dtype == np.uint8 else 0

    def rounded(value, scale, zero):
        grid = np.float32(scale), dtype(middle + zero)
        return g.DequantizeLinear(g.QuantizeLinear(value, *grid), *grid)

    def weights(*shape, axis=0):
        steps = g.rng.integers(-90, 128, shape).astype(np.int8)
        scales = np.float32(g.rng.uniform(0.001, 0.002, shape[axis]))
        return g.DequantizeLinear(steps, scales, np.zeros(shape[axis], np.int8), axis=axis)

    x = rounded(g.input(1, 12, 9, 11), 0.017, 3)
    inner = rounded(
        g.Relu(g.Conv(x, weights(20, 12, 3, 3), g.weights(20), pads=[1] * 4)), 0.03, -128
    )
    total = rounded(g.Add(g.Conv(inner, weights(12, 20, 1, 1)), x), 0.05, -20)
    pooled = rounded(g.MaxPool(total, kernel_shape=[3, 3], strides=[3, 3]), 0.05, -20)
    return g.output(g.MatMul(g.Flatten(pooled), weights(108, 10, axis=1)))
