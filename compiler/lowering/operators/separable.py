"""Lowers depthwise convolutions on the CPU, fused with their pointwise neighbours if that pays.

Each layer is first lowered on its own. If the next one is the only reader of its result, it
replaces that kernel with a fused one. A pointwise layer is a 1x1 Conv or a MatMul, and the result
may pass through Transpose and Reshape nodes that keep its pixels in order.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import onnx_ir as ir

from compiler.graph.dims import Shape, ceil_div, round_up
from compiler.graph.values import kind_of, operands
from compiler.kernels.builder import Kernel
from compiler.kernels.cpu.separable import separable_convolution
from compiler.kernels.cpu.separable_plan import (
    Block,
    Layer,
    Tile,
    is_supported,
    is_worth_expanding,
    is_worth_projecting,
    plan_separable,
)
from compiler.kernels.epilogue import Epilogue
from compiler.kernels.views import View, collapse
from compiler.kernels.window import POINTWISE, Window2D
from compiler.lowering.context import Lowering
from compiler.lowering.fusion import has_one_reader
from compiler.lowering.operators.excitation import allocate_row_means
from compiler.lowering.packing import pack_panels
from compiler.targets import Target


def try_separable(
    lowering: Lowering, source: View, weights: View, window: Window2D, epilogue: Epilogue
) -> bool:
    """Launch the separable kernel for the current layer if it applies, and return whether it did.

    Weights are ``(groups, filters, channels, rows, columns)``, and images ``(*pixels, channels)``.
    """
    groups, filters, channels = weights.shape[:3]
    if source.dtype != "float32" or not lowering.is_constant(weights):
        return False
    if groups > 1 and filters == channels == 1:
        layer = Layer(source, weights.transpose((0, 2, 3, 4)), window, epilogue)
        return _try_depthwise(lowering, layer)
    keeps_pixels = window == POINTWISE and source.shape[:-1] == epilogue.output.shape[:-1]
    if groups == 1 and keeps_pixels and source.size != 0:
        layer = Layer(source, weights.transpose((1, 2, 3, 4)), window, epilogue)
        return _try_pointwise(lowering, layer)
    return False


def _try_depthwise(lowering: Lowering, depthwise: Layer) -> bool:
    if not is_supported(depthwise):
        return False
    read, before = _only_source(lowering)
    expand = None
    if isinstance(before, Layer) and _are_same_pixels(before.epilogue.output, depthwise.source):
        expand = _with_pixels(before, depthwise.source.shape[:-1])
    block = Block(depthwise, expand if expand and is_worth_expanding(expand) else None)
    lowering.fusion_chains[lowering.group.output] = block
    if block.expand:
        lowering.replace_producer(read, partial(_kernel, lowering, block))
    else:
        lowering.launch(_kernel(lowering, block, lowering.host))
    return True


def _try_pointwise(lowering: Lowering, pointwise: Layer) -> bool:
    read, before = _only_source(lowering)
    if isinstance(before, Block):
        filtered = before.depthwise.epilogue.output
        project = _with_pixels(pointwise, filtered.shape[:-1])
        if (
            project
            and _are_same_pixels(filtered, pointwise.source)
            and is_worth_projecting(lowering.target, before, project)
        ):
            block = replace(before, project=project)
            lowering.replace_producer(read, partial(_kernel, lowering, block))
            return True
    lowering.fusion_chains[lowering.group.output] = pointwise
    return False


def _only_source(lowering: Lowering) -> tuple[ir.Value, object]:
    """Return the value that holds the current layer's input, and the layers that made it.

    Those are None unless nothing else reads the value.
    """
    value = lowering.group.nodes[0].inputs[0]
    assert value is not None
    while has_one_reader(value) and (producer := value.producer()) is not None:
        if kind_of(producer) not in ("Transpose", "Reshape"):
            return value, lowering.fusion_chains.get(value)
        value = operands(producer)[0]
    return value, None


def _are_same_pixels(a: View, b: View) -> bool:
    """Return whether two views list the same pixels in the same order."""
    return collapse([a], 0, a.rank - 1) == collapse([b], 0, b.rank - 1)


def _with_pixels(layer: Layer, pixels: Shape) -> Layer | None:
    """Give a pointwise layer these pixel axes, or return None if that would need a copy."""
    if layer.source.shape[:-1] == pixels:
        return layer
    views = [layer.source, *layer.epilogue.views]
    reshaped = [new for view in views if (new := view.reshape((*pixels, view.shape[-1])))]
    if len(reshaped) < len(views):
        return None
    return replace(layer, source=reshaped[0], epilogue=layer.epilogue.with_views(reshaped[1:]))


def _kernel(lowering: Lowering, block: Block, target: Target) -> Kernel:
    plan = plan_separable(target, block)
    depthwise, expand, project = block.depthwise, block.expand, block.project
    row_means = None
    if not project and depthwise.epilogue.output.dtype == "float32":
        batch, height, width, channels = depthwise.epilogue.output.shape
        strips = ceil_div(width, plan.strip)
        row_means = allocate_row_means(lowering, (batch, height, strips, channels))
    packed = Block(
        _packed(lowering, depthwise, plan.expand_tile),
        expand and _packed(lowering, expand, plan.expand_tile),
        project and _packed(lowering, project, plan.project_tile),
    )
    return separable_convolution(target, plan, packed, row_means)


def _packed(lowering: Lowering, layer: Layer, tile: Tile) -> Layer:
    """Pack a layer's weights in panels, which are filled up with the last vector of filters."""
    weights, (filters, *window) = layer.weights, layer.weights.shape
    if filters % tile.panel:
        whole, padded = filters - filters % tile.lanes, round_up(filters, tile.panel)
        filled = View.allocate(weights.dtype, (padded, *window))
        rest = filled.slice(0, whole, padded - whole)
        with lowering.at_load(weights):
            lowering.copy(weights.slice(0, 0, whole), filled.slice(0, 0, whole))
            last = weights.slice(0, filters - tile.lanes, tile.lanes)
            lowering.copy(last, rest.split(0, (rest.shape[0] // tile.lanes, tile.lanes)))
        weights = filled
    return replace(layer, weights=pack_panels(lowering, weights, tile.panel))
