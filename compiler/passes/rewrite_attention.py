"""Express the operators of transformer layers as MatMul, Softmax and elementwise work."""

import functools
import math

import numpy as np
import onnx_ir as ir

from compiler import dims
from compiler.dims import Dim
from compiler.passes.editing import Builder, Rule
from compiler.passes.rewrite_positions import positions
from compiler.passes.spans import Span
from compiler.passes.values import (
    OpenFormError,
    attribute,
    attributes,
    constant,
    dtype_of,
    operand,
    optional_operand,
    rank_of,
    shape_of,
    size_of,
)


def _split_heads(build: Builder, value: ir.Value, count: int | None) -> ir.Value:
    """As (batch, heads, length, depth)."""
    if rank_of(value) == 4:
        return value
    if rank_of(value) != 3 or not count:
        raise OpenFormError("inputs that have neither 4 dimensions, nor 3 and a number of heads")
    batch, length, width = shape_of(value)
    split = build.reshape(value, (batch, length, count, dims.floor_div(width, count)))
    return build.transpose(split, (0, 2, 1, 3))


def _join_heads(build: Builder, value: ir.Value, like: ir.Value) -> ir.Value:
    if rank_of(like) == 4:
        return value
    batch, heads, length, depth = shape_of(value)
    return build.reshape(build.transpose(value, (0, 2, 1, 3)), (batch, length, heads * depth))


def _attention(build: Builder, node: ir.Node) -> list[ir.Value]:
    query = _split_heads(build, operand(node, 0), attribute(node, "q_num_heads"))
    key, value = (_after_past(build, node, index) for index in (1, 2))
    batch, heads, length, depth = shape_of(query)
    _, groups, keys, _ = shape_of(key)
    # Query heads that share a key head are stacked as more rows.
    stacked = (batch, groups, dims.floor_div(heads, groups) * length)
    rows = build.reshape(query, (*stacked, depth))
    products = build.op("MatMul", rows, build.transpose(key, (0, 1, 3, 2)))
    # Numbers that we add are float32 at least, since 16 bits would round them.
    wide = ir.DataType.DOUBLE if query.dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
    products = build.cast(build.reshape(products, (batch, heads, length, keys)), wide)
    scale = attribute(node, "scale")
    if scale is None:
        scale = build.op("Reciprocal", build.op("Sqrt", build.sizes(depth, wide)))
    scores = capped = build.op("Mul", products, scale)
    if (cap := attribute(node, "softcap", 0)) > 0:
        capped = build.op("Mul", build.op("Tanh", build.op("Div", scores, cap)), cap)

    bias = _bias(build, node, length, keys, wide)
    biased = capped if bias is None else build.op("Add", capped, bias)
    weights = build.op("Softmax", biased, axis=3)
    if bias is not None:
        # A row that may attend to nothing gives zeros.
        is_shut = build.op("Equal", build.op("ReduceMax", bias, [-1]), -math.inf)
        if (known := constant(is_shut)) is None or known.any():
            weights = build.op("Where", is_shut, np.zeros((), wide.numpy()), weights)

    rows = build.reshape(build.cast(weights, dtype_of(value)), (*stacked, keys))
    mixed = build.op("MatMul", rows, value)
    mixed = build.reshape(mixed, (batch, heads, length, shape_of(value)[3]))
    shown = (scores, capped, biased, weights)[attribute(node, "qk_matmul_output_mode", 0)]
    result, shown = (build.cast(each, dtype_of(query)) for each in (mixed, shown))
    return [_join_heads(build, result, operand(node, 0)), key, value, shown]


def _after_past(build: Builder, node: ir.Node, index: int) -> ir.Value:
    """The keys or the values, behind their cache."""
    new = _split_heads(build, operand(node, index), attribute(node, "kv_num_heads"))
    past = optional_operand(node, index + 3)
    return new if past is None else build.op("Concat", past, new, axis=2)


