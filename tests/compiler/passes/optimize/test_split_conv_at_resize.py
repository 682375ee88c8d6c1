import onnx
import pytest

from compiler.frontends import load_source
from compiler.passes import simplify
from tests.compiler.dynamic.checks import agree, floats, parse


def pyramid(body, channels, sides="3,4", fine="6,8"):
    model = parse(f"""(float[N,48,{sides}] coarse, float[N,5,{fine}] fine) => (float[?,?,?,?] y)
        <float[4] twice = {{1, 1, 2, 2}}, float[3] bias = {{9, -8, 7}}> {{ {body} }}""")
    weights = floats(3, channels, 1, 1) / 8
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    return model


def convolved_channels(model, **options):
    simplified = load_source(model).model
    simplify(simplified, **options)
    return [node.inputs[0].shape[1] for node in simplified.graph if node.op_type == "Conv"]


NECK = """large = Resize<mode="nearest">(coarse, , twice)
    joined = Concat<axis=1>(fine, large, fine)
    y = Conv(joined, weights, bias)"""


def test_upsampled_channels_are_mixed_while_they_are_small(tmp_path):
    model = pyramid(NECK, 58, "H,W", "A,B")
    assert convolved_channels(model) == [48, 10]
    assert convolved_channels(model, split_layers=False) == [58]
    valid = [[floats(2, 48, 3, 5), floats(2, 5, 6, 10)]]
    agree(model, tmp_path, valid, impossible=[[floats(2, 48, 3, 5), floats(2, 5, 1, 10)]])


def test_the_bias_is_added_once_if_every_part_is_upsampled(tmp_path):
    body = """a = Resize<mode="linear">(coarse, , twice)
        b = Resize<mode="cubic">(coarse, , twice)
        joined = Concat<axis=1>(a, b)
        y = Conv(joined, weights, bias)"""
    model = pyramid(body, 96)
    assert convolved_channels(model) == [48, 48]
    agree(model, tmp_path, [[floats(1, 48, 3, 4), floats(1, 5, 6, 8)]])


@pytest.mark.parametrize("window", ["strides=[2,2]", "pads=[1,0,0,0]"])
def test_a_convolution_that_moves_pixels_stays_whole(window):
    assert convolved_channels(pyramid(NECK.replace("Conv(", f"Conv<{window}>("), 58)) == [58]


@pytest.mark.slow
def test_maps_that_are_resized_to_the_size_of_another(tmp_path):
    body = """leading = Shape<end=2>(coarse)
        sides = Shape<start=2>(fine)
        sizes = Concat<axis=0>(leading, sides)
        turned = Neg(coarse)
        a = Resize<mode="linear">(coarse, , , sizes)
        b = Resize<mode="linear">(turned, , , sizes)
        joined = Concat<axis=1>(a, fine, b)
        y = Conv(joined, weights, bias)"""
    model = pyramid(body, 101, "3,4", "A,B")
    assert convolved_channels(model) == [48, 48, 5]
    agree(
        model, tmp_path, [[floats(2, 48, 3, 4), floats(2, 5, a, b)] for a, b in ((9, 13), (2, 1))]
    )
