"""Packages made by the real compiler, once for all of the SDK's tests."""

import pytest

from compiler import compile_model
from tests.sdk import models


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    def compile_graph(graph, **options):
        folder = tmp_path_factory.mktemp("package")
        compile_model(graph.save(folder / "model.onnx"), folder / "model.sight", **options)
        return folder / "model.sight"

    return compile_graph


@pytest.fixture(scope="session")
def tensor_package(compiled):
    return compiled(models.tensor_model(), recipe="raw")


@pytest.fixture(scope="session")
def classifier_package(compiled):
    return compiled(models.classifier(), recipe="imagenet")


@pytest.fixture(scope="session")
def detector_package(compiled):
    return compiled(models.colour_detector(), recipe="yolov8", labels=models.COLOURS)
