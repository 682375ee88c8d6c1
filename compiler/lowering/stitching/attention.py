"""Finds attention: a matrix product, any elementwise work, a Softmax, and a second product.

Between the products, the scores may be transposed, and their batch axes reshaped, as Swin does to
add a mask for each window. After the Softmax, a Where may set whole rows of weights to 0.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from compiler.graph.dims import Dim, Shape, ceil_div, is_static, product
from compiler.graph.values import (
    attribute,
    axis_of,
    constant_of,
    dtype_of,
    kind_of,
    operand,
    operands,
    rank_of,
    shape_of,
)
from compiler.kernels.builder import KernelBuilder
from compiler.kernels.cpu.attention import AttentionOperands, attention, panel_queries
from compiler.kernels.epilogue import Epilogue
from compiler.kernels.expressions import Expr
from compiler.kernels.views import View
from compiler.lowering.context import Lowering
from compiler.lowering.fusion import FusionGroup
from compiler.lowering.packing import pack_panels
from compiler.lowering.stitching.group import Producers, StitchedGroup, is_read_only_by

# With larger heads, the scores are a small part of the work, and a block outgrows the cache.
_LARGEST_HEAD = 256


@dataclass(frozen=True)
class _Link:
    """A group between the first product and the second, or one of those two."""

    group: FusionGroup
    # Whether the queries are on the last axis of its output.
    transposed: bool
    # Its batch axes, as later links broadcast them. Dynamic sizes often differ in name only.
    batch: Shape

    @property
    def kind(self) -> str:
        return kind_of(self.group.head)

    @property
    def shape(self) -> Shape:
        return shape_of(self.group.output)

    @property
    def inputs(self) -> list[ir.Value]:
        return operands(self.group.nodes[0])

    def queries_first(self, view: View) -> View:
        return _swapped(view) if self.transposed else view


class _Attention(StitchedGroup):
    def __init__(self, links: Sequence[_Link]) -> None:
        super().__init__([link.group for link in links])
        self._links = links
        self._unstored = {part.output for part in self.parts}
        # The kernel's batch axes are the most finely split of the links'.
        self._batch = max((link.batch for link in links), key=len)
        softmax = [link.kind for link in links].index("Softmax")
        rows, columns = links[softmax].shape[-2:]
        self._queries, self._keys = (
            (columns, rows) if links[softmax].transposed else (rows, columns)
        )
        self._scoring = [link for link in links[:softmax] if link.group.elementwise]
        self._guard = next((link for link in links[softmax:] if not link.kind), None)

    def lower(self, lowering: Lowering) -> None:
        first, last = self._links[0], self._links[-1]
        query, key = self._factors(lowering, first)
        key = _swapped(lowering.match(key, (*key.shape[:-2], query.shape[-1], key.shape[-1])))
        query = self._spread(lowering, first, query, self._queries, query.shape[-1])
        key = self._spread(lowering, first, key, self._keys, key.shape[-1])
        (value,) = self._factors(lowering, last)
        value = lowering.match(value, (*value.shape[:-2], self._keys, value.shape[-1]))
        value = self._spread(lowering, last, value, *value.shape[-2:])
        epilogue = lowering.epilogue(self._result_order(lowering)).map(last.queries_first)
        epilogue = epilogue.map(lambda view: self._spread(lowering, last, view, *view.shape[-2:]))
        scores = self._scores(lowering, epilogue.output)
        zeroed = self._zeroed_rows(lowering)
        zeroes_nan = self._guard is not None and zeroed is None
        views = AttentionOperands(query, key, value, scores, zeroes_nan, zeroed, epilogue)
        lowering.launch(attention(lowering.host, views))

    def _spread(self, lowering: Lowering, link: _Link, view: View, *matrix: Dim) -> View:
        """Broadcast one of a link's tensors, and give it the kernel's batch axes."""
        split = lowering.broadcast(view, (*link.batch, *matrix)).reshape((*self._batch, *matrix))
        assert split is not None
        return split

    def _factors(self, lowering: Lowering, link: _Link) -> list[View]:
        """Return a product's stored operands, as they would be if it were not transposed."""
        views = [lowering.view(v) for v in link.inputs if v not in self._unstored]
        views = [lowering.broadcast(view, (*link.shape[:-2], *view.shape[-2:])) for view in views]
        return [_swapped(view) for view in views[::-1]] if link.transposed else views

    def _result_order(self, lowering: Lowering) -> list[int]:
        """Lay the result out like the queries, so that merging its heads needs no copy."""
        first, last = self._links[0], self._links[-1]
        query = lowering.view(first.inputs[first.transposed])
        query, rank = first.queries_first(query), len(last.shape)
        like_query = query.order if query.rank == rank else range(rank)
        order = [*(axis for axis in like_query if axis != rank - 1), rank - 1]
        return [_swap(rank)[axis] for axis in order] if last.transposed else order

    def _scores(self, lowering: Lowering, placeholder: View) -> Epilogue:
        """Return the elementwise work on the scores, from all the links that have some."""
        read = [
            (link, v)
            for link in self._scoring
            for v in link.group.operands
            if v not in self._unstored
        ]
        views = [_in_panels(lowering, self._operand(lowering, link, v)) for link, v in read]

        def formula(kernel: KernelBuilder, score: Expr, loaded: Sequence[Expr], lanes: int) -> Expr:
            known = dict(zip(read, loaded, strict=True))
            for link in self._scoring:
                # The only operand that was not loaded is the link before this one.
                values = [known.get((link, value), score) for value in link.group.operands]
                score = link.group.formula(kernel, score, values, lanes)
            return score

        return Epilogue(placeholder, tuple(views), formula)

    def _zeroed_rows(self, lowering: Lowering) -> View | None:
        if self._guard is None or len(self._guard.group.nodes) > 1:
            return None
        view = self._operand(lowering, self._guard, operand(self._guard.group.nodes[0], 0))
        return view.transpose(range(view.rank - 1))

    def _operand(self, lowering: Lowering, link: _Link, value: ir.Value) -> View:
        view = link.queries_first(lowering.broadcast(lowering.view(value), link.shape))
        return self._spread(lowering, link, view, self._queries, self._keys)


