"""Loops over every element or pixel of an output, in the way that suits the target.

A CPU works in cache-sized blocks of vectors, and a GPU gives each element its own thread. The other
portable kernels are written on top of `fill` and `each_pixel`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from compiler.graph.dims import Dim, ceil_div, estimate, is_static
from compiler.kernels.builder import Kernel, KernelBuilder
from compiler.kernels.cpu.transpose import TRANSPOSED_ROWS, can_transpose, transpose_rows
from compiler.kernels.epilogue import Epilogue, EpilogueWriter
from compiler.kernels.expressions import Expr, Index, minimum
from compiler.kernels.gpu.builder import GpuBuilder
from compiler.kernels.views import View, collapse, inverse_permutation
from compiler.targets import Target

# Calls its argument with the first channel and the lane count of each vector of this thread.
ForChannels = Callable[[Callable[[Index, int], None]], None]


def builder_for(name: str, target: Target) -> KernelBuilder:
    """Return a CPU or a GPU builder, according to the target."""
    return GpuBuilder(name, target) if target.gpu else KernelBuilder(name, target)


def elementwise(target: Target, epilogue: Epilogue) -> Kernel:
    """Build a kernel that only evaluates an epilogue. Copies are such kernels too."""
    kernel = builder_for("elementwise", target)
    order = epilogue.output.order
    flat = epilogue.with_views(collapse([view.transpose(order) for view in epilogue.views]))
    fill(kernel, flat, lambda index, axis, lanes: None)
    return kernel.finish()


def fill(kernel: KernelBuilder, epilogue: Epilogue, sample: Sample, cost: int = 1) -> None:
    """Write ``sample`` at every output index. ``cost`` is its work, in element copies."""
    if not isinstance(kernel, GpuBuilder):
        _fill_on_cpu(kernel, epilogue, sample, cost)
        return
    writer, output = EpilogueWriter(kernel, epilogue), epilogue.output
    # Neighbouring threads write neighbouring elements.
    order = output.order
    with kernel.each_thread([output.shape[axis] for axis in order]) as position:
        index = [position[place] for place in inverse_permutation(order)]
        writer.write(index, sample(list(index), order[-1], 1), 1, order[-1])


@contextmanager
def each_pixel(
    kernel: KernelBuilder, output: View, vectors: int, cost: int
) -> Iterator[tuple[list[Index], ForChannels]]:
    """Loop over the pixels of a channels-last output, for work that a pixel's channels share.

    Yields the pixel's index, and a function that loops over its channels. A CPU takes up to
    ``vectors`` vectors of channels at a time, and a GPU gives each channel its own thread.
    """
    if isinstance(kernel, GpuBuilder):
        with kernel.each_thread(output.shape) as (*pixel, channel):
            yield pixel, lambda body: body(channel, 1)
        return
    *outer, length, channels = map(kernel.size, output.shape)
    lanes = kernel.lanes("float32") * (vectors if is_static(output.shape[-1]) else 1)
    with kernel.parallel(outer, output.size * cost) as line, kernel.loop(length) as step:
        yield [*line, step], lambda body: kernel.for_vectors(channels, channels, lanes, body)


_TASK_ELEMENTS = 4096
_TRANSPOSE_BLOCK = 64
_SHORT_AXIS = 4

# Returns the value at an output index, given the axis that the vector runs along and its lanes.
Sample = Callable[[list[Index], int, int], Expr]


def _fill_on_cpu(kernel: KernelBuilder, epilogue: Epilogue, sample: Sample, cost: int) -> None:
    """Write ``sample`` at every output index, with one task for each 2-D block.

    A block spans the two innermost axes, so that even a transposing copy uses whole cache lines.
    """
    output = epilogue.output
    writer = EpilogueWriter(kernel, epilogue)
    shape = writer.output.shape
    inner, middle, transposing = _fastest_axes(epilogue.views)
    lanes = kernel.lanes(output.dtype)
    blocks = [1] * output.rank
    blocks[inner] = _TRANSPOSE_BLOCK if transposing else _TASK_ELEMENTS
    if middle is not None:
        row = min(blocks[inner], max(estimate(output.shape[inner]), 1))
        blocks[middle] = _TASK_ELEMENTS // row

    order = output.order
    if transposing and middle is not None:
        # The next task continues the operand's rows, whose cache lines straddle the blocks.
        order = (*(axis for axis in order if axis != middle), middle)
    counts = [ceil_div(shape[axis], blocks[axis]) for axis in order]
    with kernel.parallel(counts, output.size * cost) as numbers:
        index: list[Index] = [0] * output.rank
        for axis, number in zip(order, numbers, strict=True):
            index[axis] = number
        start, count = kernel.block_of(index[inner], blocks[inner], shape[inner])
        first_row, rows = 0, 1
        if middle is not None:
            first_row, rows = kernel.block_of(index[middle], blocks[middle], shape[middle])

        def write(at: Index, width: int) -> None:
            index[inner] = kernel.let(start + at)
            writer.write(index, sample(list(index), inner, width), width, inner)

        def write_rows(first: Index, rows: Index) -> None:
            with kernel.loop(rows, first) as current_row:
                if middle is not None:
                    index[middle] = current_row
                kernel.for_vectors(count, shape[inner], lanes, write)

        if middle is None or not any(can_transpose(v, middle, inner) for v in epilogue.operands):
            write_rows(first_row, rows)
            return
        with kernel.loop(ceil_div(rows, TRANSPOSED_ROWS)) as group:
            done = kernel.let(group * TRANSPOSED_ROWS)
            index[middle], index[inner] = first_row + done, start
            writer.operands = [
                transpose_rows(kernel, tensor, index, (middle, inner), count, blocks[inner])
                if can_transpose(view, middle, inner)
                else tensor
                for tensor, view in zip(writer.operands, epilogue.operands, strict=True)
            ]
            write_rows(first_row + done, minimum(rows - done, TRANSPOSED_ROWS))


def _fastest_axes(views: Sequence[View]) -> tuple[int, int | None, bool]:
    """Return the vector axis, the axis of the loop around it, and whether this transposes."""
    output = views[0]
    inner, *others = reversed(output.order)
    if not others:
        return inner, None, False
    if _length(output, inner) < _SHORT_AXIS <= _length(output, others[0]):
        return others[0], inner, False
    for operand in views[1:]:
        fastest = operand.order[-1]
        if fastest != inner and operand.strides[inner] != 0:
            return inner, fastest, True
    return inner, others[0], False


def _length(view: View, axis: int) -> Dim:
    return estimate(view.shape[axis])
