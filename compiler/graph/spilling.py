"""Keeps a large model's weights in temporary files, from which they are mapped as arrays.

A compile needs the source's weights for the reference, the graph's for the package, and a packed
copy in each build that runs. The first two are only read through now and then, so they need not
stay in memory beside the third.
"""

import mmap
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir

from compiler.graph.values import Array
from sdk.base.cgroups import read_system_file
from sdk.base.memory import ALIGNMENT, as_bytes

# Fewer weights than this are small beside the compiler's own memory.
_MIN_TOTAL_BYTES = 64 << 20
_MIN_TENSOR_BYTES = 256 << 10
# The types that numpy and ONNX Runtime both take as they lie in a file.
_TYPES = frozenset(ir.DataType[name] for name in "FLOAT FLOAT16 DOUBLE INT8 UINT8".split())
# Mapped pages are released whenever this many more of them are resident.
_MAX_RESIDENT_BYTES = 64 << 20
_POLL_SECONDS = 0.005

_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_maps_lock = threading.Lock()


def spill(tensors: Sequence[ir.TensorProtocol]) -> dict[int, Array]:
    """Copy the large tensors into a temporary file, and return read-only arrays by their index.

    Nothing is returned if they are small in all, or if the temporary folder has no room.
    """
    large = {
        index: tensor
        for index, tensor in enumerate(tensors)
        if tensor.dtype in _TYPES and tensor.nbytes >= _MIN_TENSOR_BYTES
    }
    if sum(tensor.nbytes for tensor in large.values()) < _MIN_TOTAL_BYTES:
        return {}
    offsets = {}
    try:
        with tempfile.TemporaryFile() as file:
            for index, tensor in large.items():
                offsets[index] = file.seek(-file.tell() % ALIGNMENT, 1)
                file.write(as_bytes(tensor.numpy()).data)
            file.flush()
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError:
        return {}
    with _maps_lock:
        _maps.add(pages)
    return {
        index: np.ndarray(tensor.shape.numpy(), tensor.dtype.numpy(), pages, offsets[index])
        for index, tensor in large.items()
    }


def spill_constants(graph: ir.Graph) -> None:
    """Spill the constants that the passes have computed."""
    found = [
        (value, value.const_value)
        for each in (graph, *graph.subgraphs())
        for value in each.initializers.values()
        if value.const_value is not None and _owns_its_memory(value.const_value)
    ]
    for index, array in spill([tensor for _, tensor in found]).items():
        value, tensor = found[index]
        value.const_value = ir.Tensor(array, tensor.dtype, name=tensor.name)


def _owns_its_memory(tensor: ir.TensorProtocol) -> bool:
    """Return False for a tensor that is spilled already, or that repeats a few numbers."""
    owner = tensor.raw
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    is_broadcast = isinstance(owner, np.ndarray) and owner.nbytes < tensor.nbytes
    return not (is_broadcast or isinstance(owner, mmap.mmap))


@contextmanager
def releasing_spilled_pages() -> Iterator[None]:
    """Keep few of the spilled pages resident. Those that are read again come from the page cache.

    A thread does this, because one call of ONNX Runtime or of a build reads all the weights.
    """
    done = threading.Event()

    def release(floor: int) -> None:
        while not done.wait(_POLL_SECONDS):
            if _maps and _mapped_bytes() > floor + _MAX_RESIDENT_BYTES:
                with _maps_lock:
                    for pages in _maps:
                        pages.madvise(mmap.MADV_DONTNEED)
                # What is left is mostly the code of libraries.
                floor = _mapped_bytes()

    thread = threading.Thread(target=release, args=[_mapped_bytes()], daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _mapped_bytes() -> int:
    """Return the size of this process's resident pages of files, or 0 if that is unknown."""
    counts = read_system_file(Path("/proc/self/statm")).split()
    return int(counts[2]) * mmap.PAGESIZE if counts else 0
