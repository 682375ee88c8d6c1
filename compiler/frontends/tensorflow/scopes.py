"""Converts the tensors that are asked for, each in the graph, loop or branch where it belongs."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from compiler.errors import CompileError
from compiler.frontends.tensorflow.constants import Constants
from compiler.frontends.tensorflow.fallback import convert_with_tf2onnx
from compiler.frontends.tensorflow.frames import Frames, Guard, Guards
from compiler.frontends.tensorflow.names import short
from compiler.frontends.tensorflow.nodes import HANDLERS, Node, UnsupportedFormError
from compiler.frontends.tensorflow.writer import Writer
from sdk.text import printable

# The result of a node that could not be converted. The walk goes on, to list the others.
MISSING = "#missing"
# Their handlers convert what leads to them, inside a loop or a branch.
_ENDS = ("Exit", "Merge")
# These may pass the text of an assert along.
_HANDING_ON = re.compile(r"Identity.?|Enter|Switch|Print|.*(While|If|Case|PartitionedCall)")


class Scope:
    def __init__(self, graph: Any, writer: Writer) -> None:
        self.frames = Frames(graph)
        self.writer = writer
        self.constants = Constants(writer.tables)
        self.problems: dict[str, None] = {}
        # By the name of the TensorFlow tensor.
        self.values: dict[str, Any] = {}
        # The branchings that are being converted.
        self.open: set[Any] = set()
        self._parent: Scope | None = None
        self._guards: Guards = frozenset()

    def inside(self, guard: Guard, writer: Writer, values: Mapping[str, Any]) -> Scope:
        scope = copy.copy(self)
        scope.writer, scope.values, scope.open = writer, dict(values), set()
        scope._parent, scope._guards = self, self._guards | {guard}
        return scope

    def call(
        self,
        function: Any,
        writer: Writer,
        arguments: Iterable[Any],
        wanted: Iterable[Any] | None = None,
    ) -> list[Any]:
        """These tensors of a function's graph, by default its results, written out here."""
        scope = Scope(function, writer)
        scope.constants, scope.problems = self.constants, self.problems
        scope.values = {t.name: v for t, v in zip(function.inputs, arguments, strict=True)}
        return [scope.value(tensor) for tensor in (function.outputs if wanted is None else wanted)]

    def value(self, wanted: Any) -> Any:
        pending = [wanted]  # graphs are deeper than Python's stack
        while pending:
            tensor = pending[-1]
            home, operation = self._home(tensor), tensor.op
            if tensor.name in home.values:
                pending.pop()
                continue
            sources = [] if operation.type in _ENDS else operation.inputs
            if absent := [t for t in sources if t.name not in home._home(t).values]:
                pending.extend(reversed(absent))
            else:
                home._convert(operation, [home._home(t).values[t.name] for t in sources])
        return self._home(wanted).values[wanted.name]

    def constant(self, tensor: Any) -> NDArray[Any] | None:
        array = self.constants.get(self.value(tensor))
        if array is None and not tensor.dtype.is_floating:
            return tf.get_static_value(tensor)  # type: ignore[no-any-return]
        return array

    def _home(self, tensor: Any) -> Scope:
        """The outermost scope in which the tensor's node runs."""
        guards, scope = self.frames.guards[tensor.op.name], self
        if not guards <= self._guards:
            raise CompileError(
                f"The tensor {short(tensor.name)!r} only exists inside a loop or a branch: name "
                "one before or after that with --output."
            )
        while scope._parent is not None and guards <= scope._parent._guards:
            scope = scope._parent
        return scope

    def _convert(self, operation: Any, inputs: list[Any]) -> None:
        tables, outer_stem = self.writer.tables, self.writer.tables.stem
        tables.stem = operation.name
        try:
            results = self._results(Node(self, operation, inputs))
        except UnsupportedFormError as form:
            problem = f"{operation.type} node {operation.name!r}" + f" with {form}" * bool(
                str(form)
            )
            self.problems[printable(problem)] = None
            results = [MISSING] * len(operation.outputs)
        tables.stem = outer_stem
        self.constants.remember(operation, inputs, results)
        for tensor, result in zip(operation.outputs, results, strict=False):
            self.values[tensor.name] = result
        for tensor in operation.outputs[len(results) :]:
            self.values[tensor.name] = MISSING

    def _results(self, node: Node) -> list[Any]:
        handler = HANDLERS.get(node.type)
        if handler is None and node.operation.graph._is_function(node.type):
            handler = HANDLERS["PartitionedCall"]
        if handler is None:
            if node.inputs and self.constants.can_compute(node.operation, node.inputs):
                return list(map(node.value, self.constants.compute(node.operation, node.inputs)))
            return convert_with_tf2onnx(node)
        if MISSING in node.inputs:
            if not self.problems:
                raise UnsupportedFormError("an input that only training computes")
            return []
        takes_text = any(tensor.dtype == tf.string for tensor in node.operation.inputs)
        if takes_text and not _HANDING_ON.fullmatch(node.type):
            raise UnsupportedFormError("strings")
        results = handler(node)
        return results if isinstance(results, list) else [results]
