"""Compares a build with the source framework, and finds where a wrong answer starts."""

from compiler.verification.verify import Verdict, verify

__all__ = ["Verdict", "verify"]
