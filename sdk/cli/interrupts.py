"""Stopping on Ctrl-C, SIGTERM and SIGHUP, with no record half written and no temporary file."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


class Interrupts:
    """Inside its ``with`` block these signals raise KeyboardInterrupt."""

    def __init__(self) -> None:
        self._holding = self._waiting = False
        self._undo = ExitStack()
        # The terminal went away, so nobody chose to end the run here.
        self.was_hung_up = False

    def __enter__(self) -> Interrupts:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._undo.callback(signal.signal, number, signal.signal(number, self._handle))
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """A first signal waits for the end of the block. A second one does not."""
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
        if self._waiting:
            self._waiting = False
            raise KeyboardInterrupt

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGHUP:
            # Both the shell and the kernel send it, and that is not a user who insists.
            if self.was_hung_up:
                return
            self.was_hung_up = True
        if self._waiting or not self._holding:
            raise KeyboardInterrupt
        self._waiting = True
