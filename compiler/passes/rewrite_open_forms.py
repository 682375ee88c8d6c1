"""Rewrites that come before inference, for nodes whose result is easier to build than to state."""

import onnx_ir as ir

from compiler import dims
from compiler.passes import (
    rewrite_attention,
    rewrite_grids,
    rewrite_integer_products,
    rewrite_positions,
    rewrite_statistics,
)
from compiler.passes.axes import count_flags, flags_of, read_axes, without
from compiler.passes.branches import LIKELY, build_if
from compiler.passes.editing import Builder, Rule
from compiler.passes.operators import COMPOSITE_REDUCTIONS, REDUCTIONS
from compiler.passes.reading import as_dimensions, read
from compiler.passes.spans import Span
from compiler.passes.values import (
    attribute,
    attributes,
    axis_of,
    constant,
    operand,
    operands,
    optional_operand,
    rank_of,
    shape_of,
    size_of,
)
from compiler.shapes import DECLARED_RANK, DOMAIN, as_ir_shape


def _reduction(build: Builder, node: ir.Node) -> ir.Value | None:
    """With run-time axes, each axis becomes a kept one and a reduced one, and one of them is 1."""
    source, given = operand(node, 0), optional_operand(node, 1)
    if given is None or constant(given) is not None:
        return None
    if size_of(given) == 0:
        build.set_inputs(source)
        return None
    shape = shape_of(source)
    axes = read_axes(build, given, len(shape))
    flags = flags_of(axes, len(shape))
    pairs = [
        dims.select(flag, *choice)
        for flag, size in zip(flags, shape, strict=True)
        for choice in ((1, size), (size, 1))
    ]
    pairs = as_dimensions(build, pairs)
    odd_axes = range(1, len(pairs), 2)
    result = build.op(node.op_type, build.reshape(source, pairs), odd_axes, keepdims=0)
    if attribute(node, "keepdims", 1):
        return result
    kept = without(shape, flags, count_flags(build, axes, flags))
    return build.reshape(result, as_dimensions(build, kept))


def _cumulative(build: Builder, node: ir.Node) -> ir.Value | None:
    """With a run-time axis, the axes before it become one, and so do those behind it."""
    source, given = operand(node, 0), operand(node, 1)
    if constant(given) is not None:
        return None
    shape = shape_of(source)
    (axis,) = read_axes(build, given, len(shape), 1)
    parts = [
        dims.product(dims.select(test(place, axis), size, 1) for place, size in enumerate(shape))
        for test in (dims.less, dims.equal, lambda a, b: dims.less(b, a))
    ]
    folded = build.reshape(source, as_dimensions(build, parts))
    return build.reshape(build.op(node.op_type, folded, build.sizes(1), **attributes(node)), shape)


def _squeeze(build: Builder, node: ir.Node) -> list[ir.Value] | None:
    """Without axes, one open dimension gives the result either of two ranks."""
    source = operand(node, 0)
    if optional_operand(node, 1) is not None or DECLARED_RANK in node.outputs[0].meta:
        return None
    longer = [size for size in shape_of(source) if size != 1]
    shorter = [size for size in longer if dims.equal(size, 1) == 0]
    if len(longer) != len(shorter) + 1:
        return None
    (size,) = set(longer) - set(shorter)
    is_one = build.sizes(dims.equal(size, 1), ir.DataType.BOOL)
    is_one.meta[LIKELY] = 1
    return build_if(
        build,
        is_one,
        lambda inner: [inner.reshape(source, shorter)],
        lambda inner: [inner.reshape(source, longer)],
    )


def _range(build: Builder, node: ir.Node) -> None:
    """Exporters give lists of one number, which ONNX's inference refuses."""
    build.set_inputs(*(build.reshape(operand(node, index), ()) for index in range(3)))


def _compress(build: Builder, node: ir.Node) -> ir.Value:
    source, condition, axis = operand(node, 0), operand(node, 1), 0
    if attribute(node, "axis") is None:
        source = build.reshape(source, (size_of(source),))
    else:
        axis = axis_of(node, 0)
    if rank_of(condition) != 1:
        condition = build.reshape(condition, (size_of(condition),))
    length = dims.minimum(size_of(condition), shape_of(source)[axis])
    found = build.op("NonZero", build.slice(condition, {0: Span(0, length)}))
    return build.op("Gather", source, build.reshape(found, shape_of(found)[1:]), axis=axis)


def _crop_and_resize(build: Builder, node: ir.Node) -> ir.Value:
    """TensorFlow's, with channels first. Its last operand, the crops' size, becomes the shape."""
    image, boxes, *_ = inputs = operands(node)
    sides = as_dimensions(build, read(build, inputs[3], 2))
    (crops,) = build.node(node.op_type, *inputs[:3], domain=DOMAIN, **attributes(node)).outputs
    crops.type = image.type
    crops.shape = as_ir_shape((shape_of(boxes)[0], shape_of(image)[1], *sides))
    return crops


# Each gets a node whose inputs have shapes and whose outputs have none yet.
RULES: dict[str, Rule] = {
    **dict.fromkeys(REDUCTIONS | COMPOSITE_REDUCTIONS, _reduction),
    **dict.fromkeys(("CumSum", "CumProd"), _cumulative),
    "Squeeze": _squeeze,
    "Range": _range,
    "Compress": _compress,
    f"{DOMAIN}.CropAndResize": _crop_and_resize,
    **rewrite_attention.RULES,
    **rewrite_grids.RULES,
    **rewrite_integer_products.RULES,
    **rewrite_positions.RULES,
    **rewrite_statistics.RULES,
}
