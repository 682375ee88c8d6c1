"""The graph and ONNX Runtime share one copy of a large model's weights, however it stores them."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from compiler import CompileError, compile_model
from compiler.frontends import load_source
from compiler.graph import spilling
from compiler.graph.values import constant_of
from sdk import load_model

RANDOM = np.random.default_rng(0)
X, ONE, TWO = (RANDOM.random(s, np.float32) - 0.5 for s in [(3, 301), (301, 257), (299, 257)])
EXPECTED = np.float64(X) @ ONE @ TWO.T


@pytest.fixture(autouse=True)
def small_models_too(monkeypatch):
    monkeypatch.setattr(spilling, "_MIN_TOTAL_BYTES", 1)


def saved(path, storage):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[3, 301] x) => (float[3, 299] y)'
        "{ t = MatMul(x, one)  y = Gemm<transB = 1>(t, two) }"
    )
    for name, array in {"one": ONE, "two": TWO}.items():
        tensor = numpy_helper.from_array(array, name)
        if storage == "lists":
            tensor = helper.make_tensor(name, tensor.data_type, array.shape, array)
        if storage == "nodes":
            model.graph.node.insert(0, helper.make_node("Constant", [], [name], value=tensor))
        else:
            model.graph.initializer.append(tensor)
        if storage == "inputs":
            model.graph.input.append(helper.make_tensor_value_info(name, 1, array.shape))
        if storage == "short":
            model.graph.initializer[-1].raw_data = b"1234"
    onnx.save(model, path, save_as_external_data=storage == "external", location="weights")
    return path


@pytest.mark.parametrize("storage", ["inline", "lists", "nodes", "inputs", "external"])
def test_the_reference_runs_on_the_graphs_own_arrays(storage, tmp_path):
    source = load_source(saved(tmp_path / "m.onnx", storage))
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    weights = constant_of(source.model.graph.initializers["one"])
    assert np.shares_memory(weights, source._reference._weights["one"])
    assert len(source._reference._data) < 1000
    for exact in (False, True):
        assert np.allclose(source.run_reference({"x": X}, exact=exact)["y"], EXPECTED, atol=1e-4)
    forced = source.run_reference({"x": X}, ["y"], {"t": np.ones((3, 257), np.float32)})
    assert np.allclose(forced["y"], TWO.sum(1), atol=1e-4)


@pytest.mark.slow
def test_a_model_with_spilled_weights_compiles(tmp_path):
    compile_model(saved(tmp_path / "m.onnx", "inline"), tmp_path / "m.sight", progress=None)
    with load_model(tmp_path / "m.sight") as model:
        assert np.allclose(model.run({"x": X})["y"], EXPECTED, atol=1e-4)


def test_weights_that_are_cut_short_are_refused(tmp_path):
    with pytest.raises(CompileError, match="not a valid ONNX model"):
        load_source(saved(tmp_path / "m.onnx", "short"))
