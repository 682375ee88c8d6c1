"""Running a variant whose shapes are all static."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdk import memory, native
from sdk.cpu import usable_cores
from sdk.errors import InputError
from sdk.images import ImageSource
from sdk.manifest import TensorSpec, byte_size, static_shape
from sdk.memory import Bytes, BytesLike
from sdk.preprocess import StagedPicture, batch_size, stage
from sdk.recipe import Preprocess
from sdk.tensors import checked_inputs
from sdk.worker import Worker

MAX_THREADS = 1024

Tensors = dict[str, NDArray[Any]]


def thread_count(threads: object) -> int:
    """Check a ``threads`` argument; None means every core that this process may use."""
    if threads is None:
        return usable_cores()
    count = int(threads) if isinstance(threads, Integral) and not isinstance(threads, bool) else 0
    if not 1 <= count <= MAX_THREADS:
        raise InputError(
            f"threads must be a whole number from 1 to {MAX_THREADS}, or None for all cores; "
            f"got {threads!r}."
        )
    return count


class GraphExecutor:
    """Runs compiled code in one arena. Calls from several threads take turns."""

    def __init__(
        self,
        code: BytesLike,
        weights: BytesLike,
        arena_bytes: int,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        threads: int | None = None,
    ) -> None:
        self.threads = thread_count(threads)
        self._inputs = {spec.name: spec for spec in inputs}
        self._outputs = [
            (spec.name, np.dtype(spec.dtype), static_shape(spec), byte_size(spec))
            for spec in outputs
        ]
        self._worker = Worker(
            partial(
                _Session,
                native.load_runtime(),
                native.load_library(code),
                memory.as_aligned_bytes(weights),
                memory.allocate_pages(arena_bytes),
                self.threads,
            )
        )

    def __enter__(self) -> GraphExecutor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the threads and free the weights, the arena and the code."""
        self._worker.close()

    def run(self, feeds: Mapping[str, Any]) -> Tensors:
        """Return new arrays for all outputs."""
        inputs = self._arguments(feeds)
        outputs, buffers = self._new_outputs()
        self._worker.call(lambda session: session.main(*inputs, *buffers))
        return outputs

    def run_and_copy_arena(self, feeds: Mapping[str, Any]) -> tuple[Tensors, Bytes]:
        """Run, and also return the intermediate values that the run left behind."""
        inputs = self._arguments(feeds)
        outputs, buffers = self._new_outputs()

        def job(session: _Session) -> Bytes:
            session.main(*inputs, *buffers)
            return session.arena.copy()

        return outputs, self._worker.call(job)

    def prepare(self, preprocess: Preprocess, image: ImageSource) -> NDArray[Any]:
        """Return the model's whole input for a picture, which fills every place of the batch."""
        spec = self._inputs[preprocess.input]
        batch = batch_size(preprocess, spec)
        picture = stage(preprocess, image)
        item = memory.allocate(byte_size(spec) // batch)
        self._worker.call(lambda session: session.prepare(picture, item))
        return np.tile(item, batch).view(spec.dtype).reshape(static_shape(spec))

    def run_pictures(self, preprocess: Preprocess, pictures: Sequence[StagedPicture]) -> Tensors:
        """Prepare at most one batch of pictures and run the model, which has one input, on it."""
        spec = self._inputs[preprocess.input]
        size, batch = byte_size(spec), batch_size(preprocess, spec)
        outputs, buffers = self._new_outputs()

        def job(session: _Session) -> None:
            tensor = session.picture_tensor(size)
            items = tensor.reshape(batch, -1)
            for index, picture in enumerate(pictures):
                session.prepare(picture, items[index])
            # An answer must not depend on what an earlier call left in the spare places.
            items[len(pictures) :] = 0
            session.main(tensor, *buffers)

        self._worker.call(job)
        return outputs

    def _arguments(self, feeds: Mapping[str, Any]) -> list[Bytes]:
        arrays = checked_inputs(feeds, self._inputs)
        return [memory.as_argument(memory.as_bytes(array)) for array in arrays]

    def _new_outputs(self) -> tuple[Tensors, list[Bytes]]:
        outputs: Tensors = {}
        buffers = []
        for name, dtype, shape, size in self._outputs:
            buffer = memory.allocate(size or 1)
            outputs[name] = np.ndarray(shape, dtype, buffer)
            buffers.append(buffer)
        return outputs, buffers


class _Session:
    """The native state of one worker thread."""

    def __init__(self, ffi: Any, library: Any, weights: Bytes, arena: Bytes, threads: int) -> None:
        native.start_thread_pool(ffi.get_global_func("runtime.config_threadpool"), threads)
        self.arena = arena
        self._library = library
        self._threads = threads
        self._prepare: Any = None
        self._picture_tensor: Bytes | None = None
        self._machine = native.start_virtual_machine(library)
        fixed = [ffi.from_dlpack(memory.as_argument(block)) for block in (arena, weights)]
        self.main = partial(self._machine["main"], threads, *fixed)

    def prepare(self, picture: StagedPicture, item: Bytes) -> None:
        if self._prepare is None:
            self._prepare = self._library.get_function("prepare", query_imports=True)
        pixels = memory.as_argument(memory.as_bytes(picture.pixels))
        self._prepare(self._threads, pixels, *picture.sampling, item)

    def picture_tensor(self, size: int) -> Bytes:
        if self._picture_tensor is None:
            self._picture_tensor = memory.allocate_pages(size)
        return self._picture_tensor
