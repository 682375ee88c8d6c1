"""Errors of the compiler."""

from __future__ import annotations

from typing import Any

from sdk.errors import SightpackError
from sdk.text import printable


class CompileError(SightpackError):
    """The model cannot be compiled as asked."""


class UnsupportedOperatorError(CompileError):
    """The model uses operators, or forms of them, that have no kernel."""

    # Where a front end gave up: the model's inputs, outputs and operators, for `inspect`.
    outline: dict[str, Any] | None = None

    def __init__(self, problems: list[str]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        listed = "".join(f"\n  - {problem}" for problem in self.problems)
        return (
            f"The model uses operators that Sightpack cannot compile:{listed}\n"
            "Export the model without them (a detector without its NMS step, say), or cut the "
            "graph before them with --output TENSOR. docs/operators.md lists what is supported."
        )


class VerificationError(CompileError):
    """The compiled model disagrees with the source framework."""


def summarize(error: BaseException) -> str:
    """One line of another library's error. TVM's run to pages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return printable(": ".join([type(error).__name__, *lines[:1]])[:300])
