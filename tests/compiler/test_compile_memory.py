"""A whole compile, with verification, holds few copies of the weights at once."""

import subprocess
import sys

import onnx
import pytest

from tests import ROOT
from tests.support.graphs import Graph

COMPILE = """
import os, sys
from benchmarks.subjects import status_megabytes
from compiler import compile_model
import compiler.pipeline
before = status_megabytes(os.getpid(), "VmRSS")
compile_model(*sys.argv[1:], progress=None)
print(status_megabytes(os.getpid(), "VmHWM") - before)
"""
LAYERS, WIDTH = 20, 2048


@pytest.mark.full
@pytest.mark.parametrize("is_external", [False, True])
def test_a_compile_adds_little_more_than_twice_the_weights(is_external, tmp_path):
    g = Graph()
    x = g.input(8, WIDTH)
    for _ in range(LAYERS):
        x = g.Relu(g.MatMul(x, g.weights(WIDTH, WIDTH, low=-0.05, high=0.05)))
    onnx.save(g.output(x).model(), tmp_path / "m.onnx", save_as_external_data=is_external)
    command = [sys.executable, "-c", COMPILE, tmp_path / "m.onnx", tmp_path / "m.sight"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert float(done.stdout) < 2.4 * LAYERS * WIDTH**2 * 4 / 1e6
