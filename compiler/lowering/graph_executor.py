"""The graph executor: one straight-line Relax function over one arena and one block of weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tvm
import tvm_ffi
from numpy.typing import NDArray
from tvm import relax, tirx

from compiler.dims import round_up
from compiler.kernels.builder import Address, Kernel
from compiler.lowering.arena import ALIGNMENT, Lifetime, plan_arena
from compiler.lowering.context import Program
from compiler.views import Storage


@dataclass(frozen=True)
class GraphModule:
    """``main(threads, arena, weights, *inputs, *outputs)``; each tensor is passed as its bytes."""

    module: tvm.IRModule
    weights: NDArray[np.uint8]
    arena_bytes: int
    arena_offsets: dict[Storage, int]


def build_graph_module(
    program: Program, exported: Sequence[Kernel] = (), reuse_memory: bool = True
) -> GraphModule:
    """``exported`` kernels are for the SDK to call by name."""
    lifetimes = _lifetimes(program.kernels, reuse_memory)
    tensors = [view.storage for view in (*program.inputs, *program.outputs)]
    weights, weight_offsets = _join_constants(
        program, [s for s in lifetimes if s in program.constants]
    )
    placed_elsewhere = {*tensors, *weight_offsets}
    arena_offsets, arena_bytes = plan_arena(
        {storage: life for storage, life in lifetimes.items() if storage not in placed_elsewhere}
    )

    threads = relax.Var("threads", tvm.ir.PrimType("int64"))
    names = ["arena", "weights", *(f"tensor{number}" for number in range(len(tensors)))]
    arena, constants, *arrays = (relax.Var(name, relax.AnyType()) for name in names)
    places = {storage: (array, 0) for storage, array in zip(tensors, arrays, strict=True)}
    places |= {storage: (arena, offset) for storage, offset in arena_offsets.items()}
    places |= {storage: (constants, offset) for storage, offset in weight_offsets.items()}

    functions = _Functions()
    builder = relax.BlockBuilder()
    with builder.function("main", [threads, arena, constants, *arrays], pure=False):
        for kernel in program.kernels:
            arguments = [threads]
            for address in kernel.arguments:
                array, start = places[address.storage]
                arguments += [array, relax.prim_value(start // address.itemsize + address.offset)]
            builder.emit(relax.Call(relax.ExternFunc(functions.name_of(kernel)), arguments))
        builder.emit_func_output(relax.Tuple([]))
    module = builder.finalize()
    for name, function in [*functions.named, *((k.name, k.function) for k in exported)]:
        module[name] = function.with_attr("global_symbol", name)
    return GraphModule(module, weights, arena_bytes, arena_offsets)


class _Functions:
    """Names kernels, one name for all that are the same code."""

    def __init__(self) -> None:
        self.named: list[tuple[str, tirx.PrimFunc]] = []
        self._by_hash: dict[int, list[tuple[str, tirx.PrimFunc]]] = {}

    def name_of(self, kernel: Kernel) -> str:
        digest = tvm_ffi.structural_hash(kernel.function, map_free_vars=True)
        candidates = self._by_hash.setdefault(digest, [])
        for name, function in candidates:
            if tvm_ffi.structural_equal(function, kernel.function, map_free_vars=True):
                return name
        candidates.append((f"{kernel.name}_{len(self.named)}", kernel.function))
        self.named.append(candidates[-1])
        return candidates[-1][0]


def _lifetimes(kernels: Sequence[Kernel], reuse_memory: bool) -> dict[Storage, Lifetime]:
    lifetimes: dict[Storage, Lifetime] = {}
    for step, kernel in enumerate(kernels):
        for argument in kernel.arguments:
            if isinstance(argument, Address):
                first = lifetimes.get(argument.storage, (step, step))[0]
                lifetimes[argument.storage] = (first, step if reuse_memory else len(kernels))
    return lifetimes


def _join_constants(
    program: Program, used: Sequence[Storage]
) -> tuple[NDArray[np.uint8], dict[Storage, int]]:
    """In the order of their use, so that a run reads the block from front to back."""
    offsets, size = {}, 0
    for storage in used:
        offsets[storage] = size
        size += round_up(storage.size, ALIGNMENT)
    block = np.zeros(max(size, ALIGNMENT), np.uint8)
    for storage, offset in offsets.items():
        block[offset : offset + storage.size] = program.constants[storage].view(np.uint8)
    return block, offsets
