"""Multiplies a few vectors by one of Winograd's constant matrices, in few instructions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from compiler.kernels.builder import KernelBuilder
from compiler.kernels.cpu.winograd_algebra import Matrix
from compiler.kernels.expressions import Expr


def spread(kernel: KernelBuilder, matrix: Matrix, values: Sequence[Expr]) -> list[Expr]:
    """For inputs: the rows of opposite points are the sum and the difference of two halves."""
    results: list[Expr] = []
    while (at := len(results)) < len(matrix):
        if _are_opposite(matrix[at : at + 2]):
            first, second = matrix[at : at + 2]
            even = _weighted_sum(kernel, (first + second) / 2, values)
            odd = _weighted_sum(kernel, (first - second) / 2, values)
            results += [even + odd, even - odd]
        else:
            results.append(_weighted_sum(kernel, matrix[at], values))
    return results


def collect(kernel: KernelBuilder, matrix: Matrix, values: Sequence[Expr]) -> list[Expr]:
    """For outputs: each takes only the sum, or only the difference, of opposite points."""
    columns, terms = matrix.T.copy(), list(values)
    at = 0
    while at < len(columns):
        if _are_opposite(pair := columns[at : at + 2]):
            columns[at : at + 2] = (pair[0] + pair[1]) / 2, (pair[0] - pair[1]) / 2
            first, second = values[at : at + 2]
            terms[at : at + 2] = kernel.let(first + second), kernel.let(first - second)
            at += 1
        at += 1
    return [_weighted_sum(kernel, row, terms) for row in columns.T]


def _are_opposite(pair: Matrix) -> bool:
    """Whether two lines differ in some of their signs, but not all, and in nothing else."""
    if len(pair) < 2 or not np.allclose(np.abs(pair[0]), np.abs(pair[1])):
        return False
    return not np.allclose(pair[0], pair[1]) and not np.allclose(pair[0], -pair[1])


def _weighted_sum(kernel: KernelBuilder, weights: Matrix, values: Sequence[Expr]) -> Expr:
    terms = [(float(w), v) for w, v in zip(weights, values, strict=True) if not np.isclose(w, 0)]
    # Starting from a weight of 1 makes every further term one multiply-add.
    (weight, value), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = value if weight == 1 else value * weight
    for weight, value in others:
        total = total + value if weight == 1 else value * weight + total
    return kernel.let(total)
