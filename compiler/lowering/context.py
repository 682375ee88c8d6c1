"""`Lowering`, the context that each operator's lowering function receives."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Concatenate, ParamSpec

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from compiler.graph import dims
from compiler.graph.dims import Dim
from compiler.graph.operators import CONVOLUTIONS
from compiler.graph.shapes import sizes_of
from compiler.graph.values import constant_of, describe_node, dtype_name_of, kind_of, shape_of
from compiler.kernels.builder import Kernel
from compiler.kernels.cpu.loading import copy_weights, widen_weights
from compiler.kernels.epilogue import Epilogue
from compiler.kernels.gpu.builder import GpuKernel, NeedsHostError
from compiler.kernels.portable.elementwise import elementwise
from compiler.kernels.portable.ranges import write_sizes
from compiler.kernels.views import Storage, View, inverse_permutation
from compiler.lowering.builder import ProgramBuilder
from compiler.lowering.narrowing import NarrowForm, narrow_form
from compiler.lowering.placement import ResultAllocator
from compiler.lowering.schedules import Schedule, scheduler_of
from compiler.targets import Target

_Operands = ParamSpec("_Operands")
# The key in `value.meta` of a constant's tensor and its narrow form, which all targets share.
_NARROW_FORM = "narrow_form"


class Lowering(ProgramBuilder):
    """The state of lowering one graph for one target.

    An operator's function gets its inputs with `view`, and memory for its output with `result` or
    `epilogue`. It then calls `launch` with a host kernel, or `launch_portable` with a kernel that
    may run on a GPU. An operator that only changes the layout calls `define` instead.
    """

    def __init__(
        self, graph: ir.Graph, target: Target, lower_nodes: Callable[[Lowering, ir.Graph], None]
    ) -> None:
        super().__init__()
        self.target = target
        self._scheduler = scheduler_of(graph)
        self.allocator = ResultAllocator(graph, self)
        # By value, the work that made it, with which a reader may still fuse. Only
        # the operators `separable`, `excitation` and `resize` read the entries.
        self.fusion_chains: dict[ir.Value, object] = {}
        self._lower_nodes = lower_nodes
        self._constant_views: dict[ir.Value, View] = {}
        # The contents of the constants that are known at compile time.
        self._known: dict[Storage, NDArray[Any]] = {}
        self._is_loading = False
        # What `packing` has made, by the weights and the layout, so that tied weights share it.
        self.packed: dict[object, View] = {}
        # Tensors of symbolic sizes. They get memory only when a kernel reads them.
        self._sizes: dict[ir.Value, NDArray[Any]] = {}

    @property
    def schedule(self) -> Schedule:
        """The tuning and precision choices for the current group."""
        nodes = self.group.nodes
        return self._scheduler(nodes[0], self.target) if nodes else Schedule()

    @property
    def host(self) -> Target:
        """The CPU that runs host kernels, with the current group's schedule applied."""
        return self.schedule.applied_to(self.target.host)

    @property
    def node_label(self) -> str:
        return describe_node(self.group.nodes[0])

    def lower(self, graph: ir.Graph) -> None:
        """Lower the nodes of the model's graph, of a branch or of a loop's body."""
        group = self.group
        self._lower_nodes(self, graph)
        self.group = group

    # Values and their memory.

    def view(self, value: ir.Value | None) -> View:
        """Return the memory that holds a value, materializing a constant or sizes if needed."""
        assert value is not None
        if value in self.program.values:
            return self.program.values[value]
        if value in self._sizes:
            sizes = self._sizes[value]
            view = View.allocate(dtype_name_of(value), sizes.shape)
            self.launch_portable(write_sizes, list(sizes.flat), view)
            return view
        if value not in self._constant_views:
            self._constant_views[value] = self._constant_view(value)
        return self._constant_views[value]

    def define(self, value: ir.Value, view: View) -> View:
        """Record that a view holds a value."""
        self.program.values[value] = view
        return view

    def define_sizes(self, value: ir.Value, sizes: NDArray[Any]) -> None:
        """Record that a value is an array of symbolic sizes, without giving it memory."""
        self._sizes[value] = sizes

    def constant(self, array: NDArray[Any]) -> View:
        """Add an array that the package stores as it is, and return its view."""
        view = View.allocate(array.dtype.name, array.shape)
        flat = np.require(array, requirements=("C", "A")).reshape(-1)
        self.program.stored[view.storage] = self._known[view.storage] = flat
        self.program.constants.add(view.storage)
        return view

    def _constant_view(self, value: ir.Value) -> View:
        """Add a constant of the graph, which the package stores as narrow as the source did."""
        given = constant_of(value)
        assert given is not None, f"{value.name} is read before it is made"
        array, is_weights = np.asarray(given, dtype_name_of(value)), _is_only_weights(value)
        # Weights are packed anyway, so a transposed array can stay as it lies in memory.
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis] * is_weights)
        array = np.require(array.transpose(order), requirements=("C", "A"))
        tensor, was_weights, form = value.meta.get(_NARROW_FORM, (None, None, None))
        if tensor is not value.const_value or was_weights != is_weights:
            form = narrow_form(array, may_round=is_weights)
            value.meta[_NARROW_FORM] = value.const_value, is_weights, form
        view = self.constant(array) if form is None else self._widened(array, form)
        return view.transpose(inverse_permutation(order))

    def _widened(self, array: NDArray[Any], form: NarrowForm) -> View:
        view = View.allocate(array.dtype.name, array.shape)
        output = replace(View.allocate(view.dtype, form.codes.shape), storage=view.storage)
        codes, zeros, scales = map(self.constant, (form.codes, form.zeros, form.scales))
        with self.at_load():
            self.launch(widen_weights(self.target.host, codes, zeros, scales, output))
        self._known[view.storage] = array.reshape(-1)
        return view

    def array(self, view: View) -> NDArray[Any] | None:
        """Return a view's contents if they are known at compile time, and otherwise None."""
        flat = self._known.get(view.storage)
        return None if flat is None or view.symbols else view.read(flat)

    def is_constant(self, view: View) -> bool:
        """Return whether a view's contents are the same in every call."""
        return view.storage in self.program.constants and not view.symbols

    @contextmanager
    def at_load(self, *operands: View) -> Iterator[None]:
        """Run the block's kernels once, while the model loads, if the operands are constant.

        The kernels must then read only constants, and what they write becomes one. A copy may cast.
        """
        outer, self._is_loading = self._is_loading, all(map(self.is_constant, operands))
        try:
            yield
        finally:
            self._is_loading = outer

    def result(self, value: ir.Value, order: Sequence[int]) -> View:
        """Return memory for a kernel's output, preferably with its axes in this order."""
        self.require_valid(value)
        if self._is_loading:  # A constant cannot be part of a Concat or an output.
            return self.define(value, View.allocate(dtype_name_of(value), shape_of(value), order))
        return self.define(value, self.allocator.place(value, order))

    def epilogue(self, order: Sequence[int]) -> Epilogue:
        """Allocate the current group's output, and return it with its fused elementwise work."""
        output = self.result(self.group.output, order)
        return self.group.epilogue(output, lambda v: self.broadcast(self.view(v), output.shape))

    def scalar(self, value: ir.Value) -> Dim:
        """Return the single element of an integer or bool tensor as a size."""
        sizes = self._sizes[value] if value in self._sizes else sizes_of(value)
        if sizes is not None and sizes.size == 1:
            return dims.canonical(sizes.flat[0])
        view, symbol = self.view(value), dims.symbol(signed=True)
        self.require(dims.equal(view.size, 1), "expected one element, but got {}.", view.size)
        self.bind(symbol, view)
        return symbol

    # Kernels.

    def launch(self, kernel: Kernel) -> None:
        """Append a kernel to the steps of a call, or inside `at_load` to those of loading."""
        if not self._is_loading:
            super().launch(kernel)
            return
        self.program.loading.append(replace(kernel, nodes=tuple(self.group.nodes)))
        self.program.constants |= kernel.writes

    def launch_portable(
        self,
        build_kernel: Callable[Concatenate[Target, _Operands], Kernel],
        *operands: _Operands.args,
        **named: _Operands.kwargs,
    ) -> None:
        """Launch ``build_kernel(target, *operands)`` on the GPU if possible, else on the host."""
        for_host = partial(build_kernel, self.host, *operands, **named)
        if self.target.gpu and not self._is_loading:
            with suppress(NeedsHostError):
                kernel = build_kernel(self.target, *operands, **named)
                assert isinstance(kernel, GpuKernel)
                return self.launch(replace(kernel, for_host=for_host))
        return self.launch(for_host())

    def remove_producer(self, value: ir.Value) -> Kernel:
        """Remove the kernel that made a value, and return it."""
        at, made = next(
            (at, step)
            for at, step in reversed(list(enumerate(self._steps)))
            if isinstance(step, Kernel) and step.nodes and value in step.nodes[-1].outputs
        )
        del self._steps[at], self.program.values[value]
        return made

    def replace_producer(self, value: ir.Value, build_kernel: Callable[[Target], Kernel]) -> None:
        """Remove the kernel that made a value, and launch one that includes its work."""
        made = self.remove_producer(value)
        target = self._scheduler(made.nodes[0], self.target).applied_to(self.target)
        self.emit(replace(build_kernel(target), nodes=(*made.nodes, *self.group.nodes)))

    def write(self, epilogue: Epilogue) -> None:
        """Launch a kernel that only evaluates an epilogue."""
        if epilogue.output.size != 0:
            self.launch_portable(elementwise, epilogue)

    def copy(self, source: View, destination: View) -> None:
        """Copy a view, with broadcasting, unless it is already the destination."""
        if source == destination:
            return
        if not self._is_loading:
            self.write(Epilogue.copy(source, destination))
        elif destination.size != 0:
            self.launch(copy_weights(self.target.host, source, destination))

    def dense_copy(self, view: View) -> View:
        """Copy a view to new memory in row-major order, and return the copy."""
        dense = View.allocate(view.dtype, view.shape)
        self.copy(view, dense)
        return dense

    def clear(self, destination: View) -> None:
        """Fill a view with zeros."""
        self.copy(self.constant(np.zeros((), destination.dtype)), destination)


def _is_only_weights(value: ir.Value) -> bool:
    """Return whether only convolutions and matrix products read a value, as their weights."""
    return not value.is_graph_output() and all(
        index == 1 and kind_of(node) in CONVOLUTIONS | {"MatMul"} for node, index in value.uses()
    )
