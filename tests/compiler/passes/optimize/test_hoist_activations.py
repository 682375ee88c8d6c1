"""An activation on tokens moves back to the convolution that made them."""

import pytest

from tests.compiler.passes.checks import operators, simplified
from tests.support.graphs import Graph


@pytest.mark.parametrize("is_shared", [False, True])
def test_gelu_joins_its_convolution_unless_that_has_other_readers(is_shared):
    g = Graph()
    image = g.Conv(g.input(2, 8, 5, 6), g.weights(8, 1, 3, 3), group=8)
    tokens = g.Gelu(g.Transpose(g.Reshape(image, [2, 8, 12]), perm=[0, 2, 1]))
    g.output(g.MatMul(tokens, g.weights(8, 4)), *[image] * is_shared)
    middle = ["Reshape", "Gelu"] if is_shared else ["Gelu", "Reshape"]
    assert operators(simplified(g)) == ["Conv", *middle, "Transpose", "MatMul"]
