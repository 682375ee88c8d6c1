"""Winograd's algorithms, and the convolutions that use them."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from compiler import compile_model
from compiler.cpu_gpu import stages
from compiler.kernels.cpu.winograd_transforms import MAX_POINTS, algorithm
from compiler.lowering import context
from compiler.lowering.graph import lower_graph
from compiler.lowering.operators import winograd as lowered
from compiler.lowering.schedules import Schedule
from compiler.targets import TARGETS
from sdk import load_model
from sdk.package.reading import Package
from tests.compiler.operators.draws import between, chance, pick
from tests.compiler.operators.running import compile_and_run, require_target
from tests.compiler.passes.checks import simplify_only
from tests.support.graphs import Graph, mismatches, run_onnxruntime

WINDOWS = [(3, 3), (3, 3), (3, 3), (5, 5), (1, 7), (7, 1), (1, 3), (3, 1), (2, 2), (4, 3), (7, 7)]


@pytest.fixture
def plans(monkeypatch):
    """Collects the plans of the Winograd kernels that are built."""
    seen, write = [], lowered.winograd_convolution

    def recording(target, plan, *operands):
        seen.append(plan)
        return write(target, plan, *operands)

    monkeypatch.setattr(lowered, "winograd_convolution", recording)
    return seen


@pytest.fixture
def any_form(monkeypatch):
    """Gives each layer one of its algorithms and block sizes at random, however slow."""
    random = np.random.default_rng(0)
    monkeypatch.setattr(lowered, "direct_cost", lambda *layer: np.inf)
    drawn = {}

    def scheduler(node, target):
        scales = {"l2": random.choice([0.05, 1.0]), "registers": random.choice([0.7, 1.0])}
        return drawn.setdefault(node, Schedule(**scales, winograd=int(random.integers(3))))

    monkeypatch.setattr(context, "scheduler_of", lambda graph: scheduler)


def random_layer(g, x, channels):
    window, filters = pick(g, *WINDOWS), pick(g, 16, 17, 24, 40, 70)
    strides = [pick(g, 1, 1, 2) for _ in window] if min(window) > 1 else [1, 1]
    dilations = [pick(g, 1, 1, 2, 3) if stride == 1 else 1 for stride in strides]
    before = [between(g, 0, (kernel_size - 1) * d) for kernel_size, d in zip(window, dilations)]
    after = [(t - 1) * d - b + pick(g, 0, 0, 2) for t, d, b in zip(window, dilations, before)]
    operands = x, g.weights(filters, channels, *window), g.weights(filters)
    y = g.Conv(*operands, strides=strides, dilations=dilations, pads=before + after)
    return g.Relu(y) if chance(g, 0.5) else y


def test_every_algorithm_filters_as_numpy_does():
    random = np.random.default_rng(0)
    for outputs, kernel_size, stride in itertools.product(range(1, 8), range(1, 8), (1, 2)):
        if outputs - (-kernel_size // stride) - 1 <= MAX_POINTS:
            way = algorithm(outputs, kernel_size, stride)
            inputs, weights = random.normal(size=way.inputs), random.normal(size=kernel_size)
            actual = way.output_transform @ (
                (way.filter_transform @ weights) * (way.input_transform @ inputs)
            )
            np.testing.assert_allclose(actual, np.correlate(inputs, weights)[::stride], atol=1e-11)
            assert (
                way.filter_transform[way.weights :] == way.filter_transform[way.weights - 1]
            ).all()


@pytest.mark.parametrize(
    ("target", "seed"),
    [
        ("cpu", 0),
        ("x86-64-v2", 1),
        *(
            pytest.param(f"x86-64-v{2 + seed % 3}", seed, marks=pytest.mark.full)
            for seed in range(2, 8)
        ),
    ],
)
def test_random_layers_agree_with_onnx_runtime(tmp_path, any_form, plans, target, seed):
    if target != "cpu":
        require_target(target)
    g = Graph(seed=seed)
    for _ in range(6):
        channels = pick(g, 16, 19, 32, 66, 130)
        x = g.input(pick(g, 1, 1, 3), channels, between(g, 1, 24), between(g, 1, 24))
        # The pool writes channels last, as any earlier layer would.
        g.output(random_layer(g, g.MaxPool(x, kernel_shape=[1, 2], pads=[0, 1, 0, 0]), channels))
    actual = compile_and_run(g.model(), g.feeds, tmp_path, target, threads=2 + seed % 2)
    assert len(plans) >= 4
    assert not mismatches(g.model(), actual, run_onnxruntime(g.model(), g.feeds), 2e-5)


@pytest.mark.slow
def test_dynamic_shapes_agree_with_onnx_runtime(tmp_path, any_form, plans):
    g = Graph(seed=11)
    x = g.input(1, 5, 4, 20, declared=["batch", "height", "width", 20])
    x = g.Transpose(x, perm=[0, 3, 1, 2])
    model = g.output(*(random_layer(g, x, 20) for _ in range(4))).model()
    package = compile_model(model, tmp_path / "a.sight", recipe="raw", verify=False, progress=None)
    assert len(plans) >= 3
    with load_model(package, threads=3) as compiled:
        for sizes in [(1, 1, 1), (2, 7, 30), (0, 4, 4), (1, 61, 3), (3, 33, 47)]:
            feeds = {"x0": np.float32(g.rng.uniform(-2, 2, (*sizes, 20)))}
            assert not mismatches(model, compiled.run(feeds), run_onnxruntime(model, feeds), 2e-5)


@pytest.mark.parametrize("dilation", [1, 2])
def test_a_dynamic_batch_of_small_images_compiles(tmp_path, plans, dilation):
    g = Graph()
    x = g.Transpose(g.input(3, 16, 16, 16, declared=["batch", 16, 16, 16]), perm=[0, 3, 1, 2])
    g.output(g.Conv(x, g.weights(16, 16, 3, 3), pads=[dilation] * 4, dilations=[dilation] * 2))
    actual = compile_and_run(g.model(), g.feeds, tmp_path)
    assert plans
    assert not mismatches(g.model(), actual, run_onnxruntime(g.model(), g.feeds), 2e-5)


def wide_layer(g, weights, side=24):
    x = g.feed(g.rng.integers(-9, 9, (1, side, side, 32)).astype(np.float32))
    return g.Conv(g.Transpose(x, perm=[0, 3, 1, 2]), weights, pads=[1] * 4)


def test_it_is_chosen_where_there_are_enough_pixels_for_the_weights(tmp_path, plans):
    g = Graph()
    g.output(*(wide_layer(g, g.weights(32, 32, 3, 3), side) for side in (24, 1)))
    actual = compile_and_run(g.model(), g.feeds, tmp_path)
    assert len(plans) == 1
    assert not mismatches(g.model(), actual, run_onnxruntime(g.model(), g.feeds), 2e-5)


def test_products_share_the_middle_weight_of_a_strided_window(tmp_path, plans):
    g = Graph()
    x = g.Transpose(g.input(1, 41, 57, 64), perm=[0, 3, 1, 2])
    g.output(g.Conv(x, g.weights(64, 64, 3, 3), pads=[1] * 4, strides=[2, 2]))
    actual = compile_and_run(g.model(), g.feeds, tmp_path, threads=3)
    (plan,) = plans
    assert len(plan.filter_transform) < plan.products / 2
    assert not mismatches(g.model(), actual, run_onnxruntime(g.model(), g.feeds), 2e-5)


def test_transformed_weights_stay_within_the_models_spare_memory(monkeypatch, plans):
    g = Graph()
    x = g.Transpose(g.input(1, 14, 14, 256), perm=[0, 3, 1, 2])
    g.output(g.Conv(x, g.weights(1024, 256, 3, 3), pads=[1] * 4))
    graph, size = simplify_only(g), 1024 * 256 * 9 * 4
    for spare in (3 * size, size):
        monkeypatch.setattr(lowered, "_SPARE_BYTES", spare)
        lower_graph(graph, TARGETS["x86-64-v3"])
    roomy, tight = (len(plan.filter_transform) / 9 for plan in plans)
    assert tight <= 2 < roomy <= 4


def test_sums_of_whole_numbers_stay_exact(tmp_path):
    g = Graph()
    g.output(wide_layer(g, g.rng.integers(-9, 9, (32, 32, 3, 3)).astype(np.float32)))
    actual = compile_and_run(g.model(), g.feeds, tmp_path)
    assert not mismatches(g.model(), actual, run_onnxruntime(g.model(), g.feeds), 0)


def test_a_model_that_magnifies_rounding_errors_is_built_with_direct_convolution(tmp_path, plans):
    g, lines = Graph(), []
    # Direct convolution of these is exact, and the sine then magnifies any error.
    eighths = g.rng.integers(-9, 9, (32, 32, 3, 3)).astype(np.float32) / 8
    x = g.Transpose(g.Round(g.input(1, 24, 24, 32)), perm=[0, 3, 1, 2])
    y = g.Conv(x, eighths, pads=[1] * 4)
    g.output(g.Sin(g.Mul(y, y)))
    package = compile_model(g.model(), tmp_path / "a.sight", recipe="raw", progress=lines.append)
    assert plans
    assert any("direct convolution" in line for line in lines)
    with load_model(package) as compiled:
        assert not mismatches(g.model(), compiled.run(g.feeds), run_onnxruntime(g.model(), g.feeds))


@pytest.mark.slow
@pytest.mark.parametrize(("direct_error", "kept"), [(7e-5, 6e-5), (5.9e-5, 5.9e-5)])
def test_direct_convolution_replaces_winograd_whenever_it_lessens_a_large_error(
    tmp_path, monkeypatch, direct_error, kept
):
    errors, verify = iter([6e-5, direct_error]), stages._verify

    def with_given_error(*arguments):
        verdicts = verify(*arguments).items()
        return {target: replace(each, relative_error=next(errors)) for target, each in verdicts}

    monkeypatch.setattr(stages, "_verify", with_given_error)
    g = Graph()
    g.output(wide_layer(g, g.weights(32, 32, 3, 3)))
    path = compile_model(g.model(), tmp_path / "a.sight", recipe="raw", progress=None)
    with Package(path) as package:
        (variant,) = package.manifest.variants
    assert variant.relative_error == kept
