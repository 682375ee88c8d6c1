"""The machines that a package can be built for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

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

    def runs_here(self) -> bool:
        return self.architecture == cpu.host_architecture() and cpu.host_features().issuperset(
            self.cpu_features
        )


_V2 = ("cx16", "popcnt", "sse4_1", "sse4_2", "ssse3")
_V3 = (*_V2, "abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_KIB = 1024

# Within an architecture, from the most portable to the fastest.
TARGETS = {
    target.name: target
    for target in (
        Target("x86-64-v2", "x86_64", "x86-64-v2", _V2, 16, 16, False, 32 * _KIB, 256 * _KIB),
        Target("x86-64-v3", "x86_64", "x86-64-v3", _V3, 32, 16, True, 32 * _KIB, 512 * _KIB),
        Target("x86-64-v4", "x86_64", "x86-64-v4", _V4, 64, 32, True, 32 * _KIB, 1024 * _KIB),
        Target("aarch64", "aarch64", "generic", ("asimd",), 16, 32, True, 32 * _KIB, 256 * _KIB),
    )
}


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
