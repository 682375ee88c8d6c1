import numpy as np
import pytest

from tests.compiler.operators.draws import pick
from tests.compiler.passes.checks import only, operators, settings, simplified
from tests.support.graphs import Graph

TO_FIRST, TO_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


class Network:
    """The same layers, channels first or as a converter writes them channels last."""

    def __init__(self, channels_last, seed):
        self.g = Graph(seed=seed)
        self.order = TO_LAST if channels_last else (0, 1, 2, 3)

    def axes(self, *axes):
        return [self.order.index(axis) for axis in axes]

    def listed(self, *numbers):
        return [numbers[axis] for axis in self.order]

    def channels_first(self, op_type, x, *operands, **attributes):
        if self.order != TO_LAST:
            return self.g.op(op_type, x, *operands, **attributes)
        inner = self.g.op(op_type, self.g.Transpose(x, perm=TO_FIRST), *operands, **attributes)
        return self.g.Transpose(inner, perm=TO_LAST)

    def conv(self, x, channels=4, size=1):
        return self.channels_first("Conv", x, self.g.weights(4, channels, size, size))

    def per_channel(self):
        numbers = self.g.rng.uniform(0.5, 1, 4).astype(np.float32)
        return numbers if self.order == TO_LAST else numbers.reshape(1, 4, 1, 1)

    def block(self, x):
        g, (channel,), image = self.g, self.axes(1), self.axes(2, 3)
        return pick(
            g,
            lambda: g.Add(x, g.Tanh(self.conv(x))),
            lambda: g.Clip(g.Sub(g.Mul(self.conv(x), self.per_channel()), 0.5), 0.0, 6.0),
            lambda: g.PRelu(x, self.per_channel()),
            lambda: self.conv(g.Pad(x, self.listed(0, 0, 0, 1) + self.listed(0, 0, 2, 1)), size=3),
            lambda: self.conv(g.Pad(x, self.listed(0, 0, 1, 1) * 2, mode="reflect"), size=3),
            lambda: self.conv(g.Concat(x, g.Relu(x), axis=channel), channels=8),
            lambda: self.conv(g.Mul(*g.Split(x, [2, 2], axis=channel, outputs=2)), channels=2),
            lambda: g.Mul(x, g.Sigmoid(self.conv(g.ReduceMean(x, image)))),
            lambda: g.Softmax(x, axis=channel),
            lambda: self.channels_first(
                "MaxPool",
                g.Resize(x, None, self.listed(1.0, 1.0, 2.0, 2.0), mode="linear"),
                kernel_shape=[2, 2],
                strides=[2, 2],
            ),
        )()

    def build(self):
        g = self.g
        x = self.conv(g.Relu(g.Div(g.input(*self.listed(2, 4, 5, 6)), self.per_channel())))
        for _ in range(8):
            x = self.block(x)
        return g.output(g.ReduceMax(self.conv(x), self.axes(2, 3), keepdims=0))


def outline(nodes):
    return [(node.op_type, settings(node), node.outputs[0].shape) for node in nodes]


@pytest.mark.parametrize("seed", range(12))
def test_a_channels_last_export_becomes_its_channels_first_twin(seed):
    entry, *rest = simplified(Network(True, seed).build())
    assert entry.op_type == "Transpose"
    assert outline(rest) == outline(simplified(Network(False, seed).build()))


def test_a_skip_connection_from_the_input_needs_no_more_transposes():
    net = Network(True, 0)
    x = net.g.input(1, 5, 6, 4)
    graph = simplified(net.g.output(net.g.Add(net.g.Relu(net.conv(x)), x)))
    assert operators(graph) == ["Transpose", "Conv", "Relu", "Add", "Transpose"]


def test_a_class_map_needs_no_transpose():
    g = Graph()
    g.output(g.ArgMax(g.Transpose(g.input(1, 4, 5, 6), perm=TO_LAST), axis=3, keepdims=0))
    assert operators(simplified(g)) == ["ArgMax"]


def test_a_transpose_stays_where_sinking_would_add_another():
    g = Graph()
    g.output(g.Add(g.Transpose(g.input(3, 4)), g.input(4, 3)))
    assert operators(simplified(g)) == ["Transpose", "Add"]


def test_a_transpose_that_puts_the_image_last_stays_before_a_resize():
    g = Graph()
    x = g.Transpose(g.input(1, 4, 5, 3), perm=TO_FIRST)
    g.output(g.Resize(x, None, [1.0, 1.0, 2.0, 2.0], mode="cubic"))
    assert operators(simplified(g)) == ["Transpose", "Resize"]


def test_a_residual_from_a_convolution_is_added_in_the_linear_layers_layout():
    g = Graph()
    image = g.Conv(g.input(1, 3, 5, 6), g.weights(8, 3, 1, 1))
    mixed = g.MatMul(g.Transpose(g.Relu(image), perm=[0, 2, 3, 1]), g.weights(8, 8))
    g.output(g.Add(g.Transpose(mixed, perm=[0, 3, 1, 2]), image))
    assert only(simplified(g), "Add").inputs[0].producer().op_type == "MatMul"
