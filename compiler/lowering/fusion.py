"""Operator fusion: groups elementwise nodes with each other and with one producing operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from compiler.graph.elementwise import FORMULAS
from compiler.graph.shapes import known_shape
from compiler.graph.values import constant_of, dtype_name_of, kind_of
from compiler.kernels.builder import KernelBuilder
from compiler.kernels.epilogue import Epilogue
from compiler.kernels.expressions import Expr, constant
from compiler.kernels.views import View
from compiler.lowering.tir_math import TirMath

# The key in `value.meta` that marks a result which will be traced, and so must reach memory.
OBSERVED = "observed"
# Longer chains would spill registers and slow the compile.
_MAX_FUSED_NODES = 32


@dataclass(eq=False)
class FusionGroup:
    """Nodes that run as one kernel. Only the last node's output is needed outside the group.

    ``head`` is an operator with a kernel of its own, such as Conv. The ``elementwise`` nodes follow
    it in graph order, and become that kernel's epilogue.
    """

    elementwise: list[ir.Node] = field(default_factory=list)
    head: ir.Node | None = None

    @property
    def nodes(self) -> list[ir.Node]:
        return self.elementwise if self.head is None else [self.head, *self.elementwise]

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def operands(self) -> list[ir.Value]:
        """The values that the elementwise nodes load. Scalar constants are immediates instead."""
        internal = {node.outputs[0] for node in self.nodes}
        read = [value for node in self.elementwise for value in node.inputs if value is not None]
        return [v for v in dict.fromkeys(read) if v not in internal and not _is_immediate(v)]

    def epilogue(self, output: View, view_of: Callable[[ir.Value], View]) -> Epilogue:
        """Return the group's epilogue. ``view_of`` broadcasts an operand to the output."""
        return Epilogue(output, tuple(map(view_of, self.operands)), self.formula)

    def formula(
        self, kernel: KernelBuilder, result: Expr, loaded: Sequence[Expr], lanes: int
    ) -> Expr:
        """Compute the output from the head's result and the values of the `operands`."""
        known = dict(zip(self.operands, loaded, strict=True))
        if self.head is not None:
            known[self.head.outputs[0]] = result
        for node in self.elementwise:
            inputs = [
                None if v is None else known[v] if v in known else _immediate(kernel, v, lanes)
                for v in node.inputs
            ]
            value = FORMULAS[node.op_type](TirMath(kernel, node), *inputs)
            known[node.outputs[0]] = kernel.let(value)
        return known[self.output]


def group_nodes(
    nodes: Sequence[ir.Node],
    takes_epilogue: Callable[[ir.Node], bool],
    may_fuse: Callable[[ir.Node], bool],
) -> list[FusionGroup]:
    """Partition the nodes into groups, and return those in an order in which they can run."""
    groups: list[FusionGroup] = []
    group_of: dict[ir.Node, FusionGroup] = {}
    for node in reversed(nodes):
        elementwise = kind_of(node) in FORMULAS
        fuses = may_fuse(node)
        group = _only_reader(node, group_of) if fuses else None
        if group is None or not (elementwise or (group.head is None and takes_epilogue(node))):
            group = FusionGroup()
            groups.append(group)
        if elementwise:
            group.elementwise.insert(0, node)
            if fuses:
                group_of[node] = group
        else:
            group.head = node
    return groups[::-1]


def has_one_reader(value: ir.Value) -> bool:
    """Return whether a value is read only once, by a node of the graph that makes it."""
    readers = [node for node, _ in value.uses()]
    return len(readers) == 1 and readers[0].graph is value.graph and not value.is_graph_output()


def _only_reader(node: ir.Node, group_of: dict[ir.Node, FusionGroup]) -> FusionGroup | None:
    """Return the group that holds all of the node's readers and has its shape, if there is one."""
    if len(node.outputs) != 1 or node.outputs[0].is_graph_output():
        return None
    if node.op_type == "ToByte":  # Its purpose is to store bytes, so it must end its kernel.
        return None
    value = node.outputs[0]
    readers = {group_of.get(consumer) for consumer in value.consumers()}
    group = readers.pop() if len(readers) == 1 else None
    # A product may fuse with the sum after it into one rounding. That must not depend on where a
    # long chain is split, or two builds of a quantized model would round ties differently.
    if group is None or (len(group.elementwise) >= _MAX_FUSED_NODES and not _feeds_sum(node)):
        return None
    shape = known_shape(value)
    return group if shape is not None and shape == known_shape(group.output) else None


def _feeds_sum(node: ir.Node) -> bool:
    readers = node.outputs[0].consumers()
    return node.op_type == "Mul" and any(reader.op_type in ("Add", "Sub") for reader in readers)


def _is_immediate(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.size == 1


def _immediate(kernel: KernelBuilder, value: ir.Value, lanes: int) -> Expr:
    array = constant_of(value)
    assert array is not None
    number = constant(array.item(), dtype_name_of(value), lanes)
    # TVM's analyzer ignores that unsigned numbers wrap, and fails when it compares one with 0.
    return kernel.let(number) if array.dtype.kind == "u" else number
