"""The compile's report: a line per stage, and the stage's name on anything that goes wrong."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from compiler.errors import CompileError, summarize
from compiler.quiet import aloud
from sdk.errors import SightpackError


def print_progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class Progress:
    def __init__(self, listener: Callable[[str], None] | None) -> None:
        self._listener = listener or (lambda line: None)
        self._start = time.monotonic()

    def announce(self, line: str) -> None:
        with aloud():
            self._listener(f"[{time.monotonic() - self._start:5.1f} s] {line}")

    def say(self, detail: str) -> None:
        with aloud():
            self._listener(f"{'':10}  {detail}")

    @contextmanager
    def stage(self, title: str) -> Iterator[None]:
        self.announce(title)
        try:
            yield
        except SightpackError:
            raise
        except MemoryError as error:
            advice = "Use a machine with more, or a smaller --shape."
            raise CompileError(f"{title}: out of memory. {advice}") from error
        except OSError as error:
            raise CompileError(f"{title} failed: {summarize(error)}") from error
        except Exception as error:
            raise CompileError(
                f"{title} failed: {summarize(error)}. This is a fault in Sightpack: please report "
                "it with the trace that --traceback prints."
            ) from error
