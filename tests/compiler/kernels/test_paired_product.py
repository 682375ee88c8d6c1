"""Products that use Winograd's inner-product identity, and their fallback on plain sums."""

from dataclasses import replace

import numpy as np
import pytest

from compiler import compile_model
from compiler.kernels.cpu import paired_product
from compiler.lowering.operators import paired
from compiler.targets import TARGETS
from sdk import load_model
from sdk.base import cpu
from tests.compiler.operators.draws import between, chance, pick
from tests.compiler.operators.running import compile_and_run, require_target
from tests.support.graphs import Graph, mismatches, run_onnxruntime

TARGET = "x86-64-v3"


@pytest.fixture
def plans(monkeypatch):
    """Collects the plans of the paired kernels that are built, on any processor with AVX2."""
    require_target(TARGET)
    seen, write = [], paired.paired_product

    def recording(target, plan, *operands):
        seen.append(plan)
        return write(target, plan, *operands)

    monkeypatch.setattr(cpu, "has_separate_adders", lambda: True)
    monkeypatch.setattr(paired, "paired_product", recording)
    return seen


@pytest.fixture
def any_size(monkeypatch):
    """Chooses the paired kernel for small layers too, however slow."""
    monkeypatch.setattr(paired_product, "_SPEEDUP", np.inf)


def package_of(g, folder, **options):
    options = {"target": TARGET, "recipe": "raw", "verify": False, "progress": None, **options}
    return compile_model(g.model(), folder / "model.sight", **options)


def product_of(weights, rows):
    g = Graph()
    return g.output(g.MatMul(g.input(1, rows, len(weights)), np.float32(weights)))


def run(package, x):
    with load_model(package, threads=2) as compiled:
        (y,) = compiled.run({"x0": np.float32(x)[None]}).values()
    return y[0]


def random_product(g, batch):
    depth, filters = 8 * pick(g, 1, 5, 12, 33, 67), pick(g, 1, 16, 37, 56, 96)
    shape = batch, pick(g, 1, 3), between(g, 40, 150)
    if chance(g, 0.3):
        x = g.Transpose(g.input(batch, depth, *shape[1:]), perm=[0, 2, 3, 1])
    else:
        x = g.input(*shape, depth)
    y = g.Add(g.MatMul(x, g.weights(depth, filters)), g.weights(filters))
    return g.Add(g.Relu(y), g.input(*shape, filters)) if chance(g, 0.5) else y


def random_convolution(g, batch):
    channels, filters, size = pick(g, 8, 24, 64), pick(g, 9, 32, 50), pick(g, 1, 1, 2, 3)
    x = g.input(batch, between(g, 22, 30), between(g, 22, 30), channels)
    pads = [between(g, 0, 2) for _ in range(4)]
    operands = g.Transpose(x, perm=[0, 3, 1, 2]), g.weights(filters, channels, size, size)
    # No form of Winograd convolution has a stride of 3.
    return g.Conv(*operands, g.weights(filters), strides=[3, 3], pads=pads, dilations=[1, 2])


@pytest.mark.parametrize(
    ("seed", "wide"),
    [
        (0, False),
        pytest.param(1, True, marks=pytest.mark.slow),
        *(pytest.param(seed, seed % 2 == 1, marks=pytest.mark.full) for seed in range(2, 8)),
    ],
)
def test_random_layers_agree_with_onnx_runtime(tmp_path, monkeypatch, plans, any_size, seed, wide):
    if wide:  # These are AVX-512's tiles, which LLVM splits to run here.
        split = replace(TARGETS[TARGET], vector_bytes=64, vector_registers=32)
        monkeypatch.setitem(TARGETS, TARGET, split)
    g, batch = Graph(seed=seed), 2 if seed % 3 == 2 else 1
    g.output(random_product(g, batch), random_product(g, batch), random_convolution(g, batch))
    actual = compile_and_run(g.model(), g.feeds, tmp_path, TARGET, threads=2 + seed % 2)
    assert [plan.rows for plan in plans] == [10 if wide else 5] * 3
    assert not mismatches(g.model(), actual, run_onnxruntime(g.model(), g.feeds), 3e-6)


@pytest.mark.slow
def test_dynamic_shapes_agree_with_onnx_runtime(tmp_path, plans, any_size):
    g = Graph()
    x = g.input(1, 30, 30, 40, declared=["batch", "height", "width", 40])
    image, weights = g.Transpose(x, perm=[0, 3, 1, 2]), g.weights(20, 40, 3, 3)
    g.output(g.MatMul(x, g.weights(40, 24)), g.Conv(image, weights, strides=[3, 3], pads=[1] * 4))
    with load_model(package_of(g, tmp_path), threads=3) as compiled:
        assert len(plans) == 2
        for sizes in [(1, 1, 1), (2, 7, 30), (0, 4, 4), (1, 131, 1), (3, 33, 47)]:
            feeds = {"x0": np.float32(g.rng.uniform(-2, 2, (*sizes, 40)))}
            expected = run_onnxruntime(g.model(), feeds)
            assert not mismatches(g.model(), compiled.run(feeds), expected, 3e-6)


