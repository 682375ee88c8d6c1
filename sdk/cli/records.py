"""The forms in which ``sightpack run`` writes its results, each as soon as it is there."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple, TextIO

from sdk.cli.common import say
from sdk.cli.record_file import RecordFile
from sdk.errors import SightpackError
from sdk.exports import without_non_finite
from sdk.full_disk import write_failure
from sdk.results import Result
from sdk.text import printable


class Ending(Enum):
    """How a run came to its end."""

    COMPLETE = auto()
    # By Ctrl-C or SIGTERM, which is how a camera's run ends.
    STOPPED = auto()
    HUNG_UP = auto()


class Record(NamedTuple):
    """A result's ``record_text``, and the result itself if it may be drawn."""

    text: str
    result: Result | None


def record_text(result: Result, form: str, masks: bool) -> str:
    """Return a result as lines for people, or as a JSON object."""
    if form != "text":
        described = result.to_dict(masks=masks)
        return json.dumps(without_non_finite({"input": described.pop("source"), **described}))
    frame = "" if result.frame is None else f", frame {result.frame} at {result.time:.2f} s"
    return f"{printable(str(result.source))}{frame}: {result.describe()}"


class Records:
    """Goes to a stream. ``form`` is "text", "json" (one array) or "jsonl" (one a line)."""

    def __init__(self, form: str, stream: TextIO) -> None:
        self._form, self._stream = form, stream
        self._count = self._results = 0

    def add(self, text: str, **extra: str) -> None:
        """``extra`` has further keys for a JSON object."""
        if extra and self._form != "text":
            text = f"{text[:-1]}, {json.dumps(extra)[1:]}"
        self._add(text)
        self._results += 1

    def add_error(self, source: str | None, error: Exception) -> None:
        if self._form != "text":
            self._add(json.dumps({"input": source, "error": str(error)}))

    def end(self, how: Ending) -> None:
        if self._form == "json":
            self._write("]\n" if self._count else "[]\n")

    def _add(self, text: str) -> None:
        if self._form == "json":
            self._write((", " if self._count else "[") + text)
        else:
            self._write(text + "\n")
        self._count += 1

    def _write(self, text: str) -> None:
        print(text, end="", file=self._stream, flush=True)


class _FileRecords(Records):
    """Only a run that is complete and has a result replaces what an earlier one wrote."""

    def __init__(self, form: str, path: Path) -> None:
        super().__init__(form, sys.stdout)
        self._name = printable(str(path))
        with self._reporting_failure():
            self._file = RecordFile(path, "]\n" if form == "json" else "")
        self._is_settled = False

    def end(self, how: Ending) -> None:
        if not self._results and self._file.would_replace():
            say(f"No input gave a result, so {self._name} is unchanged.")
        elif how is not Ending.HUNG_UP:
            with self._reporting_failure():
                if self._form == "json" and not self._count:
                    self._file.append("[")
                earlier = self._file.publish(keep_earlier=how is Ending.STOPPED)
            self._is_settled = True
            if earlier is not None:
                say(f"The run was stopped, so the earlier {self._name} is kept as {earlier}.")

    def close(self) -> None:
        if not self._is_settled:
            if self._results:
                say(self._whereabouts())
            else:
                self._file.discard()
        self._file.close()

    def _write(self, text: str) -> None:
        with self._reporting_failure():
            self._file.append(text)

    def _whereabouts(self) -> str:
        return f"The finished records ({self._count:,}) are in {printable(str(self._file.path))}."

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"Cannot write {self._name}: {write_failure(error)}"
            if self._results:
                message, self._is_settled = f"{message} {self._whereabouts()}", True
            raise SightpackError(message) from error


@contextmanager
def open_records(form: str, path: Path | None) -> Iterator[Records]:
    """Write to standard output, or to a file that takes the place of ``path`` at ``end``."""
    if path is None:
        yield Records(form, sys.stdout)
    elif _is_stream(path):
        with path.open("a", encoding="ascii") as stream:
            yield Records(form, stream)
    else:
        with closing(_FileRecords(form, path)) as records:
            yield records


def _is_stream(path: Path) -> bool:
    """A descriptor may stand for a log that the shell appends to, which must not be replaced."""
    is_descriptor = re.fullmatch(r"/dev/std(out|err)|/(dev|proc/self)/fd/[0-9]+", str(path))
    return bool(is_descriptor) or path.is_fifo() or path.is_char_device()


def shares_the_terminal(path: Path | None) -> bool:
    return path is None and sys.stdout.isatty()
