"""Gather."""

from __future__ import annotations

from compiler.kernels.builder import Kernel, KernelBuilder
from compiler.kernels.cpu.elementwise import fill
from compiler.kernels.epilogue import Epilogue
from compiler.kernels.expressions import (
    Expr,
    Index,
    cast,
    select,
)
from compiler.targets import Target
from compiler.views import View


def gather(target: Target, source: View, indices: View, axis: int, epilogue: Epilogue) -> Kernel:
    """The indices must be in range; negative ones count from the end."""
    kernel = KernelBuilder("gather", target)
    data, picks = kernel.bind(source), kernel.bind(indices)
    stop = axis + indices.rank

    def sample(index: list[Index], vector_axis: int, lanes: int) -> Expr:
        if axis <= vector_axis < stop:
            pick = picks.load(index[axis:stop], lanes, vector_axis - axis)
            along = axis
        else:
            pick = picks.load(index[axis:stop])
            along = vector_axis if vector_axis < axis else vector_axis - indices.rank + 1
        pick = kernel.let(cast(pick, "int64"))
        position = kernel.let(select(pick < 0, pick + data.shape[axis], pick))
        return data.load([*index[:axis], position, *index[stop:]], lanes, along)

    fill(kernel, epilogue, sample)
    return kernel.finish()
