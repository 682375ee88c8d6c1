"""Operators that only move elements. Most become views and cost nothing."""

from __future__ import annotations

import itertools

import numpy as np
import onnx_ir as ir

from compiler.dims import Shape, product
from compiler.kernels.cpu.indexing import extend
from compiler.lowering.context import Lowering
from compiler.lowering.nodes import (
    attribute,
    constant_list,
    operand,
    shape_of,
)
from compiler.lowering.operators.registry import lowers
from compiler.lowering.placement import concat_slots
from compiler.views import View


@lowers("Transpose")
def lower_transpose(lowering: Lowering, node: ir.Node) -> None:
    source = lowering.view(node.inputs[0])
    lowering.define(node.outputs[0], source.transpose(attribute(node, "perm")))


@lowers("Expand")
def lower_expand(lowering: Lowering, node: ir.Node) -> None:
    source = lowering.view(node.inputs[0])
    lowering.define(node.outputs[0], source.broadcast(shape_of(node.outputs[0])))


@lowers("Slice")
def lower_slice(lowering: Lowering, node: ir.Node) -> None:
    view, shape = lowering.view(node.inputs[0]), shape_of(node.outputs[0])
    starts = constant_list(node, 1, "starts") or []
    axes = constant_list(node, 3, "axes") or range(len(starts))
    steps = constant_list(node, 4, "steps") or [1] * len(starts)
    for start, axis, step in zip(starts, axes, steps, strict=True):
        size = view.shape[axis]
        first = min(max(start + size if start < 0 else start, 0), size - 1)
        view = view.slice(axis, first, shape[axis], step)
    lowering.define(node.outputs[0], view)


@lowers("Reshape")
def lower_reshape(lowering: Lowering, node: ir.Node) -> None:
    source, shape = lowering.view(node.inputs[0]), shape_of(node.outputs[0])
    view = source.reshape(shape)
    if view is None:
        order = _closest_order(source, shape)
        view = lowering.placement.place(node.outputs[0], order)
        if view.reshape(source.shape) is None:
            view = View.allocate(source.dtype, shape, order)
        destination = view.reshape(source.shape)
        assert destination is not None
        lowering.copy(source, destination)
    lowering.define(node.outputs[0], view)


def _closest_order(source: View, shape: Shape) -> list[int]:
    """An order for the new axes that keeps the source's, as far as the reshape allows.

    A channel shuffle, for one, then stays channels-last.
    """
    old_cuts = {product(source.shape[:stop]): stop for stop in range(source.rank + 1)}
    new_cuts = {product(shape[:stop]): stop for stop in range(len(shape) + 1)}
    cuts = [(old_cuts[size], new_cuts[size]) for size in old_cuts if size in new_cuts]
    cuts[0] = (0, 0)
    runs = [
        (max(map(source.order.index, range(old, next_old))), range(new, next_new))
        for (old, new), (next_old, next_new) in itertools.pairwise(cuts)
    ]
    return [axis for _, axes in sorted(runs, key=lambda run: run[0]) for axis in axes]


@lowers("Concat")
def lower_concat(lowering: Lowering, node: ir.Node) -> None:
    parts = [lowering.view(value) for value in node.inputs]
    computed = [part for part in parts if lowering.array(part) is None] or parts
    whole = lowering.placement.concatenation(node, max(computed, key=lambda v: v.size).order)
    for part, slot in zip(parts, concat_slots(node, whole), strict=True):
        lowering.copy(part, slot)
    lowering.define(node.outputs[0], whole)


@lowers("Pad")
def lower_pad(lowering: Lowering, node: ir.Node) -> None:
    source = lowering.view(node.inputs[0])
    order = source.order
    pads = constant_list(node, 1, "pads") or []
    before, after = pads[: source.rank], pads[source.rank :]
    for axis, (start, end) in enumerate(zip(before, after, strict=True)):
        kept = source.shape[axis] + min(start, 0) + min(end, 0)
        source = source.slice(axis, max(-start, 0), max(kept, 0))
    before = [max(start, 0) for start in before]

    mode = attribute(node, "mode", "constant")
    if mode != "constant":
        lowering.launch(extend(lowering.target, source, mode, before, lowering.epilogue(order)))
        return
    given = operand(node, 2)
    filler = lowering.view(given) if given else lowering.constant(np.zeros((), source.dtype))
    filler = filler.transpose(())
    inside = lowering.result(node.outputs[0], order)
    for axis in order:
        size = source.shape[axis]
        start = min(before[axis], inside.shape[axis])
        lowering.copy(filler, inside.slice(axis, 0, start))
        lowering.copy(filler, inside.slice(axis, start + size, inside.shape[axis] - start - size))
        inside = inside.slice(axis, start, size)
    lowering.copy(source, inside)