def _in_panels(lowering: Lowering, view: View) -> View:
    """Rearrange ``(*batch, queries, keys)`` as ``(*batch, panels, keys, queries of a panel)``."""
    panel = panel_queries(lowering.host)
    *batch, queries, keys = view.shape
    shape = (*batch, ceil_div(queries, panel), keys, panel)
    if view.strides[-2] == 0:
        return replace(view, shape=shape, strides=(*view.strides, 0))
    distinct = [1 if step == 0 else n for n, step in zip(view.shape, view.strides, strict=True)]
    matrices = replace(view, shape=tuple(distinct)).insert_axis(view.rank).insert_axis(view.rank)
    return pack_panels(lowering, matrices, panel).broadcast(shape)


def _swap(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def _swapped(view: View) -> View:
    return view.transpose(_swap(view.rank))


def find_attention(last: FusionGroup, producers: Producers) -> StitchedGroup | None:
    """Return the attention whose second product is this group's head, if there is one."""
    if last.head is None or not _is_product(last.head):
        return None
    for side, weights in enumerate(operands(last.head)):
        link = _Link(last, side == 1, shape_of(last.output)[:-2])
        links = _follow(weights, [link], link.transposed, producers)
        if links and _suits_kernel(links):
            return _Attention(links)
    return None


def _follow(
    value: ir.Value, later: list[_Link], transposed: bool, producers: Producers
) -> list[_Link] | None:
    """Follow the scores back to the first product, and return all the links in order."""
    group = producers.get(value)
    if group is None or rank_of(value) < 2 or dtype_of(value) != ir.DataType.FLOAT:
        return None
    if not is_read_only_by(value, [later[0].group]):
        return None
    node, shape = group.head, shape_of(value)
    link = _Link(group, transposed, shape[:-2] if later[0].kind == "Reshape" else later[0].batch)
    links, has_softmax = [link, *later], any(each.kind == "Softmax" for each in later)
    keys = len(shape) - (2 if transposed else 1)
    if node is None and has_softmax:
        sources = [source for source in group.operands if _may_equal(shape_of(source), shape)]
    elif node is None:
        is_first_guard = all(each.kind for each in later)
        sources = _guarded(group, keys) if is_first_guard else []
    elif link.kind == "MatMul":
        return links if has_softmax and _is_product(node) else None
    elif link.kind == "Softmax":
        sources = operands(node) if not has_softmax and axis_of(node, -1) == keys else []
    elif link.kind == "Reshape":
        keeps_matrices = shape_of(operand(node, 0))[-2:] == shape[-2:]
        sources = operands(node)[:1] if keeps_matrices and link.batch == shape[:-2] else []
    elif link.kind == "Transpose" and list(attribute(node, "perm")) == _swap(len(shape)):
        sources, transposed = operands(node), not transposed
    else:
        return None
    return next(filter(None, (_follow(v, links, transposed, producers) for v in sources)), None)


def _may_equal(shape: Shape, other: Shape) -> bool:
    pairs = zip(shape, other, strict=False)
    return len(shape) == len(other) and all(a == b or not is_static(a, b) for a, b in pairs)


def _guarded(group: FusionGroup, keys: int) -> list[ir.Value]:
    """Return the weights, if the group only sets to 0 their rows that are NaN or are marked."""
    *before, where = group.nodes
    if where.op_type != "Where":
        return []
    condition, zero, weights = operands(where)
    number, shape = constant_of(zero), shape_of(group.output)
    if number is None or number.size != 1 or number.any() or shape_of(weights) != shape:
        return []
    if before:
        is_nan = [(node.op_type, *node.inputs) for node in before] == [("IsNaN", weights)]
        return [weights] if is_nan and condition.producer() is before[0] else []
    padded = (1,) * (len(shape) - rank_of(condition)) + shape_of(condition)
    return [weights] if padded[keys] == 1 else []


def _is_product(node: ir.Node) -> bool:
    return kind_of(node) == "MatMul" and all(
        rank_of(value) >= 2 and dtype_of(value) == ir.DataType.FLOAT for value in operands(node)
    )


def _suits_kernel(links: Sequence[_Link]) -> bool:
    first, last = links[0], links[-1]
    left, right = map(shape_of, first.inputs)
    head_sizes: list[Dim] = [left[-1], right[-2], last.shape[-2 if last.transposed else -1]]
    batch = max((link.batch for link in links), key=len)
    return (
        all(is_static(size) and 0 < size <= _LARGEST_HEAD for size in head_sizes)
        and 0 not in first.shape
        and [*last.inputs, *last.group.operands].count(links[-2].group.output) == 1
        and all(_splits_into(link.batch, batch) for link in links)
    )


def _splits_into(coarse: Shape, fine: Shape) -> bool:
    """Return whether splitting axes is enough to reshape, so that it works for any strides."""
    unmergeable = View.allocate("float32", coarse, range(len(coarse))[::-1])
    return product(coarse) == product(fine) and unmergeable.reshape(fine) is not None
