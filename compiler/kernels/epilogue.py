"""Epilogues: the fused elementwise work that a kernel applies to a result before storing it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from compiler.kernels.builder import KernelBuilder
from compiler.kernels.expressions import Expr, Index, concat_vectors, minimum, slice_vector
from compiler.kernels.views import View

# Takes the builder, the kernel's own result (or None), the operands' values and the lane count.
Formula = Callable[[KernelBuilder, Expr, Sequence[Expr], int], Expr]

# This many vectors go through a formula together, to hide the latency of its dependency chain.
INTERLEAVED_VECTORS = 4


def _unchanged(kernel: KernelBuilder, result: Expr, operands: Sequence[Expr], lanes: int) -> Expr:
    return result


@dataclass(frozen=True)
class Epilogue:
    """``output = formula(result, operands)``. The operands are broadcast to the output's shape."""

    output: View
    operands: tuple[View, ...] = ()
    formula: Formula = _unchanged

    @staticmethod
    def copy(source: View, output: View) -> Epilogue:
        """Return the epilogue that copies a source, broadcast to the output."""
        operand = source.broadcast(output.shape)
        return Epilogue(output, (operand,), lambda kernel, result, operands, lanes: operands[0])

    @property
    def views(self) -> list[View]:
        return [self.output, *self.operands]

    def with_views(self, views: Sequence[View]) -> Epilogue:
        return Epilogue(views[0], tuple(views[1:]), self.formula)

    def map(self, rearrange: Callable[[View], View]) -> Epilogue:
        """Apply the same change of layout to the output and to every operand."""
        return self.with_views([rearrange(view) for view in self.views])

    def after_adding(self, bias: View) -> Epilogue:
        """Return the epilogue that adds a bias to the result first."""

        def formula(
            kernel: KernelBuilder, result: Expr, operands: Sequence[Expr], lanes: int
        ) -> Expr:
            return self.formula(kernel, kernel.let(result + operands[-1]), operands[:-1], lanes)

        return Epilogue(self.output, (*self.operands, bias.broadcast(self.output.shape)), formula)


class EpilogueEvaluator:
    """Evaluates an epilogue inside a kernel, without storing the values."""

    def __init__(self, kernel: KernelBuilder, epilogue: Epilogue) -> None:
        self._kernel = kernel
        self._formula = epilogue.formula
        self.operands = [kernel.bind(view) for view in epilogue.operands]

    def values(
        self,
        indices: Sequence[Sequence[Index]],
        results: Sequence[Expr],
        lanes: int,
        axis: int = -1,
    ) -> list[Expr]:
        """Return the formula's value at each index.

        They are computed as one wide vector, so that LLVM interleaves their instructions.
        """
        let = self._kernel.let
        operands = [
            let(concat_vectors([operand.load(index, lanes, axis) for index in indices]))
            for operand in self.operands
        ]
        result = None if results[0] is None else let(concat_vectors(results))
        value = let(self._formula(self._kernel, result, operands, lanes * len(indices)))
        return [slice_vector(value, number * lanes, lanes) for number in range(len(indices))]


class EpilogueWriter(EpilogueEvaluator):
    """Evaluates an epilogue inside a kernel, and stores the values in its output."""

    def __init__(self, kernel: KernelBuilder, epilogue: Epilogue) -> None:
        output = kernel.bind(epilogue.output)
        self.output = replace(output, memory=replace(output.memory, is_output=True))
        super().__init__(kernel, epilogue)
        self._register_lanes = kernel.lanes("float32")
        # Strided lanes are moved one by one, and interleaving would only lengthen that code.
        self._is_scattered = any(set(view.strides[-1:]) - {0, 1} for view in epilogue.views)

    def write(self, index: Sequence[Index], result: Expr, lanes: int, axis: int = -1) -> None:
        """Apply the epilogue to one vector of results, and store it at an index."""
        result = None if result is None else self._kernel.let(result)
        for start, count in self._parts(lanes):
            at = list(index)
            at[axis] = at[axis] + start
            part = None if result is None else slice_vector(result, start, count)
            self.output.store(at, self.values([at], [part], count, axis)[0], axis)

    def write_row(
        self,
        corner: Sequence[Index],
        pixels: Index,
        lanes: int,
        result: Callable[[Index, int, int], Expr],
    ) -> None:
        """Write ``result(pixel, first_lane, lanes)`` for a row of pixels.

        The row starts at ``corner`` and runs along the second-to-last axis.
        """
        kernel = self._kernel
        *outer, left, channel = corner
        for start, count in self._parts(lanes):
            vectors, rest = divmod(count, self._register_lanes)
            interleave = 1 if rest or self._is_scattered else max(INTERLEAVED_VECTORS // vectors, 1)
            if isinstance(pixels, int) and pixels < interleave:
                interleave = 1
            with kernel.loop((pixels + (interleave - 1)) // interleave) as iteration:
                # The last iteration may write the last pixel more than once.
                numbers = [
                    kernel.let(minimum(iteration * interleave + n, pixels - 1))
                    if n
                    else iteration * interleave
                    for n in range(interleave)
                ]
                indices = [[*outer, left + n, channel + start] for n in numbers]
                values = self.values(indices, [result(n, start, count) for n in numbers], count)
                for index, value in zip(indices, values, strict=True):
                    self.output.store(index, value)

    def _parts(self, lanes: int) -> list[tuple[int, int]]:
        """Split a vector into powers of two, as pairs of first lane and length.

        LLVM compares a vector of, say, three registers one lane at a time.
        """
        parts, start = [], 0
        while (left := lanes - start) > 0:
            parts.append(
                (start, 1 << left.bit_length() - 1 if left > self._register_lanes else left)
            )
            start += parts[-1][1]
        return parts
