"""Depthwise convolutions, alone and fused with their neighbours, against ONNX Runtime."""

from dataclasses import replace

import numpy as np
import pytest

from compiler.frontends import load_source
from compiler.lowering.graph import lower_graph
from compiler.lowering.program import all_kernels
from compiler.passes import simplify
from compiler.targets import TARGETS, host_target
from tests.compiler.dynamic.checks import agree, floats
from tests.compiler.operators.draws import between, pick
from tests.compiler.operators.running import compile_and_run, require_target
from tests.compiler.operators.windows import separable_block
from tests.support.graphs import Graph, mismatches, run_onnxruntime

X86 = ("x86-64-v2", "x86-64-v3", "x86-64-v4")
FUSED = "separable_convolution"


def kernel_names(g, target="x86-64-v4", fuse=True):
    model = load_source(g.model(), {}, None, lambda text: None, False).model
    simplify(model)
    names = [
        kernel.name for kernel in all_kernels(lower_graph(model.graph, TARGETS[target], fuse).steps)
    ]
    return [name for name in names if name != "elementwise"]


def assert_agrees(g, folder, **options):
    actual = compile_and_run(g.model(), g.feeds, folder, **options)
    assert not mismatches(g.model(), actual, run_onnxruntime(g.model(), g.feeds))


def inverted_residual(g, height, width, wide):
    x = g.input(1, 8, height, width)
    widened = g.Relu(g.Conv(x, g.weights(wide, 8, 1, 1)))
    slid = g.Relu(g.Conv(widened, g.weights(wide, 1, 3, 3), group=wide, pads=[1] * 4))
    g.output(g.Add(g.Conv(slid, g.weights(8, wide, 1, 1)), x))
    return widened, slid


def cases(quick, full, targets=X86):
    for number, target in enumerate(targets):
        for seed in range(full):
            marks = () if seed < quick else pytest.mark.full
            yield pytest.param(target, 100 * number + seed, marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "seed"), list(cases(quick=2, full=12)))
def test_one_kernel_serves_every_size(tmp_path, target, seed):
    require_target(target)
    g = Graph(seed=seed)
    g.output(separable_block(g, declared=("n", "h", "w")))
    assert FUSED in kernel_names(g, target)
    (channels,) = (array.shape[1] for array in g.feeds.values())
    sizes = [(1, 5, 5), (2, 6, 29), (1, 31, 14), (0, 8, 8), (1, 7, 1700)]
    inputs = [[floats(batch, channels, *size)] for batch, *size in sizes]
    agree(g.model(), tmp_path, inputs, target=target)


@pytest.mark.parametrize("threads", [1, 3])
def test_threads_and_strips_meet_without_seams(tmp_path, threads):
    g = Graph()
    inverted_residual(g, 41, 301, wide=192)
    assert kernel_names(g) == [FUSED]
    assert_agrees(g, tmp_path, threads=threads)


@pytest.mark.parametrize("shown", [0, 1], ids=["widened", "slid"])
def test_a_tensor_that_something_else_reads_is_still_written(tmp_path, shown):
    g = Graph()
    g.output(g.ReduceMax(inverted_residual(g, 40, 20, wide=32)[shown], np.array([1])))
    assert sorted(kernel_names(g)) == ["convolution", "reduce_max", FUSED]
    assert_agrees(g, tmp_path)


def test_the_build_that_finds_a_diverging_node_keeps_the_layers_apart():
    g = Graph()
    inverted_residual(g, 40, 20, wide=32)
    assert kernel_names(g, fuse=False) == ["convolution", "depthwise_convolution", "convolution"]


def random_depthwise(g, x, channels):
    kernel = [pick(g, 1, 2, 3, 3, 5, 7, 9) for _ in range(2)]
    dilations = [pick(g, 1, 1, 2) for _ in kernel]
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations)]
    window = {
        "dilations": dilations,
        "strides": [min(pick(g, 1, 1, 2, 3), span) for span in spans],
        "pads": [between(g, span // 2, span + 1) for span in spans * 2],
    }
    return g.Conv(x, g.weights(channels, 1, *kernel), g.weights(channels), group=channels, **window)


@pytest.mark.slow
@pytest.mark.parametrize(("like", "seed"), list(cases(quick=1, full=10, targets=(*X86, "aarch64"))))
def test_any_window_size_and_channel_count(tmp_path, monkeypatch, like, seed):
    # LLVM splits any vector to fit, so this machine can run the tiles of every target.
    host, other = host_target(), TARGETS[like]
    tiled = replace(host, vector_bytes=other.vector_bytes, vector_registers=other.vector_registers)
    target = host.name
    monkeypatch.setitem(TARGETS, target, tiled)
    g = Graph(seed=seed)
    for expands in (False, True, True):
        channels = pick(g, 4, 7, 20, 58, 72, 100, 200)
        sizes = [pick(g, 1, 2, 7, 14, 33, 90) for _ in range(2)]
        x = g.input(pick(g, 1, 3), pick(g, 3, 24) if expands else channels, *sizes)
        if expands:
            x = g.Relu(g.Conv(x, g.weights(channels, g.feeds[x].shape[1], 1, 1)))
        filtered = g.HardSwish(random_depthwise(g, x, channels))
        g.output(filtered, g.GlobalAveragePool(filtered))
    filtered = random_depthwise(g, g.input(1, channels, 60, between(g, 50, 70)), channels)
    g.output(g.Conv(filtered, g.weights(pick(g, 4, 11, 24, 40), channels, 1, 1)))
    assert kernel_names(g, target).count(FUSED) == 3
    assert_agrees(g, tmp_path, target=target, threads=pick(g, 1, 2, 5))


@pytest.mark.slow
def test_results_do_not_depend_on_the_number_of_threads(tmp_path):
    g = Graph()
    x = g.Conv(g.input(1, 8, 45, 37), g.weights(44, 8, 1, 1))
    g.output(g.GlobalAveragePool(g.Conv(x, g.weights(44, 1, 3, 3), group=44, pads=[1] * 4)))
    one, three = (compile_and_run(g.model(), g.feeds, tmp_path, threads=n) for n in (1, 3))
    np.testing.assert_equal(one, three)


@pytest.mark.slow
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 1, 3, 2)], ids=["in order", "transposed"])
def test_products_of_tokens_fuse_if_the_pixels_stay_in_order(tmp_path, order):
    g = Graph()
    tokens = g.input(1, 44 * 44, 8)
    wide = g.Add(g.MatMul(tokens, g.weights(8, 32)), g.weights(32))
    image = g.Reshape(g.Transpose(wide, perm=[0, 2, 1]), np.array([1, 32, 44, 44]))
    filtered = g.Conv(
        g.Transpose(image, perm=order), g.weights(32, 1, 3, 3), group=32, pads=[1] * 4
    )
    flat = g.Reshape(g.Relu(filtered), np.array([1, 32, -1]))
    g.output(g.Add(g.MatMul(g.Transpose(flat, perm=[0, 2, 1]), g.weights(32, 8)), tokens))
    assert kernel_names(g) == ([FUSED] if order[-1] == 3 else ["convolution", FUSED])
    assert_agrees(g, tmp_path)


def test_a_layer_of_another_type_is_not_fused():
    g = Graph()
    product = g.MatMul(g.input(1, 9, 9, 8, dtype=np.float64), g.weights(8, 16, dtype=np.float64))
    image = g.Transpose(g.Cast(product, to=1), perm=[0, 3, 1, 2])
    g.output(g.Conv(image, g.weights(16, 1, 3, 3), group=16))
    assert kernel_names(g) == ["convolution", "depthwise_convolution"]
