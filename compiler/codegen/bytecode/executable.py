"""An executable before it is compiled: its bytecode, its named kernels and its block of weights."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from numpy.typing import NDArray
from tvm import relax

from compiler.codegen.bytecode.memory_plan import ALIGNMENT
from compiler.graph.dims import Dim, round_up
from compiler.kernels.builder import Kernel
from compiler.kernels.views import Storage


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
    weights: NDArray[np.uint8]
    segments: int


@dataclass(frozen=True)
class Executable:
    """What `graph_executable` and `vm_executable` return. ``kernels`` are the host's."""

    executor: str
    bytecode: relax.ExecBuilder
    kernels: tvm.IRModule
    weights: NDArray[np.uint8]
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


class WeightBlock:
    """Lays out constants in order of first use, so that a run reads them sequentially."""

    def __init__(self) -> None:
        self._placed: dict[object, tuple[int, NDArray[Any]]] = {}
        self._size = 0

    def offset_of(self, key: object, flat: NDArray[Any]) -> int:
        """Add a constant unless ``key`` is present, and return its offset in bytes."""
        if key not in self._placed:
            self._placed[key] = self._size, flat
            self._size += round_up(flat.nbytes, ALIGNMENT)
        return self._placed[key][0]

    def block(self) -> NDArray[np.uint8]:
        block = np.zeros(max(self._size, ALIGNMENT), np.uint8)
        for offset, flat in self._placed.values():
            block[offset : offset + flat.nbytes] = flat.view(np.uint8)
        return block
