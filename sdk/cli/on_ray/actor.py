"""What runs on the cluster: one model for each actor."""

from __future__ import annotations

import os
import pickle
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple, Union

from sdk.cli.records import Record, record_text
from sdk.errors import SightpackError
from sdk.model import Model, load_model
from sdk.scratch import memory_file
from sdk.streaming.frames import SourceError
from sdk.text import printable
from sdk.versions import SIGHTPACK_VERSION

# Rows hold pickles, because Arrow's strings cannot hold a file name that is not UTF-8.
COLUMN = "pickle"
# How many outcomes are sent together. A result that can be drawn may hold megabytes for its masks.
_IN_A_ROW, _DRAWABLE_IN_A_ROW = 64, 4
SHARE_THE_PICTURES = (
    "Every node must see the pictures at the same path, as on a shared file system."
)


class Job(NamedTuple):
    """What every actor needs to know."""

    package_name: str
    trusted_keys: list[bytes] | None
    device: str
    threads: int
    # The arguments of ``Model.stream``.
    options: Mapping[str, Any]
    form: str
    masks: bool
    draws: bool
    # Where relative names start; None if there are none.
    folder: str | None
    version: str = SIGHTPACK_VERSION


class NotFound(NamedTuple):
    """Only the driver can tell a file that does not exist from one that this node cannot see."""

    error: SourceError
    node: str


# An error that is not a SourceError ends the run.
Outcome = Union[Record, NotFound, SightpackError]


class Actor:
    def __init__(self, job: Job, fetch_package: Callable[[], bytes]) -> None:
        self._job, self._fetch_package = job, fetch_package
        self._model: Model | None = None

    def __call__(self, batch: Any) -> Iterator[dict[str, list[bytes]]]:
        count = _DRAWABLE_IN_A_ROW if self._job.draws else _IN_A_ROW
        for share in batch[COLUMN].to_pylist():
            outcomes = self._outcomes(pickle.loads(share))
            while row := list(islice(outcomes, count)):
                yield {COLUMN: [pickle.dumps(row)]}

    def _outcomes(self, inputs: Any) -> Iterator[Outcome]:
        """Errors are sent and not raised, so that they arrive in their place among the records."""
        job = self._job
        errors: list[Outcome] = []
        try:
            # Not in __init__, whose failure Ray would report as the death of an actor.
            model = self._model = self._model or self._load()
            results = model.stream(
                inputs, on_error=lambda error: errors.append(_explained(error)), **job.options
            )
            with closing(results):
                for result in results:
                    yield from errors
                    errors.clear()
                    text = record_text(result, job.form, job.masks)
                    yield Record(text, result if job.draws else None)
        except SightpackError as error:
            errors.append(SightpackError(str(error)))
        yield from errors

    def _load(self) -> Model:
        job, node = self._job, f"The Ray node {socket.gethostname()}"
        if job.version != SIGHTPACK_VERSION:
            raise SightpackError(
                f"{node} has Sightpack {SIGHTPACK_VERSION}. Install {job.version} on every node."
            )
        if job.folder is not None:
            try:
                # Records and errors then name each picture as the user did.
                os.chdir(job.folder)
            except OSError as error:
                raise SightpackError(
                    f"{node} cannot enter {printable(job.folder)}: {error.strerror}. "
                    + SHARE_THE_PICTURES
                ) from error
        # A file without a name, so that an actor which is killed leaves nothing behind.
        with memory_file(self._fetch_package()) as path:
            try:
                return load_model(path, job.device, job.threads, trusted_keys=job.trusted_keys)
            except SightpackError as error:
                cause = str(error).replace(str(path), printable(job.package_name))
                raise SightpackError(f"{node} cannot load the package: {cause}") from error


def _explained(error: SourceError) -> Outcome:
    is_there = os.path.exists(error.source or "")  # noqa: PTH110 (Path.exists can raise)
    return error if is_there else NotFound(error, socket.gethostname())
