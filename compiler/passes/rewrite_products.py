"""Express Gemm, Einsum and Attention as MatMul."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from compiler import dims
from compiler.dims import Dim
from compiler.passes.editing import Builder, Rule, apply_rules
from compiler.passes.shape_rules import einsum_sizes, einsum_subscripts
from compiler.passes.values import (
    attribute,
    dtype_of,
    operand,
    operands,
    optional_operand,
    rank_of,
    shape_of,
)

# A tensor and the subscript of each of its axes.
_Term = tuple[ir.Value, list[str]]


def rewrite_products(model: ir.Model) -> None:
    apply_rules(model.graph, RULES)


def _scaled(build: Builder, value: ir.Value, factor: float) -> ir.Value:
    return value if factor == 1 else build.op("Mul", value, factor)


def _gemm(build: Builder, node: ir.Node) -> ir.Value | None:
    alpha, beta = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
    left, right, bias = operand(node, 0), operand(node, 1), optional_operand(node, 2)
    if not dtype_of(left).is_floating_point() and (alpha % 1 or beta % 1):
        return None
    if attribute(node, "transA"):
        left = build.transpose(left, (1, 0))
    if attribute(node, "transB"):
        right = build.transpose(right, (1, 0))
    product = _scaled(build, build.op("MatMul", left, right), alpha)
    if bias is None or beta == 0:
        return product
    return build.op("Add", product, _scaled(build, bias, beta))


def _einsum(build: Builder, node: ir.Node) -> ir.Value | None:
    subscripts, wanted = einsum_subscripts(node)
    if any(len(set(labels)) < len(labels) for labels in subscripts):
        return None  # a diagonal
    sizes, terms = einsum_sizes(node), []
    for value, labels in zip(operands(node), subscripts, strict=True):
        pairs = zip(labels, shape_of(value), strict=True)
        shape = tuple(1 if size == 1 else sizes[label] for label, size in pairs)
        terms.append((value if shape == shape_of(value) else build.expand(value, shape), labels))
    # Without its axes of size 1, no term needs broadcasting.
    terms = [_arrange(build, term, [[label] for label in _long_axes(term)]) for term in terms]
    term, *rest = terms
    while rest:
        other, *rest = rest
        term = _contract(build, term, other, {*wanted, *(c for _, later in rest for c in later)})
    value, labels = _sum_out(build, term, set(wanted))
    ordered = build.transpose(value, [labels.index(c) for c in wanted if c in labels])
    return build.reshape(ordered, shape_of(node.outputs[0]))


def _sizes(term: _Term) -> dict[str, Dim]:
    return dict(zip(term[1], shape_of(term[0]), strict=True))


def _long_axes(term: _Term) -> list[str]:
    return [label for label, size in _sizes(term).items() if size != 1]


def _arrange(build: Builder, term: _Term, groups: Sequence[Sequence[str]]) -> _Term:
    """One axis for each group of subscripts. Subscripts left out must have size 1."""
    value, labels = term
    order = [label for group in groups for label in group]
    if len(order) == len(labels):
        value = build.transpose(value, [labels.index(label) for label in order])
    sizes = _sizes(term)
    return build.reshape(value, [dims.product(sizes[c] for c in group) for group in groups]), order


def _sum_out(build: Builder, term: _Term, needed: set[str]) -> _Term:
    value, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    if axes:
        value = build.op("ReduceSum", value, axes, keepdims=0)
    return value, [label for label in labels if label in needed]


def _contract(build: Builder, left: _Term, right: _Term, needed: set[str]) -> _Term:
    left = _sum_out(build, left, needed | set(right[1]))
    right = _sum_out(build, right, needed | set(left[1]))
    batch = [label for label in left[1] if label in right[1] and label in needed]
    inner = [label for label in left[1] if label not in needed]
    rows = [label for label in left[1] if label not in right[1]]
    columns = [label for label in right[1] if label not in left[1]]
    outer = [[label] for label in batch]
    product = build.op(
        "MatMul",
        _arrange(build, left, [*outer, rows, inner])[0],
        _arrange(build, right, [*outer, inner, columns])[0],
    )
    sizes, labels = _sizes(left) | _sizes(right), batch + rows + columns
    return build.reshape(product, [sizes[label] for label in labels]), labels


def _attention(build: Builder, node: ir.Node) -> ir.Value | None:
    """Attention as encoders use it: no cache, no window, and a mask only if it is additive."""
    mask = optional_operand(node, 3)
    windows = [attribute(node, f"{side}_window_size", -1) for side in ("left", "right")]
    if any(node.inputs[4:]) or windows != [-1, -1]:
        return None
    query = _heads(build, operand(node, 0), attribute(node, "q_num_heads"))
    key, value = (_heads(build, operand(node, i), attribute(node, "kv_num_heads")) for i in (1, 2))
    batch, heads, length, depth = shape_of(query)
    _, groups, keys, _ = shape_of(key)
    if not dims.is_static(heads, groups, depth):
        return None
    if mask is not None:
        covers = dims.equal(shape_of(mask)[-1], keys)
        if mask.dtype != query.dtype or covers == 0:
            return None
        build.require(covers, "needs a mask for all {} keys", keys)
        mask = build.reshape(mask, (*shape_of(mask)[:-1], keys))
    # Query heads that share a key head are stacked as more rows.
    stacked = (batch, groups, heads // groups * length)
    scores = build.op(
        "MatMul", build.reshape(query, (*stacked, depth)), build.transpose(key, (0, 1, 3, 2))
    )
    scores = build.reshape(scores, (batch, heads, length, keys))
    scores = _scaled(build, scores, attribute(node, "scale", depth**-0.5))
    if cap := attribute(node, "softcap"):
        scores = build.op("Mul", build.op("Tanh", build.op("Div", scores, cap)), cap)
    if mask is not None:
        scores = build.op("Add", scores, mask)
    if attribute(node, "is_causal"):
        rows, columns = (build.op("Range", build.sizes(0), size, 1) for size in (length, keys))
        future = build.op("Greater", columns, build.reshape(rows, (length, 1)))
        lowest, zero = (np.array(number, dtype_of(query).numpy()) for number in (-np.inf, 0))
        scores = build.op("Add", scores, build.op("Where", future, lowest, zero))
    weights = build.reshape(build.op("Softmax", scores, axis=3), (*stacked, keys))
    result = build.op("MatMul", weights, value)
    result = build.reshape(result, (batch, heads, length, shape_of(value)[3]))
    if rank_of(operand(node, 0)) == 3:
        result = build.transpose(result, (0, 2, 1, 3))
    return build.reshape(result, shape_of(node.outputs[0]))


def _heads(build: Builder, value: ir.Value, count: int) -> ir.Value:
    if rank_of(value) == 4:
        return value
    batch, length, width = shape_of(value)
    split = build.reshape(value, (batch, length, count, dims.floor_div(width, count)))
    return build.transpose(split, (0, 2, 1, 3))


RULES: dict[str, Rule] = {"Gemm": _gemm, "Einsum": _einsum, "Attention": _attention}
