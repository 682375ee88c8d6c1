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
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Union

from sdk.base import cpu, memory
from sdk.base.errors import DeviceError
from sdk.base.memory import Bytes, BytesLike
from sdk.base.worker import Worker
from sdk.package.weights import inflated, misfit, split_tensors
from sdk.runtime import native

PLAN_FUNCTION, COPY, HAS_ADDERS = "loading_plan", "copy", "has_adders"
HOST, DEVICE, SCRATCH = "host", "device", "scratch"
# Loading is bound by memory, and a pool takes milliseconds to end, so it gets few threads.
_MAX_THREADS, _BYTES_PER_THREAD = 8, 32 << 20

# A package's member, which loading destroys, or the tensors by name.
StoredWeights = Union[BytesLike, Mapping[str, Bytes]]


class LoadedWeights(NamedTuple):
    """The constants of the host's code, and those to upload to a GPU."""

    host: Bytes
    # None in format version 1, where they are a member of their own.
    device: Bytes | None = None


def load_weights(library: Any, stored: StoredWeights, threads: int) -> LoadedWeights:
    """Run the library's loading plan."""
    if not library.implements_function(PLAN_FUNCTION, query_imports=True):
        # Format version 1 stores the host's block as it is.
        assert not isinstance(stored, Mapping)
        return LoadedWeights(memory.as_aligned_bytes(stored))
    plan = _read_plan(library)
    if isinstance(stored, Mapping):
        tensors, spent = stored, {}
    else:
        member = memory.as_aligned_bytes(stored)
        tensors = split_tensors(member)
        spent = _spent_parts(member, tensors, plan["steps"])
    if not plan["tensors"].keys() <= tensors.keys():
        raise misfit("a tensor is missing")
    total = sum(plan["blocks"].values())
    _require_memory(total - sum(part.size for parts in spent.values() for part in parts))
    blocks = {name: memory.allocate_pages(size) for name, size in plan["blocks"].items()}
    threads = min(threads, cpu.usable_cores(), _MAX_THREADS, 1 + total // _BYTES_PER_THREAD)

    def run(_: None) -> None:
        function = cache(partial(library.get_function, query_imports=True))

        def array(name: str) -> Bytes:
            if name in blocks:
                return blocks[name]
            return memory.as_argument(inflated(tensors[name], plan["tensors"][name]))

        for number, (kernel, *listed) in enumerate(plan["steps"]):
            arguments: list[Any] = [array(x) if isinstance(x, str) else x for x in listed]
            if kernel == COPY:
                _copy(*arguments)
            elif kernel == HAS_ADDERS:
                _write_has_adders(*arguments)
            else:
                function(kernel)(threads, *arguments)
            for part in spent.get(number, ()):
                memory.discard(part)

    # The kernels need a thread pool, and the caller's thread must not be left with one.
    worker = Worker(partial(native.start_thread_pool, threads))
    try:
        worker.call(run)
    finally:
        worker.close()
    return LoadedWeights(blocks[HOST], blocks[DEVICE])


def _read_plan(library: Any) -> Any:
    write = library.get_function(PLAN_FUNCTION, query_imports=True)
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
    last_steps = [0] * (member.size // page)
    for number, step in enumerate(steps):
        for tensor in (tensors[each] for each in step if each in tensors):
            start = tensor.ctypes.data - member.ctypes.data
            for at in range(len(last_steps))[start // page : -(-(start + tensor.size) // page)]:
                last_steps[at] = number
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
