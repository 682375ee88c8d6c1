"""``--precision int8`` on float models."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from compiler import CompileError, compile_model
from compiler.errors import VerificationError
from compiler.graph.elementwise import FORMULAS
from compiler.kernels.cpu.integer_dot import choose_dot
from compiler.lowering.operators import integer_products
from compiler.targets import TARGETS, host_target
from sdk import load_model
from sdk.base import cpu
from tests.compiler.quantize.layers import quantized_network
from tests.sdk.models import COLOURS, colour_detector, squares
from tests.support.graphs import Graph, run_onnxruntime


def network(declared=None):
    """Bytes pass through a split, a pool, a resize, a concat and a residual add."""
    g = Graph()

    def conv(value, filters, channels, side=1, **settings):
        limit = (3 / (channels * side * side)) ** 0.5
        weights = g.weights(filters, channels, side, side, low=-limit, high=limit)
        return g.Conv(value, weights, g.weights(filters), pads=[side // 2] * 4, **settings)

    stem = conv(g.input(1, 3, 24, 32, declared=declared), 32, 3, 3, strides=[2, 2])
    left, right = g.Split(g.Mul(stem, g.Sigmoid(stem)), axis=1, num_outputs=2, outputs=2)
    total = g.Relu(g.Add(conv(right, 16, 16, 3), right))
    pooled = g.MaxPool(total, kernel_shape=[2, 2], strides=[2, 2])
    grown = g.Resize(pooled, None, [1.0, 1.0, 2.0, 2.0], mode="nearest")
    mixed = conv(g.Concat(left, total, grown, axis=1), 20, 24, group=2)
    return g.output(g.MatMul(g.Transpose(mixed, perm=[0, 2, 3, 1]), g.weights(20, 9)))


def one_layer(declared=None):
    g = Graph()
    return g.output(g.Conv(g.input(1, 3, 6, 6, declared=declared), g.weights(16, 3, 3, 3)))


def compile_int8(g, folder, inputs=None, **options):
    stacked = {name: g.rng.uniform(-2, 2, (4, *x.shape)).astype("f") for name, x in g.feeds.items()}
    options |= {"recipe": "raw", "precision": "int8", "inputs": inputs or stacked, "progress": None}
    return compile_model(g.model(), folder / "m.sight", **options)


def noise(package, g, feeds):
    with load_model(package) as model:
        (actual,) = model.run(feeds).values()
    (expected,) = run_onnxruntime(g.model(), feeds).values()
    return np.sqrt(np.mean((actual - expected) ** 2)) / expected.std()


def report(command, package):
    return json.loads(command("inspect", package, "--json").out)["quantization"]


def test_the_reported_noise_is_the_error_against_onnx_runtime(tmp_path, command):
    g = network()
    package = compile_int8(g, tmp_path, inputs=g.feeds)
    found = report(command, package)
    assert (found["integer_layers"], found["calibration_inputs"]) == (4, 1)
    assert noise(package, g, g.feeds) == pytest.approx(found["noise"], rel=0.01)
    assert 0 < found["noise"] < 0.03
    assert command("check", package).status == 0


@pytest.mark.slow
@pytest.mark.parametrize("model", [one_layer, pytest.param(network, marks=pytest.mark.full)])
def test_dynamic_shapes_work_at_sizes_that_were_not_calibrated(tmp_path, model):
    g = model(declared=["batch", 3, "height", "width"])
    package = compile_int8(g, tmp_path)
    for shape in ((3, 3, 4, 8), (1, 3, 60, 132)):
        assert noise(package, g, {"x0": np.float32(g.rng.uniform(-2, 2, shape))}) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize(("target", "steps"), [("x86-64-v2", 4), ("aarch64", 1)])
def test_weights_are_narrowed_only_for_targets_that_gain(tmp_path, monkeypatch, target, steps):
    taken = []

    def recorded(machine, weights):
        taken.append(choose_dot(TARGETS["x86-64-v2"], weights)[0].steps)
        return choose_dot(machine, weights)

    monkeypatch.setattr(integer_products, "choose_dot", recorded)
    g = Graph()
    g.output(g.Conv(g.input(1, 16, 6, 6), g.weights(24, 16, 3, 3), strides=[2, 2]))
    compile_int8(g, tmp_path, target=target, verify=False)
    assert set(taken) == {steps}


def test_layers_that_float_kernels_would_join_are_calibrated_too(tmp_path, command):
    g = Graph()
    wide = g.Relu(g.Conv(g.input(1, 16, 56, 56), g.weights(96, 16, 1, 1)))
    slid = g.Relu(g.Conv(wide, g.weights(96, 1, 3, 3), group=96, pads=[1] * 4))
    package = compile_int8(g.output(g.Conv(slid, g.weights(16, 96, 1, 1))), tmp_path, verify=False)
    assert report(command, package)["integer_layers"] == 3
    assert noise(package, g, g.feeds) < 0.05


@pytest.mark.slow
def test_a_layer_that_rounding_ruins_is_found_and_kept_in_float(tmp_path, command):
    g = Graph()
    x = g.input(1, 8, 6, 6)
    # The second layer takes the difference of two large, nearly equal channels.
    near = np.float32(np.tile(g.rng.uniform(-1, 1, (8, 8, 1, 1)), (2, 1, 1, 1)))
    twins = g.Add(g.Conv(x, near), g.Concat(g.Mul(x, 0.01), g.Mul(x, 0.0), axis=1))
    difference = np.float32(np.hstack([np.eye(8), -np.eye(8)]))[..., None, None]
    g.output(g.Conv(g.Conv(twins, 100 * difference, name="subtract"), g.weights(8, 8, 1, 1)))
    package = compile_int8(g, tmp_path)
    found = report(command, package)
    assert (found["float_layers"], found["integer_layers"]) == (["subtract"], 2)
    assert noise(package, g, g.feeds) < 0.03


def test_images_calibrate_through_the_recipe_and_results_are_compared(tmp_path, command):
    image, labels, boxes = squares()
    (photos := tmp_path / "photos").mkdir()
    Image.fromarray(image).save(photos / "squares.png")
    source, package = colour_detector().save(tmp_path / "m.onnx"), tmp_path / "m.sight"
    (names := tmp_path / "labels.txt").write_text("\n".join(COLOURS))
    flags = ["--recipe=yolov8", "--labels", names, "--precision=int8"]
    refused = command("compile", source, "-o", package, *flags)
    assert refused.status == 1 and "Pass --images DIR" in refused.err and not package.exists()

    done = command("compile", source, "-o", package, *flags, "--images", photos)
    assert done.status == 0 and "2 of 2 confident objects agree" in done.err, done.err
    assert "2 of 2 confident objects agree" in command("inspect", package).out
    with load_model(package) as model:
        result = model.predict(image)
    assert result.labels == labels
    np.testing.assert_allclose(result.boxes, boxes, atol=1e-3)


def test_check_holds_another_variant_to_the_rounding_error(tmp_path, command, monkeypatch):
    portable = next(name for name, target in TARGETS.items() if target.runs_here())
    package = compile_int8(one_layer(), tmp_path, target=["cpu", portable])
    assert json.loads(command("check", package, "--json").out)["tolerance"] == 1e-4
    if portable != host_target().name:
        features = frozenset(TARGETS[portable].cpu_features)
        monkeypatch.setattr(cpu, "host_features", lambda: features)
        found = json.loads(command("check", package, "--json").out)
        assert found["ok"] and found["target"] == portable and 1e-4 < found["tolerance"] < 0.05


def test_a_sum_that_is_slightly_wrong_is_caught(tmp_path, monkeypatch):
    def wrong_dot(target, weights):
        dot, factors = choose_dot(target, weights)
        return replace(dot, multiply_add=lambda *parts: dot.multiply_add(*parts) + 3), factors

    monkeypatch.setattr(integer_products, "choose_dot", wrong_dot)
    with pytest.raises(VerificationError, match="'Conv_0' has a relative error"):
        compile_int8(one_layer(), tmp_path)
    assert not (tmp_path / "m.sight").exists()


def test_rounding_down_is_caught(tmp_path, monkeypatch):
    real = FORMULAS["ToByte"]
    monkeypatch.setitem(FORMULAS, "ToByte", lambda site, x, k, c: real(site, x, k, c - 0.5))
    with pytest.raises(VerificationError, match=r"is (0\.9|1\.0) quantization steps off"):
        compile_int8(one_layer(), tmp_path)


def test_without_a_recipe_the_error_asks_for_inputs(tmp_path):
    with pytest.raises(CompileError, match=r"Pass --inputs FILE\.npz"):
        compile_model(one_layer().model(), tmp_path / "m.sight", precision="int8", progress=None)


def test_a_model_without_layers_is_refused(tmp_path):
    g = Graph()
    with pytest.raises(CompileError, match="nothing to quantize"):
        compile_int8(g.output(g.Relu(g.input(4))), tmp_path)


def test_inputs_that_show_no_range_are_refused(tmp_path):
    g = one_layer()
    with pytest.raises(CompileError, match="all zeros"):
        compile_int8(g, tmp_path, {"x0": g.feeds["x0"] * 0}, verify=False)


def test_a_quantized_model_needs_no_calibration(tmp_path):
    said, model = [], quantized_network(np.int8).model()
    compile_model(model, tmp_path / "m.sight", precision="int8", verify=False, progress=said.append)
    assert "quantized already" in "".join(said)
