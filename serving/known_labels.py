"""How a client knows the labels of the very model that gave a reply, without their being in it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import lru_cache

from sdk.classes import Classes
from sdk.errors import SightpackError
from serving.wire import vision_pb2 as wire

_MOST_LISTS = 16


@lru_cache(maxsize=64)
def labels_checksum(labels: tuple[str, ...]) -> int:
    digest = hashlib.sha256(json.dumps(labels).encode("ascii")).digest()
    return int.from_bytes(digest[:8], "big") if labels else 0


class KnownLabels:
    """Label lists by checksum. A version's number would not do, as its file can be replaced."""

    def __init__(self) -> None:
        self._lists: dict[int, tuple[str, ...]] = {}

    def add(self, labels: Sequence[str]) -> None:
        names = tuple(labels)
        # A new dict, since other threads may be reading the old one.
        kept = list(self._lists.items())[1 - _MOST_LISTS :]
        self._lists = dict([*kept, (labels_checksum(names), names)])

    def classes_of(
        self, reply: wire.PredictResponse, fetch: Callable[[], Sequence[str]]
    ) -> Classes | None:
        """Return None if the model that gave the reply was gone before its labels were fetched."""
        if not reply.labels_checksum:
            return Classes((), reply.class_count or None)
        if reply.labels_checksum not in self._lists:
            try:
                self.add(fetch())
            except SightpackError:
                return None
        names = self._lists.get(reply.labels_checksum)
        return None if names is None else Classes(names, len(names))
