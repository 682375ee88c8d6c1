"""Attention as one kernel, which never stores its matrix of scores.

Vectors of scores run along the queries. Softmax then needs no work across lanes, and the number of
keys need not fill a vector. The work is blocked for each level of the memory hierarchy:

- A *tile* of scores, or of results, is accumulated in registers.
- A *panel* is the queries of one tile of scores.
- A *block* is the keys whose scores, for one panel, stay in L1.
- A *band* is the panels whose queries and results stay in L2 while all the blocks pass by.

Softmax is the online one of FlashAttention: each query keeps its largest score and its sum of
exponentials so far, and its result is rescaled when a block raises the largest.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from tvm import tirx

from compiler.graph.dims import Dim, ceil_div, is_static, round_up
from compiler.kernels.builder import Kernel, KernelBuilder, product_of
from compiler.kernels.cpu.microkernel import (
    Accumulators,
    fits_in_registers,
    multiply_add,
    zeroed_tile,
)
from compiler.kernels.cpu.transpose import TRANSPOSED_ROWS, transpose_quads
from compiler.kernels.epilogue import Epilogue, EpilogueEvaluator, EpilogueWriter
from compiler.kernels.expressions import (
    Expr,
    Index,
    as_index,
    at_least,
    cast,
    concat_vectors,
    constant,
    maximum,
    minimum,
    slice_vector,
    splat,
)
from compiler.kernels.memory import Memory, Tensor
from compiler.kernels.transcendental import exp_of_nonpositive
from compiler.kernels.views import View
from compiler.targets import Target

_FLOAT, _FLOAT_BYTES = "float32", 4
_PANEL_VECTORS = 3
# With this many accumulators, a tile hides the latency of its multiply-adds.
_TILE_KEYS = 8
_UNROLLED_STEPS = 4
# This many exponentials are computed together, to hide the latency of each.
_INTERLEAVED_KEYS = 4
# The largest score starts finite, so that a first block of masked keys does not give NaN.
_LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class AttentionOperands:
    """The tensors of one attention, which all have the same batch axes."""

    # (*batch, queries, depth), (*batch, keys, depth) and (*batch, keys, width).
    query: View
    key: View
    value: View
    # The work between the first product and the softmax. Its output is never written. Its operands
    # are (*batch, panels, keys, queries of a panel).
    scores: Epilogue
    # Which queries get weights of 0: those whose softmax is NaN, or those that a view marks.
    zeroes_nan: bool
    zeroed: View | None
    # (*batch, queries, width).
    epilogue: Epilogue


def panel_queries(target: Target) -> int:
    """Return the number of queries in a panel."""
    return _PANEL_VECTORS * target.vector_bytes // _FLOAT_BYTES


def attention(target: Target, operands: AttentionOperands) -> Kernel:
    """Build the kernel. The depth and the width must be static."""
    kernel = KernelBuilder("attention", target)
    _Attention(kernel, _plan(target, operands), operands).write()
    return kernel.finish()


@dataclass(frozen=True)
class _Plan:
    lanes: int
    panel: int
    # The keys in a tile of scores, and the queries and vectors in a tile of results.
    score_rows: int
    result_rows: int
    result_vectors: int
    block_keys: int
    band_panels: int

    @property
    def chunk(self) -> int:
        """The columns in a tile of results."""
        return self.result_vectors * self.lanes


def _plan(target: Target, operands: AttentionOperands) -> _Plan:
    lanes, panel = target.vector_bytes // _FLOAT_BYTES, panel_queries(target)
    (queries, depth), (keys, width) = operands.query.shape[-2:], operands.value.shape[-2:]

    def cost_per_query(tile: tuple[int, int]) -> float:
        """A step is bound by its multiply-adds, its loads or its latency."""
        rows, vectors = tile
        step = max(rows * vectors, rows + vectors, _TILE_KEYS) + (rows + vectors) / 8
        return float(ceil_div(width, vectors * lanes) * step / rows)

    tiles = [
        (rows, n)
        for rows in (2, 3, 4, 6, 12)
        for n in (1, 2, 3, 4)
        if fits_in_registers(target, rows, n)
    ]
    score_rows = (
        n for n in range(1, _TILE_KEYS + 1) if fits_in_registers(target, n, _PANEL_VECTORS)
    )
    band_queries = target.l2_bytes // 3 // ((depth + width) * _FLOAT_BYTES)
    return _Plan(
        lanes,
        panel,
        max(score_rows),
        *min(tiles, key=cost_per_query),
        block_keys=_even_part(keys, target.l1_bytes // 2 // (panel * _FLOAT_BYTES), _TILE_KEYS),
        band_panels=_even_part(ceil_div(queries, panel), band_queries // panel, 1),
    )


def _even_part(total: Dim, limit: int, unit: int) -> int:
    """Return a multiple of ``unit`` up to ``limit`` that splits the total most evenly."""
    size = max(limit // unit, 1) * unit
    return int(round_up(ceil_div(total, ceil_div(total, size)), unit)) if is_static(total) else size


@dataclass(frozen=True)
class _Step:
    """One panel's work on one block."""

    batch: Sequence[Index]
    # The panel's number in its head and in its band, and how many queries it has.
    panel: Index
    slot: Index
    queries: Index
    first_key: Index
    keys: Index


