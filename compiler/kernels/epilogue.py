"""The elementwise work that a kernel does to each result on its way to memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from compiler.kernels.builder import KernelBuilder
from compiler.kernels.expressions import Expr, Index, join_vectors, minimum, part_of
from compiler.views import View

# From the kernel's own result (None where it has none), the operands' values and the lane count.
Formula = Callable[[KernelBuilder, Expr, Sequence[Expr], int], Expr]

# So many vectors go through a formula side by side, which hides the latency of its long chain.
SIDE_BY_SIDE = 4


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
        operand = source.broadcast(output.shape)
        return Epilogue(output, (operand,), lambda kernel, result, operands, lanes: operands[0])

    @property
    def views(self) -> list[View]:
        return [self.output, *self.operands]

    def with_views(self, views: Sequence[View]) -> Epilogue:
        return Epilogue(views[0], tuple(views[1:]), self.formula)

    def map(self, rearrange: Callable[[View], View]) -> Epilogue:
        return self.with_views([rearrange(view) for view in self.views])

    def after_adding(self, bias: View) -> Epilogue:
        def formula(
            kernel: KernelBuilder, result: Expr, operands: Sequence[Expr], lanes: int
        ) -> Expr:
            return self.formula(kernel, kernel.let(result + operands[-1]), operands[:-1], lanes)

        return Epilogue(self.output, (*self.operands, bias.broadcast(self.output.shape)), formula)


class Finisher:
    """An epilogue inside a kernel that keeps the values for itself."""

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
        """The formula at each index. As one wide vector, LLVM interleaves their instructions."""
        let = self._kernel.let
        operands = [
            let(join_vectors([operand.load(index, lanes, axis) for index in indices]))
            for operand in self.operands
        ]
        result = None if results[0] is None else let(join_vectors(results))
        value = let(self._formula(self._kernel, result, operands, lanes * len(indices)))
        return [part_of(value, number * lanes, lanes) for number in range(len(indices))]


class Writer(Finisher):
    """An epilogue inside a kernel."""

    def __init__(self, kernel: KernelBuilder, epilogue: Epilogue) -> None:
        self.output = kernel.bind(epilogue.output)
        super().__init__(kernel, epilogue)
        self._register_lanes = kernel.lanes("float32")
        # Such lanes move one by one, in code that is long enough as it is.
        self._is_scattered = any(set(view.strides[-1:]) - {0, 1} for view in epilogue.views)

    def write(self, index: Sequence[Index], result: Expr, lanes: int, axis: int = -1) -> None:
        result = None if result is None else self._kernel.let(result)
        for start, count in self._parts(lanes):
            at = list(index)
            at[axis] = at[axis] + start
            part = None if result is None else part_of(result, start, count)
            self.output.store(at, self.values([at], [part], count, axis)[0], axis)

    def write_row(
        self,
        corner: Sequence[Index],
        pixels: Index,
        lanes: int,
        result: Callable[[Index, int, int], Expr],
    ) -> None:
        """Writes ``result(pixel, first lane, lanes)`` along the last axis but one."""
        kernel = self._kernel
        *outer, left, channel = corner
        for start, count in self._parts(lanes):
            vectors, rest = divmod(count, self._register_lanes)
            together = 1 if rest or self._is_scattered else max(SIDE_BY_SIDE // vectors, 1)
            if isinstance(pixels, int) and pixels < together:
                together = 1
            with kernel.loop((pixels + (together - 1)) // together) as turn:
                # The last turn may write the last pixel more than once.
                numbers = [
                    kernel.let(minimum(turn * together + n, pixels - 1)) if n else turn * together
                    for n in range(together)
                ]
                indices = [[*outer, left + n, channel + start] for n in numbers]
                values = self.values(indices, [result(n, start, count) for n in numbers], count)
                for index, value in zip(indices, values, strict=True):
                    self.output.store(index, value)

    def _parts(self, lanes: int) -> list[tuple[int, int]]:
        """LLVM takes a vector of, say, three registers apart lane by lane to compare it."""
        parts, start = [], 0
        while (left := lanes - start) > 0:
            parts.append(
                (start, 1 << left.bit_length() - 1 if left > self._register_lanes else left)
            )
            start += parts[-1][1]
        return parts
