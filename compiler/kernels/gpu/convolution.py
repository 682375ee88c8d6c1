"""Convolution as an implicit GEMM: a tiled product of pixels by filters.

Grouped and transposed convolutions and matrix products run through this kernel too, as views. The
reduction axis K covers the window's rows, columns and channels. A thread block keeps its tile's
accumulators in registers and steps along K. While it multiplies one step from shared memory, the
loads for the next step are already in flight.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tvm import tirx

from compiler.graph import dims
from compiler.graph.dims import Dim, ceil_div, estimate, is_static, product
from compiler.kernels.builder import Kernel, product_of
from compiler.kernels.epilogue import Epilogue, EpilogueWriter
from compiler.kernels.expressions import Expr, Index, all_of, cast, constant, minimum, slice_vector
from compiler.kernels.gpu.builder import GpuBuilder
from compiler.kernels.memory import Memory, Tensor
from compiler.kernels.views import View, collapse
from compiler.kernels.window import POINTWISE, Window2D, window_area
from compiler.targets import Gpu, Target

_WARP = 32
# The number of 32-bit words in one vector load.
VECTOR_WORDS = 4
_TILE_SIDES = (16, 32, 64, 128)
_MIN_ACCUMULATORS, _MAX_ACCUMULATORS = 4, 32
_MAX_FILTERS = 64
_WORDS = (16, 32)
# Loading one element of a tile costs about this many multiply-adds, in fp32 and in fp16.
_LOAD_COST = {False: 12, True: 48}


@dataclass(frozen=True)
class GpuConvolutionPlan:
    """The tile of ``pixels`` by ``filters`` that one thread block computes.

    In shared memory, one step of K for a pixel or a filter is a row of ``words`` 32-bit words.
    """

    pixels: int
    filters: int
    words: int
    # Whether a word holds two fp16 values, for tensor cores, rather than one float.
    fp16: bool

    @property
    def k_per_step(self) -> int:
        return 2 * self.words if self.fp16 else self.words

    @property
    def pitch(self) -> int:
        """The words from one row to the next, padded so that rows start in different banks."""
        return self.words + VECTOR_WORDS


def fitting_tiles(gpu: Gpu) -> list[tuple[int, int]]:
    """Return the tiles that give each thread neither too few nor too many accumulators."""
    return [
        (rows, columns)
        for rows, columns in itertools.product(_TILE_SIDES, repeat=2)
        if columns <= _MAX_FILTERS
        and _MIN_ACCUMULATORS <= rows * columns // gpu.block_threads <= _MAX_ACCUMULATORS
    ]


def plan_gpu_convolution(
    gpu: Gpu, batch: Dim, pixels: Dim, filters: Dim, k: Dim, fp16: bool
) -> GpuConvolutionPlan:
    """Choose the tile. Large tiles load the least, and small ones keep more of the GPU busy."""
    batch, pixels, filters, k = (max(estimate(n), 1) for n in (batch, pixels, filters, k))

    def blocks(tile: tuple[int, int]) -> int:
        return int(batch * ceil_div(pixels, tile[0]) * ceil_div(filters, tile[1]))

    def cost(tile: tuple[int, int]) -> float:
        waves = max(blocks(tile) / gpu.busy_blocks, 1)
        return waves * (tile[0] * tile[1] + _LOAD_COST[fp16] * sum(tile))

    tile = min(fitting_tiles(gpu), key=cost)
    # A small tile is bound by memory latency, so it takes fewer and longer steps.
    is_deep = sum(tile) <= gpu.block_threads // 2 and k >= 8 * _WORDS[-1]
    return GpuConvolutionPlan(*tile, _WORDS[is_deep], fp16)


class _KIndex(NamedTuple):
    """A position along K: whether it is within K, and its window row, column and channel."""

    exists: Expr | bool
    row: Index
    column: Index
    channel: Index


# For a position along K, returns whether the element exists (is not padding), and its offset.
_Locate = Callable[[_KIndex], tuple[Expr | bool, Index]]


def _k_decoder(
    kernel: GpuBuilder, window: Window2D, channels: Index, step: int
) -> Callable[[Index], _KIndex]:
    """Return the function that decodes a position along K, which is read ``step`` at a time."""
    extents = [window[0].kernel_size, window[1].kernel_size, channels]
    count = extents[0] * extents[1] * channels
    has_no_tail = isinstance(count, int) and count % step == 0

    def decode_k(number: Index) -> _KIndex:
        number = kernel.let(number)
        if extents[:2] == [1, 1]:
            return _KIndex(has_no_tail or number < count, 0, 0, number)
        return _KIndex(has_no_tail or number < count, *kernel.unravel(number, extents))

    return decode_k


def _has_aligned_vectors(view: View) -> bool:
    """Return whether every four channels form an aligned vector. Storages are always aligned."""
    numbers = (view.offset, view.shape[-1], *view.strides[:-1])
    return view.strides[-1] == 1 and all(
        dims.canonical(number - dims.floor_div(number, VECTOR_WORDS) * VECTOR_WORDS) == 0
        for number in numbers
    )


def _pixel_locator(
    kernel: GpuBuilder, source: Tensor, pixel: Sequence[Index], window: Window2D | None
) -> _Locate:
    """Locate the inputs of an output pixel. Without a window, that is the same source pixel."""
    if window is None:
        start = kernel.let(_offset(source, [*pixel, 0]))
        return lambda k: (k.exists, start + _int64(k.channel) * source.strides[-1])
    corner = [
        kernel.let(at * window_axis.stride - kernel.size(window_axis.padding))
        for at, window_axis in zip(pixel[-2:], window, strict=True)
    ]
    start = kernel.let(_offset(source, [*pixel[:-2], *corner, 0]))

    def locate(k: _KIndex) -> tuple[Expr | bool, Index]:
        down, across = k.row * window[0].dilation, k.column * window[1].dilation
        inside = [k.exists]
        for at, size in zip((corner[0] + down, corner[1] + across), source.shape[-3:-1]):
            inside += [at >= 0, at < size]
        steps = zip((down, across, k.channel), source.strides[-3:], strict=True)
        return all_of(*inside), start + sum(_int64(count) * stride for count, stride in steps)

    return locate


def _filter_locator(kernel: GpuBuilder, weights: Tensor, filter_index: Sequence[Index]) -> _Locate:
    return lambda k: (k.exists, _offset(weights, [*filter_index, k.channel, k.row, k.column]))


def _offset(tensor: Tensor, index: Sequence[Index]) -> Index:
    return tensor.offset_of([_int64(position) for position in index])


def _int64(position: Index) -> Expr:
    """Widen a position. Positions are computed in int32, but their offsets may not fit."""
    return cast(position, "int64")


class _TileLoader:
    """Copies one step of one operand's tile from global to shared memory, through registers.

    Adjacent threads load adjacent vectors of a row, so their loads coalesce. In an fp16 plan,
    floats are converted on the way.
    """

    def __init__(
        self, kernel: GpuBuilder, plan: GpuConvolutionPlan, thread: Expr, rows: int, memory: Memory
    ) -> None:
        self._kernel, self._plan, self._memory, self._rows = kernel, plan, memory, rows
        self._converts = plan.fp16 and memory.dtype == "float32"
        self.step = plan.k_per_step if self._converts else plan.words
        self.tile = kernel.shared("uint32" if plan.fp16 else "float32", rows * plan.pitch)
        vectors = self.step // VECTOR_WORDS
        first, self._vector = kernel.unravel(thread, [kernel.block_threads // vectors, vectors])
        self._own_rows = [first + at for at in range(0, rows, kernel.block_threads // vectors)]
        self._has_spare_threads = rows * vectors < kernel.block_threads
        zero = constant(0, memory.dtype)
        self._registers = [
            [kernel.register(zero) for _ in range(VECTOR_WORDS)] for _ in self._own_rows
        ]

    def set_source(
        self,
        first: Index,
        row_count: Index,
        locator: Callable[[Index], _Locate],
        decode_k: Callable[[Index], _KIndex],
        as_vectors: bool,
    ) -> None:
        """Set the rows to load, starting at ``first``. Rows past the end repeat the last one."""
        numbers = [self._kernel.let(minimum(first + row, row_count - 1)) for row in self._own_rows]
        self._locators = [locator(number) for number in numbers]
        self._decode_k, self._lanes = decode_k, VECTOR_WORDS if as_vectors else 1

    def load_to_registers(self, step: Index) -> None:
        kernel, lanes = self._kernel, self._lanes
        for start in range(0, VECTOR_WORDS, lanes):
            k = self._decode_k(step * self.step + self._vector * VECTOR_WORDS + start)
            for locate, own_registers in zip(self._locators, self._registers, strict=True):
                inside, offset = locate(k)
                registers = own_registers[start : start + lanes]
                for register in registers if inside is not True else ():
                    register.set(constant(0, self._memory.dtype))
                with kernel.when(inside):
                    # TVM emits a vector load only if it can prove that the offset is aligned.
                    aligned = kernel.let(offset >> 2) * VECTOR_WORDS if lanes > 1 else offset
                    loaded = kernel.let(self._memory.load(aligned, lanes))
                    for lane, register in enumerate(registers):
                        register.set(slice_vector(loaded, lane, 1))

    def store_to_shared(self) -> None:
        for row, own_registers in zip(self._own_rows, self._registers, strict=True):
            words = [register.get() for register in own_registers]
            if self._converts:
                pairs = words[:2], words[2:]
                words = [tirx.call_pure_extern("uint32", "pack_fp16", *pair) for pair in pairs]
            start = cast(row * self._plan.pitch + self._vector * len(words), "int32")
            with self._kernel.when(not self._has_spare_threads or row < self._rows):
                for at, word in enumerate(words):
                    self.tile.store(start + at, word)


# The shape that one tensor-core instruction multiplies (two instructions on sm_75).
_FRAGMENT_PIXELS, _FRAGMENT_FILTERS, _FRAGMENT_WORDS = 16, 8, 8
_MAX_INT32_PIXELS = 2**30

# An accumulator's pixel and filter in the tile, and a function that reads it.
_Accumulator = tuple[Index, Index, Callable[[], Expr]]


def gpu_convolution(
    target: Target,
    plan: GpuConvolutionPlan,
    source: View,
    weights: View,
    window: Window2D,
    batch: int,
    epilogue: Epilogue,
) -> Kernel:
    """Build the kernel.

    Images are ``(*batch, *pixels, channels)``, with ``batch`` leading axes. The weights come from
    `pack_for_gpu`, or are ``(*batch, filters, channels, rows, columns)`` if not constant.
    """
    kernel = GpuBuilder("convolution", target)
    output = epilogue.output
    pixels, filters = product(output.shape[batch:-1]), output.shape[-1]
    grid = [*output.shape[:batch], ceil_div(pixels, plan.pixels), ceil_div(filters, plan.filters)]
    (*item, down, across), thread = kernel.launch_blocks(grid, output.size)
    index_type = "int32" if is_static(pixels) and pixels < _MAX_INT32_PIXELS else "int64"
    first_pixel = kernel.let(cast(down * plan.pixels, index_type))
    first_filter = kernel.let(across * plan.filters)

    image, filter_tensor = kernel.bind(source), kernel.bind(weights)
    is_windowed = window != POINTWISE or source.shape[:-1] != output.shape[:-1]
    pixel_shape = [kernel.size(size) for size in output.shape[batch:-1]]
    decode_k = _k_decoder(kernel, window, image.shape[-1], plan.k_per_step)

    def locate_pixel(number: Index) -> _Locate:
        pixel = [*item, *kernel.unravel(number, pixel_shape)]
        return _pixel_locator(kernel, image, pixel, window if is_windowed else None)

    left = _TileLoader(kernel, plan, thread, plan.pixels, image.memory)
    left.set_source(
        first_pixel, kernel.size(pixels), locate_pixel, decode_k, _has_aligned_vectors(source)
    )
    right = _TileLoader(kernel, plan, thread, plan.filters, filter_tensor.memory)
    if weights.rank == batch + 2:
        right.set_source(
            first_filter,
            kernel.size(filters),
            lambda number: _pixel_locator(kernel, filter_tensor, [*item, number], None),
            _k_decoder(kernel, POINTWISE, filter_tensor.shape[-1], plan.words),
            as_vectors=True,
        )
    else:
        right.set_source(
            first_filter,
            kernel.size(filters),
            lambda number: _filter_locator(kernel, filter_tensor, [*item, number]),
            decode_k,
            as_vectors=False,
        )

    multiply, accumulators = (_with_tensor_cores if plan.fp16 else _with_fma)(
        kernel, plan, thread, left.tile, right.tile
    )
    steps = kernel.size(ceil_div(window_area(window) * source.shape[-1], plan.k_per_step))
    for loader in (left, right):
        loader.load_to_registers(constant(0, "int32"))
    with kernel.loop(steps) as step:
        for loader in (left, right):
            loader.store_to_shared()
        kernel.barrier()
        with kernel.when(step + 1 < steps):
            for loader in (left, right):
                loader.load_to_registers(
                    cast(step + 1, "int32" if isinstance(steps, int) else "int64")
                )
        multiply()
        kernel.barrier()

    corner = [*item, first_pixel, first_filter]
    _write_tile(kernel, plan, thread, accumulators, corner, epilogue)
    return kernel.finish()


def _with_fma(
    kernel: GpuBuilder, plan: GpuConvolutionPlan, thread: Expr, left: Memory, right: Memory
) -> tuple[Callable[[], None], list[_Accumulator]]:
    """Return the function that emits one step's FMAs, and the accumulators.

    A thread's pixels and filters are strided, so that adjacent threads read different banks.
    """
    down, across = _worker_grid(kernel.block_threads, plan.pixels, plan.filters)
    row, column = kernel.unravel(thread, [down, across])
    rows = [row + at for at in range(0, plan.pixels, down)]
    columns = [column + at for at in range(0, plan.filters, across)]
    accumulators = [[kernel.register(constant(0, "float32")) for _ in columns] for _ in rows]

    def multiply() -> None:
        with kernel.unrolled(plan.words // VECTOR_WORDS) as vector:

            def load(tile: Memory, line: Index) -> Expr:
                at = line * (plan.pitch // VECTOR_WORDS) + vector
                return kernel.let(tile.load(at * VECTOR_WORDS, VECTOR_WORDS))

            weights = [load(right, each) for each in columns]
            for each, line in zip(rows, accumulators, strict=True):
                values = load(left, each)
                for lane, (weight, acc) in itertools.product(
                    range(VECTOR_WORDS), zip(weights, line)
                ):
                    factors = slice_vector(values, lane, 1), slice_vector(weight, lane, 1)
                    acc.set(kernel.multiply_add(*factors, acc.get()))

    return multiply, [
        (each, other, acc.get)
        for each, line in zip(rows, accumulators, strict=True)
        for other, acc in zip(columns, line, strict=True)
    ]


def _with_tensor_cores(
    kernel: GpuBuilder, plan: GpuConvolutionPlan, thread: Expr, left: Memory, right: Memory
) -> tuple[Callable[[], None], list[_Accumulator]]:
    """Return the function that emits one step's tensor-core products, and the accumulators.

    A warp shares each fragment. A lane holds two pixels that are 8 apart, for two filters.
    """
    fragments = plan.pixels // _FRAGMENT_PIXELS, plan.filters // _FRAGMENT_FILTERS
    down, across = _worker_grid(kernel.block_threads // _WARP, *fragments)
    row, column, lane_group, lane_in_group = kernel.unravel(thread, [down, across, 8, 4])
    corners = [
        ((row + i) * _FRAGMENT_PIXELS, (column + j) * _FRAGMENT_FILTERS)
        for i in range(0, fragments[0], down)
        for j in range(0, fragments[1], across)
    ]
    sums = [kernel.scratch("float32", 4) for _ in corners]
    for fragment, at in itertools.product(sums, range(4)):
        fragment.store(at, constant(0, "float32"))

    def multiply() -> None:
        for word in range(0, plan.words, _FRAGMENT_WORDS):
            for (pixel, filter_index), fragment in zip(corners, sums, strict=True):
                starts = (left, pixel), (right, filter_index)
                operands = [tile.address(line * plan.pitch + word) for tile, line in starts]
                layout = plan.pitch, lane_group, lane_in_group
                kernel.call("multiply_fp16", fragment.address(0), *operands, *layout)

    return multiply, [
        (
            pixel + lane_group + at // 2 * 8,
            filter_index + lane_in_group * 2 + at % 2,
            partial(fragment.load, at),
        )
        for (pixel, filter_index), fragment in zip(corners, sums, strict=True)
        for at in range(4)
    ]


def _worker_grid(workers: int, rows: int, columns: int) -> tuple[int, int]:
    """Arrange workers in the grid that gives each the most nearly square part of a tile."""
    grids = [(1 << power, workers >> power) for power in range(workers.bit_length())]
    fitting = [(down, across) for down, across in grids if down <= rows and across <= columns]
    return min(fitting, key=lambda grid: rows // grid[0] + columns // grid[1])


def _write_tile(
    kernel: GpuBuilder,
    plan: GpuConvolutionPlan,
    thread: Expr,
    accumulators: list[_Accumulator],
    corner: list[Index],
    epilogue: Epilogue,
) -> None:
    """Apply the epilogue to the tile and store it.

    The accumulators pass through shared memory, so that stores coalesce and the epilogue's code
    appears only once.
    """
    pitch = plan.filters + 1
    results = kernel.shared("float32", plan.pixels * pitch)
    for pixel, filter_index, read in accumulators:
        results.store(pixel * pitch + filter_index, read())
    kernel.barrier()

    *item, first_pixel, first_filter = corner
    views = collapse(epilogue.views, len(item), epilogue.output.rank - 1)
    writer, output = EpilogueWriter(kernel, epilogue.with_views(views)), views[0]
    *pixel_shape, filters = writer.output.shape[len(item) :]
    with kernel.loop(plan.pixels * plan.filters // kernel.block_threads) as iteration:
        number = kernel.let(cast(iteration, "int32") * kernel.block_threads + thread)
        if output.order[-1] == output.rank - 1:
            row, column = kernel.unravel(number, [plan.pixels, plan.filters])
        else:
            column, row = kernel.unravel(number, [plan.filters, plan.pixels])
        # Rows past the end rewrite the last row's results. Avoiding a branch lets loads overlap.
        pixel = kernel.let(minimum(first_pixel + row, product_of(pixel_shape) - 1))
        filter_index = kernel.let(minimum(first_filter + column, filters - 1))
        place = [cast(at, "int64") for at in kernel.unravel(pixel, pixel_shape)]
        writer.write([*item, *place, filter_index], results.load(row * pitch + column), 1)