class _Attention:
    """Writes the loops. Outermost first: head, band, block, panel, tile."""

    def __init__(self, kernel: KernelBuilder, plan: _Plan, operands: AttentionOperands) -> None:
        self.kernel = kernel
        self.plan = plan
        self.query, self.key, self.value = map(
            kernel.bind, (operands.query, operands.key, operands.value)
        )
        self.scoring = EpilogueEvaluator(kernel, operands.scores)
        self.zeroes_nan = operands.zeroes_nan
        self.zeroed = operands.zeroed and kernel.bind(operands.zeroed)
        self.writer = EpilogueWriter(kernel, operands.epilogue)
        *self.batch, self.queries, self.depth = self.query.shape
        self.keys, self.width = self.value.shape[-2:]
        self.chunks = ceil_div(self.width, plan.chunk)
        self.work = operands.query.size * operands.key.shape[-2] // plan.lanes

    def write(self) -> None:
        kernel, plan = self.kernel, self.plan
        panels = kernel.let(ceil_div(self.queries, plan.panel))
        with kernel.share(product_of([*self.batch, panels]), self.work) as (first, count):
            self._allocate()
            # A thread's run of panels may start and end in the middle of a head.
            position, stop = kernel.register(first), kernel.let(first + count)
            with kernel.loop_while(position.get() < stop):
                here = kernel.let(position.get() + 0)
                *batch, panel = kernel.unravel(here, [*self.batch, panels])
                length = kernel.let(minimum(minimum(panels - panel, stop - here), plan.band_panels))
                self._band(batch, panel, length)
                position.set(here + length)

    def _allocate(self) -> None:
        plan = self.plan
        self.packed_queries = self._scratch(plan.band_panels, self.depth, plan.panel)
        self.packed_keys = self._scratch(plan.block_keys, self.depth)
        self.packed_values = self._scratch(self.chunks, plan.block_keys, plan.chunk)
        self.scores = self._scratch(plan.block_keys, plan.panel)
        self.results = self._scratch(plan.band_panels * plan.panel, self.chunks * plan.chunk)
        self.largest = self._scratch(plan.band_panels * plan.panel)
        self.sums = self._scratch(plan.band_panels * plan.panel)
        # For the current panel: the largest scores with this block's, and the factors that result.
        self.new_largest = self._scratch(plan.panel)
        self.rescale = self._scratch(plan.panel)
        # Ragged tiles compute on the unused parts of these, where subnormals would be slow.
        self._fill(self.scores.memory, plan.block_keys * plan.panel, 0.0)
        self._fill(self.rescale.memory, plan.panel, 0.0)
        if self.width % plan.chunk:
            self._fill(self.packed_values.memory, self.chunks * plan.block_keys * plan.chunk, 0.0)

    def _scratch(self, *shape: int) -> Tensor:
        strides = tuple(product_of(shape[axis + 1 :]) for axis in range(len(shape)))
        return Tensor(self.kernel.scratch(_FLOAT, product_of(shape)), 0, shape, strides)

    def _fill(self, memory: Memory, count: Index, value: Expr | float) -> None:
        lanes = self.plan.lanes
        number = constant(value, _FLOAT) if isinstance(value, float) else value
        with self.kernel.loop(count // lanes) as vector:
            memory.store(vector * lanes, splat(number, lanes))

    def _band(self, batch: Sequence[Index], first_panel: Index, panels: Index) -> None:
        kernel, plan = self.kernel, self.plan
        first = kernel.let(first_panel * plan.panel)
        queries = kernel.let(minimum(self.queries - first, panels * plan.panel))
        self._pack_queries(batch, first, queries)
        self._fill(self.results.memory, panels * plan.panel * self.results.shape[1], 0.0)
        self._fill(self.largest.memory, panels * plan.panel, _LOWEST)
        # With no keys at all, the result is 0 / 1.
        no_keys = tirx.EQ(as_index(self.keys), as_index(0))
        self._fill(self.sums.memory, panels * plan.panel, cast(no_keys, _FLOAT))
        with kernel.loop(ceil_div(self.keys, plan.block_keys)) as block:
            first_key, keys = kernel.block_of(block, plan.block_keys, self.keys)
            self._pack_block(batch, first_key, keys)
            with kernel.loop(panels) as slot:
                count = kernel.let(minimum(queries - slot * plan.panel, plan.panel))
                step = _Step(batch, first_panel + slot, slot, count, first_key, keys)
                self._score(step)
                self._exponentiate(step)
                self._add_values(step)
        with kernel.loop(queries) as row:
            self._write_query(batch, first + row, row)

    def _pack_queries(self, batch: Sequence[Index], first: Index, count: Index) -> None:
        """Transpose the band's queries. Lanes beyond the last one repeat it."""
        kernel, lanes = self.kernel, self.plan.lanes
        with kernel.loop(ceil_div(count, lanes)) as vector:
            slot, part = kernel.unravel(vector, [self.plan.band_panels, _PANEL_VECTORS])
            rows = [kernel.let(minimum(vector * lanes + n, count - 1)) for n in range(lanes)]

            def load(at: Index, length: int) -> list[Expr]:
                return [self.query.load([*batch, first + row, at], length) for row in rows]

            quads, rest = divmod(self.depth, TRANSPOSED_ROWS)
            with kernel.loop(quads) as quad:
                at = quad * TRANSPOSED_ROWS
                for n, numbers in enumerate(transpose_quads(kernel, load(at, TRANSPOSED_ROWS))):
                    self.packed_queries.store([slot, at + n, part * lanes], numbers)
            with kernel.loop(rest, self.depth - rest) as at:
                self.packed_queries.store([slot, at, part * lanes], concat_vectors(load(at, 1)))

    def _pack_block(self, batch: Sequence[Index], first: Index, count: Index) -> None:
        """Copy a block's keys and values. The last is repeated if they do not fill one tile."""
        kernel, plan = self.kernel, self.plan
        with kernel.loop(maximum(count, _TILE_KEYS)) as row:
            source = [*batch, kernel.let(first + minimum(row, count - 1))]

            def pack_key(at: Index, lanes: int) -> None:
                self.packed_keys.store([row, at], self.key.load([*source, at], lanes))

            def pack_value(at: Index, lanes: int) -> None:
                numbers = self.value.load([*source, at], lanes)
                self.packed_values.store([at // plan.chunk, row, 0], numbers)

            kernel.for_vectors(self.depth, self.depth, plan.lanes, pack_key)
            kernel.for_vectors(self.width, self.width, plan.chunk, pack_value)

    def _score(self, step: _Step) -> None:
        """Compute the scores, and their maxima. A short panel goes one vector at a time."""
        kernel, plan = self.kernel, self.plan

        def by_vectors() -> None:
            with kernel.loop(ceil_div(step.queries, plan.lanes)) as vector:
                self._score_tiles(step, vector * plan.lanes, _TILE_KEYS, 1)

        whole = partial(self._score_tiles, step, 0, plan.score_rows, _PANEL_VECTORS)
        kernel.branch(step.queries > plan.panel - plan.lanes, whole, by_vectors)

    def _score_tiles(self, step: _Step, first: Index, rows: int, vectors: int) -> None:
        kernel, lanes = self.kernel, self.plan.lanes
        columns = [first + vector * lanes for vector in range(vectors)]
        for column in columns:
            before = self.largest.load([step.slot * self.plan.panel + column], lanes)
            self.new_largest.store([column], before)
        with kernel.loop(ceil_div(step.keys, rows)) as number:
            # The last tile overlaps the one before it.
            top = kernel.let(minimum(number * rows, maximum(step.keys - rows, 0)))
            left = _from(self.packed_keys, [top, 0])
            right = _from(self.packed_queries, [step.slot, 0, first])
            tile = self._product(left, right, self.depth, rows, vectors)
            for vector, column in enumerate(columns):
                largest = self.new_largest.load([column], lanes)
                for row in range(rows):
                    key = step.first_key + minimum(top + row, step.keys - 1)
                    index = [*step.batch, step.panel, key, column]
                    (score,) = self.scoring.values([index], [tile[row][vector].get()], lanes)
                    self.scores.store([top + row, column], score)
                    largest = kernel.let(at_least(largest, score))
                self.new_largest.store([column], largest)

    def _exponentiate(self, step: _Step) -> None:
        """Turn the scores into weights, which are not yet divided by their sum."""
        kernel, lanes = self.kernel, self.plan.lanes
        with kernel.loop(ceil_div(step.queries, lanes)) as vector:
            column = vector * lanes
            query = [step.slot * self.plan.panel + column]
            largest = kernel.let(self.new_largest.load([column], lanes))
            total = kernel.register(constant(0, _FLOAT, lanes))

            def weigh(first: Index, count: int) -> None:
                places = [[first + n, column] for n in range(count)]
                shifted = [self.scores.load(place, lanes) - largest for place in places]
                weights = kernel.let(exp_of_nonpositive(kernel, concat_vectors(shifted)))
                parts = [slice_vector(weights, n * lanes, lanes) for n in range(count)]
                for place, part in zip(places, parts, strict=True):
                    self.scores.store(place, part)
                total.set(total.get() + sum(parts[1:], parts[0]))

            whole = kernel.let(step.keys // _INTERLEAVED_KEYS)
            with kernel.loop(whole) as group:
                weigh(group * _INTERLEAVED_KEYS, _INTERLEAVED_KEYS)
            with kernel.loop(step.keys % _INTERLEAVED_KEYS, whole * _INTERLEAVED_KEYS) as key:
                weigh(key, 1)
            rescale = exp_of_nonpositive(kernel, self.largest.load(query, lanes) - largest)
            rescale = kernel.let(rescale)
            self.rescale.store([column], rescale)
            self.sums.store(query, self.sums.load(query, lanes) * rescale + total.get())
            self.largest.store(query, largest)

    def _add_values(self, step: _Step) -> None:
        """Rescale the panel's results, and add the block's weighted values."""
        kernel, plan = self.kernel, self.plan
        rows, lanes = plan.result_rows, plan.lanes
        with kernel.loop(self.chunks) as chunk, kernel.loop(ceil_div(step.queries, rows)) as number:
            top = kernel.let(number * rows)
            weights = Tensor(self.scores.memory, top, (), (1, plan.panel))
            values = _from(self.packed_values, [chunk, 0, 0])
            tile = self._product(weights, values, step.keys, rows, plan.result_vectors)
            for row, accumulators in enumerate(tile):
                rescale = kernel.let(splat(self.rescale.load([top + row]), lanes))
                for vector, acc in enumerate(accumulators):
                    at = [step.slot * plan.panel + top + row, chunk * plan.chunk + vector * lanes]
                    self.results.store(at, self.results.load(at, lanes) * rescale + acc.get())

    def _product(
        self, left: Tensor, right: Tensor, steps: Index, rows: int, vectors: int
    ) -> Accumulators:
        """Return the top left tile of the product of two matrices."""
        kernel = self.kernel
        tile = zeroed_tile(kernel, _FLOAT, rows, vectors, self.plan.lanes)

        def add(first: Index, count: int) -> None:
            for at in (first + n for n in range(count)):
                numbers = [left.load([row, at]) for row in range(rows)]
                multiply_add(kernel, tile, numbers, right.memory, right.offset_of([at, 0]))

        kernel.for_vectors(steps, steps, _UNROLLED_STEPS, add)
        return tile

    def _write_query(self, batch: Sequence[Index], query: Index, row: Index) -> None:
        kernel, lanes = self.kernel, self.plan.lanes
        if self.zeroes_nan or self.zeroed:
            is_nan = tirx.Not(self.sums.load([row]) > 0.0)
            with kernel.when(self.zeroed.load([*batch, query]) if self.zeroed else is_nan):
                self._use_zero_weights(batch, row)
        scale = kernel.let(1.0 / self.sums.load([row]))

        def write(at: Index, count: int) -> None:
            result = self.results.load([row, at], count) * splat(scale, count)
            self.writer.write([*batch, query, at], result, count)

        kernel.for_vectors(self.width, self.width, lanes, write)

    def _use_zero_weights(self, batch: Sequence[Index], row: Index) -> None:
        """Give a query the result of weights of 0, which is NaN where a value is not finite."""
        kernel = self.kernel

        def write(at: Index, lanes: int) -> None:
            total = kernel.register(constant(0, _FLOAT, lanes))
            with kernel.loop(self.keys) as key:
                value = kernel.let(self.value.load([*batch, key, at], lanes))
                total.set(total.get() + tirx.Sub(value, value))
            self.results.store([row, at], total.get())

        kernel.for_vectors(self.width, self.width, self.plan.lanes, write)
        self.sums.store([row], constant(1, _FLOAT))


def _from(tensor: Tensor, corner: Sequence[Index]) -> Tensor:
    """Return the matrix on the last two axes that starts at this corner."""
    return Tensor(tensor.memory, tensor.offset_of(corner), (), tensor.strides[-2:])
