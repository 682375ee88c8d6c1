"""The kernels that prepare weights while a model loads.

Every size and stride is a parameter, so a model needs one copy of each, whatever its layers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from tvm import tirx
from tvm.ir import StringImm

from compiler.graph.dims import Dim, ceil_div
from compiler.kernels.builder import Address, Kernel, KernelBuilder, nested
from compiler.kernels.expressions import (
    Expr,
    Index,
    cast,
    constant,
    equal,
    minimum,
    reinterpret,
    select,
    splat,
)
from compiler.kernels.memory import Tensor
from compiler.kernels.views import View, collapse
from compiler.targets import Target

# The work is unknown when a kernel is written, so it always counts as enough for all threads.
ENOUGH_WORK = 1 << 30
_TASK_ELEMENTS = 1024
_COPY_RANK = 6
# Each lane is gathered from its own cache line, and L1 keeps this many even if they share a set.
_MAX_GATHERED_LANES = 8
_MIXED_ROWS = 3


def generic_kernel(
    write: Callable[..., None], target: Target, views: Sequence[View], *settings: Any
) -> Kernel:
    """Return a call of the kernel ``write(builder, *tensors, *settings)``.

    Its code depends only on the views' types and ranks. It writes the first view.
    """
    name, kinds = write.__name__.lstrip("_"), tuple((view.dtype, view.rank) for view in views)
    arguments: list[Address | Dim] = []
    for view in views:
        arguments += [Address(view.storage, view.offset, view.itemsize), *view.shape, *view.strides]
    function = _function(write, target, kinds, settings)
    return Kernel(name, function, tuple(arguments), writes=frozenset([views[0].storage]))


@cache
def _function(
    write: Callable[..., None],
    target: Target,
    kinds: tuple[tuple[str, int], ...],
    settings: tuple[Any, ...],
) -> tirx.PrimFunc:
    kernel, tensors = KernelBuilder(write.__name__, target), []
    for dtype, rank in kinds:
        memory = kernel.memory_parameter(dtype)
        offset, *sizes = (kernel.scalar_parameter() for _ in range(1 + 2 * rank))
        tensors.append(Tensor(memory, offset, tuple(sizes[:rank]), tuple(sizes[rank:])))
    write(kernel, *tensors, *settings)
    return kernel.finish().function


def with_dense_rows(tensor: Tensor) -> Tensor:
    return Tensor(tensor.memory, tensor.offset, tensor.shape, (*tensor.strides[:-1], 1))


def copy_weights(target: Target, source: View, output: View) -> Kernel:
    """Copy between any two layouts, with broadcasting, and cast to the output's type."""
    order = output.order
    views = collapse([view.transpose(order) for view in (output, source.broadcast(output.shape))])
    while views[0].rank < _COPY_RANK:
        views = [view.insert_axis(0) for view in views]
    return generic_kernel(_copy_weights, target, views)


def _copy_weights(kernel: KernelBuilder, output: Tensor, source: Tensor) -> None:
    with (
        kernel.parallel(output.shape[:-2], ENOUGH_WORK) as outer,
        nested(kernel, output.shape[-2:]) as inner,
    ):
        index = [*outer, *inner]
        output.store(index, cast(source.load(index), output.memory.dtype))


def widen_weights(target: Target, codes: View, zeros: View, scales: View, output: View) -> Kernel:
    """Write ``(codes - zeros) * scales``. Codes of type uint16 hold bfloat16.

    The codes and the output are dense ``(outer, channels, inner)``, and the others ``(channels,)``.
    """
    along_channels = output.shape[2] == 1 < output.shape[1]
    if along_channels:
        output, codes = (view.transpose((0, 2, 1)) for view in (output, codes))
    return generic_kernel(_widen_weights, target, [output, codes, zeros, scales], along_channels)


def _widen_weights(
    kernel: KernelBuilder,
    output: Tensor,
    codes: Tensor,
    zeros: Tensor,
    scales: Tensor,
    along_channels: bool,
) -> None:
    output, codes, zeros, scales = map(with_dense_rows, (output, codes, zeros, scales))
    *rows, length = output.shape
    counts = [*rows, ceil_div(length, _TASK_ELEMENTS)]
    with kernel.parallel(counts, ENOUGH_WORK) as (outer, row, block):
        start, count = kernel.block_of(block, _TASK_ELEMENTS, length)

        def widen(at: Index, lanes: int) -> None:
            index = [outer, row, start + at]
            value = codes.load(index, lanes)
            if codes.memory.dtype == "uint16":
                bits = cast(value, "uint32") << constant(16, "uint32", lanes)
                value = reinterpret(bits, "float32")
            zero, scale = (
                each.load([start + at], lanes) if along_channels else splat(each.load([row]), lanes)
                for each in (zeros, scales)
            )
            output.store(index, cast((cast(value, "float32") - zero) * scale, output.memory.dtype))

        kernel.for_vectors(count, length, kernel.lanes("float32"), widen)


