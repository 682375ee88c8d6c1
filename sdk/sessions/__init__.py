"""The native state of one worker thread, for each executor that a package can name."""

from __future__ import annotations

from sdk.sessions.base import Session, Tensors
from sdk.sessions.graph import GraphSession
from sdk.sessions.vm import VmSession

SESSIONS: dict[str, type[Session]] = {"graph": GraphSession, "vm": VmSession}

__all__ = ["SESSIONS", "Session", "Tensors", "VmSession"]
