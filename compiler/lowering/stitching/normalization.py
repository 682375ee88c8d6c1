"""Finds normalizations by their data flow, which is the same in every exporter's spelling.

A tensor is reduced along some axes to statistics, and elementwise nodes combine those with the
tensor again. That covers LayerNorm, RMSNorm, GroupNorm, InstanceNorm, L2 normalization and
LogSoftmax, with whatever scale, bias and activation follow them.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from compiler.graph.dims import Shape, estimate, product
from compiler.graph.values import dtype_of, kind_of, operand, producer, shape_of
from compiler.kernels.cpu.normalization import Name, Step, normalization
from compiler.kernels.views import View
from compiler.lowering.context import Lowering
from compiler.lowering.fusion import FusionGroup
from compiler.lowering.operators.reduction import REDUCTION_KINDS
from compiler.lowering.stitching.group import Producers, StitchedGroup, is_read_only_by

# A longer line leaves the cache between passes, and too few lines would leave threads idle.
_LONGEST_LINE = 2**16
# Each pass repeats the steps before it, so the work of a long chain would grow with its square.
_MOST_PARTS = 16
# Computing these again in each pass costs less than storing their results.
_CHEAP = frozenset({"Add", "Sub", "Mul", "Neg", "Abs", "Cast", "Relu"})


class _Normalization(StitchedGroup):
    def __init__(self, parts: Sequence[FusionGroup], axes: Sequence[int]) -> None:
        super().__init__(parts)
        self._axes = axes

    def lower(self, lowering: Lowering) -> None:
        shape = shape_of(self.output)
        steps: dict[Name, Step] = {part.output: _step(part, shape) for part in self.parts}
        views = {
            value: lowering.view(value)
            for part in self.parts
            for value in _inputs(part)
            if value not in steps
        }
        for part in self.parts:
            # An operand must also fit its own part, which for a statistic is the smaller shape.
            for value in filter(views.__contains__, part.operands):
                lowering.broadcast(views[value], shape_of(part.output))
        largest_first = sorted(views, key=lambda value: -estimate(views[value].size))
        tensors: dict[Name, View] = {v: lowering.broadcast(views[v], shape) for v in largest_first}
        output = lowering.result(self.output, tensors[largest_first[0]].order)
        lowering.launch(normalization(lowering.host, tensors, steps, self._axes, output))


def find_normalization(last: FusionGroup, producers: Producers) -> StitchedGroup | None:
    """Return the normalization that ends in this group, if there is one."""
    if last.head is not None:
        return None
    shape = shape_of(last.output)
    for value in filter(producers.__contains__, last.operands):
        expand = producer(value, "Expand")
        statistic = shape_of(operand(expand, 0) if expand else value)
        if len(statistic) != len(shape) or statistic == shape:
            continue
        axes = [axis for axis, size in enumerate(statistic) if size != shape[axis]]
        if estimate(product(shape[axis] for axis in axes)) > _LONGEST_LINE:
            continue
        parts = _parts(last, producers, statistic)
        if any(kind_of(part.head) in REDUCTION_KINDS for part in parts):
            return _Normalization(parts, axes)
    return None


def _parts(last: FusionGroup, producers: Producers, statistic: Shape) -> list[FusionGroup]:
    """Return the groups that only serve the last one, and give statistics or cheap elements."""
    shape, parts = shape_of(last.output), [last]

    def fits(group: FusionGroup) -> bool:
        if len(parts) == _MOST_PARTS or not is_read_only_by(group.output, parts):
            return False
        if group.head is not None and kind_of(group.head) == "Expand":
            return (shape_of(operand(group.head, 0)), shape_of(group.output)) == (statistic, shape)
        if group.head is not None:
            return shape_of(group.output) == statistic and _reduces(group.head, shape)
        if shape_of(group.output) == shape:
            readers = sum(group.output in _inputs(part) for part in parts)
            return readers == 1 or all(node.op_type in _CHEAP for node in group.nodes)
        return shape_of(group.output) == statistic

    # A group joins only after all of its readers, so the parts are found in reverse order.
    for part in parts:
        for value in _inputs(part):
            group = producers.get(value)
            if group is not None and group not in parts and fits(group):
                parts.append(group)
    return parts[::-1]


def _reduces(node: ir.Node, shape: Shape) -> bool:
    if kind_of(node) not in REDUCTION_KINDS:
        return False
    source = operand(node, 0)
    return shape_of(source) == shape and dtype_of(source) == ir.DataType.FLOAT


def _inputs(part: FusionGroup) -> list[ir.Value]:
    return part.operands if part.head is None else [operand(part.head, 0), *part.operands]


def _step(part: FusionGroup, shape: Shape) -> Step:
    if part.head is None:
        return Step(part.formula, part.operands, is_statistic=shape_of(part.output) != shape)
    source = operand(part.head, 0)
    if part.head.op_type == "Expand":
        return Step(lambda kernel, result, operands, lanes: operands[0], [source], False)
    return Step(part.formula, part.operands, True, (REDUCTION_KINDS[part.head.op_type], source))
