"""Reductions, ArgMax, ArgMin and Softmax."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from compiler.graph import dims
from compiler.graph.values import attribute, constant_list
from compiler.kernels.builder import KernelBuilder
from compiler.kernels.epilogue import Epilogue
from compiler.kernels.expressions import Expr, cast
from compiler.kernels.portable.dispatch import index_of_extreme, reduction, softmax
from compiler.kernels.views import View
from compiler.lowering.context import Lowering
from compiler.lowering.operators.excitation import source_to_average
from compiler.lowering.operators.registry import lowers

REDUCTION_KINDS = {
    "ReduceMax": "max",
    "ReduceMean": "mean",
    "ReduceMin": "min",
    "ReduceProd": "product",
    "ReduceSum": "sum",
}


@lowers(*REDUCTION_KINDS, takes_epilogue=True)
def lower_reduce(lowering: Lowering, node: ir.Node) -> None:
    source = source_to_average(lowering, node)
    axes = [axis % source.rank for axis in constant_list(node, 1, "axes") or []]
    if not axes and not attribute(node, "noop_with_empty_axes", 0):
        axes = list(range(source.rank))
    order, with_reduced_axes = _result_layout(node, source, axes)
    epilogue = lowering.epilogue(order).map(with_reduced_axes)
    if source.dtype == "bool":
        source, epilogue = replace(source, dtype="uint8"), _from_bytes(epilogue)
    lowering.launch_portable(reduction, REDUCTION_KINDS[node.op_type], source, axes, epilogue)


@lowers("ArgMax", "ArgMin")
def lower_index_of_extreme(lowering: Lowering, node: ir.Node) -> None:
    source = lowering.view(node.inputs[0])
    axis = attribute(node, "axis", 0) % source.rank
    lowering.require(dims.less(0, source.shape[axis]), "its axis is empty.")
    order, with_reduced_axes = _result_layout(node, source, [axis])
    output = with_reduced_axes(lowering.result(node.outputs[0], order))
    largest, last = node.op_type == "ArgMax", bool(attribute(node, "select_last_index", 0))
    lowering.launch_portable(index_of_extreme, source, axis, output, largest=largest, last=last)


@lowers("Softmax")
def lower_softmax(lowering: Lowering, node: ir.Node) -> None:
    source = lowering.view(node.inputs[0])
    output = lowering.result(node.outputs[0], source.order)
    axis = attribute(node, "axis", -1) % source.rank
    lowering.launch_portable(softmax, source, axis, output)


def _from_bytes(epilogue: Epilogue) -> Epilogue:
    """Cast the result back to bool. TVM cannot order bools, so they are reduced as bytes."""

    def formula(kernel: KernelBuilder, result: Expr, operands: Sequence[Expr], lanes: int) -> Expr:
        return epilogue.formula(kernel, cast(result, "bool"), operands, lanes)

    return replace(epilogue, formula=formula)


def _result_layout(
    node: ir.Node, source: View, axes: Sequence[int]
) -> tuple[Sequence[int], Callable[[View], View]]:
    """Return the result's axis order, and a function that restores axes dropped by keepdims=0."""
    kept = [axis for axis in source.order if axis not in axes]
    if attribute(node, "keepdims", 1):
        return [*axes, *kept], lambda view: view

    def restore(view: View) -> View:
        for axis in sorted(axes):
            view = view.insert_axis(axis)
        return view

    return [sorted(kept).index(axis) for axis in kept], restore
