"""Rounds float vectors to uint8, for quantization."""

from __future__ import annotations

from tvm import tirx

from compiler.kernels.builder import KernelBuilder
from compiler.kernels.expressions import (
    Expr,
    cast,
    concat_vectors,
    constant,
    lanes_of,
    like,
    reinterpret,
    slice_vector,
    vector_type,
)

# Adding 1.5 * 2 ** 23 rounds a float to an integer, and leaves that integer in its low bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
_BITS_OF_255 = 0x437F0000
# The instructions that pack int32 to int16 and int16 to uint8, by register size in bytes.
_X86_PACKS = {
    16: ("sse2.packssdw.128", "sse2.packuswb.128"),
    32: ("avx2.packssdw", "avx2.packuswb"),
    64: ("avx512.packssdw.512", "avx512.packuswb.512"),
}


def nearest_byte(kernel: KernelBuilder, x: Expr) -> Expr:
    """Round to the nearest uint8, with ties to even, saturating at 0 and 255."""
    register = kernel.lanes("float32")
    if kernel.target.architecture == "x86_64" and lanes_of(x) % (4 * register) == 0:
        starts = range(0, lanes_of(x), 4 * register)
        return concat_vectors(
            [_pack_x86(kernel, slice_vector(x, at, 4 * register)) for at in starts]
        )
    if kernel.target.architecture == "aarch64" and lanes_of(x) % (2 * register) == 0:
        starts = range(0, lanes_of(x), 2 * register)
        return concat_vectors([_pack_neon(slice_vector(x, at, 2 * register)) for at in starts])
    bits = kernel.let(reinterpret(x + _ROUNDER, "int32"))
    bits = tirx.max(bits, like(_ROUNDER_BITS, bits))
    return cast(tirx.min(bits, like(_ROUNDER_BITS + 255, bits)), "uint8")


def _pack_neon(x: Expr) -> Expr:
    """Convert two registers of floats to eight bytes. Each instruction saturates."""

    def call(name: str, result: str, operand: Expr) -> Expr:
        return tirx.call_llvm_pure_intrin(result, f"llvm.aarch64.neon.{name}", operand)

    rounded = [call("fcvtns", "int32x4", slice_vector(x, at, 4)) for at in (0, 4)]
    return call("sqxtun", "uint8x8", concat_vectors([call("sqxtn", "int16x4", r) for r in rounded]))


def _pack_x86(kernel: KernelBuilder, x: Expr) -> Expr:
    """Convert four registers of floats to one register of bytes.

    The pack instructions saturate, but interleave their inputs within each 16 bytes, which a final
    shuffle undoes.
    """
    lanes = lanes_of(x) // 4
    to_words, to_bytes = (f"llvm.x86.{name}" for name in _X86_PACKS[4 * lanes])
    # Any float out of range converts to the lowest int32, so large ones are clamped first.
    bits = reinterpret(x, "int32")
    limited = kernel.let(reinterpret(tirx.min(bits, like(_BITS_OF_255, bits)), "float32"))
    parts = [_round_x86(slice_vector(limited, at * lanes, lanes)) for at in range(4)]
    words = [
        tirx.call_llvm_pure_intrin(vector_type("int16", 2 * lanes), to_words, *pair)
        for pair in (parts[:2], parts[2:])
    ]
    mixed = tirx.call_llvm_pure_intrin(vector_type("uint8", 4 * lanes), to_bytes, *words)
    order = [at % lanes // 4 * 16 + at // lanes * 4 + at % 4 for at in range(4 * lanes)]
    return kernel.let(tirx.Shuffle([kernel.let(mixed)], order))


def _round_x86(x: Expr) -> Expr:
    lanes = lanes_of(x)
    name, rest = {4: "sse2.cvtps2dq", 8: "avx.cvt.ps2dq.256"}.get(lanes), []
    if name is None:
        every_lane, usual_rounding = constant(-1, "int16"), constant(4, "int32")
        name = "avx512.mask.cvtps2dq.512"
        rest = [constant(0, "int32", lanes), every_lane, usual_rounding]
    return tirx.call_llvm_pure_intrin(vector_type("int32", lanes), f"llvm.x86.{name}", x, *rest)
