"""Shortens the activations whose results are rounded to bytes, and so need few correct digits.

A table lookup would be slower: a gather takes longer than this formula, and a table indexed by
bytes needs the activation's input rounded too.
"""

from __future__ import annotations

from functools import partial

import onnx_ir as ir

from compiler.graph.builder import Builder
from compiler.graph.values import has_one_use, operand, operands, producer, shape_of

# The 16th power of this cubic, constant first, stands in for exp(-x) up to the limit. It is fitted
# to minimize the largest error of x / (1 + exp(-x)), which is 1.1e-4.
_CUBIC = (1.0, -0.0625069645, 0.00196298633, -3.98934497e-05)
_SQUARINGS, _LIMIT = 4, 13.0
# With a step of at least this, that error is at most a tenth of a step.
_MIN_STEP = 1.1e-3


def shorten_activation(graph: ir.Graph, value: ir.Value, step: float) -> None:
    """Replace any SiLU that makes the value, alone or as a term of a residual sum.

    Only the value's multiples of ``step``, or of larger steps, may be needed.
    """
    total = producer(value, "Add")
    for term in filter(has_one_use, operands(total)) if total else [value]:
        if step >= _MIN_STEP and (x := _input_of_silu(term)) is not None:
            _replace_silu(graph, term, x)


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
