"""Squeeze-and-excitation without its two passes over the image, against ONNX Runtime."""

import numpy as np
import pytest

from compiler.frontends import load_source
from compiler.graph.dims import estimate
from compiler.lowering.graph import lower_graph
from compiler.lowering.program import all_kernels, storages_of
from compiler.passes import simplify
from compiler.targets import TARGETS
from tests.compiler.dynamic.checks import agree, floats
from tests.support.graphs import Graph

CHANNELS, HEIGHT, WIDTH = 20, 18, 22
TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def gates_of(g, means):
    return g.Sigmoid(g.Conv(means, g.weights(CHANNELS, CHANNELS, 1, 1)))


def torchvision(g, x):
    return g.Mul(gates_of(g, g.GlobalAveragePool(x)), x)


def timm(g, x):
    return g.Mul(x, gates_of(g, g.ReduceMean(x, np.array([-1, -2]))))


def keras(g, x):
    last = g.Transpose(x, perm=TO_LAST)
    means = g.ReduceMean(last, np.array([1, 2]), keepdims=0)
    gates = g.Sigmoid(g.MatMul(means, g.weights(CHANNELS, CHANNELS)))
    gated = g.Mul(last, g.Reshape(gates, np.array([-1, 1, 1, CHANNELS])))
    return g.Transpose(gated, perm=TO_FIRST)


def tflite(g, x):
    return g.Mul(x, gates_of(g, g.AveragePool(x, kernel_shape=[HEIGHT, WIDTH])))


def spatial_attention(g, x):
    return g.Mul(x, g.Sigmoid(g.ReduceMean(x, np.array([1]))))


def gated_and_shown(g, x):
    gated = torchvision(g, x)
    g.output(gated)
    return gated


def block(excite, declared=None):
    g = Graph()
    x = g.input(2, CHANNELS, HEIGHT, WIDTH, declared=declared)
    filtered = g.Conv(x, g.weights(CHANNELS, 1, 3, 3), group=CHANNELS, pads=[1] * 4)
    g.output(g.Conv(excite(g, filtered), g.weights(6, CHANNELS, 1, 1), g.weights(6)))
    return g


def kernels_of(g, fuse=True):
    model = load_source(g.model(), {}, None, lambda text: None, False).model
    simplify(model)
    return list(all_kernels(lower_graph(model.graph, TARGETS["x86-64-v3"], fuse).steps))


def readers_of_the_image(g, fuse=True):
    """The kernels that read what the depthwise layer wrote."""
    kernels = kernels_of(g, fuse)
    (depthwise,) = (kernel for kernel in kernels if kernel.name == "depthwise_convolution")
    image = max(depthwise.writes, key=lambda storage: estimate(storage.size))
    return [each.name for each in kernels if each is not depthwise and image in storages_of(each)]


@pytest.mark.parametrize("excite", [torchvision, timm, keras, tflite])
def test_only_the_next_convolution_reads_the_image(excite):
    assert readers_of_the_image(block(excite)) == ["convolution"]


def test_the_build_that_finds_a_diverging_node_stores_the_product():
    assert readers_of_the_image(block(timm), fuse=False) == ["reduce_mean", "elementwise"]


@pytest.mark.slow
@pytest.mark.parametrize("excite", [torchvision, keras, tflite, spatial_attention, gated_and_shown])
def test_each_image_of_a_batch_has_its_own_gates(tmp_path, excite):
    g = block(excite)
    agree(g.model(), tmp_path, [list(g.feeds.values())])


@pytest.mark.slow
def test_one_package_serves_every_size(tmp_path):
    g = block(timm, declared=("n", CHANNELS, "h", "w"))
    assert readers_of_the_image(g) == ["convolution"]
    sizes = [(1, 1, 1), (3, 7, 9), (0, 5, 5), (1, 3, 1500)]
    agree(g.model(), tmp_path, [[floats(batch, CHANNELS, *size)] for batch, *size in sizes])


@pytest.mark.slow
@pytest.mark.parametrize("side", [3, 8], ids=["gates the image", "may pair products"])
def test_a_small_image_with_many_channels(tmp_path, side):
    g = Graph()
    x, gates = g.input(2, 256, side, side), g.input(2, 256, 1, 1)
    g.output(g.Conv(g.Mul(x, gates), g.weights(128, 256, 1, 1)))
    assert {node.op_type for kernel in kernels_of(g) for node in kernel.nodes} == {"Conv"}
    agree(g.model(), tmp_path, [list(g.feeds.values())])
