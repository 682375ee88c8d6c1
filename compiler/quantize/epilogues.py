"""Shortens the arithmetic whose result is rounded to bytes, and so needs few correct digits.

Scales and biases merge into one multiply-add for each term, saturation takes the place of clipping,
and SiLU gets a shorter formula. A table would be slower: a gather takes longer than that formula,
and a table that is indexed by bytes needs the activation's input rounded too.
"""

from __future__ import annotations

from functools import partial

import numpy as np
import onnx_ir as ir

from compiler.graph.builder import Builder
from compiler.graph.values import (
    Array,
    constant_of,
    has_one_use,
    operand,
    operands,
    optional_operand,
    producer,
    shape_of,
)

# The 16th power of this cubic, constant first, stands in for exp(-x) up to the limit. It is fitted
# to minimize the largest error of x / (1 + exp(-x)), which is 1.1e-4.
_CUBIC = (1.0, -0.0625069645, 0.00196298633, -3.98934497e-05)
_SQUARINGS, _LIMIT = 4, 13.0
# With at most this many steps to the unit, that error is at most a tenth of a step.
_MAX_STEPS_PER_UNIT = 900
_MAX_DEPTH = 6

# Values with their coefficients, and a constant.
_Sum = tuple[list[tuple[ir.Value, Array]], Array]


def shorten_epilogues(graph: ir.Graph) -> None:
    """Rewrite what leads to each ToByte. The graph has no dead nodes before, but some after."""
    for node in [node for node in graph if node.op_type == "ToByte"]:
        value, *numbers = operands(node)
        factor, offset = (np.asarray(constant_of(each), np.float64) for each in numbers)
        terms, constant = _as_sum(value, factor, _MAX_DEPTH)
        while len(terms) == 1 and (x := _needlessly_clipped(*terms[0], constant + offset)):
            terms, more = _as_sum(x, terms[0][1], _MAX_DEPTH)
            constant = constant + more
        for term, coefficient in terms:
            x = _input_of_silu(term) if has_one_use(term) else None
            if x is not None and np.abs(coefficient).max() <= _MAX_STEPS_PER_UNIT:
                _replace_silu(graph, term, x)
        build = Builder(graph, node)
        apply = partial(build.shaped, shape_of(value))
        *others, (last, last_coefficient) = terms
        total = build.constant((constant + offset).astype(np.float32))
        for term, coefficient in others:
            total = apply("Add", apply("Mul", term, coefficient.astype(np.float32)), total)
        scale = build.constant(last_coefficient.astype(np.float32))
        for position, each in enumerate((last, scale, total)):
            node.replace_input_with(position, each)


def _as_sum(value: ir.Value, factor: Array, depth: int) -> _Sum:
    """Multiply out ``value * factor``, through the linear nodes that nothing else reads."""
    whole: _Sum = [(value, factor)], np.zeros(())
    node = producer(value, "Add", "Sub", "Mul")
    if node is None or depth == 0 or not has_one_use(value):
        return whole
    first, second = operands(node)
    if first.const_value is not None or shape_of(first) != shape_of(value):
        return whole
    signed = -factor if node.op_type == "Sub" else factor
    if (numbers := constant_of(second)) is None:
        if node.op_type == "Mul" or shape_of(second) != shape_of(value):
            return whole
        left, right = _as_sum(first, factor, depth - 1), _as_sum(second, signed, depth - 1)
        return left[0] + right[0], left[1] + right[1]
    # Numbers along different axes would multiply out to a large array.
    if np.broadcast(numbers, factor).size > max(numbers.size, factor.size):
        return whole
    if node.op_type == "Mul":
        return _as_sum(first, factor * numbers, depth - 1)
    terms, constant = _as_sum(first, factor, depth - 1)
    return terms, constant + signed * numbers


def _needlessly_clipped(value: ir.Value, factor: Array, offset: Array) -> ir.Value | None:
    """Return the input of a Relu or Clip that makes the value, if a byte saturates as early."""
    node = producer(value, "Relu", "Clip")
    if node is None or not has_one_use(value) or (factor <= 0).any():
        return None
    low: Array | None = np.zeros(())
    high: Array | None = np.array(np.inf)
    if node.op_type == "Clip":
        low, high = (constant_of(optional_operand(node, position)) for position in (1, 2))
    if low is None or high is None:
        return None
    is_needless = (low * factor + offset < 0.25).all() and (high * factor + offset > 254.75).all()
    return operand(node, 0) if is_needless else None


def _input_of_silu(value: ir.Value) -> ir.Value | None:
    product = producer(value, "Mul")
    if product is None or value.dtype != ir.DataType.FLOAT:
        return None
    for x, gate in (operands(product), operands(product)[::-1]):
        if (sigmoid := producer(gate, "Sigmoid")) and operand(sigmoid, 0) is x:
            return x
    return None


def _replace_silu(graph: ir.Graph, result: ir.Value, x: ir.Value) -> None:
    """Turn the product into a quotient in place, so that its result keeps its name and readers."""
    product = result.producer()
    assert product is not None
    apply = partial(Builder(graph, product).shaped, shape_of(x))
    bounded = apply("Clip", x, None, _LIMIT)
    power = apply("Mul", bounded, _CUBIC[-1])
    for coefficient in _CUBIC[-2:0:-1]:
        power = apply("Mul", apply("Add", power, coefficient), bounded)
    power = apply("Add", power, _CUBIC[0])
    for _ in range(_SQUARINGS):
        power = apply("Mul", power, power)
    product.op_type = "Div"
    product.replace_input_with(0, x)
    product.replace_input_with(1, apply("Add", power, 1.0))