def _bias(
    build: Builder, node: ir.Node, length: Dim, keys: Dim, dtype: ir.DataType
) -> ir.Value | None:
    """What the masks and windows add to the scores, together."""
    allowed, terms = _within_reach(build, node, length, keys), []
    zero, shut = (np.array(number, dtype.numpy()) for number in (0, -np.inf))
    if (mask := optional_operand(node, 3)) is not None:
        is_bool = mask.dtype == ir.DataType.BOOL
        added = build.op("Where", mask, zero, shut) if is_bool else build.cast(mask, dtype)
        *outer, width = shape_of(added)
        if width != keys:
            build.require(dims.at_most(width, keys), "has a mask for {} of {} keys", width, keys)
            added = build.op("Pad", added, [0] * (2 * len(outer) + 1) + [keys - width], shut)
        terms.append(added)
    terms += [build.op("Where", condition, zero, shut) for condition in allowed]
    return functools.reduce(lambda a, b: build.op("Add", a, b), terms) if terms else None


def _within_reach(build: Builder, node: ir.Node, length: Dim, keys: Dim) -> list[ir.Value]:
    """The conditions on the positions of a query and a key."""
    past, counts = optional_operand(node, 4), optional_operand(node, 6)
    left, right = (attribute(node, f"{side}_window_size", -1) for side in ("left", "right"))
    right = 0 if attribute(node, "is_causal") else right
    if counts is None and max(left, right) < 0:
        return []
    columns, conditions = positions(build, keys), []
    first = build.sizes(0 if past is None else shape_of(past)[2])
    if counts is not None:
        counts = build.reshape(counts, (size_of(counts), 1, 1, 1))
        conditions.append(build.op("Less", columns, counts))
        first = build.op("Sub", counts, length)
    ahead = build.op("Sub", columns, build.op("Add", positions(build, length, 1), first))
    if left >= 0:
        conditions.append(build.op("GreaterOrEqual", ahead, -left))
    if right >= 0:
        conditions.append(build.op("LessOrEqual", ahead, right))
    return conditions


def _rotary_embedding(build: Builder, node: ir.Node) -> ir.Value:
    source = _split_heads(build, operand(node, 0), attribute(node, "num_heads"))
    *outer, depth = shape_of(source)
    half = dims.floor_div(attribute(node, "rotary_embedding_dim") or depth, 2)
    tables = [operand(node, 1), operand(node, 2)]
    if (places := optional_operand(node, 3)) is not None:
        tables = [build.op("Gather", table, places) for table in tables]
    cos, sin = (build.reshape(t, (shape_of(t)[0], 1, shape_of(t)[1], half)) for t in tables)

    is_interleaved = attribute(node, "interleaved", 0)
    spans = [Span(at, half, 2) if is_interleaved else Span(at * half, half) for at in (0, 1)]
    x, y = (build.slice(source, {3: span}) for span in spans)
    turned = [
        build.op("Sub", build.op("Mul", x, cos), build.op("Mul", y, sin)),
        build.op("Add", build.op("Mul", x, sin), build.op("Mul", y, cos)),
    ]
    if is_interleaved:
        pairs = build.op("Concat", *(build.reshape(v, (*outer, half, 1)) for v in turned), axis=4)
        turned = [build.reshape(pairs, (*outer, 2 * half))]
    rest = build.slice(source, {3: Span(2 * half, depth - 2 * half)})
    return _join_heads(build, build.op("Concat", *turned, rest, axis=3), operand(node, 0))


def _gated_unit(build: Builder, node: ir.Node) -> ir.Value:
    activation = "Gelu" if node.op_type == "GeGLU" else "Swish"
    gate = build.op(activation, operand(node, 0), **attributes(node))
    return build.op("Mul", gate, operand(node, 1))


RULES: dict[str, Rule] = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary_embedding,
    "GeGLU": _gated_unit,
    "SwiGLU": _gated_unit,
}
