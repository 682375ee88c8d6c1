"""MatMul, which runs as a convolution."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from compiler.graph.dims import is_static
from compiler.graph.values import shape_of
from compiler.kernels.window import POINTWISE
from compiler.lowering.context import Lowering
from compiler.lowering.operators.convolution import follows_gpu_rules, launch_direct
from compiler.lowering.operators.registry import lowers
from compiler.lowering.operators.separable import try_separable


@lowers("MatMul", takes_epilogue=True)
def lower_matmul(lowering: Lowering, node: ir.Node) -> None:
    """Lower to a pointwise convolution whose pixels are the rows of the left operand."""
    left, right = map(lowering.view, node.inputs)
    epilogue = lowering.epilogue(range(len(shape_of(node.outputs[0]))))
    if right.rank == 1:
        right = right.insert_axis(1)
        epilogue = epilogue.map(lambda view: view.insert_axis(view.rank))
    if left.rank == 1:
        left = left.insert_axis(0)
        epilogue = epilogue.map(lambda view: view.insert_axis(view.rank - 1))

    inner = right.shape[-2] if is_static(right.shape[-2]) else left.shape[-1]
    left = lowering.match(left, (*left.shape[:-1], inner))
    right = lowering.match(right, (*right.shape[:-2], inner, right.shape[-1]))
    if inner == 0:
        zero = lowering.constant(np.zeros((), left.dtype))
        left = zero.broadcast((*left.shape[:-1], 1))
        right = zero.broadcast((*right.shape[:-2], 1, right.shape[-1]))
    left = lowering.broadcast(left, (*epilogue.output.shape[:-1], left.shape[-1]))
    while 2 < right.rank < left.rank:
        right = right.insert_axis(0)
    rank = right.rank
    filters = right.transpose((*range(rank - 2), rank - 1, rank - 2))
    weights = filters.insert_axis(rank).insert_axis(rank)
    may_fuse = rank == 2 and not follows_gpu_rules(lowering)
    if not (
        may_fuse and try_separable(lowering, left, weights.insert_axis(0), POINTWISE, epilogue)
    ):
        launch_direct(lowering, left, weights, POINTWISE, epilogue)
