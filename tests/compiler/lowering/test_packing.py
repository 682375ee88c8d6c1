"""Weights are stored as small as their source, once for all targets, and packed while loading."""

import numpy as np
import pytest
from onnx import helper

from compiler import compile_model
from sdk import load_model
from sdk.package.reading import Package
from tests.compiler.operators.running import require_target
from tests.support.graphs import Graph, mismatches, run_onnxruntime

slow = pytest.mark.slow


def check(g, folder, **options):
    """Compare with ONNX Runtime. Return the source's size, the stored size and the loaded sizes."""
    model, path = g.model(), folder / "model.sight"
    compile_model(model, path, recipe="raw", verify=False, progress=None, **options)
    with load_model(path, threads=3) as compiled:
        assert not mismatches(model, compiled.run(g.feeds), run_onnxruntime(model, g.feeds))
    with Package(path) as package:
        manifest = package.manifest
    (stored,) = {manifest.members[variant.weights].size for variant in manifest.variants}
    return model.ByteSize(), stored, [variant.loaded_bytes for variant in manifest.variants]


def weights_as(g, kind, shape, axis):
    if kind == "float32":
        return g.weights(*shape)
    if kind == "float16":
        return g.Cast(g.weights(*shape, dtype=np.float16), to=1)
    if kind == "uint8":
        codes = g.weights(*shape, low=0, high=256, dtype=np.uint8)
        return g.DequantizeLinear(codes, 0.0123, np.uint8(117))
    codes = g.weights(*shape, low=-127, high=128, dtype=np.int8)
    return g.DequantizeLinear(codes, g.weights(shape[axis], low=0.001, high=0.01), axis=axis)


def network_with_weights_in(kind):
    """A 3 x 3 convolution with normalization, a transposed one and a dense layer, all ragged."""
    g = Graph()
    x = g.Conv(g.input(1, 67, 12, 12), weights_as(g, kind, (70, 67, 3, 3), 0), pads=[1] * 4)
    x = g.BatchNormalization(x, *(g.weights(70, low=0.5, high=2) for _ in range(4)))
    x = g.ConvTranspose(g.Relu(x), weights_as(g, kind, (70, 5, 2, 2), 1), strides=[2, 2])
    rows = g.Reshape(x, [4, -1])
    return g.output(g.Gemm(rows, weights_as(g, kind, (99, 720), 0), transB=1, alpha=0.3))


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        ("int8", "x86-64-v3"),
        pytest.param("float16", "x86-64-v2", marks=slow),
        pytest.param("uint8", "x86-64-v4", marks=slow),
        pytest.param("uint8", "x86-64-v3", marks=slow),
    ],
)
def test_narrow_weights_stay_narrow(tmp_path, kind, target):
    require_target(target)
    source, stored, (loaded,) = check(network_with_weights_in(kind), tmp_path, target=target)
    assert stored < 1.06 * source < loaded


@slow
def test_whole_numbers_in_float64_are_stored_as_bytes(tmp_path):
    g = Graph()
    weights = g.Cast(g.weights(200, 210, low=0, high=256, dtype=np.uint8), to=11)
    g.output(g.MatMul(g.input(3, 200, dtype=np.float64), weights))
    source, stored, (loaded,) = check(g, tmp_path)
    assert stored < 1.06 * source < loaded / 7


@slow
def test_weights_with_a_scale_for_each_block_take_about_a_byte(tmp_path):
    g = Graph()
    codes = g.weights(200, 8, 16, low=0, high=256, dtype=np.uint8)
    scales = g.weights(200 * 8, low=0.01, high=0.1)
    sizes = {"K": 256, "N": 200, "block_size": 32, "domain": "com.microsoft"}
    g.output(g.MatMulNBits(g.input(3, 256), codes, scales, **sizes))
    _, stored, _ = check(g, tmp_path)
    assert stored < 1.3 * 256 * 200


@slow
def test_targets_share_one_copy(tmp_path):
    targets = ["cpu", "x86-64-v2", "x86-64-v4", "aarch64", "opencl"]
    source, stored, _ = check(network_with_weights_in("float32"), tmp_path, target=targets)
    assert stored < 1.03 * source


def test_tied_weights_are_stored_and_packed_once(tmp_path):
    g = Graph()
    tied = g.weights(128, 128)
    x = g.MatMul(g.Tanh(g.MatMul(g.input(6, 128), tied)), tied)
    source, stored, (loaded,) = check(g.output(g.Gemm(g.Tanh(x), tied, transB=1)), tmp_path)
    assert stored < 1.03 * source
    assert loaded < 2.2 * source


def test_expanded_constants_take_little_room(tmp_path):
    g = Graph()
    table = g.Tile(g.weights(3, 50), [100, 10])
    _, stored, (loaded,) = check(g.output(g.Add(g.input(300, 500), table)), tmp_path)
    assert stored < loaded / 20


def test_weights_in_a_branch_are_packed_while_loading(tmp_path):
    g = Graph()
    x, branches = g.input(5, 90, declared=("rows", 90)), {}
    for name in ("then_branch", "else_branch"):
        weights = weights_as(g, "float16", (90, 130), 1)
        product = helper.make_node("MatMul", [x, weights], [name])
        result = helper.make_tensor_value_info(name, 1, None)
        branches[name] = helper.make_graph([product], name, [], [result])
    source, stored, (loaded,) = check(g.output(g.If(g.feed(True), **branches)), tmp_path)
    assert stored < 1.1 * source < loaded
