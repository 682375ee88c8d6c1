"""The elementwise work that a kernel does to each result on its way to memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from compiler.kernels.builder import KernelBuilder
from compiler.kernels.expressions import Expr, Index
from compiler.views import View

# From the kernel's own result (None where it has none), the operands' values and the lane count.
Formula = Callable[[KernelBuilder, Expr, Sequence[Expr], int], Expr]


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


class Writer:
    """An epilogue inside a kernel."""

    def __init__(self, kernel: KernelBuilder, epilogue: Epilogue) -> None:
        self._kernel = kernel
        self._formula = epilogue.formula
        self.output = kernel.bind(epilogue.output)
        self.operands = [kernel.bind(view) for view in epilogue.operands]

    def write(self, index: Sequence[Index], result: Expr, lanes: int, axis: int = -1) -> None:
        kernel = self._kernel
        operands = [kernel.let(operand.load(index, lanes, axis)) for operand in self.operands]
        result = None if result is None else kernel.let(result)
        self.output.store(index, self._formula(kernel, result, operands, lanes), axis)
