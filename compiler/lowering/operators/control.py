"""If and Loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from compiler import dims
from compiler.dims import Dim, Shape
from compiler.lowering.context import Lowering
from compiler.lowering.nodes import attribute, dtype_of_value, kind_of, operand, shape_of
from compiler.lowering.operators.registry import lowers
from compiler.lowering.program import Branch, Grow, Repeat
from compiler.shapes import LARGEST_SIZE
from compiler.views import Storage, View


class _Holder:
    """Memory that outlives a branch or a turn, for a value whose size may be settled only there."""

    def __init__(self, lowering: Lowering, value: ir.Value, order: Sequence[int] | None) -> None:
        self._lowering = lowering
        self._dtype, self._order = dtype_of_value(value), order
        self.shape = shape_of(value)
        self.open_axes = [a for a, size in enumerate(self.shape) if not lowering.is_bound(size)]
        self.storage = Storage(0 if self.open_axes else self._dense(self.shape).storage.size)

    def view(self, shape: Shape) -> View:
        return replace(self._dense(shape), storage=self.storage)

    def resize(self, shape: Shape) -> View:
        if self.open_axes:
            self._lowering.emit(Grow(self.storage, self._dense(shape).storage.size))
        return self.view(shape)

    def store(self, source: View) -> dict[Dim, Dim]:
        """Copies a value in, and returns what the open dimensions then are."""
        shape = [source.shape[a] if a in self.open_axes else s for a, s in enumerate(self.shape)]
        source = self._lowering.match(source, tuple(shape))
        if source != self.view(source.shape):
            self._lowering.copy(source, self.resize(source.shape))
        return {self.shape[axis]: shape[axis] for axis in self.open_axes}

    def _dense(self, shape: Shape) -> View:
        return View.allocate(self._dtype, shape, self._order)


@lowers("If")
def lower_if(lowering: Lowering, node: ir.Node) -> None:
    assert node.inputs[0] is not None
    branch = Branch(lowering.scalar(node.inputs[0]), [], [])
    graphs = [attribute(node, name) for name in ("then_branch", "else_branch")]
    holders: list[_Holder] = []
    for graph, steps in zip(graphs, (branch.then, branch.otherwise), strict=True):
        with lowering.block(steps):
            lowering.lower(graph)
            results = [lowering.view(value) for value in graph.outputs]
            pairs = zip(node.outputs, results, strict=True)
            holders = holders or [_Holder(lowering, value, view.order) for value, view in pairs]
            lowering.assign(_store_all(holders, results))
    # Sizes have a value outside the branches too, so that a trace can report them.
    lowering.assign({holder.shape[a]: 0 for holder in holders for a in holder.open_axes})
    lowering.emit(branch)
    for value, holder in zip(node.outputs, holders, strict=True):
        lowering.define(value, holder.view(holder.shape))


@lowers("Loop")
def lower_loop(lowering: Lowering, node: ir.Node) -> None:
    body: ir.Graph = attribute(node, "body")
    count = len(body.inputs) - 2
    limit, going = (
        default if (value := operand(node, position)) is None else lowering.scalar(value)
        for position, default in enumerate((LARGEST_SIZE, 1))
    )
    limit = dims.minimum(limit, LARGEST_SIZE)
    turn, again = dims.symbol("turn"), dims.symbol("again")

    def continues(condition: Dim, turns: Dim) -> Dim:
        return dims.all_of(1 - dims.equal(condition, 0), dims.less(turns, limit))

    initial = [lowering.view(value) for value in node.inputs[2:]]
    carried = [
        _carry(lowering, *each)
        for each in zip(body.inputs[2:], body.outputs[1:], initial, strict=False)
    ]
    scanned = [_Holder(lowering, value, None) for value in node.outputs[count:]]
    start = {holder.shape[axis]: 0 for holder in scanned for axis in holder.open_axes}
    lowering.assign(start | _store_all(carried, initial) | {turn: 0, again: continues(going, 0)})

    loop = Repeat(again, [])
    with lowering.block(loop.body):
        lowering.define_sizes(body.inputs[0], np.full(shape_of(body.inputs[0]), turn, object))
        lowering.define_sizes(body.inputs[1], np.full(shape_of(body.inputs[1]), 1, object))
        lowering.lower(body)
        after = {turn: turn + 1, again: continues(lowering.scalar(body.outputs[0]), turn + 1)}
        results = [lowering.view(value) for value in body.outputs[1:]]
        for holder, row in zip(scanned, results[count:], strict=True):
            after |= _append_row(lowering, holder, row, turn)
        changed = [
            _out_of_the_way(lowering, result, holder, carried)
            for result, holder in zip(results, carried, strict=False)
        ]
        lowering.assign(after | _store_all(carried, changed))
    lowering.emit(loop)
    for holder in scanned:
        if 0 not in holder.open_axes:
            lowering.require(dims.equal(turn, holder.shape[0]), "it ends after {} turns.", turn)

    for value, holder in zip(node.outputs, [*carried, *scanned], strict=True):
        pairs = zip(shape_of(value), holder.shape, strict=True)
        lowering.assign({size: last for size, last in pairs if not lowering.is_bound(size)})
        lowering.define(value, holder.view(shape_of(value)))


def _store_all(holders: Sequence[_Holder], views: Sequence[View]) -> dict[Dim, Dim]:
    sizes: dict[Dim, Dim] = {}
    for holder, view in zip(holders, views, strict=True):
        sizes |= holder.store(view)
    return sizes


def _carry(lowering: Lowering, before: ir.Value, after: ir.Value, initial: View) -> _Holder:
    maker = after.producer()
    appends = (
        maker is not None
        and kind_of(maker) == "Concat"
        and maker.inputs[0] is before
        and attribute(maker, "axis") == 0
        and not lowering.is_bound(shape_of(before)[0])
    )
    holder = _Holder(lowering, before, None if appends else initial.order)
    if maker is not None and appends:
        lowering.placement.appends.add(maker)
    lowering.define(before, holder.view(holder.shape))
    return holder


def _out_of_the_way(
    lowering: Lowering, result: View, own: _Holder, carried: Sequence[_Holder]
) -> View:
    """A result that still lies in a carried value's memory is copied before that is overwritten."""
    if result == own.view(result.shape) or all(result.storage is not h.storage for h in carried):
        return result
    apart = View.allocate(result.dtype, result.shape, result.order)
    lowering.copy(result, apart)
    return apart


def _append_row(lowering: Lowering, holder: _Holder, row: View, turn: Dim) -> dict[Dim, Dim]:
    sizes = {holder.shape[0]: turn + 1} if 0 in holder.open_axes else {}
    if not sizes:
        lowering.require(dims.less(turn, holder.shape[0]), "it takes more turns than it declares.")
    for axis, (earlier, size) in enumerate(zip(holder.shape[1:], row.shape, strict=True), start=1):
        is_free = dims.equal(turn, 0) if axis in holder.open_axes else 0
        message = "a dimension of a scan output changes from {} to {}."
        lowering.require(dims.any_of(is_free, dims.equal(earlier, size)), message, earlier, size)
        sizes |= {earlier: size} if axis in holder.open_axes else {}
    rows = holder.resize((turn + 1 if 0 in holder.open_axes else holder.shape[0], *row.shape))
    lowering.copy(row, rows.slice(0, turn, 1).transpose(range(1, rows.rank)))
    return sizes
