"""The machines that a package can be built for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from compiler.errors import CompileError
from sdk import cpu


@dataclass(frozen=True)
class Target:
    """An instruction set, with the figures that kernels derive their tiles from."""

    name: str
    architecture: str
    llvm_cpu: str
    cpu_features: tuple[str, ...]
    vector_bytes: int
    vector_registers: int
    has_fma: bool
    # The smallest caches among common processors of this kind.
    l1_bytes: int
    l2_bytes: int
    # LLVM's name for an extension that sums products of four bytes in one instruction.
    byte_dot: str | None = None

    def runs_here(self) -> bool:
        return self.architecture == cpu.host_architecture() and cpu.host_features().issuperset(
            self.cpu_features
        )


_V2 = ("cx16", "popcnt", "sse4_1", "sse4_2", "ssse3")
_V3 = (*_V2, "abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_KIB = 1024

_SSE4 = Target("x86-64-v2", "x86_64", "x86-64-v2", _V2, 16, 16, False, 32 * _KIB, 256 * _KIB)
_AVX2 = Target("x86-64-v3", "x86_64", "x86-64-v3", _V3, 32, 16, True, 32 * _KIB, 512 * _KIB)
_AVX512 = Target("x86-64-v4", "x86_64", "x86-64-v4", _V4, 64, 32, True, 32 * _KIB, 1024 * _KIB)
_NEON = Target("aarch64", "aarch64", "generic", ("asimd",), 16, 32, True, 32 * _KIB, 256 * _KIB)
_VNNI = replace(
    _AVX512, name="x86-64-v4-vnni", cpu_features=(*_V4, "avx512_vnni"), byte_dot="avx512vnni"
)
_DOTPROD = replace(
    _NEON, name="aarch64-dotprod", cpu_features=("asimd", "asimddp"), byte_dot="dotprod"
)

# Within an architecture, from the most portable to the fastest.
TARGETS = {target.name: target for target in (_SSE4, _AVX2, _AVX512, _VNNI, _NEON, _DOTPROD)}


def host_target() -> Target:
    """The fastest target that this machine runs."""
    runnable = [target for target in TARGETS.values() if target.runs_here()]
    if not runnable:
        raise CompileError(
            "This processor runs none of the targets. Compile on an x86-64 machine with SSE4.2 "
            "or on a 64-bit ARM machine."
        )
    return runnable[-1]


def resolve_targets(names: str | Sequence[str]) -> list[Target]:
    """The targets of the given names, without repeats. ``cpu`` stands for this machine."""
    names = [names] if isinstance(names, str) else list(names)
    choices = ", ".join(["cpu", *TARGETS])
    if not names:
        raise CompileError(f"No target was given. Choose from: {choices}.")
    for name in names:
        if name != "cpu" and name not in TARGETS:
            hint = " For several, repeat --target." if "," in name else ""
            raise CompileError(f"There is no target {name!r}. Choose from: {choices}.{hint}")
    return list(dict.fromkeys(host_target() if name == "cpu" else TARGETS[name] for name in names))
