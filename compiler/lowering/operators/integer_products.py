"""The int8 convolutions and matrix products that `compiler.quantize` inserts.

Each gets the first kernel that applies: depthwise, Winograd or direct. All give the same sums.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from compiler.graph.dims import ceil_div, round_up
from compiler.graph.shapes import DOMAIN
from compiler.graph.values import attribute
from compiler.kernels.cpu.integer_convolution import (
    integer_convolution,
    join_columns,
    joins_columns,
    plan_integer_convolution,
)
from compiler.kernels.cpu.integer_depthwise import (
    block_channels,
    integer_depthwise,
    pack_depthwise_weights,
)
from compiler.kernels.cpu.integer_dot import Dot, byte_dot, choose_dot
from compiler.kernels.cpu.integer_microkernel import initial_sums, pack_integer_weights
from compiler.kernels.cpu.integer_winograd import (
    WEIGHT_TRANSFORM,
    IntegerWinogradPlan,
    integer_winograd,
    is_exact,
    plan_integer_winograd,
)
from compiler.kernels.cpu.loading import transform_weights
from compiler.kernels.epilogue import Epilogue
from compiler.kernels.views import View, collapse
from compiler.kernels.window import POINTWISE, Window2D
from compiler.lowering.context import Lowering
from compiler.lowering.operators.registry import lowers
from compiler.lowering.operators.windows import groups_first, image_operands, window_of


@dataclass(frozen=True)
class _Layer:
    """A layer's constants. The weights are ``(groups, filters, channels, kernel_area)``."""

    lowering: Lowering
    weights: View
    window: Window2D
    zero: int

    @property
    def numbers(self) -> NDArray[np.int8]:
        array = self.lowering.array(self.weights)
        assert array is not None
        return array

    def zero_point(self) -> View:
        return self.lowering.constant(np.array([self.zero], np.uint8))


@lowers(f"{DOMAIN}.IntegerConv", takes_epilogue=True)
def lower_integer_conv(lowering: Lowering, node: ir.Node) -> None:
    source, epilogue = image_operands(lowering, node)
    weights, groups = lowering.view(node.inputs[1]), attribute(node, "group", 1)
    filters, channels, *kernel_shape = weights.shape
    source = lowering.match(source, (*source.shape[:-1], channels * groups))
    grouped = collapse([weights], 2)[0].split(0, (groups, filters // groups))
    layer = _Layer(lowering, grouped, window_of(node, kernel_shape), attribute(node, "zero"))
    if groups > 1 and grouped.shape[1:3] == (1, 1):
        _launch_depthwise(layer, source, epilogue)
        return
    if joins_columns(channels, layer.window):
        layer = replace(layer, weights=lowering.constant(join_columns(layer.numbers, layer.window)))
    dot, factors = choose_dot(lowering.host, layer.numbers)
    plan = plan_integer_winograd(lowering.host, dot, channels, epilogue.output.shape, layer.window)
    if groups == 1 and plan is not None and is_exact(layer.numbers[0]):
        _launch_winograd(layer, plan, source, epilogue)
    else:
        by_group = partial(groups_first, groups)
        _launch_direct(layer, dot, factors, by_group(source), epilogue.map(by_group))


@lowers(f"{DOMAIN}.IntegerMatMul", takes_epilogue=True)
def lower_integer_matmul(lowering: Lowering, node: ir.Node) -> None:
    left, weights = map(lowering.view, node.inputs)
    left = lowering.match(left, (*left.shape[:-1], weights.shape[0]))
    epilogue = lowering.epilogue(range(left.rank)).map(lambda view: view.insert_axis(0))
    filters = weights.transpose((1, 0)).insert_axis(0).insert_axis(3)
    layer = _Layer(lowering, filters, POINTWISE, attribute(node, "zero"))
    _launch_direct(layer, *choose_dot(lowering.host, layer.numbers), left.insert_axis(0), epilogue)


def _launch_direct(
    layer: _Layer, dot: Dot, factors: NDArray[np.uint8] | None, source: View, epilogue: Epilogue
) -> None:
    """Launch the direct kernel. Images are ``(groups, *pixels, channels)``."""
    lowering, (groups, filters, *_) = layer.lowering, layer.weights.shape
    if layer.window == POINTWISE and source.shape[:-1] == epilogue.output.shape[:-1]:
        source, *views = collapse([source, *epilogue.views], 1, source.rank - 1)
        if source.rank == 3:
            source, *views = (view.insert_axis(1) for view in (source, *views))
        epilogue = epilogue.with_views(views)
    plan = plan_integer_convolution(lowering.host, dot, source, epilogue.output, layer.window)
    weights = collapse([_packed(layer, dot, plan.panel, factors)], 2)[0]
    spare = round_up(filters, plan.panel) - filters
    sums = np.pad(initial_sums(layer.numbers, layer.zero, dot), ((0, 0), (0, spare)))
    starts = lowering.constant(sums.reshape(groups, -1, plan.panel))
    while weights.rank < source.rank - 1:
        weights, starts = weights.insert_axis(1), starts.insert_axis(1)
    zero = layer.zero_point()
    lowering.launch(
        integer_convolution(lowering.host, plan, source, zero, (weights, starts), epilogue)
    )


def _launch_winograd(
    layer: _Layer, plan: IntegerWinogradPlan, source: View, epilogue: Epilogue
) -> None:
    lowering, target = layer.lowering, layer.lowering.host
    plain = collapse([_packed(layer, plan.dot, plan.panel, None)], 3)[0].transpose((1, 2, 3))
    with lowering.at_load(plain):
        weights = View.allocate("int16", (plain.shape[0], len(WEIGHT_TRANSFORM), plain.shape[2]))
        matrix = lowering.constant(WEIGHT_TRANSFORM)
        lowering.launch(transform_weights(target, matrix, plain, weights))
    zero = layer.zero_point()
    lowering.launch(integer_winograd(target, plan, source, zero, weights, layer.window, epilogue))


def _launch_depthwise(layer: _Layer, source: View, epilogue: Epilogue) -> None:
    lowering, target, numbers = layer.lowering, layer.lowering.host, layer.numbers
    dot, sides = byte_dot(target), (axis.kernel_size for axis in layer.window)
    weights = pack_depthwise_weights(target, dot, numbers.reshape(-1, *sides))
    spare = max(block_channels(target) - len(numbers), 0)
    starts = np.pad(initial_sums(numbers, layer.zero, dot)[:, 0], (0, spare))
    packed, zero = (lowering.constant(weights), lowering.constant(starts)), layer.zero_point()
    lowering.launch(integer_depthwise(target, dot, source, zero, packed, layer.window, epilogue))


def _packed(layer: _Layer, dot: Dot, panel: int, factors: NDArray[np.uint8] | None) -> View:
    """Pack the weights while the model loads, as `pack_integer_weights` describes."""
    lowering, (groups, filters, channels, area) = layer.lowering, layer.weights.shape
    panels, blocks = ceil_div(filters, panel), ceil_div(channels, dot.block_channels)
    with lowering.at_load(layer.weights):
        shape = (groups, panels, area, blocks, dot.block_rows, panel, dot.depth)
        packed = View.allocate("int8", shape)
        divisors = None if factors is None else lowering.constant(factors)
        lowering.launch(pack_integer_weights(lowering.host, dot, layer.weights, divisors, packed))
    return packed
