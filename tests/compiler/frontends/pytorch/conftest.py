import pytest

from compiler import compile_model
from sdk import load_model


@pytest.fixture
def torch():
    module = pytest.importorskip("torch", reason="needs the torch extra")
    module.manual_seed(0)
    return module


@pytest.fixture
def transformers(torch):
    return pytest.importorskip("transformers", reason="needs the hub extra")


@pytest.fixture
def compiled(tmp_path):
    """Compiles and loads a source. The model's `said` is the compiler's report."""

    def compile_and_load(source, **options):
        lines = []
        path = compile_model(source, tmp_path / "model.sight", progress=lines.append, **options)
        model = load_model(path, threads=1)
        model.said = "\n".join(lines)
        return model

    return compile_and_load
