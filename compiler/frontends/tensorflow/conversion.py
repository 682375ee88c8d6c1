"""A cut TensorFlow graph as an ONNX model whose values have the names of their tensors."""

from collections.abc import Iterable, Iterator, Mapping

import onnx
import tensorflow as tf

from compiler.errors import CompileError, UnsupportedOperatorError
from compiler.frontends.tensorflow import operators  # noqa: F401  (fills the table of handlers)
from compiler.frontends.tensorflow.cutting import Cut
from compiler.frontends.tensorflow.names import short
from compiler.frontends.tensorflow.nodes import UnsupportedFormError, onnx_type
from compiler.frontends.tensorflow.scopes import MISSING, Scope
from compiler.frontends.tensorflow.writer import OPSET, Tables, Writer
from compiler.shapes import DOMAIN


def convert_graph(cut: Cut) -> tuple[onnx.ModelProto, set[str]]:
    """The model, and the names of its inner values that are TensorFlow's tensors of that name."""
    writer = Writer(Tables())
    scope = Scope(cut.graph, writer)
    scope.values = {tensor: name for name, tensor in cut.inputs.items()}
    opsets = [onnx.helper.make_opsetid("", OPSET), onnx.helper.make_opsetid(DOMAIN, 1)]
    model = onnx.ModelProto(ir_version=9, producer_name="tensorflow", opset_import=opsets)
    model.graph.input.extend(_describe_input(cut, name) for name in cut.inputs)
    results = {
        name: scope.value(cut.graph.get_tensor_by_name(tensor))
        for name, tensor in cut.outputs.items()
    }
    if scope.problems:
        raise UnsupportedOperatorError(list(scope.problems))

    made = {name for node in writer.nodes for name in node.output}
    renamed: dict[str, str] = {}
    for name, value in results.items():
        if not isinstance(value, str) or value == MISSING:
            raise CompileError(
                f"The output {name!r} is not a tensor that inference computes: name another "
                "with --output."
            )
        if name in cut.inputs and value != name:
            raise CompileError(f"An input and an output are both called {name!r}: rename one.")
        if value != name:
            is_own = value in made and value not in renamed
            renamed[value if is_own else writer.op("Identity", value)] = name
    inner = set()
    # An Identity's tensor comes later, and all that read it read the first one too.
    for tensor, value in scope.values.items():
        is_free = short(tensor) not in cut.inputs and short(tensor) not in cut.outputs
        if is_free and value in made and value not in renamed:
            renamed[value] = short(tensor)
            inner.add(short(tensor))

    model.graph.name = "graph"
    model.graph.node.extend(writer.nodes)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
    read = _rename(model.graph.node, renamed)
    for name, array in writer.tables.constants.items():
        if name in read:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model, inner


def _describe_input(cut: Cut, name: str) -> onnx.ValueInfoProto:
    tensor = cut.graph.get_tensor_by_name(cut.inputs[name])
    shape = tensor.op.get_attr("shape") if tensor.op.type == "Placeholder" else tensor.shape
    shape = tf.TensorShape(shape)
    sizes = None if shape.rank is None else shape.as_list()
    try:
        return onnx.helper.make_tensor_value_info(name, onnx_type(tensor.dtype), sizes)
    except UnsupportedFormError as form:
        raise CompileError(f"The input {name!r} takes {form}, which do not compile.") from form


def _rename(nodes: Iterable[onnx.NodeProto], renamed: Mapping[str, str]) -> set[str]:
    """Returns the names that are read."""
    read: set[str] = set()
    for node in _all_nodes(nodes):
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
        read.update(node.input)
    return read


def _all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for item in node.attribute:
            yield from _all_nodes(item.g.node)
