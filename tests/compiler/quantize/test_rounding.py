"""Rounding float weights to int8."""

import numpy as np
import onnx_ir as ir
import pytest

from compiler.kernels.cpu.integer_convolution import join_columns, joins_columns
from compiler.kernels.cpu.integer_dot import chain_lengths, choose_dot
from compiler.lowering.operators.windows import window_of
from compiler.quantize.correlation import Correlation
from compiler.quantize.rounding import round_weights
from compiler.targets import TARGETS


def rounded(channels, side, size, target, stride=1, pixels=None):
    """A layer with long-tailed weights, those weights, their int8 form and its scales."""
    numbers = np.float32(np.random.default_rng(0).standard_t(5, (32, channels, side, side)))
    weights = ir.val("w", ir.DataType.FLOAT, numbers.shape, const_value=ir.tensor(numbers))
    x, y = (ir.val("x", ir.DataType.FLOAT, (1, count, size, size)) for count in (channels, 32))
    layer = ir.node("Conv", [x, weights], {"strides": [stride] * 2}, outputs=[y])
    filters = numbers.reshape(1, 32, channels, -1)
    correlation = Correlation(1, channels)
    if pixels is not None:
        correlation.observe(pixels, 1)
    feedback = correlation.feedback(np.ones(channels))
    return layer, filters, *round_weights(layer, filters, feedback, 1, [TARGETS[target]])


@pytest.mark.parametrize(("channels", "side"), [(3, 7), (3, 3), (20, 3), (58, 1), (256, 1)])
def test_x86_gets_its_longest_chains_for_a_small_error(channels, side):
    layer, filters, steps, scale = rounded(channels, side, 20, "x86-64-v3", stride=2)
    assert (steps == np.int8(steps)).all()
    assert (steps * scale - filters).std() < 0.035 * filters.std()
    if joins_columns(channels, window := window_of(layer, (side, side))):
        steps = join_columns(steps, window)
    dot, _ = choose_dot(TARGETS["x86-64-v3"], np.int8(steps))
    assert dot.is_chained and dot.steps == chain_lengths(steps.shape[2])[0]


@pytest.mark.parametrize(("side", "size"), [(3, 40), (1, 1)], ids=["winograd", "one pixel"])
def test_layers_that_gain_nothing_from_chains_keep_all_eight_bits(side, size):
    steps, others = (rounded(64, side, size, target)[2] for target in ("x86-64-v3", "aarch64"))
    assert (steps == others).all() and np.abs(steps).max() == 127


def test_errors_cancel_on_a_smooth_image():
    _, filters, steps, scale = rounded(3, 7, 20, "aarch64")
    ours, nearest = ((each * scale - filters).sum(3) for each in (steps, np.rint(filters / scale)))
    assert ours.std() < 0.4 * nearest.std()


@pytest.mark.parametrize("target", ["x86-64-v3", "aarch64"])
@pytest.mark.parametrize("channels", [58, 301])
def test_errors_cancel_on_other_inputs_whose_channels_are_alike(channels, target):
    rng = np.random.default_rng(1)
    seen, unseen = rng.normal(size=(2, 2000, 6)) @ rng.normal(size=(6, channels))
    errors = []
    for pixels in (None, seen):
        _, filters, steps, scale = rounded(channels, 1, 20, target, pixels=pixels)
        errors.append((unseen @ (steps * scale - filters)[0, ..., 0].T).std())
    assert errors[1] < 0.5 * errors[0]
    assert (steps == np.int8(steps)).all()
    if target == "x86-64-v3":
        assert choose_dot(TARGETS[target], np.int8(steps))[0].steps == chain_lengths(channels)[0]


def test_chains_cannot_saturate_however_much_error_moves_into_them():
    layer, filters, *_ = rounded(64, 1, 20, "x86-64-v3")
    feedback = np.full((1, 1, 64, 64), 3, np.float32)
    steps, _ = round_weights(layer, filters, feedback, 1, [TARGETS["x86-64-v3"]])
    assert (steps == np.int8(steps)).all()
    assert choose_dot(TARGETS["x86-64-v3"], np.int8(steps))[0].steps == 8


@pytest.mark.parametrize("width", [1, 2, 5])
def test_the_correlation_of_neighbours_is_measured(width):
    noise = np.random.default_rng(0).normal(size=(2, 16, 30, 40))
    image = sum(np.roll(noise, shift, 3) for shift in range(width))
    correlation = Correlation(2, 8)
    correlation.observe(image, 1)
    assert correlation.of_neighbours == pytest.approx(1 - 1 / width, abs=0.03)
