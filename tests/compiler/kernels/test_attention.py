"""Attention as one kernel, in the forms that exporters write, against ONNX Runtime."""

import numpy as np
import pytest

from compiler.lowering.graph import lower_graph
from compiler.lowering.program import all_kernels
from compiler.targets import host_target
from tests.compiler.dynamic.checks import agree, floats
from tests.compiler.kernels.test_separable import X86, kernel_names
from tests.compiler.operators.running import compile_and_run, require_target
from tests.compiler.passes.checks import simplify_only
from tests.compiler.quantize.test_int8 import compile_int8, noise
from tests.support.graphs import Graph, mismatches, run_onnxruntime

FUSED = "attention"


def check(g, folder, target="cpu", threads=2):
    actual = compile_and_run(g.model(), g.feeds, folder, target, threads)
    assert not mismatches(g.model(), actual, run_onnxruntime(g.model(), g.feeds), 1e-5)
    return actual


def heads(g, batch, count, queries, keys, depth, width):
    """Queries, transposed keys and values, as views of tensors whose heads are interleaved."""
    return (
        g.Transpose(g.input(batch, queries, count, depth), perm=[0, 2, 1, 3]),
        g.Transpose(g.input(batch, keys, count, depth), perm=[0, 2, 3, 1]),
        g.Transpose(g.input(batch, keys, count, width), perm=[0, 2, 1, 3]),
    )


def plain(g, batch, count, queries, keys, depth, width):
    q, k, v = heads(g, batch, count, queries, keys, depth, width)
    mixed = g.MatMul(g.Softmax(g.Div(g.MatMul(q, k), depth**0.5), axis=-1), v)
    return g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), [batch, queries, -1])


def windows(g, batch, count, queries, keys, depth, width):
    """Swin: a bias for each head, and a mask for each window."""
    q, k, v = heads(g, batch * 3, count, queries, keys, depth, width)
    scores = g.Add(g.MatMul(g.Mul(q, depth**-0.5), k), g.weights(1, count, queries, keys))
    mask = np.float32(-100) * (g.rng.random((1, 3, 1, queries, keys)) < 0.4).astype(np.float32)
    masked = g.Add(g.Reshape(scores, [batch, 3, count, queries, keys]), mask)
    return g.MatMul(g.Softmax(g.Reshape(masked, [-1, count, queries, keys]), axis=-1), v)


def guarded(g, batch, count, queries, keys, depth, width):
    """PyTorch's scaled_dot_product_attention with a mask of bools, here with an empty row."""
    q, k, v = heads(g, batch, count, queries, keys, depth, width)
    allowed = g.rng.random((batch, 1, queries, keys)) < 0.5
    allowed[0, 0, -1] = False
    scores = g.MatMul(g.Mul(q, depth**-0.25), g.Mul(k, depth**-0.25))
    weights = g.Softmax(g.Where(g.feed(allowed), scores, -np.inf), axis=-1)
    return g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights), v)


def convolutional(g, batch, count, queries, keys, depth, width):
    """YOLO11: channels come before positions, and the values are the left operand."""
    q, k, v = (g.input(batch, count, *s) for s in [(depth, queries), (depth, keys), (width, keys)])
    scores = g.MatMul(g.Transpose(g.Mul(q, depth**-0.5), perm=[0, 1, 3, 2]), k)
    return g.Relu(g.MatMul(v, g.Transpose(g.Softmax(scores, axis=-1), perm=[0, 1, 3, 2])))


def keys_first(g, batch, count, queries, keys, depth, width):
    """The scores are transposed throughout, and all heads share their keys and values."""
    scores = g.MatMul(g.input(keys, depth), g.input(batch, count, depth, queries))
    capped = g.Add(g.Tanh(scores), g.input(count, 1, queries))
    return g.MatMul(g.input(batch, 1, width, keys), g.Softmax(capped, axis=-2))


