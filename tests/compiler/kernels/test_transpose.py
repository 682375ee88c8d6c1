"""Elementwise kernels and resizes that change the layout on their way to an output."""

import numpy as np
import pytest

from compiler.kernels.portable import elementwise
from compiler.lowering.graph import lower_graph
from compiler.lowering.program import all_kernels
from compiler.targets import host_target
from tests.compiler.operators.draws import between, pick
from tests.compiler.operators.running import compile_and_run, require_target
from tests.compiler.passes.checks import simplify_only
from tests.support.graphs import Graph, mismatches, run_onnxruntime


def kernel_names(g, fuse=True):
    program = lower_graph(simplify_only(g), host_target(), fuse)
    return [kernel.name for kernel in all_kernels(program.steps)]


@pytest.mark.parametrize(
    "target",
    ["cpu", *(pytest.param(f"x86-64-v{level}", marks=pytest.mark.full) for level in (2, 3, 4))],
)
def test_ragged_transposes_are_exact(tmp_path, monkeypatch, target):
    if target != "cpu":
        require_target(target)
    calls, transpose = [], elementwise.transpose_rows
    monkeypatch.setattr(elementwise, "transpose_rows", lambda *a: calls.append(a) or transpose(*a))
    g = Graph(seed=len(target))
    for number, channels in enumerate((4, 5, 21, 66, 131)):
        pixels, dtype = between(g, 4, 200), pick(g, np.float32, np.int32)
        declared = [2, f"pixels{number}", channels] if number % 2 else None
        x = g.input(2, pixels, channels, dtype=dtype, low=-99, high=99, declared=declared)
        turned = g.Transpose(x, perm=[0, 2, 1])
        g.output(turned if declared else g.Sub(turned, g.input(2, channels, pixels, dtype=dtype)))
    actual = compile_and_run(g.model(), g.feeds, tmp_path, target, threads=3)
    assert len(calls) == 5
    assert not mismatches(g.model(), actual, run_onnxruntime(g.model(), g.feeds), 0)


def test_an_activation_writes_straight_into_a_channels_first_output():
    g = Graph()
    scores = g.Sigmoid(g.Transpose(g.input(1, 30, 8), perm=[0, 2, 1]))
    g.output(g.Concat(g.Relu(g.input(1, 4, 30)), scores, axis=1))
    assert len(kernel_names(g)) == 2


@pytest.mark.parametrize("mode", ["linear", pytest.param("nearest", marks=pytest.mark.slow)])
def test_an_upsampled_output_changes_its_layout_while_it_is_small(tmp_path, mode):
    g = Graph()
    logits = g.Conv(g.input(2, 3, 7, 9), g.weights(21, 3, 1, 1))
    g.output(g.Resize(logits, None, None, np.array([2, 21, 30, 37]), mode=mode))
    assert kernel_names(g)[-3:] == ["resize", "elementwise", "resize"]
    actual = compile_and_run(g.model(), g.feeds, tmp_path)
    assert not mismatches(g.model(), actual, run_onnxruntime(g.model(), g.feeds), 1e-5)
