"""Matrix products and wide convolutions that trade some of their multiplications for additions.

Winograd's inner-product identity sums a *pair* of products with one multiplication:

    a0 * b0 + a1 * b1 = (a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1

The last two *terms* depend on one operand each, so they are summed once for each row and filter.
Where adders work beside the FMA units, a mix of pairs and plain products beats the FMA peak.

The additions would lose the smaller operand's digits, so both operands are first *balanced*:
filters, channels and rows are scaled by powers of two until their root mean squares are near 1.
Every input of a row still adds its rounding error to every result, even where its weight is zero.
Sparse weights, and rows that a few inputs dominate, are therefore left to plain products.

Tiles, panels, chunks and bands are as in `convolution`, except that a band is a run of *rows* of
the product, each of which holds one output pixel's whole window, as in im2col.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tvm import tirx

from compiler.graph.dims import Dim, Shape, ceil_div, estimate, is_static, product, round_up
from compiler.kernels.builder import Kernel, KernelBuilder, nested
from compiler.kernels.common.coordinates import rounded
from compiler.kernels.cpu.microkernel import (
    Accumulators,
    cache_line_elements,
    multiply_add,
    unroll_factor,
    zeroed_tile,
)
from compiler.kernels.epilogue import Epilogue, EpilogueWriter
from compiler.kernels.expressions import (
    Expr,
    Index,
    all_of,
    as_index,
    cast,
    constant,
    equal,
    lanes_of,
    maximum,
    minimum,
    reinterpret,
    select,
    slice_vector,
    splat,
)
from compiler.kernels.views import View
from compiler.kernels.window import POINTWISE, Window2D
from compiler.targets import Target

PAIRED_KERNEL = "paired_product"
# The channels that one iteration of the innermost loop sums.
STEP = 8
# A panel has two vectors. Even pairs use the identity in the first, and odd pairs in the second.
VECTORS = 2
# Fewer rows than this would not pay for reading the weights.
_MIN_ROWS = 40
_FLOAT = "float32"
# Two rows of weights and two inputs are in registers beside the accumulators.
_OPERAND_REGISTERS = 2 * VECTORS + 2
# The epilogue takes this many rows at a time. A tile is a whole strip or half of one.
_STRIP = 10
# The limits of a band's rows. Within them, its size follows the L2 cache.
_BAND_ROWS = 65, 130
# Outside this range, a row's mean square may have overflowed or underflowed.
_MEAN_SQUARES = 1e-30, 1e30
# This bounds a band's scratch memory.
_MAX_DEPTH = 1 << 15
# The measured gain over direct convolution, and in multiply-adds what packing costs for each input
# and what starting and scaling cost for each output.
_SPEEDUP, _PACKING_COST, _TILE_COST = 1.16, 10, 10
_EXPONENT_BIAS, _MANTISSA_BITS = 127, 23


@dataclass(frozen=True)
class PairedPlan:
    """The block sizes of one product."""

    lanes: int
    # The rows of a tile, and those of the last tile. A dynamic last tile is padded instead.
    rows: int
    last_rows: int
    # The most rows in a band, and the channels in a chunk.
    band: int
    chunk: int
    # In a batch all rows round alike, so that an image's place does not change its result.
    is_batched: bool

    @property
    def panel(self) -> int:
        return self.lanes * VECTORS

    def first_full_row(self, rows: int) -> int:
        """Return the row of a tile from which on all products are paired, instead of half.

        A third of the rows evens out the units' work, but a tiny tile waits on its accumulators.
        """
        if self.is_batched:
            return rows
        return rows - rows // 3 if rows > 2 else 0


class PairedWeights(NamedTuple):
    """Balanced weights, as ``(panels, k, panel)``, with what restores and completes their sums."""

    panels: View
    channel_scales: View
    filter_scales: View
    # The share of a row's sum of squares that each lane must hold for the row to be paired.
    least_share: View
    # The negated terms of the even pairs and of the odd ones, as ``(panels, 2, panel)``.
    filter_terms: View
    # One byte, which is 1, or 0 on a processor where plain products are faster.
    has_adders: View


def plan_paired(target: Target, rows: Dim, weights: Shape, is_batched: bool) -> PairedPlan | None:
    """Choose the block sizes, or return None if direct convolution would be faster.

    ``weights`` is the static shape ``(filters, channels, kernel rows, kernel columns)``.
    """
    filters, depth, height = weights[0], product(weights[1:]), estimate(rows)
    if weights[1] % STEP or height < _MIN_ROWS or not filters or not 0 < depth <= _MAX_DEPTH:
        return None
    has_room = target.vector_registers >= _STRIP * VECTORS + _OPERAND_REGISTERS
    tile = _STRIP if has_room else _STRIP // 2
    fewest, most = _BAND_ROWS
    band = min(max(target.l2_bytes * 5 // 8 // (4 * depth), fewest), most)
    chunk = max(target.l1_bytes // 2 // (VECTORS * target.vector_bytes), STEP)
    plan = PairedPlan(
        lanes=target.vector_bytes // 4,
        rows=tile,
        last_rows=(rows % tile if is_static(rows) else 0) or tile,
        band=_even_part(rows if is_static(rows) else band, band, tile),
        chunk=_even_part(depth, chunk, STEP),
        is_batched=is_batched,
    )
    padding = round_up(filters, plan.panel) / filters
    overhead = 1 + _PACKING_COST / filters + _TILE_COST / depth
    return plan if padding * overhead < _SPEEDUP else None


def _even_part(total: int, limit: int, unit: int) -> int:
    """Return the multiple of ``unit`` that splits ``total`` into even parts of about ``limit``."""
    return int(round_up(ceil_div(total, ceil_div(total, limit)), unit))


def paired_product(
    target: Target,
    plan: PairedPlan,
    source: View,
    weights: PairedWeights,
    window: Window2D,
    pixels: Sequence[Dim],
    epilogue: Epilogue,
    gates: View | None = None,
) -> Kernel:
    """Build the kernel.

    The source is ``(*batch, height, width, channels)``, with a multiple of `STEP` channels. The
    output is ``(rows, filters)``, and its rows stand for the batch, height and width in ``pixels``.
    The source is multiplied by ``gates``, which have its shape.
    """
    kernel = KernelBuilder(PAIRED_KERNEL, target)
    band = _Band(kernel, plan, source, weights, window, pixels, gates)
    _PairedProduct(kernel, plan, band, weights, epilogue).write()
    return kernel.finish()


class _Band:
    """Packs and balances the left operand's rows."""

    def __init__(
        self,
        kernel: KernelBuilder,
        plan: PairedPlan,
        source: View,
        weights: PairedWeights,
        window: Window2D,
        pixels: Sequence[Dim],
        gates: View | None,
    ) -> None:
        self.kernel, self.plan, self.window = kernel, plan, window
        self.source = kernel.bind(source)
        self.gates = gates and kernel.bind(gates)
        self.channel_scales = kernel.bind(weights.channel_scales)
        self.least_share = kernel.bind(weights.least_share)
        self.has_adders = kernel.bind(weights.has_adders)
        self.pixels = [kernel.size(size) for size in pixels]
        self.paddings = [kernel.size(axis.padding) for axis in window]
        self.may_be_padded = window != POINTWISE or tuple(pixels) != source.shape[:-1]
        self.depth = weights.panels.shape[1]
        self.chunks = ceil_div(self.depth, plan.chunk)

    def allocate(self) -> None:
        plan, scratch = self.plan, self.kernel.scratch
        self.row = scratch(_FLOAT, self.depth)
        self.scales = scratch(_FLOAT, plan.band)
        self.terms = scratch(_FLOAT, plan.band * VECTORS)
        self.is_paired = scratch("uint8", plan.band // plan.rows)
        # By chunk, tile, step, row and channel, which is the order in which they are read.
        self.values = scratch(_FLOAT, self.chunks * plan.band * plan.chunk)

    def offset_of(self, chunk: Index, tile: Index) -> Index:
        return (chunk * self.plan.band + tile * self.plan.rows) * self.plan.chunk

    def steps_of(self, chunk: Index) -> tuple[Index, Index]:
        """Return a chunk's first step and its number of steps."""
        return self.kernel.block_of(chunk, self.plan.chunk // STEP, self.depth // STEP)

    def pack(self, top: Index, rows: Index) -> None:
        """Pack ``rows`` rows from ``top``. The last is repeated until its tile is whole."""
        kernel, plan = self.kernel, self.plan
        with kernel.loop(ceil_div(rows, plan.rows)) as tile:
            self.is_paired.store(tile, self.has_adders.load([0]))
            whole, last = (as_index(plan.first_full_row(n)) for n in (plan.rows, plan.last_rows))
            first_full = kernel.let(select(as_index(tile + 1) * plan.rows > rows, last, whole))
            with kernel.loop(plan.rows) as row:
                number = kernel.let(tile * plan.rows + row)
                squares, products = self._gather(top + kernel.let(minimum(number, rows - 1)))
                inverse = self._balance(tile, number, squares)
                self._store_terms(
                    number, row >= first_full, products * splat(inverse * inverse, STEP)
                )
                self._store_row(tile, row, inverse)

    def _gather(self, row: Index) -> tuple[Expr, Expr]:
        """Copy a row's window to ``self.row``, and scale its channels.

        Return, lane by lane, the sums of its squares and of the products within its pairs.
        """
        kernel, source = self.kernel, self.source
        height, width, channels = source.shape[-3:]
        *batch, top, left = kernel.unravel(row, self.pixels)
        zero, unroll = constant(0, _FLOAT, STEP), unroll_factor(channels // STEP)
        squares, products = kernel.register(zero), kernel.register(zero)
        with nested(kernel, [axis.kernel_size for axis in self.window]) as offsets:
            places = zip((top, left), self.window, offsets, self.paddings, strict=True)
            y, x = (kernel.let(at * a.stride + n * a.dilation - pad) for at, a, n, pad in places)
            start = kernel.let((offsets[0] * self.window[1].kernel_size + offsets[1]) * channels)

            def copy_vector(at: Index) -> Expr:
                scale = self.channel_scales.load([start + at], STEP)
                value = source.load([*batch, y, x, at], STEP)
                if self.gates:
                    value = value * self.gates.load([*batch, y, x, at], STEP)
                value = kernel.let(value * scale)
                self.row.store(start + at, value)
                return value

            def copy() -> None:
                with kernel.loop(channels // STEP // unroll) as block:
                    values = [copy_vector((block * unroll + n) * STEP) for n in range(unroll)]
                    partners = [tirx.Shuffle([v], [n ^ 1 for n in range(STEP)]) for v in values]
                    squares.set(squares.get() + self._dot(values, values))
                    products.set(products.get() + self._dot(values, partners))

            def clear() -> None:
                with kernel.loop(channels // STEP) as step:
                    self.row.store(start + step * STEP, zero)

            inside = all_of(y >= 0, y < height, x >= 0, x < width)
            kernel.branch(inside if self.may_be_padded else True, copy, clear)
        return squares.get(), products.get()

    def _dot(self, left: Sequence[Expr], right: Sequence[Expr]) -> Expr:
        total = self.kernel.let(left[0] * right[0])
        for a, b in zip(left[1:], right[1:], strict=True):
            total = self.kernel.let(a * b + total)
        return total

    def _folded(
        self, vector: Expr, lanes: int, join: Callable[[Expr, Expr], Expr] = operator.add
    ) -> Expr:
        """Join a vector's halves until ``lanes`` are left."""
        vector = self.kernel.let(vector)
        while (half := lanes_of(vector) // 2) >= lanes:
            low, high = slice_vector(vector, 0, half), slice_vector(vector, half, half)
            vector = self.kernel.let(join(low, high))
        return vector

    def _balance(self, tile: Index, number: Index, squares: Expr) -> Expr:
        """Store a row's scale, and return its inverse.

        A row that has no usable scale keeps its size, and its tile takes plain products. Zeros,
        infinities and NaN thus give what they give in any other kernel. So does a row that a few
        inputs dominate, which shows in a lane that holds none of them.
        """
        let = self.kernel.let
        total = self._folded(squares, 1)
        mean = let(total * constant(1 / self.depth, _FLOAT))
        is_even = self._folded(squares, 1, minimum) >= total * self.least_share.load([0])
        lowest, highest = (constant(limit, _FLOAT) for limit in _MEAN_SQUARES)
        is_usable = let(all_of(mean > lowest, mean < highest, is_even))
        self.is_paired.store(tile, select(is_usable, self.is_paired.load(tile), 0))
        # Half the exponent gives a power of two near the square root.
        halved = (reinterpret(mean, "int32") >> _MANTISSA_BITS + 1) + (_EXPONENT_BIAS + 1) // 2
        exponent = let(select(is_usable, halved, _EXPONENT_BIAS))
        self.scales.store(number, reinterpret(exponent << _MANTISSA_BITS, _FLOAT))
        return let(reinterpret(2 * _EXPONENT_BIAS - exponent << _MANTISSA_BITS, _FLOAT))

    def _store_terms(self, number: Index, is_full: Expr, products: Expr) -> None:
        """Store the term that each of a row's two accumulators must subtract."""
        pairs = self._folded(products, 2 * VECTORS)
        own, other = (self.kernel.let(tirx.Shuffle([pairs], at)) for at in ([0, 2], [2, 0]))
        self.terms.store(number * VECTORS, select(is_full, own + other, own))

    def _store_row(self, tile: Index, row: Index, inverse: Expr) -> None:
        kernel = self.kernel
        with kernel.loop(self.chunks) as chunk:
            first, steps = self.steps_of(chunk)
            start = kernel.let(self.offset_of(chunk, tile) + row * STEP)
            with kernel.loop(steps) as step:
                value = self.row.load((first + step) * STEP, STEP) * splat(inverse, STEP)
                self.values.store(start + step * (self.plan.rows * STEP), value)


@dataclass(frozen=True)
class _Block:
    """One chunk of one panel, for the band of ``rows`` rows from ``top``."""

    top: Index
    rows: Index
    panel: Index
    chunk: Index
    # The elements of the next block's weights that each iteration prefetches.
    share: Index


class _PairedProduct:
    """Writes the loops. Outermost first: band, panel, chunk, strip, tile, step."""

    def __init__(
        self,
        kernel: KernelBuilder,
        plan: PairedPlan,
        band: _Band,
        weights: PairedWeights,
        epilogue: Epilogue,
    ) -> None:
        self.kernel, self.plan, self.band = kernel, plan, band
        self.weights = kernel.bind(weights.panels)
        self.filter_scales = kernel.bind(weights.filter_scales)
        self.filter_terms = kernel.bind(weights.filter_terms)
        self.writer = EpilogueWriter(kernel, epilogue)
        self.work = product([epilogue.output.size, band.depth])

    def write(self) -> None:
        kernel, plan, band = self.kernel, self.plan, self.band
        height, panels = self.writer.output.shape[0], self.weights.shape[0]
        tiles, bands = kernel.let(ceil_div(height, plan.rows)), self._count_bands(height)
        with kernel.share(bands * panels, self.work) as (first_task, tasks):
            band.allocate()
            waiting = plan.band if band.chunks > 1 else _STRIP
            self.sums = kernel.scratch(_FLOAT, waiting * plan.panel)
            with kernel.loop(tasks, first_task) as task:
                number, panel = kernel.unravel(task, [bands, panels])
                first, stop = (kernel.quotient(n * tiles, bands) for n in (number, number + 1))
                top = kernel.let(first * plan.rows)
                rows = kernel.let(minimum(stop * plan.rows, height) - top)
                # A thread's tasks are consecutive, so it packs a band once for all panels.
                with kernel.when(equal(minimum(panel, task - first_task), 0)):
                    band.pack(top, rows)
                share = kernel.quotient(STEP * plan.panel - 1, stop - first) + 1
                with kernel.loop(band.chunks) as chunk:
                    self._block(_Block(top, rows, panel, chunk, share))

    def _count_bands(self, height: Index) -> Index:
        """Give each thread whole bands while they stay tall enough, so rows are packed once."""
        threads, needed = self.kernel.threads, as_index(ceil_div(height, self.plan.band))
        even = self.kernel.quotient(needed + threads - 1, threads) * threads
        return self.kernel.let(maximum(minimum(even, as_index(height // _MIN_ROWS)), needed))

    def _block(self, block: _Block) -> None:
        kernel, plan = self.kernel, self.plan
        is_last = equal(block.chunk, self.band.chunks - 1)
        with kernel.loop(ceil_div(block.rows, _STRIP)) as strip:
            start, rows = kernel.block_of(strip, _STRIP, block.rows)
            sums = start * plan.panel if self.band.chunks > 1 else 0
            with kernel.when(is_last), kernel.loop(rows, block.top + start) as row:
                self._prefetch_epilogue(row, block.panel)
            with kernel.loop(ceil_div(rows, plan.rows)) as part:
                tile = kernel.let(strip * (_STRIP // plan.rows) + part)
                place = kernel.let(sums + part * (plan.rows * plan.panel))
                self._tile(block, tile, place)
            with kernel.when(is_last):
                self._write_strip(block, start, rows, sums)

    def _prefetch_epilogue(self, row: Index, panel: Index) -> None:
        for tensor in (self.writer.output, *self.writer.operands):
            if equal(tensor.strides[0], 0) is not True:
                for ahead in range(0, self.plan.panel, cache_line_elements(tensor)):
                    tensor.memory.prefetch(tensor.offset_of([row, panel * self.plan.panel + ahead]))

    def _tile(self, block: _Block, tile: Index, sums: Index) -> None:
        kernel, plan = self.kernel, self.plan
        add = partial(self._accumulate, block, tile, sums)
        is_whole = plan.last_rows == plan.rows or (tile + 1) * plan.rows <= block.rows
        whole, last = (partial(add, rows, paired=True) for rows in (plan.rows, plan.last_rows))
        kernel.branch(
            self.band.is_paired.load(tile) != 0,
            partial(kernel.branch, is_whole, whole, last),
            partial(add, plan.rows, paired=False),
        )

    def _accumulate(self, block: _Block, tile: Index, sums: Index, rows: int, paired: bool) -> None:
        """Add one chunk to a tile. Between chunks, the partial sums wait in scratch memory."""
        kernel, plan = self.kernel, self.plan
        accumulators = zeroed_tile(kernel, _FLOAT, rows, VECTORS, plan.lanes)
        flat = [acc for row in accumulators for acc in row]

        def begin() -> None:
            if paired:
                self._start_from_terms(accumulators, tile, block.panel)

        def resume() -> None:
            for number, acc in enumerate(flat):
                acc.set(self.sums.load(sums + number * plan.lanes, plan.lanes))

        kernel.branch(equal(block.chunk, 0), begin, resume)
        first, steps = self.band.steps_of(block.chunk)
        inputs = kernel.let(self.band.offset_of(block.chunk, tile))
        weights = kernel.let(self.weights.offset_of([block.panel, first * STEP, 0]))
        size, line = STEP * plan.panel, cache_line_elements(self.weights)
        # The flag is 1 here. Hiding the strides behind it makes LLVM advance two pointers, where it
        # would otherwise use indexed loads, which slow this loop by 2%.
        one = kernel.let(cast(self.band.is_paired.load(tile), "int64")) if paired else 1
        add = self._add_pairs if paired else self._add_products
        with kernel.loop(steps) as step:
            ahead = weights + steps * size + (tile * steps + step) * block.share
            for at in range(0, size * plan.rows // _MIN_ROWS, line):
                self.weights.memory.prefetch(ahead + at)
            done = kernel.let(step * one)
            add(accumulators, inputs + done * (plan.rows * STEP), weights + done * size)
        for number, acc in enumerate(flat):
            self.sums.store(sums + number * plan.lanes, acc.get())

    def _start_from_terms(self, accumulators: Accumulators, tile: Index, panel: Index) -> None:
        plan, let = self.plan, self.kernel.let
        for vector in range(VECTORS):
            own, other = (
                let(self.filter_terms.load([panel, parity, vector * plan.lanes], plan.lanes))
                for parity in (vector, 1 - vector)
            )
            for row, accs in enumerate(accumulators):
                filters = own if row < plan.first_full_row(len(accumulators)) else own + other
                term = self.band.terms.load((tile * plan.rows + row) * VECTORS + vector)
                accs[vector].set(filters - splat(term, plan.lanes))

    def _add_products(self, accumulators: Accumulators, inputs: Index, weights: Index) -> None:
        plan, band = self.plan, self.band.values
        for k in range(STEP):
            values = [band.load(inputs + row * STEP + k) for row in range(plan.rows)]
            start = weights + k * plan.panel
            multiply_add(self.kernel, accumulators, values, self.weights.memory, start)

    def _add_pairs(self, accumulators: Accumulators, inputs: Index, weights: Index) -> None:
        plan, let, band = self.plan, self.kernel.let, self.band.values

        def weights_of(k: int) -> list[Expr]:
            starts = range(k * plan.panel, (k + 1) * plan.panel, plan.lanes)
            return [let(self.weights.memory.load(weights + at, plan.lanes)) for at in starts]

        for pair in range(STEP // 2):
            ks, own = (2 * pair, 2 * pair + 1), pair % 2
            b0, b1 = map(weights_of, ks)
            for row, accs in enumerate(accumulators):
                a0, a1 = (let(splat(band.load(inputs + row * STEP + k), plan.lanes)) for k in ks)
                # In this order each sum can overwrite an operand, so no further register is needed.
                for vector in (1 - own, own):
                    acc = accs[vector]
                    if vector != own and row < plan.first_full_row(len(accumulators)):
                        acc.set(a0 * b0[vector] + acc.get())
                        acc.set(a1 * b1[vector] + acc.get())
                        continue
                    left, right = let(a0 + b1[vector]), let(a1 + b0[vector])
                    # Without a fence, LLVM moves the accumulator to another register, and spills.
                    acc.set(left * right + rounded(self.kernel, acc.get()))

    def _write_strip(self, block: _Block, start: Index, rows: Index, sums: Index) -> None:
        kernel, plan = self.kernel, self.plan
        filters = self.writer.output.shape[-1]
        first, count = kernel.block_of(block.panel, plan.panel, filters)

        def write(at: Index, lanes: int) -> None:
            def result(row: Index, lane: int, count: int) -> Expr:
                total = self.sums.load(sums + row * plan.panel + at + lane, count)
                scaled = kernel.let(total * self.filter_scales.load([first + at + lane], count))
                return scaled * splat(self.band.scales.load(start + row), count)

            self.writer.write_row([block.top + start, first + at], rows, lanes, result)

        kernel.for_vectors(count, filters, plan.panel, write)
