"""The instructions that multiply small integers and accumulate them in int32, by instruction set.

x86 without VNNI multiplies bytes into int16 sums, which can saturate. That instruction is used only
where `chain_factors` proves from the weights that they cannot.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from compiler.graph.dims import ceil_div, round_up
from compiler.kernels.builder import KernelBuilder
from compiler.kernels.expressions import Expr, cast, dtype_of, lanes_of, like, vector_type
from compiler.targets import Target

# If weights of one sign add up to at most this, the sum of their products with bytes fits int16.
INT16_WEIGHT_SUM_LIMIT = 128
# Longer chains are hardly faster, and need much coarser weights.
_MAX_CHAIN_STEPS = 8
_PROBED_FILTERS = 4

Multiply = Callable[[KernelBuilder, Expr, Expr, Expr], Expr]


@dataclass(frozen=True)
class Dot:
    """A dot-product instruction. Each accumulator lane gains ``depth`` products in one step."""

    depth: int
    # The element type of the inputs. Weights are int16 if those are, and otherwise int8.
    input_type: str
    # Takes the accumulator, the inputs and the weights, and returns the new accumulator.
    multiply_add: Multiply
    # The cost of a step, in simple vector instructions.
    cost: float
    # The temporary registers that it needs.
    spare_registers: int = 0
    # The steps of a *block*, which is the unit of the innermost loop.
    steps: int = 1
    # Whether one load gives a pixel's inputs for a whole block, because a step can pick its lane.
    picks_lanes: bool = False
    # Whether a block is a *chain*, which is summed in int16 and only then widened.
    is_chained: bool = False
    # Whether a chain's weights have a common factor, by which widening multiplies their sum.
    has_factors: bool = False

    @property
    def weight_type(self) -> str:
        return "int16" if self.input_type == "int16" else "int8"

    @property
    def block_channels(self) -> int:
        return self.depth * self.steps

    @property
    def block_rows(self) -> int:
        """The rows of packed weights in a block: one for each step, and then one of factors."""
        return self.steps + self.has_factors

    @property
    def shift(self) -> int:
        """The amount subtracted from each uint8 input, so that it fits ``input_type``."""
        return 128 if self.input_type == "int8" else 0

    def as_input(self, values: Expr) -> Expr:
        """Convert uint8 values to ``input_type``."""
        return cast(values ^ like(self.shift, values) if self.shift else values, self.input_type)

    def for_channels(self, channels: int) -> Dot:
        """Return the instruction with blocks no longer than suits this many channels."""
        needed, lengths = ceil_div(channels, self.depth), (8, 4, 2, 1)
        fitting = (steps for steps in lengths if steps <= self.steps)
        return replace(self, steps=min(fitting, key=lambda n: ceil_div(needed, n) * (n + 0.5)))


def choose_dot(target: Target, weights: NDArray[np.int8]) -> tuple[Dot, NDArray[np.uint8] | None]:
    """Return the fastest instruction that is exact for these weights, and any `chain_factors`.

    The weights are ``(groups, filters, channels, ...)``.
    """
    channels = weights.shape[2]
    for steps in chain_lengths(channels) if accumulates_in_int16(target) else ():
        # Most lengths that fail do so on the first few filters.
        if chain_factors(weights[:, :_PROBED_FILTERS], steps) is not None:
            factors = chain_factors(weights, steps)
            if factors is not None:
                is_needed = bool(factors.max() > 1)
                return chained_dot(steps, is_needed), factors if is_needed else None
    return byte_dot(target).for_channels(channels), None


def byte_dot(target: Target) -> Dot:
    """Return the fastest instruction that is exact for any uint8 inputs and int8 weights."""
    if target.byte_dot == "avx512vnni":
        return Dot(4, "uint8", partial(_fused, "llvm.x86.avx512.vpdpbusd.512"), 1.5)
    if target.byte_dot == "dotprod":
        return Dot(4, "int8", _add_quads, 1, spare_registers=2, steps=4, picks_lanes=True)
    return int16_dot(target)


def int16_dot(target: Target) -> Dot:
    """Return the instruction for int16 inputs and weights. Its sums wrap on overflow."""
    if target.byte_dot == "avx512vnni":
        return Dot(2, "int16", partial(_fused, "llvm.x86.avx512.vpdpwssd.512"), 1.5)
    if target.architecture == "x86_64":
        return Dot(2, "int16", _add_pairs, 2, spare_registers=1)
    return Dot(1, "int16", _add_widened, 1.5, spare_registers=1, steps=8, picks_lanes=True)


def chained_dot(steps: int, has_factors: bool) -> Dot:
    """Return x86's instruction for chains. Its ``multiply_add`` widens one, by its factors."""
    return Dot(
        4, "uint8", _add_pairs, 2 + 1 / steps, 1, steps, is_chained=True, has_factors=has_factors
    )


