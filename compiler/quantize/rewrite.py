"""Rewrites layers for the integer kernels, and keeps the tensors between them in bytes.

It writes three operators of our own:

``ToByte``         Elementwise: ``a * b + c`` of its operands, rounded and clamped to uint8.
``IntegerConv``    As ONNX's ConvInteger, of uint8 and int8, with the zero point ``zero``.
``IntegerMatMul``  The same for MatMulInteger.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from compiler.graph.builder import Builder
from compiler.graph.dead_nodes import remove_dead_nodes
from compiler.graph.dims import Shape
from compiler.graph.editing import Operand
from compiler.graph.operators import ELEMENTWISE
from compiler.graph.shapes import BINDS, DOMAIN, as_ir_shape
from compiler.graph.values import (
    Array,
    attributes,
    dtype_of,
    kind_of,
    operand,
    rank_of,
    shape_of,
)
from compiler.quantize.epilogues import shorten_epilogues
from compiler.quantize.families import Grid, members_of, moved_from
from compiler.quantize.layers import IntegerWeights, channel_axis

_BYTE, _FLOAT, _INT32 = ir.DataType.UINT8, ir.DataType.FLOAT, ir.DataType.INT32

# Takes a layer with its float and integer results, and returns the value that its readers get.
Choice = Callable[[Builder, ir.Node, ir.Value, ir.Value], ir.Value]


def rewrite_layers(
    model: ir.Model,
    layers: Mapping[ir.Node, IntegerWeights],
    grids: Mapping[ir.Value, Grid],
    choose: Choice | None = None,
) -> None:
    """Replace the layers with integer ones, in place.

    With ``choose``, the float layers stay beside the integer ones.
    """
    graph = model.graph
    members = members_of(graph, layers)
    floats = _needed_as_floats(graph, members, {} if choose else layers)
    as_bytes: dict[ir.Value, ir.Value] = {}
    for value in members:
        readers = [use for use in value.uses() if kind_of(use.node) in ELEMENTWISE]
        if moved_from(value):
            as_bytes[value] = _moved(graph, value, as_bytes)
        else:
            as_bytes[value] = _quantized(graph, value, grids[value])
        for reader, position in () if value in floats else readers:
            # Each reader gets its own copy, which is fused into its kernel.
            real = _dequantized(Builder(graph, reader), as_bytes[value], grids[value], value)
            reader.replace_input_with(position, real)

    sources = {layer: operand(layer, 0) for layer in layers}
    for layer, weights in layers.items():
        build, source = Builder(graph, layer), sources[layer]
        result = _layer(build, layer, as_bytes[source], grids[source].zero, weights)
        if choose:
            result = choose(build, layer, _copy(build, layer, list(layer.inputs)), result)
        result.name = layer.outputs[0].name  # The float model's tensors are found by name.
        build.replace([result])
    remove_dead_nodes(model)
    shorten_epilogues(graph)
    remove_dead_nodes(model)


def _needed_as_floats(
    graph: ir.Graph, members: list[ir.Value], layers: Mapping[ir.Node, object]
) -> set[ir.Value]:
    """Return the members that are stored as floats anyway, so elementwise readers use those."""
    needed: set[ir.Value] = set(graph.inputs)
    movers = {value.producer() for value in members if moved_from(value)}
    for value in reversed(members):
        for reader in value.consumers():
            if reader in movers:
                is_served = reader.outputs[0] not in needed
            else:
                is_served = reader in layers or kind_of(reader) in ELEMENTWISE
            if not is_served or reader.graph is not graph:
                needed.add(value)
        if value.is_graph_output():
            needed.add(value)
    return needed


def _typed(node: ir.Node, dtype: ir.DataType, shape: Shape) -> ir.Value:
    (result,) = node.outputs
    result.dtype, result.shape = dtype, as_ir_shape(shape)
    return result


def _copy(build: Builder, node: ir.Node, inputs: list[Any]) -> ir.Value:
    copy = build.node(node.op_type, *inputs, **attributes(node))
    copy.meta.update({key: item for key, item in node.meta.items() if key != BINDS})
    return _typed(copy, dtype_of(inputs[0]), shape_of(node.outputs[0]))


def _moved(graph: ir.Graph, value: ir.Value, as_bytes: Mapping[ir.Value, ir.Value]) -> ir.Value:
    node, count = value.producer(), len(moved_from(value))
    assert node is not None
    inputs = [*(as_bytes[source] for source in moved_from(value)), *node.inputs[count:]]
    return _copy(Builder(graph, node), node, inputs)


def _along(numbers: Array, axis: int | None, rank: int) -> Array:
    """Shape per-channel numbers for broadcasting. Equal ones become a scalar, which is cheaper."""
    if axis is None or (numbers == numbers.flat[0]).all():
        return np.array(numbers.flat[0])
    return numbers.reshape(-1, *[1] * (rank - axis - 1))


def _elementwise(build: Builder, op_type: str, value: ir.Value, other: Operand) -> ir.Value:
    return build.shaped(shape_of(value), op_type, value, other)


def _quantized(graph: ir.Graph, value: ir.Value, grid: Grid) -> ir.Value:
    """Quantize the value just before its first reader, and so before any that dequantizes it."""
    build = Builder(graph, next(node for node in graph if value in node.inputs))
    return _to_byte(build, value, grid)


def _to_byte(build: Builder, value: ir.Value, grid: Grid) -> ir.Value:
    per_unit = _along(1 / grid.scale, grid.axis, rank_of(value)).astype(np.float32)
    node = build.node("ToByte", build.cast(value, _FLOAT), per_unit, float(grid.zero))
    return _typed(node, _BYTE, shape_of(value))


def _dequantized(build: Builder, stored: ir.Value, grid: Grid, like: ir.Value) -> ir.Value:
    real = build.cast(stored, dtype_of(like))
    if grid.zero:
        real = _elementwise(build, "Sub", real, grid.zero)
    return _applied(build, "Mul", real, grid.scale, grid.axis, neutral=1)


def _applied(
    build: Builder, op_type: str, value: ir.Value, numbers: Array, axis: int | None, neutral: int
) -> ir.Value:
    if (numbers == neutral).all():
        return value
    typed = _along(numbers, axis, rank_of(value)).astype(dtype_of(value).numpy())
    return _elementwise(build, op_type, value, typed)


def _layer(
    build: Builder, layer: ir.Node, source: ir.Value, zero: int, weights: IntegerWeights
) -> ir.Value:
    axis, shape = channel_axis(layer), shape_of(layer.outputs[0])

    def sums(steps: Array) -> ir.Value:
        filters = steps.reshape(-1, *steps.shape[2:])
        if layer.op_type == "Conv":
            stored = filters.reshape(-1, *shape_of(operand(layer, 1))[1:])
        else:
            stored = filters[:, :, 0].T
        settings = {**attributes(layer), "zero": zero}
        node = build.node(f"Integer{layer.op_type}", source, stored, domain=DOMAIN, **settings)
        node.meta.update(layer.meta)
        return _typed(node, _INT32, (*shape[:axis], len(filters), *shape[axis + 1 :]))

    if weights.shift is None:
        total = sums(weights.steps)
    else:
        inputs = sums(np.ones_like(weights.steps[:, :1]))
        shift = _along(weights.shift, axis, len(shape)).astype(np.int32)
        shifted = build.shaped(shape, "Mul", build.expand(inputs, shape), shift)
        total = _elementwise(build, "Add", sums(weights.steps), shifted)
    real = build.cast(total, dtype_of(layer.outputs[0]))
    real = _applied(build, "Mul", real, weights.scale, axis, neutral=1)
    real = _applied(build, "Add", real, weights.bias, axis, neutral=0)
    if (grid := weights.stored_as) is None:
        return real
    return _dequantized(build, _to_byte(build, real, grid), grid, real)
