"""From a tensor to a sequence of its parts, and back."""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from compiler import dims
from compiler.dims import Dim
from compiler.passes.editing import Builder, Rule
from compiler.passes.loops import build_loop
from compiler.passes.reading import as_dimensions, read
from compiler.passes.rewrite_sequences import element_at, insert
from compiler.passes.sequences import (
    Form,
    carriers,
    form_of,
    length_of,
    listed,
    packed,
    table_row,
    tensors_in,
)
from compiler.passes.spans import Span
from compiler.passes.values import (
    attribute,
    axis_of,
    dtype_of,
    operand,
    optional_operand,
    rank_of,
    shape_of,
    size_of,
)
from compiler.shapes import DOMAIN

# Each part of a sequence that is not packed is a node.
_MOST_LISTED = 256


def _to_front(build: Builder, value: ir.Value, axis: int) -> ir.Value:
    return build.transpose(value, [axis, *(i for i in range(rank_of(value)) if i != axis)])


def _from_front(build: Builder, value: ir.Value, axis: int) -> ir.Value:
    return build.transpose(value, [*range(1, axis + 1), 0, *range(axis + 1, rank_of(value))])


def _split(build: Builder, node: ir.Node) -> ir.Value:
    source, given, axis = operand(node, 0), optional_operand(node, 1), axis_of(node, 0)
    if given is None:
        return _unbind(build, source, axis, attribute(node, "keepdims", 1))
    size = shape_of(source)[axis]
    if rank_of(given) == 0:
        (chunk,) = read(build, given)
        build.require(dims.less(0, chunk), "cannot make parts of {} elements", chunk)
        (count,) = as_dimensions(build, [dims.floor_div(size + chunk - 1, chunk)])
        starts = build.op("Range", build.sizes(0), count * chunk, chunk)
        left = build.op("Sub", build.sizes(size), build.reshape(starts, (count,)))
        given = build.op("Min", left, chunk)
    lengths, count = build.cast(given, ir.DataType.INT64), size_of(given)
    is_listed = dims.is_static(count) and count <= _MOST_LISTED
    parts = read(build, lengths if is_listed else build.op("ReduceSum", lengths))
    problem = "cannot split {} elements into parts that add up to {}"
    build.require(dims.equal(sum(parts), size), problem, size, sum(parts))
    if is_listed:
        parts = as_dimensions(build, parts)
        spans = map(Span, itertools.accumulate(parts, initial=0), parts)
        return listed(build, [build.slice(source, {axis: span}) for span in spans])

    def body(inner: Builder, turn: ir.Value, carried: list[ir.Value]) -> list[ir.Value]:
        length = inner.op("Gather", lengths, turn, axis=0)
        span = Span(*read(inner, carried[1]), *as_dimensions(inner, read(inner, length)))
        inner.require(dims.at_most(span.start + span.length, size), "is given a negative size")
        longer = insert(inner, carried[0], inner.slice(source, {axis: span}))
        return [inner.constant(np.array(True)), longer, inner.op("Add", carried[1], length)]

    return build_loop(build, build.sizes(count), None, [listed(build, []), build.sizes(0)], body)[0]


def _unbind(build: Builder, source: ir.Value, axis: int, keeps_axis: bool) -> ir.Value:
    shape = list(shape_of(source))
    count, shape[axis : axis + 1] = shape[axis], [1] if keeps_axis else []
    if dims.is_static(count) and count <= _MOST_LISTED:
        rows = (build.slice(source, {axis: Span(index, 1)}) for index in range(count))
        return listed(build, [build.reshape(row, shape) for row in rows])
    flat = build.reshape(_to_front(build, source, axis), (size_of(source),))
    row = table_row(shape)
    table = build.expand(build.sizes(row), (count, len(row)))
    return packed(build, Form("sequence", dtype_of(source), tuple(shape)), flat, table)


def _concatenate(build: Builder, node: ir.Node) -> ir.Value:
    sequence, is_stack = operand(node, 0), attribute(node, "new_axis", 0)
    count, tensors = length_of(sequence), tensors_in(sequence)
    # TensorFlow's arrays, which come as JoinSequence, may turn out to be empty.
    if node.op_type == "ConcatFromSequence" or tensors is not None:
        build.require(dims.less(0, count), "is given an empty sequence")
    axis = attribute(node, "axis")
    if tensors is not None:
        parts = [
            build.op("Unsqueeze", tensor, [axis]) if is_stack else tensor for tensor in tensors
        ]
        return build.op("Concat", *parts, axis=axis)
    form = form_of(sequence)
    flat, table = carriers(build, sequence, form)
    shape = list(form.shape or ())
    axis %= len(shape) + is_stack
    for index, size in enumerate(shape):
        if size is None and (is_stack or index != axis):
            shape[index] = _common_size(build, build.slice(table, {1: Span(index, 1)}))
    if None not in shape:
        stack = _from_front(build, build.reshape(flat, (count, *shape)), axis)
        if not is_stack:
            shape[axis] *= count
        return stack if is_stack else build.reshape(stack, shape)
    if axis == 0:
        total = read(build, build.op("ReduceSum", build.slice(table, {1: Span(0, 1)})))
        return build.reshape(flat, [*as_dimensions(build, total), *shape[1:]])
    return _concatenate_in_turns(build, sequence, axis, [*shape[:axis], *shape[axis + 1 :]])


def _common_size(build: Builder, column: ir.Value) -> Dim:
    (least,), (most,) = (read(build, build.op(name, column)) for name in ("ReduceMin", "ReduceMax"))
    agree = dims.any_of(dims.equal(least, most), dims.equal(shape_of(column)[0], 0))
    build.require(agree, "cannot join tensors of {} and {} elements", least, most)
    return as_dimensions(build, [dims.maximum(most, 0)])[0]


def _concatenate_in_turns(
    build: Builder, sequence: ir.Value, axis: int, others: Sequence[Dim]
) -> ir.Value:
    def body(inner: Builder, turn: ir.Value, carried: list[ir.Value]) -> list[ir.Value]:
        part = _to_front(inner, element_at(inner, sequence, *read(inner, turn)), axis)
        part = inner.reshape(part, (shape_of(part)[0], *others))
        return [inner.constant(np.array(True)), inner.op("Concat", *carried, part, axis=0)]

    dtype = form_of(sequence).dtype
    assert dtype is not None
    empty = build.expand(np.zeros((), dtype.numpy()), (0, *others))
    (joined,) = build_loop(build, build.sizes(length_of(sequence)), None, [empty], body)
    return _from_front(build, joined, axis)


RULES: dict[str, Rule] = {
    "SplitToSequence": _split,
    "ConcatFromSequence": _concatenate,
    f"{DOMAIN}.JoinSequence": _concatenate,
}
