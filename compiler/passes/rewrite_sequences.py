"""Express the operators on sequences and optionals as operators on tensors."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from compiler import dims
from compiler.dims import Dim
from compiler.passes.editing import Builder, Rule
from compiler.passes.reading import as_dimensions, read
from compiler.passes.sequences import (
    HOLDS,
    carriers,
    form_of,
    holder_of,
    length_of,
    listed,
    packed,
    table_row,
    tensors_in,
)
from compiler.passes.spans import Span
from compiler.passes.values import operand, operands, optional_operand, shape_of, size_of


def element_at(build: Builder, sequence: ir.Value, index: Dim) -> ir.Value:
    tensors = tensors_in(sequence)
    if tensors is not None and dims.is_static(index):
        return tensors[int(index)]
    form = form_of(sequence)
    if form.shape is None:
        build.require(0, "reads an empty sequence")
    flat, table = carriers(build, sequence, form)
    shape = list(form.shape or ())
    if None in shape:
        row = read(build, build.slice(table, {0: Span(index, 1)}))
        shape = as_dimensions(
            build, [b if a is None else a for a, b in zip(shape, row, strict=True)]
        )
    span = Span(_offset(build, sequence, table, index), dims.product(shape))
    return build.reshape(build.slice(flat, {0: span}), shape)


def _offset(build: Builder, sequence: ir.Value, table: ir.Value, index: Dim) -> Dim:
    """How many elements the tensors before this one have."""
    shape = form_of(sequence).shape or ()
    if index == 0 or None not in shape:
        return 0 if index == 0 else dims.canonical(index * dims.product(shape))
    sizes = build.op("ReduceProd", build.slice(table, {0: Span(0, index)}), [1], keepdims=0)
    return read(build, build.op("ReduceSum", sizes))[0]


def insert(
    build: Builder, sequence: ir.Value, tensor: ir.Value, index: Dim | None = None
) -> ir.Value:
    tensors, index = tensors_in(sequence), length_of(sequence) if index is None else index
    if tensors is not None and dims.is_static(index):
        return listed(build, [*tensors[:index], tensor, *tensors[index:]])
    form = form_of(sequence).join(replace(form_of(tensor), holds="sequence"))
    flat, table = carriers(build, sequence, form)
    is_last = index == length_of(sequence)
    offset = size_of(flat) if is_last else _offset(build, sequence, table, index)
    flat = _splice(build, flat, offset, offset, build.reshape(tensor, (size_of(tensor),)))
    table = _splice(build, table, index, index, build.sizes([table_row(shape_of(tensor))]))
    return packed(build, form, flat, table)


def _splice(build: Builder, whole: ir.Value, start: Dim, end: Dim, *new: ir.Value) -> ir.Value:
    """The rows from `start` to `end` replaced by `new`."""
    rest = dims.canonical(shape_of(whole)[0] - end)
    behind = [] if rest == 0 else [build.slice(whole, {0: Span(end, rest)})]
    return build.op("Concat", build.slice(whole, {0: Span(0, start)}), *new, *behind, axis=0)


def _position(build: Builder, given: ir.Value, length: Dim, spare: int = 0) -> Dim:
    """Counted from the front. `spare` is 1 where the place behind the last tensor is one too."""
    (index,) = read(build, given, 1)
    inside = dims.all_of(dims.at_most(-length, index), dims.less(index, length + spare))
    build.require(inside, "is given the position {} in a sequence of {} tensors", index, length)
    return dims.select(dims.less(index, 0), index + length, index)


def _at(build: Builder, node: ir.Node) -> ir.Value:
    sequence = operand(node, 0)
    return element_at(build, sequence, _position(build, operand(node, 1), length_of(sequence)))


def _insert(build: Builder, node: ir.Node) -> ir.Value:
    sequence, given = operand(node, 0), optional_operand(node, 2)
    index = given and _position(build, given, length_of(sequence), 1)
    return insert(build, sequence, operand(node, 1), index)


def _erase(build: Builder, node: ir.Node) -> ir.Value:
    sequence, given = operand(node, 0), optional_operand(node, 1)
    length, tensors = length_of(sequence), tensors_in(sequence)
    build.require(dims.less(0, length), "erases from an empty sequence")
    index = dims.canonical(length - 1) if given is None else _position(build, given, length)
    if tensors is not None and dims.is_static(index):
        return listed(build, [*tensors[:index], *tensors[index + 1 :]])
    form = form_of(sequence)
    flat, table = carriers(build, sequence, form)
    start, end = (_offset(build, sequence, table, index + extra) for extra in (0, 1))
    flat, table = _splice(build, flat, start, end), _splice(build, table, index, index + 1)
    return packed(build, form, flat, table)


def _is_optional(value: ir.Value) -> bool:
    holder = holder_of(value)
    return holder is not None and holder.meta[HOLDS] == "optional"


def _has_element(build: Builder, node: ir.Node) -> ir.Value:
    value = optional_operand(node, 0)
    if value is None or not _is_optional(value):
        return build.constant(np.array(value is not None))
    return build.sizes(dims.less(0, length_of(value)), ir.DataType.BOOL)


def _get_element(build: Builder, node: ir.Node) -> ir.Value:
    value = operand(node, 0)
    if not _is_optional(value):
        return value
    build.require(dims.less(0, length_of(value)), "reads an optional that is empty")
    return element_at(build, value, 0)


RULES: dict[str, Rule] = {
    "SequenceEmpty": lambda build, _: listed(build, []),
    "SequenceConstruct": lambda build, node: listed(build, operands(node)),
    "SequenceLength": lambda build, node: build.sizes(length_of(operand(node, 0))),
    "SequenceAt": _at,
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "Optional": lambda build, node: listed(build, operands(node), "optional"),
    "OptionalHasElement": _has_element,
    "OptionalGetElement": _get_element,
}
