"""Dimensions: constants, or expressions of symbols that get their values at run time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import sympy

# An int or a sympy expression. sympy's canonical forms make `==` a proof of equality.
Dim: TypeAlias = Any
Shape: TypeAlias = tuple[Dim, ...]

# What schedules assume of a size that they cannot know.
_TYPICAL_SIZE = 56


def symbol(name: str) -> Dim:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def is_static(*dims: Dim) -> bool:
    return all(isinstance(dim, int) for dim in dims)


def canonical(dim: Dim) -> Dim:
    if isinstance(dim, int):
        return dim
    expanded = sympy.expand(dim)
    return int(expanded) if expanded.is_Integer else expanded


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return canonical(total)


def estimate(dim: Dim) -> int:
    """A likely value. Fit for choices that change speed, never for those that change results."""
    if isinstance(dim, int):
        return dim
    return int(dim.subs(dict.fromkeys(dim.free_symbols, _TYPICAL_SIZE)))


def ceil_div(numerator: Dim, denominator: int) -> Dim:
    return numerator if denominator == 1 else (numerator + (denominator - 1)) // denominator


def round_up(size: Dim, multiple: int) -> Dim:
    return ceil_div(size, multiple) * multiple
