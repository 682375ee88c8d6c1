"""Gather."""

from __future__ import annotations

import onnx_ir as ir

from compiler.kernels.cpu.gather import gather
from compiler.lowering.context import Lowering
from compiler.lowering.nodes import (
    UnsupportedFormError,
    attribute,
    constant_list,
)
from compiler.lowering.operators.registry import lowers


@lowers("Gather", takes_epilogue=True)
def lower_gather(lowering: Lowering, node: ir.Node) -> None:
    source, indices = map(lowering.view, node.inputs)
    axis = attribute(node, "axis", 0) % source.rank
    size = source.shape[axis]
    if not all(-size <= index < size for index in constant_list(node, 1, "indices") or []):
        raise UnsupportedFormError(f"an index outside its axis of {size} elements")
    order: list[int] = []
    for old in source.order:
        if old == axis:
            order.extend(range(axis, axis + indices.rank))
        else:
            order.append(old if old < axis else old + indices.rank - 1)
    lowering.launch(gather(lowering.target, source, indices, axis, lowering.epilogue(order)))