def accumulates_in_int16(target: Target) -> bool:
    """Return whether the target's fastest byte product sums in int16, and so can saturate."""
    return target.architecture == "x86_64" and target.byte_dot is None


def chain_lengths(channels: int) -> list[int]:
    """Return the numbers of steps, of four channels each, that a chain may have, fastest first."""
    needed = ceil_div(channels, 4)
    lengths = range(1, min(needed, _MAX_CHAIN_STEPS) + 1)
    return sorted(lengths, key=lambda steps: ceil_div(needed, steps) * (steps + 1.5))


def as_chains(weights: NDArray[Any], steps: int) -> NDArray[Any]:
    """Return weights as ``(2 * steps, groups, filters, blocks, 2, kernel_area)``.

    Those along the first axis share an int16 sum. A step's four channels feed two such sums.
    """
    groups, filters, channels = weights.shape[:3]
    flat = weights.reshape(groups, filters, channels, -1)
    if spare := round_up(channels, 4 * steps) - channels:
        flat = np.pad(flat, ((0, 0), (0, 0), (0, spare), (0, 0)))
    split = flat.reshape(groups, filters, -1, steps, 2, 2, flat.shape[-1])
    chains = np.ascontiguousarray(split.transpose(3, 5, 0, 1, 2, 4, 6))
    return chains.reshape(2 * steps, *chains.shape[2:])


def chain_sums(chains: NDArray[Any]) -> NDArray[Any]:
    """Return each chain's sum of positive weights, or that of its negative ones if it is larger."""
    wide = np.result_type(chains, np.int16)
    positive = np.maximum(chains, 0).sum(0, wide)
    return np.asarray(np.maximum(positive, positive - chains.sum(0, wide)))


def chain_factors(weights: NDArray[np.int8], steps: int) -> NDArray[np.uint8] | None:
    """Return a common factor of each chain's weights, without which their sum fits int16.

    The result is ``(groups, filters, blocks, 2, kernel_area)``, or None if a chain has no such
    factor.
    """
    chains = as_chains(weights, steps)
    sums = chain_sums(chains)
    # As int8, the factor 128 is negative.
    divisors = np.abs(np.gcd.reduce(chains).astype(np.int16))
    factors = np.where(sums > INT16_WEIGHT_SUM_LIMIT, divisors, np.int16(1))
    fits = (sums <= factors.astype(np.int32) * INT16_WEIGHT_SUM_LIMIT).all()
    return factors.astype(np.uint8) if fits else None


def add_to_chain(total: Expr | None, inputs: Expr, weights: Expr) -> Expr:
    """Add each two neighbouring products of uint8 and int8 to x86's int16 sums, or start those."""
    lanes = lanes_of(inputs) // 2
    name = {8: "ssse3.pmadd.ub.sw.128", 16: "avx2.pmadd.ub.sw", 32: "avx512.pmaddubs.w.512"}[lanes]
    sums = vector_type("int16", lanes)
    products = tirx.call_llvm_pure_intrin(sums, f"llvm.x86.{name}", inputs, weights)
    return products if total is None else _in_order(total + products)


def _in_order(total: Expr) -> Expr:
    """Keep LLVM from regrouping a chain of additions into a tree, which spills registers."""
    floats = vector_type("float32", total.ty.dtype.bits * lanes_of(total) // 32)
    bits = tirx.reinterpret(floats, total)
    fenced = tirx.call_llvm_pure_intrin(floats, "llvm.arithmetic.fence", bits)
    return tirx.reinterpret(dtype_of(total), fenced)


def _fused(name: str, kernel: KernelBuilder, acc: Expr, inputs: Expr, weights: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype_of(acc), name, acc, inputs, weights)


def _add_pairs(kernel: KernelBuilder, acc: Expr, inputs: Expr, weights: Expr) -> Expr:
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes_of(acc)]
    products = tirx.call_llvm_pure_intrin(dtype_of(acc), f"llvm.x86.{name}", inputs, weights)
    return _in_order(kernel.wrapping(operator.add)(acc, products))


def _add_quads(kernel: KernelBuilder, acc: Expr, inputs: Expr, weights: Expr) -> Expr:
    # Only the last operand of a NEON instruction can pick a lane.
    return _fused("llvm.aarch64.neon.sdot", kernel, acc, weights, inputs)


def _add_widened(kernel: KernelBuilder, acc: Expr, inputs: Expr, weights: Expr) -> Expr:
    products = tirx.call_llvm_pure_intrin(dtype_of(acc), "llvm.aarch64.neon.smull", weights, inputs)
    return kernel.wrapping(operator.add)(acc, products)
