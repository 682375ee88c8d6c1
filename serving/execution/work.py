"""The two kinds of thing that a model is asked to run: a picture, and a set of tensors."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from sdk.decoding_memory import LINE_BYTES
from sdk.executor import Executor, Tensors
from sdk.images import GIVEN_BYTES
from sdk.metering import reserve, scratch
from sdk.picture_files import declared_size
from sdk.pixels import Pixels, check_size
from sdk.prediction import Predictor
from sdk.results import Result
from sdk.tensors import checked_inputs
from serving.models.trials import joined

# Larger batches gain nothing, and multiply the working memory.
_BATCH_BYTES = 32 << 20
# Decoders of outputs take at most this many copies of them.
_DECODING_COPIES = 3


class Work(ABC):
    """``stage`` sets the first four attributes. Work with equal keys can share a batch."""

    key: Hashable = None
    rows = 1
    most_rows = 1
    staged_bytes = 0
    may_exceed_budget = False

    @abstractmethod
    def stage(self) -> None:
        """Decode and check the input."""

    @abstractmethod
    def run(self, executor: Executor, batch: Sequence[Any]) -> Sequence[Any]:
        """Return the outputs of each in a batch that begins with this one."""

    @abstractmethod
    def finish(self, outputs: Any) -> Any:
        """Return this one's part of the reply."""

    @abstractmethod
    def unstage(self) -> None:
        """Free what ``stage`` made. It may be called again."""

    @abstractmethod
    def close(self) -> None:
        """Free the input, which a request of several would keep until its last is answered."""


class PictureWork(Work):
    def __init__(
        self,
        predictor: Predictor,
        image: bytes | memoryview | Pixels,
        most_pixels: int,
        can_batch: bool,
        encode: Callable[[Result], Any],
    ) -> None:
        self._predictor, self._image, self._encode = predictor, image, encode
        self._most_pixels, self._can_batch = most_pixels, can_batch
        self._picture: Any = None

    def stage(self) -> None:
        image, copied = self._image, 0
        if isinstance(image, memoryview):
            reserve(copied := len(image))
            image = bytes(image)
        if isinstance(image, bytes):
            # Some formats' readers copy the file as they open it.
            reserve(len(image))
            name, (height, width) = GIVEN_BYTES, declared_size(io.BytesIO(image), GIVEN_BYTES)
        else:
            name, (height, width) = "the pixels", image.shape[:2]
        check_size(height, width, name, self._most_pixels)
        self._picture = self._predictor.stage(image)
        self.staged_bytes = copied + self._picture.pixels.nbytes
        if self._can_batch:
            self.key = self._picture.preprocess
            self.most_rows = self._predictor.batch_limit(self._picture)

    def run(self, executor: Executor, batch: Sequence[PictureWork]) -> Sequence[Any]:
        return self._predictor.on(executor).run([work._picture for work in batch])

    def finish(self, outputs: Any) -> Any:
        reserve(_DECODING_COPIES * sum(tensor.nbytes for tensor in outputs.values()))
        # Masks are enlarged with tables of positions along each side.
        reserve(2 * LINE_BYTES * sum(self._picture.placement[:2]))
        return self._encode(self._predictor.decode(self._picture, outputs))

    def unstage(self) -> None:
        self._picture = None

    def close(self) -> None:
        self._image = b""


class TensorWork(Work):
    def __init__(
        self,
        read: Callable[[], Tensors],
        specs: dict[str, Any],
        can_batch: bool,
        encode: Callable[[Tensors], Any],
    ) -> None:
        self._read: Callable[[], Tensors] = read
        self._specs, self._can_batch, self._encode = specs, can_batch, encode
        self._feeds: Tensors = {}

    def stage(self) -> None:
        arrays = [np.asarray(array) for array in checked_inputs(self._read(), self._specs)]
        self.staged_bytes = sum(array.nbytes for array in arrays)
        self._feeds = dict(zip(self._specs, arrays))
        if self._can_batch:
            self.rows = len(arrays[0])
        if self._can_batch and all(array.size for array in arrays):
            self.key = tuple(array.shape[1:] for array in arrays)
            self.most_rows = _BATCH_BYTES * self.rows // sum(array.nbytes for array in arrays)

    def run(self, executor: Executor, batch: Sequence[TensorWork]) -> Sequence[Tensors]:
        if len(batch) == 1:
            return [executor.run(self._feeds)]
        with scratch(sum(work.staged_bytes for work in batch)):
            outputs = executor.run(joined([work._feeds for work in batch]))
        # As a view, one unread reply would keep the outputs of its whole batch.
        reserve(sum(tensor.nbytes for tensor in outputs.values()))
        ends = np.cumsum([work.rows for work in batch]).tolist()
        return [
            {name: tensor[end - work.rows : end].copy() for name, tensor in outputs.items()}
            for work, end in zip(batch, ends)
        ]

    def finish(self, outputs: Tensors) -> Any:
        return self._encode(outputs)

    def unstage(self) -> None:
        self._feeds = {}

    def close(self) -> None:
        self._read = dict
