"""Sequences and optionals as tensors. An optional is a sequence of no or one tensor.

While its length is known, a sequence is just its tensors. Otherwise it is *packed*: all their
elements in one flat tensor, in order, and a table with a row for each one's shape. Either way a
placeholder node holds the tensors until the nodes that read the sequence have been rewritten.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import onnx_ir as ir

from compiler import dims
from compiler.dims import Dim
from compiler.passes.editing import Builder
from compiler.passes.values import (
    REFUSAL,
    OpenFormError,
    dtype_of,
    operands,
    shape_of,
    size_of,
)

# Keys of a placeholder's `meta`: "sequence" or "optional", and a packed one's form.
HOLDS, _FORM = "holds", "form"


@dataclass(frozen=True)
class Form:
    """What several values have in common. None is a dimension that differs between them.

    For a sequence, the type and shape are its tensors', and both None while it has none.
    """

    holds: str
    dtype: ir.DataType | None
    shape: tuple[Dim | None, ...] | None

    def join(self, other: "Form") -> "Form":
        if self.holds != other.holds:
            raise OpenFormError(f"a value that is now a {self.holds} and now a {other.holds}")
        if self.shape is None or other.shape is None:
            return other if self.shape is None else self
        if self.dtype != other.dtype or len(self.shape) != len(other.shape):
            raise OpenFormError(f"a {self.holds} whose type or number of dimensions varies")
        pairs = zip(self.shape, other.shape, strict=True)
        return replace(self, shape=tuple(a if a == b else None for a, b in pairs))

    def without(self, symbols: set[Dim]) -> "Form":
        def kept(size: Dim | None) -> Dim | None:
            return size if size is not None and symbols.isdisjoint(dims.symbols_of(size)) else None

        return replace(self, shape=self.shape and tuple(map(kept, self.shape)))

    def layout(self) -> list[tuple[ir.DataType, tuple[Dim | None, ...]]]:
        """The types and shapes of the tensors that carry a value of this form."""
        if self.dtype is None or self.shape is None:
            return []
        if self.holds == "tensor":
            return [(self.dtype, self.shape)]
        return [(self.dtype, (None,)), (ir.DataType.INT64, (None, max(len(self.shape), 1)))]


def holder_of(value: ir.Value) -> ir.Node | None:
    node = value.producer()
    return node if node is not None and HOLDS in node.meta else None


def listed(build: Builder, tensors: Sequence[ir.Value], holds: str = "sequence") -> ir.Value:
    node = build.node("SequenceConstruct", *tensors)
    node.meta[HOLDS] = holds
    node.meta[REFUSAL] = f"a {holds} that is a model's output, or that an unsupported node reads"
    return node.outputs[0]


def packed(build: Builder, form: Form, flat: ir.Value, table: ir.Value) -> ir.Value:
    value = listed(build, [flat, table], form.holds)
    _holder(value).meta[_FORM] = form
    return value


def tensors_in(sequence: ir.Value) -> list[ir.Value] | None:
    """None where the sequence is packed."""
    node = _holder(sequence)
    return None if _FORM in node.meta else operands(node)


def length_of(sequence: ir.Value) -> Dim:
    tensors = tensors_in(sequence)
    return shape_of(operands(_holder(sequence))[1])[0] if tensors is None else len(tensors)


def form_of(value: ir.Value) -> Form:
    node = holder_of(value)
    if node is None:
        return Form("tensor", dtype_of(value), shape_of(value))
    if _FORM in node.meta:
        form: Form = node.meta[_FORM]
        return form
    holds = node.meta[HOLDS]
    if any(map(holder_of, operands(node))):
        raise OpenFormError("an optional sequence")
    forms = (replace(form_of(tensor), holds=holds) for tensor in operands(node))
    return reduce(Form.join, forms, Form(holds, None, None))


def table_row(shape: Sequence[Dim]) -> list[Dim]:
    """A scalar's row says 1, so that a row's product is always the tensor's size."""
    return list(shape) or [1]


def carriers(build: Builder, value: ir.Value, form: Form) -> list[ir.Value]:
    """The tensors that carry the value, as `form.layout()` lists them."""
    if form.holds == "tensor":
        return [value]
    if form.dtype is None or form.shape is None:
        return []
    node, tensors = _holder(value), tensors_in(value)
    if tensors is None:
        return operands(node)
    if not tensors:
        empty = np.zeros(0, form.dtype.numpy()), np.zeros((0, len(table_row(form.shape))), np.int64)
        return [build.constant(array) for array in empty]
    # Where the sequence is made, so that a loop that reads it does not pack it on every turn.
    there = Builder(build.graph, node)
    flat = there.op("Concat", *(there.reshape(t, (size_of(t),)) for t in tensors), axis=0)
    return [flat, there.sizes([table_row(shape_of(tensor)) for tensor in tensors])]


def assemble(build: Builder, form: Form, tensors: Iterator[ir.Value]) -> ir.Value:
    """The inverse of `carriers`. Takes as many tensors as the form has."""
    if form.holds == "tensor":
        return next(tensors)
    if form.shape is None:
        return listed(build, [], form.holds)
    return packed(build, form, next(tensors), next(tensors))


def _holder(sequence: ir.Value) -> ir.Node:
    node = holder_of(sequence)
    if node is None:
        raise OpenFormError("a tensor in the place of a sequence")
    return node
