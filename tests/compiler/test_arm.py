"""The NEON kernels and the boards' bundles, really executed, under QEMU.

They share a file, and so a worker, because an emulated board is slow to set up.
"""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

from compiler import compile_model
from sdk import load_model
from sdk.bundle.tvm_runtime import GLIBC
from sdk.package.reading import Package
from tests import ROOT
from tests.compiler.kernels.test_attention import transformer_block
from tests.compiler.lowering.test_packing import network_with_weights_in
from tests.compiler.operators.cases import CASES, random_graph
from tests.compiler.quantize.layers import exact_answers, integer_layers, layers_for_special_kernels
from tests.sdk.models import COLOURS, colour_detector, squares
from tests.support import cuda
from tests.support.arm import PROCESSORS, ArmBoard, newest_glibc
from tests.support.graphs import Graph, mismatches, run_onnxruntime
from tests.support.vitis import mock_compiler

pytestmark = pytest.mark.slow

CAT = ROOT / "examples" / "cat.jpg"
ON_THE_DPU = """
import json, sys
import numpy as np
from sdk import load_model

with load_model(sys.argv[1], device="dpu") as model:
    assert model.device == "dpu"
    result = model.predict(sys.argv[2], top_k=10)
    (logits,) = model.run({"x0": np.load(sys.argv[3])}).values()
libraries = sorted({line.split()[-1] for line in open("/proc/self/maps")})
answers = [array.tolist() for array in (result.class_ids, result.scores, logits)]
print(json.dumps([*answers, np.__version__, libraries]))
"""


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    model, folder = colour_detector().model(), tmp_path_factory.mktemp("detector")
    targets = ["aarch64", "cpu"]
    return compile_model(
        model, folder / "m.sight", targets, "yolov8", labels=COLOURS, progress=None
    )


@pytest.fixture(scope="module")
def board(tmp_path_factory, detector):
    board = ArmBoard(tmp_path_factory.mktemp("board"))
    board.install(detector, "aarch64")
    return board


def cross_compile(model, folder):
    package = folder / "model.sight"
    return compile_model(model, package, "aarch64", "raw", verify=False, progress=None)


def small_network(declared=None):
    """One of each heavy kernel, on channel counts that leave part of a vector over."""
    g = Graph()
    x = g.input(2, 3, 21, 26, declared=declared)
    stem = g.Conv(x, g.weights(18, 3, 3, 3), g.weights(18), strides=[2, 2], pads=[1] * 4)
    gated = g.Mul(stem, g.Sigmoid(stem))
    depthwise = g.Relu(g.Conv(gated, g.weights(18, 1, 3, 3), group=18, pads=[1] * 4))
    pooled = g.MaxPool(depthwise, kernel_shape=[3, 3], strides=[2, 2])
    resized = g.Resize(pooled, None, [1.0, 1.0, 2.0, 2.0], mode="linear")
    grown = g.ConvTranspose(resized, g.weights(18, 5, 2, 2), strides=[2, 2])
    logits = g.MatMul(
        g.Flatten(g.GlobalAveragePool(resized)), g.weights(18, 37, low=-0.2, high=0.2)
    )
    return g.output(grown, g.Softmax(logits), g.ArgMax(logits, axis=1))


def test_a_network_agrees_with_onnx_runtime(board, tmp_path):
    g = small_network()
    model = g.model()
    (actual,) = board.run(cross_compile(model, tmp_path), g.feeds, threads=3)
    assert not mismatches(model, actual, run_onnxruntime(model, g.feeds))


@pytest.mark.full
def test_a_transformer_block_agrees_with_onnx_runtime(board, tmp_path):
    g = transformer_block(tokens=401)
    model = g.model()
    (actual,) = board.run(cross_compile(model, tmp_path), g.feeds, threads=3)
    assert not mismatches(model, actual, run_onnxruntime(model, g.feeds))


@pytest.mark.full
@pytest.mark.parametrize("kind", ["float16", "int8"])
def test_narrow_weights_are_widened_and_packed_while_loading(board, tmp_path, kind):
    g = network_with_weights_in(kind)
    model = g.model()
    (actual,) = board.run(cross_compile(model, tmp_path), g.feeds)
    assert not mismatches(model, actual, run_onnxruntime(model, g.feeds))


