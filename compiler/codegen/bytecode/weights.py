"""Lays out the constants that kernels read, and writes the plan by which loading fills them.

`sdk.runtime.weights` describes the plan, and runs it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Sequence
from functools import cache

from compiler.codegen.bytecode.executable import KernelTable, Weights
from compiler.codegen.bytecode.memory_plan import ALIGNMENT, lifetimes_in, plan_arena
from compiler.graph.dims import round_up
from compiler.kernels.builder import Address, Kernel
from compiler.kernels.cpu.loading import write_text
from compiler.kernels.views import Storage
from compiler.lowering.program import Program, storages_of
from compiler.targets import Target
from sdk.base.memory import Bytes, as_bytes
from sdk.package.weights import tensor_name
from sdk.runtime.weights import COPY, DEVICE, HOST, PLAN_FUNCTION, SCRATCH


class WeightBlock:
    """Lays out constants in order of first use, so that a run reads them sequentially."""

    def __init__(self) -> None:
        self.offsets: dict[Storage, int] = {}
        self.size = 0

    def offset_of(self, storage: Storage) -> int:
        """Add a constant unless it is present, and return its offset in bytes."""
        if storage not in self.offsets:
            self.offsets[storage] = self.size
            self.size += round_up(storage.size, ALIGNMENT)
        return self.offsets[storage]


class WeightPlan:
    """The constants of the host and of the GPU. Only those that get an offset are ever loaded."""

    def __init__(self, program: Program) -> None:
        self.host, self.device = WeightBlock(), WeightBlock()
        self._loading = program.loading
        self._stored = {storage: as_bytes(array) for storage, array in program.stored.items()}
        self._texts: dict[bytes, Storage] = {}

    def offset_of_text(self, text: bytes) -> int:
        """Add a message to the host's constants, and return its offset."""
        storage = self._texts.setdefault(text, Storage(len(text)))
        self._stored[storage] = as_bytes(text)
        return self.host.offset_of(storage)

    def finish(self, target: Target, functions: KernelTable) -> Weights:
        """Add the loading kernels and the plan to ``functions``, and return what they need."""
        blocks = {HOST: self.host, DEVICE: self.device}
        resident = {*self.host.offsets, *self.device.offsets}
        kernels = _needed_for(resident, self._loading)
        scratch, scratch_bytes = plan_arena(lifetimes_in(kernels, {*resident, *self._stored}))
        tensors: dict[str, Bytes] = {}

        @cache
        def place_of(storage: Storage) -> tuple[str, int]:
            if (data := self._stored.get(storage)) is not None:
                tensors[name := tensor_name(data)] = data
                return name, 0
            homes = ((n, b.offsets[storage]) for n, b in blocks.items() if storage in b.offsets)
            return next(homes, None) or (SCRATCH, scratch[storage])

        steps = [[functions.name_of(each), *_arguments(each, place_of)] for each in kernels]
        steps += [
            [COPY, name, offset, *place_of(storage), storage.size]
            for name, block in blocks.items()
            for storage, offset in block.offsets.items()
            if storage.size and place_of(storage)[0] != name
        ]
        sizes = {name: max(block.size, ALIGNMENT) for name, block in blocks.items()}
        plan = {
            "blocks": {**sizes, SCRATCH: max(scratch_bytes, ALIGNMENT)},
            "tensors": {name: data.size for name, data in tensors.items()},
            "steps": steps,
        }
        functions.export(write_text(target, PLAN_FUNCTION, json.dumps(plan, separators=(",", ":"))))
        return Weights(tensors, self.host.size + self.device.size)


def _needed_for(storages: Collection[Storage], kernels: Sequence[Kernel]) -> list[Kernel]:
    """Return the kernels that contribute to these storages. Fusion leaves others behind."""
    needed, kept = set(storages), []
    for kernel in reversed(kernels):
        if not needed.isdisjoint(kernel.writes):
            needed.update(storages_of(kernel))
            kept.append(kernel)
    return kept[::-1]


def _arguments(kernel: Kernel, place_of: Callable[[Storage], tuple[str, int]]) -> list[str | int]:
    listed: list[str | int] = []
    for argument in kernel.arguments:
        if isinstance(argument, Address):
            name, start = place_of(argument.storage)
            listed += [name, start // argument.itemsize + int(argument.offset)]
        else:
            listed.append(int(argument))
    return listed
