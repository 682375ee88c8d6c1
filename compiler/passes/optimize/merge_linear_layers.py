"""Merge two linear layers that have no activation between them into one."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from compiler.graph import dims
from compiler.graph.builder import Builder, apply_rules
from compiler.graph.inference.windows import PADS, copy_dynamic_pads
from compiler.graph.values import (
    Array,
    attribute,
    attributes,
    constant_of,
    has_one_use,
    kind_of,
    operand,
    optional_operand,
    producer,
    rank_of,
    shape_of,
)
from compiler.passes.optimize.fold_scales import affine_of, per_channel

# How much a merge may add to the package of a model whose source holds int8 weights.
_SPARE_BYTES = 256 * 1024


@dataclass(frozen=True)
class _Linear:
    """A Conv or a MatMul. ``weights`` has the output channels first, and ``axis`` is theirs."""

    node: ir.Node
    weights: Array
    bias: Array
    axis: int


def merge_linear_layers(model: ir.Model) -> None:
    """Fold a pointwise Conv or a MatMul into the Conv or MatMul before it.

    Needs the scales to be folded already. Ensures that the merged weights are at most half as many
    as those that they replace, so that they take no more room even if the source holds float16.
    """
    apply_rules(model.graph, {"Conv": _merge, "MatMul": _merge})


def is_pointwise(node: ir.Node) -> bool:
    """Return whether a node is a Conv that only mixes channels, with constant weights."""
    return (
        kind_of(node) == "Conv"
        and (weights := constant_of(operand(node, 1))) is not None
        and set(weights.shape[2:]) == set(attribute(node, "strides")) == {1}
        and attribute(node, "group", 1) == 1
        and PADS not in node.meta
        and not any(attribute(node, "pads"))
    )


def _as_linear(node: ir.Node) -> _Linear | None:
    weights = constant_of(operand(node, 1))
    if weights is None or weights.dtype.kind != "f" or not weights.size:
        return None
    if node.op_type == "MatMul":
        last = rank_of(node.outputs[0]) - 1
        return _Linear(node, weights.T, np.zeros(()), last) if weights.ndim == 2 else None
    given = optional_operand(node, 2)
    bias = np.zeros(()) if given is None else constant_of(given)
    is_dense = attribute(node, "group", 1) == 1
    return _Linear(node, weights, bias, 1) if is_dense and bias is not None else None


def _merge(build: Builder, node: ir.Node) -> ir.Value | None:
    second = _as_linear(node) if node.op_type == "MatMul" or is_pointwise(node) else None
    found = second and _trace_back(operand(node, 0), second.axis)
    if not second or not found:
        return None
    first, views = found
    filters, channels = second.weights.shape[:2]
    if not _saves_room(first, second):
        return None
    mix = second.weights.reshape(filters, channels).astype(np.float64)
    with np.errstate(all="ignore"):
        weights = np.tensordot(mix, first.weights, 1).astype(first.weights.dtype)
        bias = (mix @ np.broadcast_to(first.bias, channels) + second.bias).astype(weights.dtype)
    if not (np.isfinite(weights).all() and np.isfinite(bias).all()):
        return None

    def with_filters(value: ir.Value, axis: int) -> dims.Shape:
        return (*shape_of(value)[:axis], filters, *shape_of(value)[axis + 1 :])

    source, shape = operand(first.node, 0), with_filters(first.node.outputs[0], first.axis)
    if first.node.op_type == "Conv":
        result = build.shaped(shape, "Conv", source, weights, bias, **attributes(first.node))
        copy_dynamic_pads(first.node, result)
    else:
        result = build.shaped(shape, "MatMul", source, weights.T)
        result = build.op("Add", result, bias) if bias.any() else result
    for view, axis in views:
        if view.op_type == "Transpose":
            result = build.transpose(result, attribute(view, "perm"))
        else:
            result = build.reshape(result, with_filters(view.outputs[0], axis))
    return result


def _saves_room(first: _Linear, second: _Linear) -> bool:
    """Return whether the merged weights are few enough. Shared weights stay, and so save none."""
    merged = len(second.weights) * first.weights[0].size
    own = (layer for layer in (first, second) if has_one_use(operand(layer.node, 1)))
    freed = sum(layer.weights.size for layer in own)
    return bool(2 * merged <= freed and merged * first.weights.itemsize <= freed + _SPARE_BYTES)


def _trace_back(value: ir.Value, axis: int) -> tuple[_Linear, list[tuple[ir.Node, int]]] | None:
    """Return the linear layer that makes a value's channels, if nothing else reads its result.

    It comes with the Reshapes and Transposes after it, and the channel axis of each one's output.
    """
    views: list[tuple[ir.Node, int]] = []
    shift = np.zeros(())
    while has_one_use(value) and (node := producer(value, *_TRACED)):
        source = operand(node, 0)
        if node.op_type in ("Conv", "MatMul"):
            layer = _as_linear(node)
            if layer is None or layer.axis != axis:
                return None
            return _Linear(node, layer.weights, layer.bias + shift, axis), views
        if node.op_type == "Add":
            affine = affine_of(node)
            if affine is None or (bias := per_channel(affine.shift, value, axis)) is None:
                return None
            source, shift = affine.source, shift + bias
        else:
            views.insert(0, (node, axis))
            if (earlier := _axis_before(node, axis)) is None:
                return None
            axis = earlier
        value = source
    return None


_TRACED = ("Conv", "MatMul", "Add", "Reshape", "Transpose")


def _axis_before(view: ir.Node, axis: int) -> int | None:
    """Return the axis of a Reshape's or Transpose's input that becomes this one of its output."""
    if view.op_type == "Transpose":
        return int(attribute(view, "perm")[axis])
    before, after = shape_of(operand(view, 0)), shape_of(view.outputs[0])
    place = after[axis], dims.product(after[axis + 1 :])
    same = (at for at, size in enumerate(before) if (size, dims.product(before[at + 1 :])) == place)
    return next(same, None)