@pytest.mark.slow
def test_neither_its_place_in_a_batch_nor_the_threads_change_a_result(tmp_path, plans):
    g = Graph()
    x = g.input(3, 47, 256)
    package = package_of(g.output(g.MatMul(x, g.weights(256, 256))), tmp_path)
    feeds, images = {"x0": g.feeds["x0"][[0, 0, 0]]}, []
    for threads in (1, 3):
        with load_model(package, threads=threads) as compiled:
            images.extend(*compiled.run(feeds).values())
    assert plans
    assert all((image == images[0]).all() for image in images)


def test_operands_of_very_different_sizes_keep_their_digits(tmp_path, monkeypatch, plans):
    random = np.random.default_rng(0)
    by_row, by_channel, by_filter = (10 ** random.uniform(-4, 4, n) for n in (62, 320, 256))
    x = np.abs(random.normal(size=(62, 320))) * by_row[:, None] * by_channel
    weights = random.normal(size=(320, 256)) / by_channel[:, None] * by_filter
    x[:, 3] *= 300
    x[:, 7], weights[7], weights[:, 9] = 1e20, 0, 0
    x, weights = np.float32(x).astype(float), np.float32(weights).astype(float)
    package = package_of(product_of(weights, len(x)), tmp_path)
    assert plans
    with_identity = run(package, x)
    monkeypatch.setattr(cpu, "has_separate_adders", lambda: False)
    without = run(package, x)
    assert (with_identity != without).any()
    for y in (with_identity, without):
        assert (np.abs(y - x @ weights) <= 2e-5 * (np.abs(x) @ np.abs(weights))).all()


def test_extreme_rows_give_plain_results_and_spoil_no_others(tmp_path, plans):
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(64, 256)), random.normal(size=(256, 256)) / 100
    x[1, 5], x[12, 6], x[23, 7] = np.inf, -np.inf, np.nan
    x[[30, 41, 52]] *= [[0], [1e-30], [3e37]]
    y, expected = run(package_of(product_of(weights, len(x)), tmp_path), x), x @ weights
    assert plans
    np.testing.assert_array_equal(y[[1, 12, 23, 30]], expected[[1, 12, 23, 30]])
    y, expected = (np.delete(each, [1, 12, 23, 30], axis=0) for each in (y, expected))
    assert (np.abs(y - expected).max(axis=1) < 2e-6 * np.abs(expected).max(axis=1)).all()


@pytest.mark.slow
def test_it_is_chosen_only_for_large_layers_whose_sums_may_round(tmp_path, monkeypatch, plans):
    g = Graph()
    weights, whole = g.weights(256, 256), np.float32(g.rng.integers(-9, 9, (256, 256)))
    layers = [(100, weights), (8, weights), (100, g.weights(256, 16)), (100, whole)]
    g.output(*(g.MatMul(g.input(rows, 256), each) for rows, each in layers))
    actual = compile_and_run(g.model(), g.feeds, tmp_path, TARGET)
    assert len(plans) == 1
    assert not mismatches(g.model(), actual, run_onnxruntime(g.model(), g.feeds), 3e-6)
    monkeypatch.setattr(cpu, "has_separate_adders", lambda: False)
    package_of(g, tmp_path)
    assert len(plans) == 1


@pytest.mark.slow
def test_a_model_that_magnifies_rounding_errors_is_built_without_it(tmp_path, plans):
    g, lines = Graph(), []
    # Plain sums of these are exact, and the sine then magnifies any error.
    weights = np.float32(g.rng.integers(-2000, 2000, (256, 256)) / 8)
    y = g.MatMul(g.Round(g.input(60, 256)), weights)
    package = package_of(g.output(g.Sin(y)), tmp_path, verify=True, progress=lines.append)
    assert plans
    assert any("direct convolution" in line for line in lines)
    with load_model(package) as compiled:
        assert not mismatches(g.model(), compiled.run(g.feeds), run_onnxruntime(g.model(), g.feeds))


def test_a_huge_input_does_not_reach_a_filter_that_ignores_it(tmp_path, plans):
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(64, 256)), random.normal(size=(256, 256))
    weights[:4, 9] = 0
    x[:30, :4] *= np.geomspace(1, 1e9, 30)[:, None]
    x[40] = np.eye(256)[2]
    y, expected = run(package_of(product_of(weights, len(x)), tmp_path), x), x @ weights
    assert plans
    assert np.abs(y - expected)[:, 9].max() < 2e-5 * np.abs(expected[:, 9]).max()
    assert y[40, 9] == 0


def with_one(weights, place):
    """Return the weights with only the first number left of a filter's or a channel's."""
    weights[place][1:] *= 1e-12
    return weights


SPARSE = {
    "blocks": lambda weights: weights * np.kron(np.eye(2), np.ones((128, 128))),
    "a one-hot filter": lambda weights: with_one(weights, (..., 5)),
    "a channel for one filter": lambda weights: with_one(weights, 5),
}


@pytest.mark.parametrize("kind", SPARSE)
def test_sparse_weights_keep_exact_zeros(tmp_path, plans, kind):
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(64, 256)), SPARSE[kind](random.normal(size=(256, 256)))
    x[:, :128] = 0
    y = run(package_of(product_of(weights, len(x)), tmp_path), x)
    assert (np.abs(y - x @ weights) <= 1e-6 * (np.abs(x) @ np.abs(weights))).all()
    assert not plans
