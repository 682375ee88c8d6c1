"""An executable before it is compiled: its bytecode, its named kernels and its weights."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from compiler.graph.dims import Dim
from compiler.kernels.builder import Kernel
from compiler.kernels.views import Storage
from sdk.base.memory import Bytes


@dataclass(frozen=True)
class TraceLayout:
    """The meaning of the extra numbers that a traced call returns after those of its outputs."""

    symbols: list[Dim] = field(default_factory=list)
    # Each is reported as its offset in the arena, in bytes.
    storages: list[Storage] = field(default_factory=list)
    # The graph executor returns no numbers, because it has planned these offsets.
    offsets: list[int] | None = None


@dataclass(frozen=True)
class DevicePart:
    """The GPU's part of an executable. ``segments`` counts the replayable runs of launches."""

    kernels: tvm.IRModule
    # Each kernel's thread block size. A launch identifies a kernel by its position here.
    threads: dict[str, int]
    segments: int


@dataclass(frozen=True)
class Weights:
    """The tensors that a package stores for an executable, by name, and their size once loaded."""

    stored: dict[str, Bytes]
    loaded_bytes: int


@dataclass(frozen=True)
class Executable:
    """What `graph_executable` and `vm_executable` return. ``kernels`` are the host's."""

    executor: str
    bytecode: relax.ExecBuilder
    kernels: tvm.IRModule
    weights: Weights
    arena_bytes: int
    trace_layout: TraceLayout | None = None
    device: DevicePart | None = None


class KernelTable:
    """Gives kernels unique names. Kernels with identical code share one name and one copy."""

    def __init__(self, exported: Iterable[Kernel]) -> None:
        """Start with the ``exported`` kernels, which keep their names so the SDK can call them."""
        self._named: dict[str, Any] = {kernel.name: kernel.function for kernel in exported}
        self._by_hash: dict[int, list[str]] = {}

    def export(self, kernel: Kernel) -> None:
        self._named[kernel.name] = kernel.function

    def name_of(self, kernel: Kernel) -> str:
        """Add a kernel unless an identical one is present, and return the name to call."""
        if kernel.function is None:
            return kernel.name
        digest = tvm_ffi.structural_hash(kernel.function, map_free_vars=True)
        candidates = self._by_hash.setdefault(digest, [])
        for name in candidates:
            if tvm_ffi.structural_equal(self._named[name], kernel.function, map_free_vars=True):
                return name
        # The name follows from the code, so that other builds can reuse its object file.
        name = f"{kernel.name}_{digest % 10**6}"
        while name in self._named:
            name += "0"
        candidates.append(name)
        self._named[name] = kernel.function
        return name

    def module(self) -> tvm.IRModule:
        return tvm.IRModule({n: f.with_attr("global_symbol", n) for n, f in self._named.items()})
