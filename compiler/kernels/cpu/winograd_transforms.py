"""Winograd's minimal filtering algorithms in one dimension: their matrices, and code for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import NDArray

from compiler.kernels.builder import KernelBuilder
from compiler.kernels.expressions import Expr

Matrix = NDArray[np.float64]

# The finite interpolation points, by their count. Opposite pairs share work. Among multiples of an
# eighth, these points give the lowest `error_growth`.
_POINTS = {
    1: (0,),
    2: (1, -1),
    3: (0, 1, -1),
    4: (0.375, -0.375, 1.25, -1.25),
    5: (0, 0.625, -0.625, 1.5, -1.5),
    6: (0.25, -0.25, 0.875, -0.875, 1.75, -1.75),
    7: (0, 0.5, -0.5, 1, -1, 2, -2),
    8: (0.25, -0.25, 0.625, -0.625, 1.125, -1.125, 2, -2),
    9: (0, 0.375, -0.375, 0.875, -0.875, 1.25, -1.25, 2.375, -2.375),
    10: (0.25, -0.25, 0.625, -0.625, 0.875, -0.875, 1.375, -1.375, 2.625, -2.625),
    11: (0, 0.375, -0.375, 0.625, -0.625, 1, -1, 1.5, -1.5, 2.875, -2.875),
}
MAX_POINTS = max(_POINTS) + 1


@dataclass(frozen=True, eq=False)
class Algorithm:
    """The matrices of F(outputs, kernel size), known in the literature as B^T, G and A^T.

    ``outputs = output_transform @ ((filter_transform @ filter) * (input_transform @ inputs))``
    """

    input_transform: Matrix
    filter_transform: Matrix
    output_transform: Matrix

    @property
    def outputs(self) -> int:
        return int(self.output_transform.shape[0])

    @property
    def products(self) -> int:
        return int(self.input_transform.shape[0])

    @property
    def inputs(self) -> int:
        return int(self.input_transform.shape[1])

    @cached_property
    def weights(self) -> int:
        """How many transformed weights differ. Any further products share the last of them.

        With stride 2, the middle one of three weights is not transformed, and meets every output.
        """
        rows = self.filter_transform
        return next(n for n in range(1, len(rows) + 1) if (rows[n - 1 :] == rows[-1]).all())

    @cached_property
    def error_growth(self) -> float:
        """The rounding error on random data, as a multiple of direct convolution's."""
        power = np.square(self.filter_transform).sum(1) * np.square(self.input_transform).sum(1)
        return float(
            np.sqrt(
                (np.square(self.output_transform) @ power).mean() / self.filter_transform.shape[1]
            )
        )


@cache
def algorithm(outputs: int, kernel_size: int, stride: int = 1) -> Algorithm:
    """Return the algorithm for ``outputs`` outputs of a filter.

    A strided filter is a sum of unstrided ones, each on every ``stride``-th weight and input.
    """
    input_transform, filter_transform, output_transform = [], [], []
    for phase in range(min(stride, kernel_size)):
        part = _unstrided(outputs, len(range(phase, kernel_size, stride)))
        inputs = np.eye((outputs - 1) * stride + kernel_size)[phase::stride][: part.inputs]
        input_transform.append(part.input_transform @ inputs)
        filter_transform.append(part.filter_transform @ np.eye(kernel_size)[phase::stride])
        output_transform.append(part.output_transform)
    return Algorithm(
        np.vstack(input_transform), np.vstack(filter_transform), np.hstack(output_transform)
    )


def _unstrided(outputs: int, kernel_size: int) -> Algorithm:
    """Derive the matrices by the Toom-Cook construction, with infinity as the last point."""
    if kernel_size == 1:
        return Algorithm(np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs))
    if outputs == 1:
        return Algorithm(np.eye(kernel_size), np.eye(kernel_size), np.ones((1, kernel_size)))
    points = np.array(_POINTS[outputs + kernel_size - 2], np.float64)
    others = [polynomial.polyfromroots(np.delete(points, at)) for at in range(len(points))]
    scales = [polynomial.polyval(point, other) for point, other in zip(points, others, strict=True)]

    def powers(count: int) -> Matrix:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    return Algorithm(
        np.vstack([*(np.append(other, 0) for other in others), polynomial.polyfromroots(points)]),
        powers(kernel_size) / np.array([*scales, 1])[:, None],
        powers(outputs).T,
    )


def transform_inputs(kernel: KernelBuilder, matrix: Matrix, values: Sequence[Expr]) -> list[Expr]:
    """Emit ``matrix @ values`` for an input transform.

    The rows of two opposite points are computed as the sum and the difference of shared terms.
    """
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


def transform_outputs(kernel: KernelBuilder, matrix: Matrix, values: Sequence[Expr]) -> list[Expr]:
    """Emit ``matrix @ values`` for an output transform.

    Each output needs only the sum, or only the difference, of the values at two opposite points.
    """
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
    """Return whether two rows differ only in the signs of some, but not all, entries."""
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
