"""Keeps other libraries' chatter off the terminal, while the compile's own report gets through."""

from __future__ import annotations

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress

# Undoes the silence. Empty while there is none.
_silence: list[ExitStack] = []


@contextmanager
def hushed(unless: bool = False) -> Iterator[None]:
    """Discards what Python and native code print, log or warn, in the whole process."""
    if unless or _silence:
        yield
        return
    _silence.append(_fall_silent())
    try:
        yield
    finally:
        if _silence:
            _silence.pop().close()


@contextmanager
def aloud() -> Iterator[None]:
    """Lifts the silence, if there is one."""
    if not _silence:
        yield
        return
    _silence.pop().close()
    try:
        yield
    finally:
        _silence.append(_fall_silent())


class _Gate(io.TextIOBase):
    """Log handlers keep the stream that they were made with, so it opens again afterwards."""

    encoding = "utf-8"

    def __init__(self, name: str, descriptor: int) -> None:
        self._name, self._descriptor = name, descriptor

    def write(self, text: str) -> int:
        stream = getattr(sys, self._name)
        if not (_silence or stream is None or isinstance(stream, _Gate)):
            stream.write(text)
        return len(text)

    def fileno(self) -> int:
        return self._descriptor


def _fall_silent() -> ExitStack:
    undo = ExitStack()
    _flush()
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        for descriptor in (1, 2):
            with suppress(OSError):
                saved = os.dup(descriptor)
                undo.callback(os.close, saved)
                undo.callback(os.dup2, saved, descriptor)
                os.dup2(nowhere.fileno(), descriptor)
    undo.callback(_flush)
    undo.enter_context(redirect_stdout(_Gate("stdout", 1)))
    undo.enter_context(redirect_stderr(_Gate("stderr", 2)))
    undo.enter_context(warnings.catch_warnings())
    warnings.simplefilter("ignore")
    undo.callback(logging.disable, logging.root.manager.disable)
    logging.disable(logging.CRITICAL)
    return undo


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError, ValueError):
            stream.flush()
