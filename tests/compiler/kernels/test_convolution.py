"""The direct convolution's special forms: trimmed panels, images' lines, and single tiles."""

import pytest

from compiler.kernels.cpu.convolution_plan import plan_convolution
from compiler.kernels.views import View
from compiler.kernels.window import POINTWISE
from compiler.lowering.operators import convolution as lowering
from compiler.targets import TARGETS
from tests.compiler.operators.running import compile_and_run, require_target
from tests.support.graphs import Graph, mismatches, run_onnxruntime


@pytest.fixture(params=["cpu", pytest.param("x86-64-v2", marks=pytest.mark.full)])
def plans_of(request, monkeypatch, tmp_path):
    """A function that checks a graph against ONNX Runtime, and returns its layers' plans."""
    if request.param != "cpu":
        require_target(request.param)
    plans = []

    def record(*arguments):
        plans.append(plan_convolution(*arguments))
        return plans[-1]

    def check(g):
        model = g.model()
        actual = compile_and_run(model, g.feeds, tmp_path, request.param)
        assert not mismatches(model, actual, run_onnxruntime(model, g.feeds), 1e-5)
        return plans

    monkeypatch.setattr(lowering, "plan_convolution", record)
    monkeypatch.setattr(lowering, "try_winograd", lambda *operands: False)
    return check


@pytest.mark.slow
def test_a_last_panel_is_computed_without_its_padding(plans_of):
    g = Graph()
    for rows, depth, filters in [(37, 21, 40), (26, 1028, 53), ("n", 9, 83), (31, 5, 170)]:
        x = g.input(23 if rows == "n" else rows, depth, declared=[rows, depth])
        g.output(g.Relu(g.Add(g.MatMul(x, g.weights(depth, filters)), g.weights(filters))))
    assert any(plan.last_vectors < plan.vectors for plan in plans_of(g))


@pytest.mark.parametrize("target", TARGETS)
def test_a_tile_is_never_one_vector_wide_if_the_filters_allow_more(target):
    for filters in range(24, 200, 8):
        source, output = (View.allocate("float32", (1, 784, n)) for n in (64, filters))
        assert plan_convolution(TARGETS[target], source, output, POINTWISE).vectors > 1


def stem(g, channels_last, size, dynamic=False):
    channels, kernel, stride = (int(g.rng.integers(*ends)) for ends in [(1, 5), (3, 8), (1, 4)])
    shape = [2, *size, channels] if channels_last else [2, channels, *size]
    declared = [*shape]
    if dynamic:
        at = 1 if channels_last else 2
        declared[at : at + 2] = f"height{len(g.feeds)}", f"width{len(g.feeds)}"
    x = g.input(*shape, declared=declared)
    x = g.Transpose(x, perm=[0, 3, 1, 2]) if channels_last else x
    # The padding may be wider than the window, so that some bands hold nothing else.
    pads = g.rng.integers(kernel // 2, kernel + 3, 4).tolist()
    weights = g.weights(int(g.rng.integers(3, 30)), channels, kernel, kernel)
    g.output(g.Conv(x, weights, strides=[stride, stride], pads=pads))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "seed",
    [pytest.param(0, marks=pytest.mark.slow)]
    + [pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 4)],
)
def test_an_image_is_packed_line_by_line_in_either_layout(plans_of, channels_last, seed):
    g = Graph(seed=seed)
    stem(g, channels_last, (9, 2500))
    stem(g, channels_last, (5, 2))
    stem(g, channels_last, (37, 51), dynamic=True)
    assert [plan.planes > 0 for plan in plans_of(g)] == [True] * 3


def test_a_single_tile_reads_its_weights_in_several_streams(plans_of):
    g = Graph()
    g.output(g.MatMul(g.input(1, 204), g.weights(204, 77)))
    g.output(g.Conv(g.input(1, 66, 3, 4), g.weights(40, 66, 3, 3)))
    assert [plan.spreads_weights for plan in plans_of(g)] == [True] * 2
