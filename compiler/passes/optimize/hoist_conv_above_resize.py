"""Do a convolution's multiplications before the Resize that upsamples its input.

Resizing is linear and treats all channels alike, so it commutes with the weight matrix of each
kernel position. One pointwise convolution applies all those matrices to the small image. On the
large image, the results only need to be shifted and added. This helps mask heads, which upsample
about a thousand channels some fifteen times before their first convolution.
"""

import itertools

import numpy as np
import onnx_ir as ir

from compiler.graph import dims
from compiler.graph.builder import Builder, resolved_nodes
from compiler.graph.inference.windows import PADS
from compiler.graph.values import (
    attribute,
    attributes,
    constant_of,
    kind_of,
    operand,
    optional_operand,
    producer,
    shape_of,
)

# With fewer channels or less growth, one Resize per kernel position costs as much as is saved.
_MIN_CHANNELS, _MIN_GROWTH = 512, 4
_MAX_KERNEL_SIZE = 9


def hoist_conv_above_resize(model: ir.Model) -> None:
    """Reorder each Resize and Conv where that saves work.

    Needs the scales to be folded already, because the bias becomes a separate Add. Ensures that the
    multiplications run on at most a quarter as many pixels as before.
    """
    for build, node in resolved_nodes(model.graph):
        resize = producer(operand(node, 0), "Resize") if kind_of(node) == "Conv" else None
        if resize is not None and _is_worthwhile(resize) and _can_hoist(node):
            build.replace([_reordered(build, node, resize)])


def _can_hoist(node: ir.Node) -> bool:
    weights = constant_of(operand(node, 1))
    return (
        weights is not None
        and weights.ndim == 4
        and weights[0, 0].size <= _MAX_KERNEL_SIZE
        and PADS not in node.meta
        and attribute(node, "group", 1) == 1
        and set(attribute(node, "strides")) == {1}
        # Every kernel position must overlap the image.
        and max(attribute(node, "pads")) < min(shape_of(node.outputs[0])[2:])
    )


def _is_worthwhile(resize: ir.Node) -> bool:
    result = resize.outputs[0]
    return (
        upsampling_factor(resize) >= _MIN_GROWTH
        and dims.is_static(*shape_of(operand(resize, 0))[1:], *shape_of(result)[1:])
        and len(result.uses()) == 1
        and not result.is_graph_output()
        and shape_of(result)[1] >= _MIN_CHANNELS
    )


def upsampling_factor(resize: ir.Node) -> float:
    """Return about how many times a Resize multiplies the pixels of an NCHW image.

    The answer is 0 if the Resize does not commute with a mix of the channels.
    """
    before, after = shape_of(operand(resize, 0)), shape_of(resize.outputs[0])
    scales = optional_operand(resize, 2)
    commutes = (
        len(before) == 4
        and before[:2] == after[:2]
        and dims.is_static(before[1])
        and (scales is None or ((known := constant_of(scales)) is not None and known[1] == 1))
        # Extrapolation is not linear, and a policy's scale depends on the number of channels.
        and attribute(resize, "coordinate_transformation_mode") != "tf_crop_and_resize"
        and attribute(resize, "keep_aspect_ratio_policy", "stretch") == "stretch"
    )
    small, large = (dims.estimate(dims.product(shape[2:])) for shape in (before, after))
    return large / max(small, 1) if commutes else 0


def resize_like(build: Builder, resize: ir.Node, image: ir.Value) -> ir.Value:
    """Resize an image as this node resizes its own, which may have other channels."""
    batch, _, *spatial = shape_of(resize.outputs[0])
    shape, scales = (batch, shape_of(image)[1], *spatial), optional_operand(resize, 2)
    sizes = list(shape) if scales is None and dims.is_static(*shape) else None
    return build.shaped(shape, "Resize", image, None, scales, sizes, **attributes(resize))


def _reordered(build: Builder, node: ir.Node, resize: ir.Node) -> ir.Value:
    weights = constant_of(operand(node, 1))
    assert weights is not None
    filters, channels, *kernel = weights.shape
    by_position = weights.transpose(2, 3, 0, 1).reshape(-1, channels, 1, 1)
    pointwise = {"kernel_shape": [1, 1], "pads": [0] * 4, "dilations": [1, 1]}
    convolved = build.op("Conv", operand(resize, 0), by_position, **attributes(node) | pointwise)

    growth = np.subtract(shape_of(node.outputs[0])[2:], shape_of(resize.outputs[0])[2:])
    total = None
    for index, position in enumerate(itertools.product(*map(range, kernel))):
        part = build.slice(convolved, {1: range(index * filters, (index + 1) * filters)})
        part = resize_like(build, resize, part)
        before = attribute(node, "pads")[:2] - np.multiply(position, attribute(node, "dilations"))
        pads = [0, 0, *before.tolist(), 0, 0, *(growth - before).tolist()]
        part = build.op("Pad", part, pads, mode="constant") if any(pads) else part
        total = part if total is None else build.op("Add", total, part)
    assert total is not None
    bias = optional_operand(node, 2)
    return total if bias is None else build.op("Add", total, build.reshape(bias, (filters, 1, 1)))
