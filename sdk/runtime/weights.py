"""Turns stored weights into the blocks that a variant's kernels read, with its loading kernels.

The library holds the plan, as JSON, so that the two cannot disagree:

- ``blocks``: the size of the ``host`` block, of the ``device`` block for a GPU, and of ``scratch``.
- ``tensors``: the size of each stored tensor that is needed, by name.
- ``steps``: for each, a kernel's name and its arguments. A string stands for a block or a tensor.
  The step ``copy`` takes a destination and a source, each with an offset, and a number of bytes.
  The step ``has_adders`` takes a block and an offset, and sets that byte for this processor.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, Union

from sdk.base import cpu, memory
from sdk.base.errors import DeviceError
from sdk.base.memory import Bytes, BytesLike
from sdk.package.weights import inflated, misfit, split_tensors

PLAN_FUNCTION, COPY, HAS_ADDERS = "loading_plan", "copy", "has_adders"
HOST, DEVICE, SCRATCH = "host", "device", "scratch"

# A package's member, which loading destroys, or the tensors by name.
StoredWeights = Union[BytesLike, Mapping[str, Bytes]]


class WeightLoader:
    """Allocates the blocks, which `fill` then fills.

    Attributes:
        host: The constants of the host's code.
        device: Those to upload to a GPU. None in format version 1, which stores them apart.
    """

    def __init__(self, library: Any, stored: StoredWeights) -> None:
        self._function = cache(partial(library.get_function, query_imports=True))
        self._steps: list[list[Any]] = []
        self.device: Bytes | None = None
        if not library.implements_function(PLAN_FUNCTION, query_imports=True):
            # Format version 1 stores the host's block as it is.
            assert not isinstance(stored, Mapping)
            self.host = memory.as_aligned_bytes(stored)
            return
        plan = _read_plan(self._function(PLAN_FUNCTION))
        self._steps, self._sizes = plan["steps"], plan["tensors"]
        if isinstance(stored, Mapping):
            self._tensors, self._spent = stored, {}
        else:
            member = memory.as_aligned_bytes(stored)
            self._tensors = split_tensors(member)
            self._spent = _spent_parts(member, self._tensors, self._steps)
        if not self._sizes.keys() <= self._tensors.keys():
            raise misfit("a tensor is missing")
        freed = sum(part.size for parts in self._spent.values() for part in parts)
        _require_memory(sum(plan["blocks"].values()) - freed)
        self._blocks = {name: memory.allocate_pages(size) for name, size in plan["blocks"].items()}
        self.host, self.device = self._blocks[HOST], self._blocks[DEVICE]

    def fill(self, threads: int) -> None:
        """Run the plan's steps. The calling thread must have a pool of this size."""
        for number, (kernel, *listed) in enumerate(self._steps):
            arguments: list[Any] = [self._array(x) if isinstance(x, str) else x for x in listed]
            if kernel == COPY:
                _copy(*arguments)
            elif kernel == HAS_ADDERS:
                _write_has_adders(*arguments)
            else:
                self._function(kernel)(threads, *arguments)
            for part in self._spent.get(number, ()):
                memory.discard(part)

    def _array(self, name: str) -> Bytes:
        if name in self._blocks:
            return self._blocks[name]
        return memory.as_argument(inflated(self._tensors[name], self._sizes[name]))


def _read_plan(write: Callable[..., int]) -> Any:
    text = memory.allocate(write(1, memory.allocate(1), 1) + 1)
    write(1, text, text.size)
    return json.loads(text[:-1].tobytes())


def _spent_parts(
    member: Bytes, tensors: Mapping[str, Bytes], steps: Sequence[Sequence[Any]]
) -> dict[int, list[Bytes]]:
    """Return by step the huge pages of the member that no later step reads.

    Giving those back keeps the peak near the size of the loaded weights alone.
    """
    page = memory.HUGE_PAGE
    last_steps, base = [0] * (member.size // page), member.ctypes.data
    last_uses = {x: n for n, step in enumerate(steps) for x in step if isinstance(x, str)}
    for name in last_uses.keys() & tensors.keys():
        start = tensors[name].ctypes.data - base
        for at in range(len(last_steps))[start // page : -(-(start + tensors[name].size) // page)]:
            last_steps[at] = max(last_steps[at], last_uses[name])
    parts: dict[int, list[Bytes]] = {}
    for at, number in enumerate(last_steps):
        parts.setdefault(number, []).append(member[at * page : (at + 1) * page])
    return parts


def _require_memory(needed: int) -> None:
    """Refuse weights that do not fit, as filling them would have the system end the process."""
    if needed > memory.HUGE_PAGE and needed > (free := memory.available_bytes()):
        raise DeviceError(
            f"Not enough memory: the model's weights need another {needed / 1e6:,.0f} MB, and "
            f"{free / 1e6:,.0f} MB are free. Free some memory, or use a smaller model."
        )


def _write_has_adders(destination: Bytes, at: int) -> None:
    destination[at] = cpu.has_separate_adders()


def _copy(destination: Bytes, at: int, source: Bytes, start: int, size: int) -> None:
    destination[at : at + size] = source[start : start + size]