def padded(g, batch, count, queries, keys, depth, width):
    """DETR: heads are part of the batch, and a mask hides the first keys from every query."""
    q, k, v = (g.input(batch * count, *s) for s in [(queries, depth), (depth, keys), (keys, width)])
    scores = g.Reshape(g.MatMul(g.Mul(q, 0.2), k), [batch, count, queries, keys])
    mask = np.zeros((batch, 1, 1, keys), np.float32)
    mask[..., : keys * 3 // 4] = -np.inf
    masked = g.Reshape(g.Add(scores, g.feed(mask)), [-1, queries, keys])
    return g.MatMul(g.Softmax(masked, axis=-1), v)


FORMS = [plain, windows, guarded, convolutional, keys_first, padded]


def transformer_block(tokens):
    g = Graph()

    def linear(x):
        return g.Add(g.MatMul(x, g.weights(66, 66, low=-0.2, high=0.2)), g.weights(66))

    x = g.input(2, tokens, 66)
    normal = g.LayerNormalization(x, g.weights(66), g.weights(66))
    q, k, v = (
        g.Transpose(g.Reshape(linear(normal), [2, tokens, 3, 22]), perm=perm)
        for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    scores = g.Add(g.Mul(g.MatMul(q, k), 0.2), g.weights(3, tokens, tokens))
    mixed = g.Transpose(g.MatMul(g.Softmax(scores, axis=-1), v), perm=[0, 2, 1, 3])
    return g.output(g.Add(linear(g.Reshape(mixed, [2, tokens, 66])), x))


def random_sizes(rng):
    lengths = [rng.choice([rng.integers(2, 9), rng.integers(9, 70), rng.integers(170, 400)])
               for _ in range(2)]  # fmt: skip
    widths = [rng.choice([rng.integers(2, 32), 32, 64, 80]) for _ in range(2)]
    return [int(size) for size in (*rng.integers(1, 4, 2), *lengths, *widths)]


def cases():
    for seed in range(36):
        marks = pytest.mark.slow if seed < len(FORMS) else pytest.mark.full
        form, target = FORMS[seed % len(FORMS)], X86[(seed + seed // len(FORMS)) % len(X86)]
        yield pytest.param(form, target, seed, marks=marks)


@pytest.mark.parametrize(("form", "target", "seed"), list(cases()))
def test_each_form_agrees_at_random_sizes(tmp_path, form, target, seed):
    require_target(target)
    g = Graph(seed=seed)
    g.output(form(g, *random_sizes(g.rng)))
    assert FUSED in kernel_names(g, target)
    check(g, tmp_path, target, threads=1 + seed % 3)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("target", ["x86-64-v4", "aarch64"])
def test_no_product_or_softmax_is_left(form, target):
    g = Graph()
    g.output(form(g, 2, 3, 49, 49, 32, 32))
    names = kernel_names(g, target)
    assert names.count(FUSED) == 1
    assert not {"softmax", "convolution"} & set(names)


def test_a_transformer_block_copies_nothing():
    program = lower_graph(simplify_only(transformer_block(tokens=9)), host_target())
    names = [kernel.name for kernel in all_kernels(program.steps)]
    assert (names[0], names[4], len(names)) == ("normalization", FUSED, 6)


@pytest.mark.full
def test_a_transformer_block_is_calibrated_and_verified_in_int8(tmp_path):
    g = transformer_block(tokens=30)
    assert 1e-4 < noise(compile_int8(g, tmp_path), g, g.feeds) < 0.05


@pytest.mark.slow
def test_one_kernel_serves_every_size(tmp_path):
    g = Graph()
    q = g.input(1, 1, 20, declared=("n", "queries", 20))
    k, v = (g.input(1, 1, 20, declared=("n", "keys", 20)) for _ in range(2))
    bias = g.input(1, 1, declared=("rows", "keys"))
    scores = g.Add(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])), bias)
    g.output(g.MatMul(g.Softmax(scores, axis=-1), v))
    assert FUSED in kernel_names(g)

    def case(n, queries, keys, rows):
        keyed = floats(2, n, keys, 20)
        return [floats(n, queries, 20), *keyed, floats(rows, keys)]

    sizes = [(1, 1, 1, 1), (2, 49, 7, 49), (1, 1500, 171, 1), (3, 17, 700, 17), (0, 5, 5, 5)]
    valid = [case(*size) for size in [*sizes, (1, 0, 5, 1), (2, 5, 0, 5)]]
    too_few_values = [floats(1, 4, 20), floats(1, 9, 20), floats(1, 8, 20), floats(4, 9)]
    agree(g.model(), tmp_path, valid, [case(1, 9, 9, 8), too_few_values])


@pytest.mark.slow
@pytest.mark.parametrize("is_guarded", [False, True])
def test_infinities_and_nan_reach_the_same_results(tmp_path, is_guarded):
    g = Graph()
    q, k, v = g.input(2, 9, 8), g.input(2, 8, 400), g.input(2, 400, 8)
    bias = np.zeros((9, 400), np.float32)
    bias[0], bias[1, :399], bias[2, 1:] = -np.inf, -np.inf, -np.inf
    bias[3], bias[4, 300], bias[5, 300], bias[6, 399] = (
        np.finfo(np.float32).min,
        np.inf,
        np.nan,
        1e30,
    )
    g.feeds[v][1, 7, 2] = np.nan
    weights = g.Softmax(g.Add(g.MatMul(q, k), g.feed(bias)), axis=-1)
    g.output(g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights) if is_guarded else weights, v))
    assert FUSED in kernel_names(g)
    (result,) = check(g, tmp_path).values()
    assert np.isnan(result[0]).any(axis=1).sum() == (0 if is_guarded else 3)


@pytest.mark.slow
def test_constant_masks_of_bools_and_of_infinities_are_packed_while_loading(tmp_path):
    g = Graph()
    q, k, v = heads(g, 1, 2, 29, 29, 8, 8)
    earlier = np.tri(29, dtype=bool)
    near = np.where(np.tri(29, k=-9, dtype=bool), -np.inf, 0).astype(np.float32)
    scores = g.Add(g.Where(earlier, g.MatMul(q, k), -np.inf), near)
    g.output(g.MatMul(g.Softmax(scores, axis=-1), v))
    assert kernel_names(g) == [FUSED]
    check(g, tmp_path)


@pytest.mark.slow
def test_the_attention_operator_gives_zeros_for_a_masked_row(tmp_path):
    g = Graph(opset=23)
    allowed = g.rng.random((30, 11)) < 0.7
    allowed[4] = False
    q, k, v = g.input(2, 3, 30, 16), g.input(2, 3, 11, 16), g.input(2, 3, 11, 16)
    g.output(g.Attention(q, k, v, g.feed(allowed)))
    assert FUSED in kernel_names(g)
    (result,) = compile_and_run(g.model(), g.feeds, tmp_path).values()
    q, k, v = (g.feeds[name].astype(np.float64) for name in (q, k, v))
    weights = np.exp(q @ k.swapaxes(2, 3) / 4) * allowed
    expected = weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-30)
    np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize("reason", ["weights shown", "other axis", "float64", "unfused"])
def test_other_graphs_keep_their_softmax(reason):
    g = Graph()
    q, k, v = (g.input(2, 9, 9, dtype=float if reason == "float64" else "f") for _ in range(3))
    weights = g.Softmax(g.MatMul(q, k), axis=1 if reason == "other axis" else 2)
    g.output(g.MatMul(weights, v), *[weights] * (reason == "weights shown"))
    assert "softmax" in kernel_names(g, fuse=reason != "unfused")
