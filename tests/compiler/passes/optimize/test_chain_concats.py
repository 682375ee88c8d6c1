import pytest

from compiler.frontends import load_source
from compiler.lowering.graph import lower_graph
from compiler.lowering.program import all_kernels
from compiler.passes import simplify
from compiler.targets import TARGETS
from tests.compiler.operators.running import compile_and_run
from tests.compiler.passes.checks import simplified
from tests.support.graphs import Graph, mismatches, run_onnxruntime


def dense_block(g, x, layers=4):
    parts = [g.Relu(x)]
    for layer in range(1, layers + 1):
        parts.append(g.Conv(g.Tanh(g.Concat(*parts, axis=1)), g.weights(5, 5 * layer, 1, 1)))
    return g.output(g.ReduceMax(g.Concat(*parts, axis=1), [1]))


def part_counts(graph):
    return [len(node.inputs) for node in graph if node.op_type == "Concat"]


def test_a_dense_block_copies_nothing():
    g = Graph()
    dense_block(g, g.Conv(g.input(2, 3, 6, 7), g.weights(5, 3, 1, 1)))
    assert part_counts(simplified(g)) == [2, 2, 2, 2]
    model = load_source(g.model()).model
    simplify(model)
    kernels = all_kernels(lower_graph(model.graph, TARGETS["x86-64-v3"]).steps)
    assert "Concat" not in {node.op_type for kernel in kernels for node in kernel.nodes}


def test_only_the_same_leading_parts_on_the_same_axis_are_extended():
    g = Graph()
    a, b, c = (g.input(2, 3) for _ in range(3))
    joined = [((a, b), 0), ((a, b, c), 1), ((b, a, c), 0), ((a, b, c, a), 0)]
    g.output(*(g.Relu(g.Concat(*parts, axis=axis)) for parts, axis in joined))
    assert part_counts(simplified(g)) == [2, 3, 3, 3]


@pytest.mark.slow
def test_a_dense_block_of_dynamic_size(tmp_path):
    g = Graph()
    model = dense_block(g, g.input(2, 5, 6, 7, declared=["n", 5, "h", "w"]), 3).model()
    actual = compile_and_run(model, g.feeds, tmp_path)
    assert not mismatches(model, actual, run_onnxruntime(model, g.feeds), 1e-5)
