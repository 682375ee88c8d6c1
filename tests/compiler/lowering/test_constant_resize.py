"""A ViT's position embeddings are resized once, while the model loads."""

import numpy as np

from tests.compiler.kernels.test_separable import kernel_names
from tests.compiler.operators.running import compile_and_run
from tests.support.graphs import Graph, mismatches, run_onnxruntime


def test_a_resized_constant_can_be_joined_to_an_input_and_be_an_output(tmp_path):
    g = Graph()
    resized = g.Resize(g.weights(1, 8, 7, 7), None, None, np.array([1, 8, 4, 5]), mode="cubic")
    g.output(g.Concat(g.input(1, 8, 1, 5), resized, axis=2), resized)
    assert kernel_names(g) == []
    actual = compile_and_run(g.model(), g.feeds, tmp_path)
    assert not mismatches(g.model(), actual, run_onnxruntime(g.model(), g.feeds))