def test_dynamic_shapes_and_data_dependent_shapes_agree_with_onnx_runtime(board, tmp_path):
    g = small_network(declared=["batch", 3, "height", "width"])
    grown = g.outputs[0]
    model = g.output(
        g.NonZero(g.Greater(g.Slice("x0", [0], [1], [1]), 1.5)), g.Shape(grown)
    ).model()
    shapes = [(1, 3, 9, 7), (3, 3, 40, 53), (1, 3, 6, 31)]
    feeds = [{"x0": np.float32(g.rng.uniform(-2, 2, shape))} for shape in shapes]
    for actual, given in zip(board.run(cross_compile(model, tmp_path), *feeds), feeds):
        assert not mismatches(model, actual, run_onnxruntime(model, given))


@pytest.mark.parametrize("layers", [integer_layers, layers_for_special_kernels])
@pytest.mark.parametrize("count", [2, pytest.param(16, marks=pytest.mark.full)])
def test_each_processor_takes_its_own_integer_kernels_and_sums_exactly(
    board, tmp_path, layers, count
):
    g = layers(seed=5, count=count)
    package = compile_model(
        g.model(), tmp_path / "m.sight", list(PROCESSORS), "raw", verify=False, progress=None
    )
    for target in PROCESSORS:
        (actual,) = board.run(package, g.feeds, target=target)
        assert not mismatches(g.model(), actual, exact_answers(g))


@pytest.mark.full
@pytest.mark.parametrize("target", PROCESSORS)
def test_an_int8_network_passes_check(board, tmp_path, target):
    g, package = small_network(declared=["batch", 3, "height", "width"]), tmp_path / "m.sight"
    compile_model(g.model(), package, target, "raw", precision="int8", inputs=g.feeds)
    assert json.loads(board.sightpack("check", package, "--json", target=target))["ok"]


def test_a_bad_index_is_an_error_that_unwinds_through_the_kernel(board, tmp_path):
    g = Graph()
    g.output(g.Gather(g.input(4), g.feed(np.array([9])), name="pick"))
    with pytest.raises(AssertionError, match=r"InputError: .*'pick'"):
        board.run(cross_compile(g.model(), tmp_path), g.feeds)


def test_a_bundled_detector_passes_check_and_finds_what_it_finds_here(
    board, detector, command, tmp_path
):
    package = board.prefix / "models" / detector.name
    assert json.loads(board.sightpack("check", package, "--json"))["ok"]

    image, labels, boxes = squares()
    Image.fromarray(image).save(path := tmp_path / "squares.png")
    (result,) = json.loads(board.sightpack("run", package, path, "--json"))
    assert result["labels"] == labels
    np.testing.assert_allclose(result["boxes"], boxes, atol=1e-3)
    (here,) = json.loads(command("run", detector, path, "--json").out)
    assert (result["labels"], result["boxes"]) == (here["labels"], here["boxes"])
    np.testing.assert_allclose(result["scores"], here["scores"], atol=1e-6)

    # A JPEG reaches the package with four bytes a pixel.
    Image.fromarray(image).save(jpeg := tmp_path / "squares.jpg", quality=100, subsampling=0)
    (result,) = json.loads(board.sightpack("run", package, jpeg, "--json"))
    assert sorted(result["labels"]) == sorted(labels)
    np.testing.assert_allclose(sorted(result["boxes"]), sorted(np.array(boxes).tolist()), atol=1)


@pytest.fixture(scope="module")
def dpu_classifier(tmp_path_factory):
    """Two regions, with work for the Arm cores before, between and after them."""
    g = Graph(seed=3)
    stem = g.Conv(g.input(1, 3, 32, 32), g.weights(16, 3, 3, 3), g.weights(16), strides=[2, 2])
    middle = g.Neg(g.Relu(g.Conv(g.Relu(stem), g.weights(16, 16, 3, 3, low=-0.2, high=0.2))))
    middle = g.Abs(g.Sub(middle, 0.25))
    features = g.Relu(g.Conv(middle, g.weights(32, 16, 3, 3, low=-0.1, high=0.1), strides=[2, 2]))
    scores = g.Conv(features, g.weights(10, 32, 6, 6, low=-0.02, high=0.02))
    model = g.output(g.Flatten(scores)).model()
    package = tmp_path_factory.mktemp("dpu") / "m.sight"
    compile_model(model, package, "kv260", "imagenet", images=[CAT], progress=None)
    mock_compiler.finish(package)
    return package


