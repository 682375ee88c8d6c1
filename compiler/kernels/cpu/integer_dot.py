"""How each instruction set multiplies bytes and adds them up in int32, without saturating."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from compiler.kernels.expressions import (
    Expr,
    cast,
    dtype_of,
    lanes_of,
    like,
    splat,
    vector_type,
)
from compiler.targets import Target


@dataclass(frozen=True)
class Dot:
    """Each lane of a total gains the products of ``depth`` inputs with as many weights."""

    depth: int
    # Of the inputs and of the weights as the instruction takes them.
    input_type: str
    weight_type: str
    # From the total, the inputs and the weights.
    add_products: Callable[[Expr, Expr, Expr], Expr]
    # Registers that it needs besides those three.
    spare_registers: int = 0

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


def dot_of(target: Target) -> Dot:
    if target.byte_dot == "avx512vnni":
        return Dot(4, "uint8", "int8", _instruction("llvm.x86.avx512.vpdpbusd.512"))
    if target.byte_dot == "dotprod":
        return Dot(4, "int8", "int8", _instruction("llvm.aarch64.neon.sdot"))
    if target.architecture == "x86_64":
        # pmaddubsw would take bytes as they are, but it saturates at 16 bits.
        return Dot(2, "int16", "int16", _add_pairs, spare_registers=1)
    return Dot(1, "int16", "int16", _add_widened)


def _instruction(name: str) -> Callable[[Expr, Expr, Expr], Expr]:
    return lambda total, *factors: tirx.call_llvm_pure_intrin(
        dtype_of(total), name, total, *factors
    )


def _add_pairs(total: Expr, inputs: Expr, weights: Expr) -> Expr:
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes_of(total)]
    return total + tirx.call_llvm_pure_intrin(dtype_of(total), f"llvm.x86.{name}", inputs, weights)


def _add_widened(total: Expr, inputs: Expr, weights: Expr) -> Expr:
    return total + cast(inputs, "int32") * cast(weights, "int32")
