"""Normalizations as one kernel, in the forms that exporters write, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

from tests.compiler.dynamic.checks import agree, floats
from tests.compiler.kernels.test_separable import X86, kernel_names
from tests.compiler.operators.running import compile_and_run, require_target
from tests.support.graphs import Graph, mismatches, run_onnxruntime

FUSED = "normalization"


def operator(g, x, shape):
    return g.LayerNormalization(x, g.weights(shape[-1]), g.weights(shape[-1]))


def pytorch(g, x, shape, axis=-1):
    centred = g.Sub(x, g.ReduceMean(x, [axis]))
    deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), [axis]), 1e-5))
    each = [shape[axis]] + [1] * (-1 - axis)
    return g.Add(g.Mul(g.Div(centred, deviation), g.weights(*each)), g.weights(*each))


def channels_first(g, x, shape):
    return g.Relu(pytorch(g, x, shape, axis=-3))


def tensorflow(g, x, shape):
    mean = g.ReduceMean(x, [-1])
    difference = g.Sub(x, mean)
    variance = g.ReduceMean(g.Mul(difference, difference), [-1])
    scale = g.Mul(g.Reciprocal(g.Sqrt(g.Add(variance, 1e-3))), g.weights(shape[-1]))
    return g.Add(g.Mul(x, scale), g.Sub(g.weights(shape[-1]), g.Mul(mean, scale)))


def flax(g, x, shape):
    mean = g.ReduceMean(x, [-1])
    variance = g.Max(g.Sub(g.ReduceMean(g.Mul(x, x), [-1]), g.Mul(mean, mean)), 0.0)
    return g.Div(g.Sub(x, mean), g.Sqrt(g.Add(variance, 1e-2)))


def root_mean_square(g, x, shape):
    size = g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, 2.0), [-1]), 1e-6))
    return g.Mul(g.weights(shape[-1]), g.Div(x, size))


def instance(g, x, shape):
    return g.InstanceNormalization(x, g.weights(shape[1]), g.weights(shape[1]))


def group(g, x, shape):
    return g.GroupNormalization(x, g.weights(shape[1]), g.weights(shape[1]), num_groups=2)


def unit_length(g, x, shape):
    return g.LpNormalization(x, axis=1)


def expanded_length(g, x, shape):
    """torch.nn.functional.normalize."""
    return g.Div(x, g.Expand(g.Clip(g.ReduceL2(x, [-1]), 1e-12), list(shape)))


def dropped_axis(g, x, shape):
    """torch.var, from the newer exporter."""
    centred = g.Sub(x, g.ReduceMean(x, [-1]))
    variance = g.Unsqueeze(g.ReduceMean(g.Mul(centred, centred), [-1], keepdims=0), [-1])
    return g.Div(centred, g.Sqrt(g.Add(variance, 1e-5)))


def after_residual(g, x, shape):
    return operator(g, g.Add(x, g.input(*shape)), shape)


FORMS = [operator, pytorch, channels_first, tensorflow, flax, root_mean_square, instance, group]
FORMS += [unit_length, expanded_length, dropped_axis, after_residual]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_one_kernel(form):
    g, shape = Graph(), (2, 6, 5, 40)
    g.output(form(g, g.input(*shape), shape))
    assert kernel_names(g) == [FUSED]
    assert FUSED not in kernel_names(g, fuse=False)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=pytest.mark.full if n else pytest.mark.slow) for n in range(9)]
)
def test_each_form_agrees_at_random_sizes_and_layouts(tmp_path, seed):
    target = X86[(seed + 1) % len(X86)]
    require_target(target)
    g = Graph(seed=seed)
    for form in FORMS:
        shape = (g.rng.integers(1, [3, 40, 9, 200]) * [1, 2, 1, 1] + [0, 0, 1, 2]).tolist()
        order = g.rng.permutation(4)
        x = g.Transpose(g.input(*np.take(shape, order).tolist()), perm=np.argsort(order).tolist())
        g.output(form(g, x, shape))
    assert kernel_names(g, target).count(FUSED) == len(FORMS)
    actual = compile_and_run(g.model(), g.feeds, tmp_path, target, threads=1 + seed % 3)
    assert not mismatches(g.model(), actual, run_onnxruntime(g.model(), g.feeds), 1e-5)


@pytest.mark.slow
def test_a_large_mean_does_not_swamp_the_spread(tmp_path):
    g = Graph()
    x = g.input(50, 768, low=299, high=301)
    g.feeds[x][3, 5], g.feeds[x][4, 700] = np.inf, np.nan
    g.output(g.LayerNormalization(x, np.ones(768, np.float32)))
    (actual,) = compile_and_run(g.model(), g.feeds, tmp_path).values()
    with np.errstate(invalid="ignore"):
        centred = g.feeds[x] - g.feeds[x].mean(1, np.float64, keepdims=True)
    expected = centred / np.sqrt((centred**2).mean(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(actual, expected, atol=1.5e-4)


@pytest.mark.slow
def test_one_kernel_serves_every_size(tmp_path):
    g = Graph()
    x = g.input(1, 1, 1, declared=("n", "rows", "channels"))
    centred = g.Sub(x, g.ReduceMean(x, [-1]))
    spread = g.Add(g.ReduceMax(g.Abs(centred), [-1]), 0.5)
    g.output(g.Div(centred, spread))
    assert kernel_names(g) == [FUSED]
    sizes = [(1, 1, 1), (2, 7, 37), (1, 300, 96), (3, 2, 5000), (0, 4, 8)]
    agree(g.model(), tmp_path, [[floats(*size)] for size in sizes])


def test_a_statistic_that_something_else_reads_is_still_written(tmp_path):
    g = Graph()
    g.output(*g.op("LayerNormalization", g.input(9, 20), g.weights(20), outputs=2))
    assert kernel_names(g) == ["reduce_mean", FUSED]
    actual = compile_and_run(g.model(), g.feeds, tmp_path)
    assert not mismatches(g.model(), actual, run_onnxruntime(g.model(), g.feeds))


@pytest.mark.slow
def test_statistics_are_float32_whatever_types_the_kernel_reads(tmp_path):
    g, shape = Graph(), (2, 3, 5, 70)
    for dtype in (np.uint8, np.int64, np.float64, bool):
        x = g.Cast(g.input(*shape, dtype=dtype, low=0, high=255), to=onnx.TensorProto.FLOAT)
        g.output(g.Sub(x, g.ReduceMean(x, [-1])))
    assert kernel_names(g) == [FUSED] * 4
    actual = compile_and_run(g.model(), g.feeds, tmp_path)
    assert not mismatches(g.model(), actual, run_onnxruntime(g.model(), g.feeds), 1e-5)


@pytest.mark.slow
def test_a_long_chain_of_normalizations_is_cut(tmp_path):
    g = Graph()
    x = g.input(3, 20, low=1, high=2)
    for _ in range(20):
        x = g.Mul(x, g.Reciprocal(g.Sqrt(g.ReduceSum(x, [1]))))
    g.output(x)
    assert kernel_names(g) == [FUSED] * 3
    actual = compile_and_run(g.model(), g.feeds, tmp_path)
    assert not mismatches(g.model(), actual, run_onnxruntime(g.model(), g.feeds), 1e-5)
