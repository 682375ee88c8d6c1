import onnx
import pytest

from tests.compiler.dynamic.checks import floats, parse
from tests.compiler.passes.checks import operators, simplified, simplified_model
from tests.support.graphs import Graph

TOKENS = """product = MatMul(x, first)
    biased = Add(product, bias)
    turned = Transpose<perm=[0,2,1]>(biased)
    image = Reshape(turned, shape)
    y = Conv(image, second, last)"""


def layers_left(body, source, first, second):
    model = parse(f"""(float{list(source)} x) => (float[?,?,?,?] y)
        <int64[4] shape = {{2, 16, 2, 3}}> {{ {body} }}""")
    arrays = {"first": first, "second": second, "bias": (16,), "last": second[:1]}
    for name, shape in arrays.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(floats(*shape), name))
    graph = simplified_model(model, {"x": floats(*source)})
    return [kind for kind in operators(graph) if kind in ("Conv", "MatMul")]


def test_a_projection_of_tokens_takes_in_the_convolution_after_it():
    assert layers_left(TOKENS, (2, 6, 4), (4, 16), (12, 16, 1, 1)) == ["MatMul"]


def test_a_padded_convolution_takes_in_a_product_over_its_channels():
    body = """image = Conv<pads=[1,0,1,2], strides=[2,1]>(x, first, bias)
        turned = Transpose<perm=[0,2,3,1]>(image)
        y = MatMul(turned, second)"""
    assert layers_left(body, (1, 3, 5, 6), (16, 3, 3, 3), (16, 5)) == ["Conv"]


@pytest.mark.parametrize(
    ("body", "source", "first", "second"),
    [
        (TOKENS, (2, 6, 40), (40, 16), (40, 16, 1, 1)),
        (TOKENS.replace("[0,2,1]", "[0,1,2]"), (2, 6, 4), (4, 16), (12, 16, 1, 1)),
        (TOKENS.replace("Add(product, bias)", "Relu(product)"), (2, 6, 4), (4, 16), (12, 16, 1, 1)),
    ],
    ids=["bottleneck", "other-axis", "activation"],
)
def test_other_pairs_stay_apart(body, source, first, second):
    assert layers_left(body, source, first, second) == ["MatMul", "Conv"]


def test_layers_stay_apart_if_each_use_of_their_weights_would_get_a_merged_copy():
    g = Graph()
    x, first, second = g.input(3, 8), g.weights(8, 32), g.weights(32, 8)
    for _ in range(3):
        x = g.Tanh(g.MatMul(g.MatMul(x, first), second))
    assert operators(simplified(g.output(x))).count("MatMul") == 6


@pytest.mark.parametrize(("size", "products"), [(256, 1), (512, 2)])
def test_merged_weights_take_little_more_room_than_the_originals_would_as_bytes(size, products):
    g = Graph()
    g.output(g.MatMul(g.MatMul(g.input(3, size), g.weights(size, size)), g.weights(size, size)))
    assert operators(simplified(g)).count("MatMul") == products
