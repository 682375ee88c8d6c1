"""Saves the two passes that squeeze-and-excitation makes over an image on the CPU.

The *squeeze* averages each channel. A depthwise kernel averages each row as it writes it, so only
those means remain to be averaged. The *excitation* multiplies each channel by a gate. A pointwise
convolution that follows applies the gates instead, to its weights or as it packs its input.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from compiler.graph.dims import Shape, estimate
from compiler.graph.values import (
    attribute,
    constant_of,
    kind_of,
    operands,
    optional_operand,
    shape_of,
)
from compiler.kernels.builder import KernelBuilder
from compiler.kernels.epilogue import Epilogue
from compiler.kernels.expressions import Expr
from compiler.kernels.views import View
from compiler.kernels.window import POINTWISE, Window2D
from compiler.lowering.context import Lowering
from compiler.lowering.fusion import FusionGroup, has_one_reader
from compiler.lowering.operators.windows import channels_last, pads_of


@dataclass(frozen=True)
class GatedImage:
    """A channels-last image, and the ``(batch, channels)`` gates that it is multiplied by."""

    source: View
    gates: View


@dataclass(frozen=True)
class _RowMeans:
    """A ``(batch, channels, height, strips)`` tensor whose channels have the means of an image."""

    view: View


def averages_channels(node: ir.Node) -> bool:
    """Return whether a node takes the mean of each channel of a whole image."""
    if kind_of(node) not in ("ReduceMean", "AveragePool") or node.inputs[0] is None:
        return False
    shape = shape_of(node.inputs[0])
    if len(shape) != 4:
        return False
    if node.op_type == "ReduceMean":
        given = optional_operand(node, 1)
        axes = None if given is None else constant_of(given)
        return axes is not None and sorted(axes.reshape(-1) % 4) == [2, 3]
    return (
        tuple(attribute(node, "kernel_shape")) == tuple(shape[2:])
        and not any(pads_of(node, 2))
        and set(attribute(node, "dilations", [1])) == {1}
    )


def allocate_row_means(lowering: Lowering, shape: Shape) -> View | None:
    """Return channels-last memory for the current result's row means, if a reader can use them."""
    value = lowering.group.output
    if not any(node.graph is value.graph and averages_channels(node) for node in value.consumers()):
        return None
    means = View.allocate("float32", shape)
    lowering.fusion_chains[value] = _RowMeans(means.transpose((0, 3, 1, 2)))
    return means


def source_to_average(lowering: Lowering, node: ir.Node) -> View:
    """Return a reduction's input, or a smaller tensor that gives the same result."""
    value = node.inputs[0]
    assert value is not None
    made = lowering.fusion_chains.get(value)
    if isinstance(made, _RowMeans) and averages_channels(node):
        return made.view
    return lowering.view(value)


def take_gates(
    lowering: Lowering, node: ir.Node, weights: View, window: Window2D, epilogue: Epilogue
) -> GatedImage | None:
    """Remove the kernel that gates a Conv's input, if there is one, and return its operands.

    Weights are ``(groups, filters, channels, rows, columns)``.
    """
    value = operands(node)[0]
    made = lowering.fusion_chains.get(value)
    if not isinstance(made, FusionGroup) or [each.op_type for each in made.nodes] != ["Mul"]:
        return None
    product, (groups, _, channels) = lowering.view(value), weights.shape[:3]
    batch, height, width, _ = epilogue.output.shape
    if not (
        has_one_reader(value)
        and (groups, window) == (1, POINTWISE)
        and product.shape == (batch, channels, height, width)
        and product.size != 0
    ):
        return None
    views = (lowering.view(each) for each in operands(made.nodes[0]))
    source, gates = sorted(views, key=lambda view: -estimate(view.size))
    gates = lowering.broadcast(gates, product.shape)
    if source.shape != product.shape or gates.strides[2:] != (0, 0):
        return None
    lowering.remove_producer(value)
    return GatedImage(channels_last(source), gates.transpose((0, 1)))


def multiplied(lowering: Lowering, tensor: View, gates: View) -> View:
    """Return the product of an image or packed weights with the gates of each image in a batch."""
    gated = View.allocate(tensor.dtype, (gates.shape[0], *tensor.shape[1:]))
    factors = tensor.broadcast(gated.shape), gates.broadcast(gated.shape)
    lowering.write(Epilogue(gated, factors, _product))
    return gated


def _product(kernel: KernelBuilder, _: Expr, factors: Sequence[Expr], lanes: int) -> Expr:
    return factors[0] * factors[1]
