"""How each instruction set multiplies bytes and adds them up in int32, without saturating."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from compiler.dims import round_up
from compiler.kernels.expressions import (
    Expr,
    cast,
    constant,
    dtype_of,
    lanes_of,
    like,
    splat,
    vector_type,
)
from compiler.targets import Target

# Weights of one sign that add up to this much keep a sum of their products with bytes in 16 bits.
SHORT_SUM_LIMIT = 128


@dataclass(frozen=True)
class Dot:
    """Each lane of a total gains the products of ``depth`` inputs with as many weights."""

    depth: int
    # Of the inputs and of the weights as the instruction takes them.
    input_type: str
    weight_type: str
    # From the total, and the inputs and the weights of each step.
    add_products: Callable[[Expr, Sequence[Expr], Sequence[Expr]], Expr]
    # Registers that it needs besides those.
    spare_registers: int = 0
    # How many steps of ``depth`` inputs it takes at once.
    steps: int = 1

    @property
    def shift(self) -> int:
        """What is taken off each uint8 input, so that it fits ``input_type``."""
        return 128 if self.input_type == "int8" else 0

    def as_input(self, values: Expr) -> Expr:
        return cast(values ^ like(self.shift, values) if self.shift else values, self.input_type)

    def repeat(self, inputs: Expr, lanes: int) -> Expr:
        """``depth`` inputs, once for each lane of a total."""
        if self.depth == 1:
            return splat(inputs, lanes)
        words = splat(tirx.reinterpret("int32", inputs), lanes)
        return tirx.reinterpret(vector_type(self.input_type, lanes * self.depth), words)


def dot_of(target: Target, weights: NDArray[np.int8]) -> Dot:
    """The fastest that is exact for these ``(groups, filters, channels, ...)``."""
    if target.byte_dot == "avx512vnni":
        return Dot(4, "uint8", "int8", _instruction("llvm.x86.avx512.vpdpbusd.512"))
    if target.byte_dot == "dotprod":
        return Dot(4, "int8", "int8", _instruction("llvm.aarch64.neon.sdot"))
    if not has_short_sums(target):
        return Dot(1, "int16", "int16", _add_widened)
    for steps in range(most_short_steps(weights.shape[2]), 0, -1):
        if short_sums(weights.astype(np.int16), steps).max() <= SHORT_SUM_LIMIT:
            return Dot(4, "uint8", "int8", _add_short_sums, steps + 1, steps)
    return Dot(2, "int16", "int16", _add_pairs, spare_registers=1)


def has_short_sums(target: Target) -> bool:
    """Whether its fastest products of bytes are added in 16 bits first, and so can saturate."""
    return target.architecture == "x86_64" and target.byte_dot is None


def most_short_steps(channels: int) -> int:
    return 2 if round_up(channels, 4) % 8 == 0 else 1


def short_sums(weights: NDArray[Any], steps: int) -> NDArray[Any]:
    """For each filter, the largest sum of weights of one sign whose products share 16 bits."""
    groups, filters, channels = weights.shape[:3]
    flat = weights.reshape(groups, filters, channels, -1)
    padded = np.pad(flat, ((0, 0), (0, 0), (0, round_up(channels, 4) - channels), (0, 0)))
    # A step's four channels make two sums, of two products each.
    shared = padded.reshape(groups, filters, -1, steps, 2, 2, flat.shape[-1])
    sums = (np.maximum(sign * shared, 0).sum((3, 5)).max((2, 3, 4)) for sign in (1, -1))
    return np.asarray(np.maximum(*sums))


def _instruction(name: str) -> Callable[[Expr, Sequence[Expr], Sequence[Expr]], Expr]:
    return lambda total, inputs, weights: tirx.call_llvm_pure_intrin(
        dtype_of(total), name, total, *inputs, *weights
    )


def _add_short_sums(total: Expr, inputs: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
    lanes = lanes_of(total)
    name = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[lanes]
    first, *others = (
        tirx.call_llvm_pure_intrin(vector_type("int16", 2 * lanes), f"llvm.x86.{name}", *factors)
        for factors in zip(inputs, weights, strict=True)
    )
    return _add_pairs(total, [sum(others, first)], [constant(1, "int16", 2 * lanes)])


def _add_pairs(total: Expr, inputs: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes_of(total)]
    factors = (*inputs, *weights)
    return total + tirx.call_llvm_pure_intrin(dtype_of(total), f"llvm.x86.{name}", *factors)


def _add_widened(total: Expr, inputs: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
    return total + cast(inputs[0], "int32") * cast(weights[0], "int32")
