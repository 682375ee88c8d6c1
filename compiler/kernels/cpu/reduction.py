"""Reductions, softmax, ArgMax and ArgMin."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from compiler.kernels import transcendental
from compiler.kernels.builder import Kernel, KernelBuilder
from compiler.kernels.common.reduction import kept_axes_first
from compiler.kernels.cpu.lines import Lines, for_lines
from compiler.kernels.epilogue import Epilogue, EpilogueWriter
from compiler.kernels.expressions import Expr, Index, cast, constant, select, splat
from compiler.kernels.views import View
from compiler.targets import Target


def reduction(
    target: Target, kind: str, source: View, axes: Sequence[int], epilogue: Epilogue
) -> Kernel:
    """Build a reduction of a kind in `REDUCERS`. The output has the reduced axes with size 1."""
    kernel = KernelBuilder(f"reduce_{kind}", target)
    (arranged, *others), kept = kept_axes_first([source, *epilogue.views], axes)
    tensor = kernel.bind(arranged)
    writer = EpilogueWriter(
        kernel, epilogue.with_views([view.transpose(range(kept)) for view in others])
    )

    def write(lines: Lines) -> None:
        acc = lines.reduce(kind, lambda index, lanes: tensor.load(index, lanes, lines.axis))
        writer.write(lines.kept, acc, lines.lanes)

    for_lines(kernel, arranged, kept, write)
    return kernel.finish()


def softmax(target: Target, source: View, axis: int, output: View) -> Kernel:
    """Build softmax along one axis."""
    kernel = KernelBuilder("softmax", target)
    views, kept = kept_axes_first([source, output], [axis])
    logits, result = map(kernel.bind, views)

    def write(lines: Lines) -> None:
        along = lines.axis
        largest = lines.reduce("max", lambda index, lanes: logits.load(index, lanes, along))

        def exponential(index: list[Index], lanes: int) -> Expr:
            shifted = kernel.let(logits.load(index, lanes, along) - splat(largest, lanes))
            value = kernel.let(transcendental.exp(kernel, shifted))
            result.store(index, value, along)
            return value

        scale = kernel.let(1.0 / lines.reduce("sum", exponential))
        lines.visit(
            lambda index, lanes: result.store(
                index, result.load(index, lanes, along) * splat(scale, lanes), along
            )
        )

    for_lines(kernel, views[0], kept, write)
    return kernel.finish()


def index_of_extreme(
    target: Target, source: View, axis: int, output: View, *, largest: bool, last: bool
) -> Kernel:
    """Build ArgMax or ArgMin.

    The output has the axis with size 1. With ``last``, the last of equal elements wins.
    """
    kernel = KernelBuilder("index_of_extreme", target)
    views, kept = kept_axes_first([source, output], [axis])
    values, result = kernel.bind(views[0]), kernel.bind(views[1].transpose(range(kept)))
    beats = [[operator.lt, operator.le], [operator.gt, operator.ge]][largest][last]

    def write(lines: Lines) -> None:
        best = kernel.register(values.load([*lines.kept, 0], lines.lanes, lines.axis))
        best_position = kernel.register(constant(0, "int32", lines.lanes))

        def compare(index: list[Index], lanes: int) -> None:
            value = kernel.let(values.load(index, lanes, lines.axis))
            wins = kernel.let(beats(value, best.get()))
            best.set(select(wins, value, best.get()))
            best_position.set(select(wins, cast(index[-1], "int32"), best_position.get()))

        lines.visit(compare)
        result.store(lines.kept, cast(best_position.get(), output.dtype))

    for_lines(kernel, views[0], kept, write, vectorizes_kept=True)
    return kernel.finish()
