"""Transposing a few rows of a tensor in registers, instead of loading them lane by lane."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from compiler.graph.dims import ceil_div, is_static
from compiler.kernels.builder import KernelBuilder
from compiler.kernels.expressions import Expr, Index, concat_vectors, minimum
from compiler.kernels.memory import Tensor
from compiler.kernels.views import View

# Every instruction set shuffles cheaply within 16 bytes, which hold this many elements.
TRANSPOSED_ROWS = 4


def can_transpose(view: View, row_axis: int, column_axis: int) -> bool:
    """Return whether `transpose_rows` suits a view, which must be contiguous across the rows."""
    rows = view.shape[row_axis]
    is_across = view.strides[row_axis] == 1 and view.strides[column_axis] not in (0, 1)
    return view.itemsize == 4 and is_across and is_static(rows) and rows >= TRANSPOSED_ROWS


def transpose_rows(
    kernel: KernelBuilder,
    tensor: Tensor,
    corner: Sequence[Index],
    axes: tuple[int, int],
    columns: Index,
    max_columns: int,
) -> Tensor:
    """Copy `TRANSPOSED_ROWS` rows from ``corner`` on to scratch memory, each one contiguous.

    ``axes`` are those of the rows and the columns. The result takes the tensor's own indices.
    """
    row_axis, column_axis = axes
    lanes = kernel.lanes(tensor.memory.dtype)
    scratch = kernel.scratch(tensor.memory.dtype, TRANSPOSED_ROWS * max_columns)
    # At the end of the axis, the rows overlap earlier ones.
    first = list(corner)
    first[row_axis] = kernel.let(
        minimum(corner[row_axis], tensor.shape[row_axis] - TRANSPOSED_ROWS)
    )
    start, step = kernel.let(tensor.offset_of(first)), tensor.strides[column_axis]

    def copy_vectors(column: Index, places: Sequence[Index]) -> None:
        quads = [tensor.memory.load(start + at * step, TRANSPOSED_ROWS) for at in places]
        for row, vector in enumerate(transpose_quads(kernel, quads)):
            scratch.store(row * max_columns + column, vector)

    whole = kernel.let(columns // lanes)
    with kernel.loop(whole) as vector:
        copy_vectors(vector * lanes, [vector * lanes + lane for lane in range(lanes)])
    with kernel.when(whole < ceil_div(columns, lanes)):
        places = [minimum(whole * lanes + lane, columns - 1) for lane in range(lanes)]
        copy_vectors(whole * lanes, places)

    strides: list[Index] = [0] * len(corner)
    strides[row_axis], strides[column_axis] = max_columns, 1
    offset = kernel.let(0 - first[row_axis] * max_columns - first[column_axis])
    return replace(tensor, memory=scratch, offset=offset, strides=tuple(strides))


def transpose_quads(kernel: KernelBuilder, quads: Sequence[Expr]) -> list[Expr]:
    """Return the four columns of a matrix whose rows, a multiple of four, have four lanes each."""
    lanes = len(quads)

    def interleaved(left: Expr, right: Expr, half: int) -> Expr:
        picks = [
            quad + 2 * half + element + side
            for quad in range(0, lanes, 4)
            for element in (0, 1)
            for side in (0, lanes)
        ]
        return kernel.let(tirx.Shuffle([left, right], picks))

    rows = [kernel.let(concat_vectors(quads[n::TRANSPOSED_ROWS])) for n in range(TRANSPOSED_ROWS)]
    for _ in range(2):
        rows = [interleaved(rows[n], rows[n + 2], half) for n in (0, 1) for half in (0, 1)]
    return rows
