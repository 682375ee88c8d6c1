"""MaxPool and AveragePool."""

from __future__ import annotations

import onnx_ir as ir

from compiler.kernels.cpu.window import average_pool, max_pool
from compiler.lowering.context import Lowering
from compiler.lowering.nodes import UnsupportedFormError, attribute
from compiler.lowering.operators.images import image_operands, pads_of, slides_of
from compiler.lowering.operators.registry import lowers


@lowers("MaxPool", takes_epilogue=True)
def lower_max_pool(lowering: Lowering, node: ir.Node) -> None:
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        raise UnsupportedFormError("its indices as an output")
    source, epilogue = image_operands(lowering, node)
    slides = slides_of(node, attribute(node, "kernel_shape"))
    lowering.launch(max_pool(lowering.target, source, slides, epilogue))


@lowers("AveragePool", takes_epilogue=True)
def lower_average_pool(lowering: Lowering, node: ir.Node) -> None:
    source, epilogue = image_operands(lowering, node)
    window = attribute(node, "kernel_shape")
    slides = slides_of(node, window)
    height, width = source.shape[1:3]
    counted = (0, height), (0, width)
    if attribute(node, "count_include_pad", 0):
        bottom, right = [0, *pads_of(node, len(window))[len(window) :]][-2:]
        counted = (-slides[0].padding, height + bottom), (-slides[1].padding, width + right)
    lowering.launch(average_pool(lowering.target, source, slides, counted, epilogue))
