"""What an operator's lowering works with, and the program that results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from compiler.kernels.builder import Kernel
from compiler.kernels.cpu.elementwise import elementwise
from compiler.kernels.epilogue import Epilogue
from compiler.lowering.fusion import Group
from compiler.lowering.nodes import constant_of, dtype_of_value, shape_of
from compiler.lowering.placement import Placement
from compiler.targets import Target
from compiler.views import Storage, View


@dataclass
class Program:
    """Kernels in the order they run, over storages that have no addresses yet."""

    inputs: list[View] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    constants: dict[Storage, NDArray[Any]] = field(default_factory=dict)
    # The graph's values that exist in memory, in the order they are made.
    values: dict[ir.Value, View] = field(default_factory=dict)


class Lowering:
    def __init__(self, graph: ir.Graph, target: Target) -> None:
        self.target = target
        self.program = Program()
        self.placement = Placement()
        self._graph = graph
        self.group = Group()
        self._constant_views: dict[ir.Value, View] = {}

    def finish(self) -> Program:
        self.program.inputs = [self.view(value) for value in self._graph.inputs]
        self.program.outputs = [self.placement.output(value) for value in self._graph.outputs]
        return self.program

    def view(self, value: ir.Value | None) -> View:
        assert value is not None
        if value in self.program.values:
            return self.program.values[value]
        if value.is_graph_input():
            return self.define(value, View.allocate(dtype_of_value(value), shape_of(value)))
        if value not in self._constant_views:
            array = constant_of(value)
            assert array is not None, f"{value.name} is read before it is made"
            self._constant_views[value] = self.constant(np.asarray(array, dtype_of_value(value)))
        return self._constant_views[value]

    def define(self, value: ir.Value, view: View) -> View:
        self.program.values[value] = view
        return view

    def constant(self, array: NDArray[Any]) -> View:
        view = View.allocate(array.dtype.name, array.shape)
        self.program.constants[view.storage] = np.ascontiguousarray(array).reshape(-1)
        return view

    def array(self, view: View) -> NDArray[Any] | None:
        """A view's numbers, where they are known at compile time."""
        flat = self.program.constants.get(view.storage)
        return None if flat is None else view.read(flat)

    def result(self, value: ir.Value, order: Sequence[int]) -> View:
        """Memory for a kernel to write a value to, best with its axes in this order."""
        return self.define(value, self.placement.place(value, order))

    def epilogue(self, order: Sequence[int]) -> Epilogue:
        """The result of the current group, with the elementwise work that leads to it."""
        return self.group.epilogue(self.result(self.group.output, order), self.view)

    def launch(self, kernel: Kernel) -> None:
        self.program.kernels.append(kernel)

    def write(self, epilogue: Epilogue) -> None:
        if epilogue.output.size != 0:
            self.launch(elementwise(self.target, epilogue))

    def copy(self, source: View, destination: View) -> None:
        if source != destination:
            self.write(Epilogue.copy(source, destination))

    def clear(self, destination: View) -> None:
        self.copy(self.constant(np.zeros((), destination.dtype)), destination)
