"""Normalizes each line of a tensor while it is in cache: LayerNorm, RMSNorm and their kin.

The kernel knows no particular formula. It follows the model's own steps, so it rounds as separate
kernels would: one pass over the line for each reduction, and a last one that writes the result.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from compiler.kernels.builder import Kernel, KernelBuilder
from compiler.kernels.common.reduction import kept_axes_first
from compiler.kernels.cpu.lines import Lines, for_lines
from compiler.kernels.epilogue import Formula
from compiler.kernels.expressions import Expr, Index, splat
from compiler.kernels.memory import Tensor
from compiler.kernels.views import View
from compiler.targets import Target

# The name of a tensor, or of a step's result.
Name = Hashable


@dataclass(frozen=True)
class Step:
    """A formula of the named operands, and of a reduction's result if there is one."""

    formula: Formula
    operands: Sequence[Name]
    # A statistic has one value for each line, and is computed once. Other steps have a value for
    # each element, and are computed again in each pass that needs them.
    is_statistic: bool
    # A kind in `REDUCERS`, and what it reduces.
    reduction: tuple[str, Name] | None = None


def normalization(
    target: Target,
    tensors: Mapping[Name, View],
    steps: Mapping[Name, Step],
    axes: Sequence[int],
    output: View,
) -> Kernel:
    """Build the kernel. The steps are in order, and the last gives the output.

    The tensors are broadcast to the output's shape. The loops follow the first one's layout.
    """
    kernel = KernelBuilder("normalization", target)
    (*views, output), kept = kept_axes_first([*tensors.values(), output], axes)
    bound = dict(zip(tensors, map(kernel.bind, views), strict=True))
    result = kernel.bind(output)
    # Reductions are in float32, even if the steps cast from tensors of other types.
    reduced = replace(views[0], dtype="float32")
    for_lines(kernel, reduced, kept, lambda lines: _Passes(lines, bound, steps).write(result))
    return kernel.finish()


class _Passes:
    """Writes the passes over one vector of lines."""

    def __init__(
        self, lines: Lines, tensors: Mapping[Name, Tensor], steps: Mapping[Name, Step]
    ) -> None:
        self.lines = lines
        self.tensors = tensors
        self.steps = steps
        self.statistics: dict[Name, Expr] = {}

    def write(self, output: Tensor) -> None:
        lines = self.lines
        start = [*lines.kept, *[0] * len(lines.sizes)]
        for name, step in self.steps.items():
            if step.is_statistic:
                self.statistics[name] = self._value(name, start, lines.lanes)
        last = partial(self._value, list(self.steps)[-1])
        lines.visit(lambda index, lanes: output.store(index, last(index, lanes), lines.axis))

    def _value(self, wanted: Name, index: list[Index], lanes: int) -> Expr:
        lines, kernel = self.lines, self.lines.kernel
        known = {name: splat(value, lanes) for name, value in self.statistics.items()}

        def compute(name: Name) -> Expr:
            if name in self.tensors:
                return self.tensors[name].load(index, lanes, lines.axis)
            step, reduced = self.steps[name], None
            if step.reduction is not None:
                kind, source = step.reduction
                reduced = lines.reduce(kind, partial(self._value, source))
            return step.formula(kernel, reduced, list(map(value_of, step.operands)), lanes)

        def value_of(name: Name) -> Expr:
            if name not in known:
                known[name] = kernel.let(compute(name))
            return known[name]

        return value_of(wanted)
