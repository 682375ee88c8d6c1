"""MatMul, as a pointwise convolution whose pixels are the rows of the left operand."""

from __future__ import annotations

import onnx_ir as ir

from compiler.lowering.context import Lowering
from compiler.lowering.nodes import UnsupportedFormError, shape_of
from compiler.lowering.operators.convolution import POINTWISE, launch_convolution
from compiler.lowering.operators.registry import lowers


@lowers("MatMul", takes_epilogue=True)
def lower_matmul(lowering: Lowering, node: ir.Node) -> None:
    left, right = map(lowering.view, node.inputs)
    if left.shape[-1] == 0:
        raise UnsupportedFormError("an inner dimension of 0")
    epilogue = lowering.epilogue(range(len(shape_of(node.outputs[0]))))
    if right.rank == 1:
        right = right.insert_axis(1)
        epilogue = epilogue.map(lambda view: view.insert_axis(view.rank))
    if left.rank == 1:
        left = left.insert_axis(0)
        epilogue = epilogue.map(lambda view: view.insert_axis(view.rank - 1))

    left = left.broadcast((*epilogue.output.shape[:-1], left.shape[-1]))
    while 2 < right.rank < left.rank:
        right = right.insert_axis(0)
    rank = right.rank
    filters = right.transpose((*range(rank - 2), rank - 1, rank - 2))
    weights = filters.insert_axis(rank).insert_axis(rank)
    launch_convolution(lowering, left, weights, POINTWISE, epilogue)
