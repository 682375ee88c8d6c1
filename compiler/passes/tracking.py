"""Tensors whose elements follow from shapes and constants."""

from __future__ import annotations

import operator
from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir
import sympy

from compiler import dims
from compiler.dims import Dim
from compiler.passes.size_arithmetic import (
    MOVEMENTS,
    TRACKED_TYPES,
    apply,
    can_track,
    count_terms,
    data_operands,
    each,
    is_small,
    move,
    truncate,
)
from compiler.passes.values import (
    Array,
    attribute,
    constant,
    is_known,
    is_resolved,
    kind,
    operand,
    shape_of,
)
from compiler.shapes import sizes_of

if TYPE_CHECKING:
    from compiler.passes.editing import Builder

# Longer expressions cost more to handle than to compute in a kernel.
_MOST_TERMS = 200


def track(build: Builder, node: ir.Node) -> Array | None:
    """The elements of the node's result, if they follow from shapes and constants."""
    if kind(node) in ("Shape", "Size") and is_known(operand(node, 0)):
        shape = shape_of(operand(node, 0))[attribute(node, "start", 0) : attribute(node, "end")]
        return np.array(shape if node.op_type == "Shape" else dims.product(shape), object)
    if not can_track(node):
        return None
    sources = data_operands(node)
    if node.op_type == "Cast" and sources[0].dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        exact = exact_floats(build, sources[0], will_round=True)
        if exact is None or node.outputs[0].dtype == ir.DataType.BOOL:
            return None
        return each(lambda item: truncate(build, *sympy.S(item).as_numer_denom()), exact)
    arrays = [array for value in sources if (array := sizes_of(value)) is not None]
    result = apply(build, node, arrays) if len(arrays) == len(sources) else None
    if result is None or any(count_terms(item) > _MOST_TERMS for item in result.flat):
        return None
    return result


def as_fraction(number: float) -> Fraction | None:
    """The number, if float32 multiplies any likely size by it without rounding."""
    fraction = Fraction(float(number)) if np.isfinite(number) else None
    if fraction is None or fraction.denominator > 256:
        return None
    odd_part = fraction.numerator // (fraction.numerator & -fraction.numerator or 1)
    return fraction if abs(odd_part) < 256 and abs(fraction) <= 2**24 else None


def exact_floats(build: Builder, value: ir.Value, will_round: bool = False) -> Array | None:
    """The elements of a float tensor as expressions, where it comes from sizes without rounding.

    Exporters write `h // 2` and `arange(w)` through floats.
    """
    node, array = value.producer(), constant(value)
    if not is_small(value):
        return None
    if value.dtype in TRACKED_TYPES:
        return sizes_of(value)
    if value.dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        return None
    if array is not None:
        fractions = [as_fraction(number) for number in array.flat]
        if None in fractions:
            return None
        return np.array([sympy.Rational(item) for item in fractions], object).reshape(array.shape)
    if node is None or kind(node) not in _EXACT or not is_resolved(node):
        return None
    rounds = node.op_type in ("Floor", "Ceil")
    arrays = []
    for source in data_operands(node):
        if (found := exact_floats(build, source, rounds)) is None:
            return None
        arrays.append(each(sympy.S, found))
    if node.op_type in MOVEMENTS:
        return move(node, arrays)
    if node.op_type == "Div" and not all(_divides_exactly(d, will_round) for d in arrays[1].flat):
        return None
    return each(_EXACT[node.op_type], *arrays)


def _divides_exactly(divisor: Dim, will_round: bool) -> bool:
    # Rounding a quotient to a float never takes it across a whole number.
    return bool(divisor.is_Rational and divisor and (will_round or as_fraction(1 / float(divisor))))


_EXACT: dict[str, Callable[..., Any]] = {
    **dict.fromkeys((*MOVEMENTS, "Cast"), lambda a: a),
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Floor": lambda a: dims.floor_div(*a.as_numer_denom()),
    "Ceil": lambda a: -dims.floor_div(*(-a).as_numer_denom()),
}
