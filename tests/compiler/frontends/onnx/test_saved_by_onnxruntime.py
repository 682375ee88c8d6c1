"""Files that ONNX Runtime's optimiser and quantizer write."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import numpy_helper
from onnxruntime import quantization

from compiler import UnsupportedOperatorError, compile_model
from compiler.frontends import load_source
from compiler.frontends.onnx import nchwc
from compiler.passes import simplify
from sdk import load_model
from sdk.package.reading import Package
from tests.support.graphs import Graph, mismatches, run_onnxruntime

LEVELS = onnxruntime.GraphOptimizationLevel


def network(width, opset=13, is_trained=True):
    """Like trained filters, each has a magnitude of its own."""
    g = Graph(opset)

    def conv(x, channels, filters, size, group=1):
        weights = g.rng.normal(size=(filters, channels // group, size, size))
        weights *= g.rng.lognormal(0, 0.4 * is_trained, (filters, 1, 1, 1)) / weights[0].size ** 0.5
        return g.Conv(x, weights.astype("f"), g.weights(filters), pads=[size // 2] * 4, group=group)

    x = g.Relu(conv(g.input(1, 3, 12, 12), 3, width, 3))
    y = conv(g.LeakyRelu(conv(x, width, width, 3, group=width), alpha=0.1), width, width, 1)
    x = g.MaxPool(g.Relu(g.Add(x, y)), kernel_shape=[2, 2], strides=[2, 2])
    x = g.Mul(x, g.Sigmoid(conv(g.GlobalAveragePool(x), width, width, 1)))
    x = conv(g.Concat(x, conv(x, width, width, 3), axis=1), 2 * width, width, 1)
    x = g.Resize(x, *[np.zeros(0, "f")] * (opset > 10), [1.0, 1.0, 2.0, 2.0], mode="linear")
    x = conv(g.Softmax(g.AveragePool(x, kernel_shape=[3, 3])), width, width, 3)
    rows = g.Flatten(g.GlobalAveragePool(x))
    g.output(x, g.Relu(g.Gemm(rows, g.weights(5, width), g.weights(5), transB=1)))
    return g


def optimised(model, path, level=LEVELS.ORT_ENABLE_ALL):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 3
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    saved = onnx.load(path)
    if level == LEVELS.ORT_ENABLE_ALL and not nchwc.has_blocked_layout(saved):
        pytest.skip("absent hardware: ONNX Runtime has no blocked layout on this CPU")
    return saved


def rewritten_answers(model, feeds):
    source = load_source(model)
    simplify(source.model)
    assert not any(node.domain for node in source.model.graph)
    return run_onnxruntime(ir.to_proto(source.model), feeds), source.run_reference(feeds)


@pytest.mark.parametrize(
    ("level", "width", "opset"),
    [
        (LEVELS.ORT_ENABLE_EXTENDED, 16, 13),
        (LEVELS.ORT_ENABLE_ALL, 32, 13),
        (LEVELS.ORT_ENABLE_ALL, 32, 10),
        (LEVELS.ORT_ENABLE_ALL, 20, 11),
    ],
)
def test_an_optimised_file_computes_what_the_original_does(tmp_path, level, width, opset):
    g = network(width, opset)
    model = g.model()
    for answers in rewritten_answers(optimised(model, tmp_path / "m.onnx", level), g.feeds):
        assert not mismatches(model, answers, run_onnxruntime(model, g.feeds))


def test_a_file_from_a_cpu_with_other_blocks_is_read_and_verified_rightly(tmp_path):
    g = network(32)
    saved, here = optimised(g.model(), tmp_path / "m.onnx"), nchwc.local_block_size()
    there = 24 - here
    names = {node.input[1] for node in saved.graph.node if node.op_type == "Conv"}
    for tensor in (tensor for tensor in saved.graph.initializer if tensor.name in names):
        filters, channels, *kernel = tensor.dims
        inner = [block if channels > 3 else 1 for block in (here, there)]
        blocks = numpy_helper.to_array(tensor).reshape(filters // here, -1, *kernel, inner[0], here)
        plain = np.einsum("OIhwio->OoIihw", blocks)
        blocks = plain.reshape(filters // there, there, -1, inner[1], *kernel)
        tensor.raw_data = np.einsum("OoIihw->OIhwio", blocks).tobytes()
    for answers in rewritten_answers(saved, g.feeds):
        assert not mismatches(saved, answers, run_onnxruntime(g.model(), g.feeds))


def test_blocked_pools_alone_need_no_block_size(tmp_path):
    g = Graph(opset=13)
    model = g.output(g.MaxPool(g.input(1, 32, 6, 6), kernel_shape=[2, 2])).model()
    for answers in rewritten_answers(optimised(model, tmp_path / "m.onnx"), g.feeds):
        assert not mismatches(model, answers, run_onnxruntime(model, g.feeds))


@pytest.mark.slow
def test_a_block_size_that_nothing_shows_is_not_guessed(tmp_path):
    saved = optimised(network(32, is_trained=False).model(), tmp_path / "m.onnx")
    with pytest.raises(UnsupportedOperatorError, match="ORT_ENABLE_EXTENDED"):
        compile_model(saved, tmp_path / "m.sight", progress=None)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter([feeds])

    def get_next(self):
        return next(self._feeds, None)


@pytest.mark.slow
def test_a_qoperator_file_runs_on_the_integer_kernels(tmp_path):
    g, path = network(16), tmp_path / "int8.onnx"
    quantization.quantize_static(
        g.save(tmp_path / "m.onnx"),
        path,
        Calibration(g.feeds),
        quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
        reduce_range=True,
    )
    model = onnx.load(path)
    assert sum(node.domain == "com.microsoft" for node in model.graph.node) >= 8
    package = compile_model(path, tmp_path / "m.sight", recipe="raw", verify=False, progress=None)
    with load_model(package) as compiled, Package(package) as opened:
        assert opened.manifest.quantization.integer_layers == 8
        # One step is about a two-hundredth of the largest value.
        assert not mismatches(model, compiled.run(g.feeds), run_onnxruntime(model, g.feeds), 0.01)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantized_lstm(tmp_path, per_channel):
    g, path = Graph(opset=13), tmp_path / "int8.onnx"
    weights = g.weights(2, 24, 5), g.weights(2, 24, 6), g.weights(2, 48)
    g.output(
        *g.LSTM(g.input(4, 1, 5), *weights, hidden_size=6, direction="bidirectional", outputs=3)
    )
    source = g.save(tmp_path / "m.onnx")
    quantization.quantize_dynamic(source, path, per_channel=per_channel, reduce_range=True)
    model = onnx.load(path)
    assert [node.op_type for node in model.graph.node] == ["DynamicQuantizeLSTM"]
    package = compile_model(path, tmp_path / "m.sight", recipe="raw", verify=False, progress=None)
    with load_model(package) as compiled:
        assert not mismatches(model, compiled.run(g.feeds), run_onnxruntime(model, g.feeds))
