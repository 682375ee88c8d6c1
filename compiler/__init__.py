"""Sightpack's offline compiler. It needs the ``compile`` extra, but imports without it."""

from compiler.api import compile_model
from compiler.errors import CompileError, UnsupportedOperatorError, VerificationError

__all__ = ["CompileError", "UnsupportedOperatorError", "VerificationError", "compile_model"]