def test_a_dpu_bundle_gives_the_simulations_answers_through_vart(dpu_classifier, command, tmp_path):
    with Package(dpu_classifier) as opened:
        plan = opened.manifest.dpu
    assert len(plan.regions) == 2
    board = ArmBoard(tmp_path / "board")
    board.add_dpu(plan.fingerprint)
    assert "warning" not in board.install(dpu_classifier)
    package = board.prefix / "models" / dpu_classifier.name

    # Not a JPEG, which the board's Pillow might decode to other pixels.
    Image.open(CAT).save(image := tmp_path / "cat.png")
    x = np.random.default_rng(0).uniform(-2, 2, (1, 3, 32, 32)).astype(np.float32)
    np.save(tensor := tmp_path / "x.npy", x)
    printed = board.python("-c", ON_THE_DPU, package, image, tensor)
    class_ids, scores, logits, numpy_version, libraries = json.loads(printed)
    with load_model(dpu_classifier, "dpu-sim") as model:
        expected = model.predict(image, top_k=10)
        (expected_logits,) = model.run({"x0": x}).values()
    assert (class_ids, logits) == (expected.class_ids.tolist(), expected_logits.tolist())
    assert len(set(logits[0])) > 5
    # The softmax is numpy's, whose last bit depends on the processor.
    np.testing.assert_array_max_ulp(np.float32(scores), expected.scores, 4)
    assert numpy_version.startswith("1.")
    for name in ("libvart-runner.so.2", "libxir.so.2"):
        assert any(
            path.startswith(f"{board.root}/usr/lib/aarch64-linux-gnu/{name}") for path in libraries
        )

    report = json.loads(board.sightpack("check", package, "--json"))
    assert report["ok"] and report["hardware_checked"]


@pytest.mark.parametrize("name", ["detector", "dpu_classifier"])
def test_a_boards_code_needs_nothing_newer_than_the_oldest_glibc(name, request, tmp_path):
    with Package(request.getfixturevalue(name)) as package:
        members = {v.code for v in package.manifest.variants if v.architecture == "aarch64"}
        codes = package.read(members)
    assert codes
    for code in codes.values():
        (tmp_path / "code.so").write_bytes(code.data)
        assert newest_glibc(tmp_path / "code.so") <= GLIBC


def test_no_library_of_a_bundle_needs_a_newer_glibc(board):
    needs = [newest_glibc(path) for path in (board.prefix / "runtime" / "lib").rglob("*.so*")]
    assert len(needs) > 20
    assert (2, 17) <= max(needs) <= GLIBC


@pytest.mark.full
@pytest.mark.parametrize("kind", CASES)
def test_every_operator_agrees_with_onnx_runtime(board, tmp_path, kind):
    g = random_graph(kind, seed=4, results=10)
    model = g.model()
    (actual,) = board.run(cross_compile(model, tmp_path), g.feeds)
    assert not mismatches(model, actual, run_onnxruntime(model, g.feeds))


@pytest.mark.full
def test_the_corpus_graphs_agree_with_onnx_runtime(board, tmp_path, corpus):
    paths = sorted((corpus / "graphs").glob("*.onnx"))
    assert paths
    for path in paths:
        model, feeds = onnx.load(path), dict(np.load(path.with_suffix(".npz")))
        (actual,) = board.run(cross_compile(model, tmp_path), feeds)
        assert not mismatches(model, actual, run_onnxruntime(model, feeds)), path.name


@pytest.mark.full
@pytest.mark.parametrize("declared", [None, ["batch", 3, "height", "width"]])
def test_a_jetson_package_drives_the_cuda_emulator(board, tmp_path, monkeypatch, declared):
    cuda.require_cuda()
    g = small_network(declared)
    model = g.output(*g.TopK(g.outputs[1], [3], outputs=2)).model()
    package = compile_model(model, tmp_path / "m.sight", "jetson-orin", "raw", progress=None)
    cuda.build_for_arm(board.libraries)
    for name, value in cuda.environment(tmp_path, [package], capability=87).items():
        if name.startswith("EMULATOR_CUDA"):
            monkeypatch.setenv(name, value)
    expected = run_onnxruntime(model, g.feeds)
    for actual in board.run(package, g.feeds, g.feeds, target="jetson-orin"):
        assert not mismatches(model, actual, expected)
