import onnx
import pytest

from tests.support.graphs import Graph


@pytest.fixture(scope="session")
def small_classifier(tmp_path_factory):
    """An ONNX file of 1,000 classes, so that compiling it needs the built-in names."""
    g = Graph()
    features = g.Relu(g.Conv(g.input(1, 3, 16, 16, name="image"), g.weights(8, 3, 3, 3)))
    g.output(g.MatMul(g.Flatten(g.GlobalAveragePool(features)), g.weights(8, 1000)))
    path = tmp_path_factory.mktemp("classifier") / "small.onnx"
    onnx.save(g.model(), path)
    return path
