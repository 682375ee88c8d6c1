"""Split a pointwise convolution, so that it reads upsampled channels before they are upsampled.

Feature pyramids and segmentation heads upsample coarse maps, concatenate them with a fine one, and
mix the channels. That mix is a sum over the parts, and each term commutes with its Resize.
"""

from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from compiler.graph import dims
from compiler.graph.builder import Builder, apply_rules
from compiler.graph.values import (
    attribute,
    attributes,
    constant_of,
    operand,
    operands,
    optional_operand,
    producer,
    shape_of,
)
from compiler.passes.optimize.hoist_conv_above_resize import resize_like, upsampling_factor
from compiler.passes.optimize.merge_linear_layers import is_pointwise

# With fewer channels or less growth, resizing and adding the term costs as much as is saved.
_MIN_CHANNELS, _MIN_GROWTH = 48, 3


def split_conv_at_resize(model: ir.Model) -> None:
    """Turn ``Conv(Concat(Resize(a), b))`` into ``Resize(Conv(a)) + Conv(b)``.

    Needs the scales to be folded already, because the result is a sum. Ensures that no weight is
    repeated, and that the upsampled input is no longer needed.
    """
    apply_rules(model.graph, {"Conv": _split})


def _split(build: Builder, node: ir.Node) -> ir.Value | None:
    source = operand(node, 0)
    if source.is_graph_output() or not all(map(is_pointwise, source.consumers())):
        return None
    concat = producer(source, "Concat")
    parts = operands(concat) if concat and attribute(concat, "axis") == 1 else [source]
    widths = [shape_of(part)[1] for part in parts]
    resizes = [_upsampling(part, is_joined=len(parts) > 1) for part in parts]
    if not any(resizes) or not dims.is_static(*widths) or 0 in widths:
        return None
    if concat and len(parts) > 1:
        _require_equal_sizes(Builder(build.graph, concat), parts)

    weights, bias = constant_of(operand(node, 1)), optional_operand(node, 2)
    assert weights is not None
    blocks = np.split(weights, np.cumsum(widths)[:-1], axis=1)
    hoisted = [number for number, resize in enumerate(resizes) if resize is not None]
    others = [number for number, resize in enumerate(resizes) if resize is None]

    def convolved(numbers: list[int], image: ir.Value) -> ir.Value:
        # Resizing keeps a constant, so any one term can carry the bias.
        own_bias = bias if numbers == (others or hoisted[:1]) else None
        block = np.concatenate([blocks[number] for number in numbers], axis=1)
        return build.op("Conv", image, block, own_bias, **attributes(node))

    small = [(r, convolved([n], operand(r, 0))) for n, r in enumerate(resizes) if r is not None]
    # The last term's kernel adds the rest. A Conv hides that work best, but a Resize can take in
    # the other Resizes.
    terms = [resize_like(build, *each) for each in small[:1]]
    if others:
        joined = [parts[number] for number in others]
        rest = build.op("Concat", *joined, axis=1) if len(joined) > 1 else joined[0]
        terms.append(convolved(others, rest))
    terms += [resize_like(build, *each) for each in small[1:]]
    return reduce(partial(build.shaped, shape_of(node.outputs[0]), "Add"), terms)


def _upsampling(part: ir.Value, is_joined: bool) -> ir.Node | None:
    """Return the Resize that makes this part of the input, if the convolution should precede it."""
    resize = producer(part, "Resize")
    if resize is None or part.is_graph_output() or (is_joined and len(part.uses()) > 1):
        return None
    pays = upsampling_factor(resize) >= _MIN_GROWTH and shape_of(part)[1] >= _MIN_CHANNELS
    return resize if pays else None


def _require_equal_sizes(build: Builder, parts: list[ir.Value]) -> None:
    """Keep the Concat's check of dynamic sizes, because a sum would broadcast a size of 1."""
    first, *others = map(shape_of, parts)
    for shape in others:
        for axis in (0, 2, 3):
            problem = f"has parts that differ on axis {axis}: {{}} and {{}}"
            build.require(dims.equal(first[axis], shape[axis]), problem, first[axis], shape[axis])
