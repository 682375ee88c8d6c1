"""Express convolutions and products of quantized tensors in floats wide enough to be exact."""

import numpy as np
import onnx_ir as ir

from compiler import dims
from compiler.passes.editing import Builder, Rule
from compiler.passes.values import (
    OpenFormError,
    attributes,
    constant,
    dtype_of,
    operand,
    optional_operand,
    rank_of,
    shape_of,
    size_of,
)

_FLOAT, _INT32 = ir.DataType.FLOAT, ir.DataType.INT32
_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
# The most that a byte differs from its zero point, and the integers that float32 has no gaps in.
_LARGEST_STEP, _EXACT_IN_FLOAT = 255, 2**24


def _parameter(build: Builder, value: ir.Value, trailing: int) -> ir.Value:
    """A scale or zero point as floats. A list of them has this many axes behind its own."""
    value = build.cast(value, _FLOAT)
    if size_of(value) == 1:
        return build.reshape(value, ())
    return build.reshape(value, (size_of(value), *[1] * trailing)) if rank_of(value) == 1 else value


def _steps(build: Builder, node: ir.Node, index: int, zero_index: int, trailing: int) -> ir.Value:
    value, zero = operand(node, index), optional_operand(node, zero_index)
    if value.dtype not in _BYTES:
        raise OpenFormError(f"{dtype_of(value).numpy().name} tensors")
    steps = build.cast(value, _FLOAT)
    return steps if zero is None else build.op("Sub", steps, _parameter(build, zero, trailing))


def _sums(
    build: Builder, node: ir.Node, data: tuple[int, int], weights: tuple[int, int]
) -> ir.Value:
    """As int32. Each pair is the places of an operand and of its zero point among the inputs."""
    rank, is_convolution = rank_of(operand(node, weights[0])), "Conv" in node.op_type
    left = _steps(build, node, *data, trailing=1)
    right = _steps(build, node, *weights, trailing=rank - 1 if is_convolution else 0)
    summed = tuple(range(1, rank)) if is_convolution else (max(rank - 2, 0),)
    if (known := constant(right)) is not None:
        is_exact = np.abs(known).sum(summed).max(initial=0) * _LARGEST_STEP < _EXACT_IN_FLOAT
    else:
        terms = dims.product(shape_of(right)[axis] for axis in summed)
        is_exact = dims.less(terms * _LARGEST_STEP**2, _EXACT_IN_FLOAT) == 1
    if not is_exact:
        left, right = (build.cast(value, ir.DataType.DOUBLE) for value in (left, right))
    product = build.op("Conv" if is_convolution else "MatMul", left, right, **attributes(node))
    return build.cast(product, _INT32)


def _integer_product(build: Builder, node: ir.Node) -> ir.Value:
    return _sums(build, node, (0, 2), (1, 3))


def _linear_product(build: Builder, node: ir.Node) -> ir.Value:
    sums = _sums(build, node, (0, 2), (3, 5))
    trailing = rank_of(sums) - 2 if node.op_type == "QLinearConv" else 0
    if (bias := optional_operand(node, 8)) is not None:
        sums = build.op("Add", sums, build.reshape(bias, (size_of(bias), *[1] * trailing)))
    data, weights, result, zero = (
        _parameter(build, operand(node, index), axes)
        for index, axes in ((1, 1), (4, trailing), (6, 1), (7, 1))
    )
    scale = build.op("Div", build.op("Mul", data, weights), result)
    steps = build.op("Round", build.op("Mul", build.cast(sums, _FLOAT), scale))
    return _saturated(build, build.op("Add", steps, zero), dtype_of(operand(node, 7)))


def _saturated(build: Builder, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    if dtype not in _BYTES:
        raise OpenFormError(f"{dtype.numpy().name} tensors")
    return build.cast(build.op("Clip", value, int(dtype.min), int(dtype.max)), dtype)


def _dynamic_quantize(build: Builder, node: ir.Node) -> list[ir.Value]:
    source = operand(node, 0)
    low, high = (
        build.op(kind, build.op(f"Reduce{kind}", source, keepdims=0), 0) for kind in ("Min", "Max")
    )
    spread = build.op("Sub", high, low)
    scale = build.op("Div", spread, _LARGEST_STEP)
    scale = build.op("Where", build.op("Equal", spread, 0), np.ones((), np.float32), scale)
    offset = build.op("Round", build.op("Neg", build.op("Div", low, scale)))
    zero = _saturated(build, offset, ir.DataType.UINT8)
    return [build.op("QuantizeLinear", source, scale, zero), scale, zero]


RULES: dict[str, Rule] = {
    "ConvInteger": _integer_product,
    "MatMulInteger": _integer_product,
    "QLinearConv": _linear_product,
    "QLinearMatMul": _linear_product,
    "DynamicQuantizeLinear": _dynamic_quantize,
}
