"""Winograd's algorithms along one axis: several outputs of a filter from few multiplications."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import NDArray

Matrix = NDArray[np.float64]

# The finite points at which the polynomials are evaluated, by their count. Opposite pairs share
# work, and among eighths these give the least `noise`.
_POINTS = {
    1: (0,),
    2: (1, -1),
    3: (0, 1, -1),
    4: (0.375, -0.375, 1.25, -1.25),
    5: (0, 0.625, -0.625, 1.5, -1.5),
    6: (0.25, -0.25, 0.875, -0.875, 1.75, -1.75),
    7: (0, 0.5, -0.5, 1, -1, 2, -2),
    8: (0.25, -0.25, 0.625, -0.625, 1.125, -1.125, 2, -2),
}
MOST_POINTS = max(_POINTS) + 1


@dataclass(frozen=True, eq=False)
class Algorithm:
    """``outputs = of_products @ ((of_taps @ taps) * (of_inputs @ inputs))``."""

    of_inputs: Matrix
    of_taps: Matrix
    of_products: Matrix

    @property
    def outputs(self) -> int:
        return int(self.of_products.shape[0])

    @property
    def products(self) -> int:
        return int(self.of_inputs.shape[0])

    @property
    def inputs(self) -> int:
        return int(self.of_inputs.shape[1])

    @property
    def noise(self) -> float:
        """How many times the rounding error of a plain sum it makes, on random numbers."""
        power = np.square(self.of_taps).sum(1) * np.square(self.of_inputs).sum(1)
        return float(np.sqrt((np.square(self.of_products) @ power).mean() / self.of_taps.shape[1]))


@cache
def algorithm(outputs: int, taps: int, stride: int = 1) -> Algorithm:
    """A strided filter is a sum of unstrided ones, each on every ``stride``-th tap and input."""
    of_inputs, of_taps, of_products = [], [], []
    for phase in range(min(stride, taps)):
        part = _unstrided(outputs, len(range(phase, taps, stride)))
        inputs = np.eye((outputs - 1) * stride + taps)[phase::stride][: part.inputs]
        of_inputs.append(part.of_inputs @ inputs)
        of_taps.append(part.of_taps @ np.eye(taps)[phase::stride])
        of_products.append(part.of_products)
    return Algorithm(np.vstack(of_inputs), np.vstack(of_taps), np.hstack(of_products))


def _unstrided(outputs: int, taps: int) -> Algorithm:
    """Toom and Cook's polynomial product, transposed. The last point is infinity."""
    if taps == 1:
        return Algorithm(np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs))
    if outputs == 1:
        return Algorithm(np.eye(taps), np.eye(taps), np.ones((1, taps)))
    points = np.array(_POINTS[outputs + taps - 2], np.float64)
    others = [polynomial.polyfromroots(np.delete(points, at)) for at in range(len(points))]
    scales = [polynomial.polyval(point, other) for point, other in zip(points, others, strict=True)]

    def powers(count: int) -> Matrix:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    return Algorithm(
        np.vstack([*(np.append(other, 0) for other in others), polynomial.polyfromroots(points)]),
        powers(taps) / np.array([*scales, 1])[:, None],
        powers(outputs).T,
    )