def pack_weights(target: Target, source: View, output: View) -> Kernel:
    """Gather filters into panels, and pad the last panel with zeros.

    The source is ``(batch, filters, chunks, rows, columns, channels)``, and the output is a dense
    ``(batch, panels, chunks, rows, columns, channels, panel)``.
    """
    return generic_kernel(_pack_weights, target, [output, source])


def _pack_weights(kernel: KernelBuilder, output: Tensor, source: Tensor) -> None:
    output, dtype = with_dense_rows(output), source.memory.dtype
    lanes = min(kernel.lanes(dtype), _MAX_GATHERED_LANES)
    steps, width = output.shape[3:6], output.shape[6]
    with kernel.parallel(output.shape[:3], ENOUGH_WORK) as (batch, panel, chunk):
        first, count = kernel.let(panel * width), source.shape[1]
        vectors = kernel.let(tirx.truncdiv(minimum(count - first, width), lanes))

        def read(at: Index, step: Sequence[Index], lanes: int, stride: Index) -> Expr:
            offset = kernel.let(source.offset_of([batch, at, chunk, *step]))
            return source.memory.load(offset, lanes, stride)

        def write(at: Index, step: Sequence[Index], value: Expr) -> None:
            output.store([batch, panel, chunk, *step, at], value)

        def copy_rows() -> None:
            with nested(kernel, [*steps, vectors]) as (*step, vector):
                write(vector * lanes, step, read(first + vector * lanes, step, lanes, 1))

        def gather_columns() -> None:
            with nested(kernel, [vectors, *steps]) as (vector, *step):
                value = read(first + vector * lanes, step, lanes, source.strides[1])
                write(vector * lanes, step, value)

        kernel.branch(equal(source.strides[1], 1), copy_rows, gather_columns)
        with (
            kernel.loop(width - vectors * lanes, vectors * lanes) as at,
            nested(kernel, steps) as step,
        ):
            value = read(minimum(first + at, count - 1), step, 1, 1)
            write(at, step, select(first + at < count, value, constant(0, dtype)))


def transform_weights(target: Target, matrix: View, source: View, output: View) -> Kernel:
    """Write ``matrix @ source``, summed in float64. Both are dense ``(batch, rows, columns)``."""
    return generic_kernel(_transform_weights, target, [output, matrix, source])


def _transform_weights(
    kernel: KernelBuilder, output: Tensor, matrix: Tensor, source: Tensor
) -> None:
    output, source = with_dense_rows(output), with_dense_rows(source)
    images, height, length = output.shape

    def mix(image: Index, rows: Sequence[Index], start: Index, at: Index, lanes: int) -> None:
        sums = [kernel.register(constant(0, "float64", lanes)) for _ in rows]
        with kernel.loop(source.shape[1]) as term:
            value = kernel.let(cast(source.load([image, term, start + at], lanes), "float64"))
            for row, total in zip(rows, sums, strict=True):
                total.set(value * splat(matrix.load([row, term]), lanes) + total.get())
        for row, total in zip(rows, sums, strict=True):
            output.store([image, row, start + at], cast(total.get(), output.memory.dtype))

    with (
        kernel.parallel([images, ceil_div(length, _TASK_ELEMENTS)], ENOUGH_WORK) as (image, block),
        kernel.loop(ceil_div(height, _MIXED_ROWS)) as group,
    ):
        start, count = kernel.block_of(block, _TASK_ELEMENTS, length)
        # A last group that is short computes its last row again.
        rows = [
            kernel.let(minimum(group * _MIXED_ROWS + row, height - 1)) for row in range(_MIXED_ROWS)
        ]
        lanes = 4 * kernel.lanes("float64")
        kernel.for_vectors(count, length, lanes, partial(mix, image, rows, start))


def write_text(target: Target, name: str, text: str) -> Kernel:
    """Build ``name(threads, buffer, capacity)``, which works like snprintf on a fixed text."""
    kernel = KernelBuilder(name, target)
    buffer, capacity = kernel.memory_parameter("uint8"), kernel.scalar_parameter()
    operands = buffer.address(0), capacity, StringImm("%s"), StringImm(text)
    return kernel.finish(tirx.call_extern("int32", "snprintf", *operands))
