"""MaxPool and AveragePool."""

from __future__ import annotations

import onnx_ir as ir

from compiler.errors import UnsupportedFormError
from compiler.graph import dims
from compiler.graph.values import attribute, is_used, shape_of
from compiler.kernels.common.reduction import PARTIAL_SUM_LENGTH
from compiler.kernels.cpu.sliding_window import max_pool_with_indices
from compiler.kernels.epilogue import Epilogue
from compiler.kernels.portable.dispatch import average_pool, max_pool, reduction
from compiler.kernels.views import View
from compiler.kernels.window import WindowAxis
from compiler.lowering.context import Lowering
from compiler.lowering.operators.excitation import averages_channels, source_to_average
from compiler.lowering.operators.registry import lowers
from compiler.lowering.operators.windows import image_operands, pads_of, window_axes_of, window_of

_MIN_KERNEL_SIZE_TO_SPLIT = 7


@lowers("MaxPool", takes_epilogue=True)
def lower_max_pool(lowering: Lowering, node: ir.Node) -> None:
    if any(map(is_used, node.outputs[1:])):
        _lower_with_indices(lowering, node)
        return
    source, epilogue = image_operands(lowering, node)
    window = window_of(node, attribute(node, "kernel_shape"))
    rows, columns = window
    if rows.stride == 1 and min(rows.kernel_size, columns.kernel_size) >= _MIN_KERNEL_SIZE_TO_SPLIT:
        # A large max pool is separable: pool along the rows first, and then along the columns.
        shape = (*source.shape[:2], *epilogue.output.shape[2:])
        across = View.allocate(source.dtype, shape)
        lowering.launch_portable(max_pool, source, (WindowAxis(), columns), Epilogue(across))
        source, window = across, (rows, WindowAxis())
    lowering.launch_portable(max_pool, source, window, epilogue)


@lowers("AveragePool", takes_epilogue=True)
def lower_average_pool(lowering: Lowering, node: ir.Node) -> None:
    if averages_channels(node):
        image, epilogue = source_to_average(lowering, node), lowering.epilogue((0, 2, 3, 1))
        lowering.launch_portable(reduction, "mean", image, (2, 3), epilogue)
        return
    source, epilogue = image_operands(lowering, node)
    kernel_shape = attribute(node, "kernel_shape")
    window = window_of(node, kernel_shape)
    height, width = source.shape[1:3]
    counted, sizes = ((0, height), (0, width)), epilogue.output.shape[1:3]
    if attribute(node, "count_include_pad", 0):
        bottom, right = [0, *pads_of(node, len(kernel_shape))[len(kernel_shape) :]][-2:]
        counted = (-window[0].padding, height + bottom), (-window[1].padding, width + right)
        for window_axis, outputs, (start, stop) in zip(window, sizes, counted, strict=True):
            # ONNX's own tests count positions beyond the padding here, but ONNX Runtime does not.
            may_overhang = dims.at_most(window_axis.span(outputs), stop - start) != 1
            if window_axis.dilation > 1 and attribute(node, "ceil_mode") and may_overhang:
                raise UnsupportedFormError("dilations, count_include_pad and ceil_mode together")
    rows, columns = window
    sides = rows.kernel_size, columns.kernel_size
    if min(sides) > 1 and sides[0] * sides[1] > PARTIAL_SUM_LENGTH:
        # One long sum would round too much, so each row is averaged first.
        across = View.allocate(source.dtype, (*source.shape[:2], *epilogue.output.shape[2:]))
        in_rows = (WindowAxis(), columns), ((0, height), counted[1])
        lowering.launch_portable(average_pool, source, *in_rows, Epilogue(across))
        source, window, counted = across, (rows, WindowAxis()), (counted[0], (0, sizes[1]))
    lowering.launch_portable(average_pool, source, window, counted, epilogue)


def _lower_with_indices(lowering: Lowering, node: ir.Node) -> None:
    source = lowering.view(node.inputs[0])
    for size in shape_of(node.outputs[0])[2:]:
        lowering.require(dims.less(0, size), "its input is smaller than its window.")
    order = (0, *range(2, source.rank), 1)
    values, indices = (lowering.result(value, order).transpose(order) for value in node.outputs)
    window = window_axes_of(node, attribute(node, "kernel_shape"))
    source, column_major = source.transpose(order), bool(attribute(node, "storage_order", 0))
    lowering.launch(
        max_pool_with_indices(lowering.host, source, window, values, indices, column_major)
    )
