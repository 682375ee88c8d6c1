"""Rounding float weights to int8."""

import numpy as np
import onnx_ir as ir
import pytest

from compiler.kernels.cpu.integer_convolution import join_columns, joins_columns
from compiler.kernels.cpu.integer_dot import chain_lengths, choose_dot
from compiler.lowering.operators.windows import window_of
from compiler.quantize.rounding import round_weights
from compiler.targets import TARGETS


def rounded(channels, side, size, target, stride=1):
    """A layer with long-tailed weights, those weights, their int8 form and its scales."""
    numbers = np.float32(np.random.default_rng(0).standard_t(5, (32, channels, side, side)))
    weights = ir.val("w", ir.DataType.FLOAT, numbers.shape, const_value=ir.tensor(numbers))
    x, y = (ir.val("x", ir.DataType.FLOAT, (1, count, size, size)) for count in (channels, 32))
    layer = ir.node("Conv", [x, weights], {"strides": [stride] * 2}, outputs=[y])
    filters = numbers.reshape(1, 32, channels, -1)
    return layer, filters, *round_weights(layer, filters, [TARGETS[target]])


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
