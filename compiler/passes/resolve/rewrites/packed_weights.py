"""Unpack the 2-, 4- and 8-bit weights of ONNX Runtime's weight-only quantization into floats."""

import numpy as np
import onnx_ir as ir

from compiler.errors import UnsupportedFormError
from compiler.graph.builder import Builder, Rule
from compiler.graph.values import Array, attribute, constant_of, dtype_of, operand, optional_operand

# The values of bitsandbytes' 4-bit codes: FP4, whose highest bit is the sign, and NormalFloat.
_FP4_MAGNITUDES = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_FP4 = np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES])
_NF4 = np.array(
    """-1 -0.6961928 -0.52507305 -0.39491749 -0.28444138 -0.18477343 -0.09105004 0 0.0795803
    0.1609302 0.2461123 0.33791524 0.44070983 0.562617 0.72295684 1""".split(),
    float,
)


def _stored(node: ir.Node, index: int) -> Array:
    array = constant_of(operand(node, index))
    if array is None:
        raise UnsupportedFormError("weights that are computed at run time")
    return array


def _unpacked(packed: Array, bits: int) -> Array:
    """Split each row's bytes into numbers of this many bits, the lowest bits first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.reshape((packed[..., None] >> shifts) & (2**bits - 1), (len(packed), -1))


def _product(build: Builder, node: ir.Node, filters: Array) -> ir.Value:
    source = operand(node, 0)
    return build.op("MatMul", source, filters.astype(dtype_of(source).numpy(), order="C").T)


def _matmul_n_bits(build: Builder, node: ir.Node) -> ir.Value:
    inner, count, block = (attribute(node, name) for name in ("K", "N", "block_size"))
    bits = attribute(node, "bits", 4)
    if bits not in (2, 4, 8):
        raise UnsupportedFormError(f"{bits}-bit weights")
    blocks = np.arange(inner) // block if optional_operand(node, 4) is None else _stored(node, 4)
    blocks = blocks[:inner]
    steps = _unpacked(_stored(node, 1).reshape(count, -1), bits)[:, :inner].astype(np.float32)
    if optional_operand(node, 3) is None:
        steps -= 2 ** (bits - 1)
    else:
        zeros = _stored(node, 3).reshape(count, -1)
        steps -= (_unpacked(zeros, bits) if zeros.dtype == np.uint8 else zeros)[:, blocks]
    product = _product(build, node, steps * _stored(node, 2).reshape(count, -1)[:, blocks])
    bias = optional_operand(node, 5)
    return product if bias is None else build.op("Add", product, bias)


def _matmul_bnb4(build: Builder, node: ir.Node) -> ir.Value:
    inner, count, block = (attribute(node, name) for name in ("K", "N", "block_size"))
    codes = _unpacked(_stored(node, 1).reshape(-1, 1), 4)[:, ::-1].reshape(-1)[: count * inner]
    values = (_NF4 if attribute(node, "quant_type") else _FP4).astype(np.float32)[codes]
    filters = (values * np.repeat(_stored(node, 2), block)[: codes.size]).reshape(count, inner)
    return _product(build, node, filters if attribute(node, "transB", 1) else filters.T)


RULES: dict[str, Rule] = {
    "com.microsoft.MatMulNBits": _matmul_n_bits,
    "com.microsoft.MatMulBnb4": _matmul_bnb4,
}
