import pytest


@pytest.fixture
def net():
    """An empty TFLite model to add operators to."""
    pytest.importorskip("ai_edge_litert", reason="the tflite extra is not installed")
    from tests.compiler.frontends.tflite.nets import Net

    return Net()
