"""Errors of the compiler."""

from sdk.errors import SightpackError


class CompileError(SightpackError):
    """The model cannot be compiled as asked."""


class UnsupportedOperatorError(CompileError):
    """The model uses operators, or forms of them, that have no kernel."""


class VerificationError(CompileError):
    """The compiled model disagrees with the source framework."""
