"""Lowers depthwise convolutions on the CPU, fused with their pointwise neighbours if that pays.

Each layer is first lowered on its own. If the next one is the only reader of its result, it
replaces that kernel with a fused one. A pointwise layer is a 1x1 Conv or a MatMul, and the result
may pass through Transpose and Reshape nodes that keep its pixels in order.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import onnx_ir as ir

from compiler.graph.dims import Shape, ceil_div
from compiler.graph.values import kind_of, operands
from compiler.kernels.builder import Kernel
from compiler.kernels.cpu.separable import separable_convolution
from compiler.kernels.cpu.separable_plan import (
    Block,
    Layer,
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
    if expand and is_worth_expanding(lowering.target, expand):
        block = Block(depthwise, expand)
        lowering.replace_producer(read, partial(_kernel, lowering, block))
    else:
        block = Block(depthwise)
        lowering.launch(_kernel(lowering, block, lowering.host))
    lowering.fusion_chains.setdefault(lowering.group.output, block)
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
    if project:
        weights = pack_panels(lowering, project.weights, plan.project_tile.vectors * plan.lanes)
        project = replace(project, weights=weights)
    elif depthwise.epilogue.output.dtype == "float32":
        batch, height, width, channels = depthwise.epilogue.output.shape
        row_means = allocate_row_means(
            lowering, (batch, height, ceil_div(width, plan.strip), channels)
        )
    pack = partial(_with_overlapping_panels, lowering, plan.panel)
    packed = Block(pack(depthwise), expand and pack(expand), project)
    return separable_convolution(target, plan, packed, row_means)


def _with_overlapping_panels(lowering: Lowering, panel: int, layer: Layer) -> Layer:
    """Pack a layer's weights in panels, the last of which ends at the last filter."""
    weights, filters = layer.weights, layer.weights.shape[0]
    if overlap := -filters % panel:
        last = filters + overlap - panel
        with lowering.at_load(weights):
            whole = View.allocate(weights.dtype, (filters + overlap, *weights.shape[1:]))
            lowering.copy(weights.slice(0, 0, last), whole.slice(0, 0, last))
            lowering.copy(weights.slice(0, filters - panel, panel), whole.slice(0, last, panel))
        weights = whole
    return replace(layer, weights=pack_panels(lowering, weights, panel))
