"""The types and shapes of one node's outputs, from those of its inputs."""

import math

import onnx
import onnx_ir as ir

from compiler.errors import CompileError
from compiler.passes.geometry import resampling_of, slice_ranges, window_of
from compiler.passes.operators import CONVOLUTIONS, CORE, POOLS
from compiler.passes.values import (
    attribute,
    is_static,
    kind,
    operand,
    operands,
    shape_of,
    subgraphs,
)

# Operands that set a shape are short. Longer constants are weights, and are not serialised.
_LONGEST_SHAPE_OPERAND = 4096
_INFERENCE_ERRORS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ValueError,
    IndexError,
    ZeroDivisionError,
)


def infer_outputs(node: ir.Node) -> None:
    """Set what can be known. A core operator whose inputs contradict each other is an error."""
    if node.domain or subgraphs(node) or not onnx.defs.has(node.op_type):
        return
    if any(value.type is None for value in operands(node)):
        return
    if node.op_type in ("BatchNormalization", "GroupNormalization"):
        # ONNX's newest inference refuses the parameter shapes of their older forms.
        node.outputs[0].type, node.outputs[0].shape = operand(node, 0).type, operand(node, 0).shape
        return
    static = all(is_static(value) for value in operands(node))
    try:
        _infer_with_onnx(node)
        if static:
            _correct_shape(node)
    except _INFERENCE_ERRORS as error:
        if static and (kind(node) in CORE or kind(node) == "Gemm"):
            shapes = ", ".join(f"{value.dtype}{value.shape}" for value in operands(node))
            raise CompileError(
                f"{node.op_type} node {node.name!r} does not fit its inputs ({shapes}): "
                f"{str(error).splitlines()[0]!r}. If you passed --shape, the model may have "
                "been exported for one size only; otherwise export it again."
            ) from error


def _infer_with_onnx(node: ir.Node) -> None:
    proto = ir.serde.serialize_node(node)
    if "auto_pad" in node.attributes and attribute(node, "auto_pad") not in ("", "NOTSET"):
        # Some exporters write both, and the runtimes go by auto_pad.
        kept = [item for item in proto.attribute if item.name != "pads"]
        proto.ClearField("attribute")
        proto.attribute.extend(kept)
    types, data = {}, {}
    for value in operands(node):
        assert value.name is not None and value.type is not None
        types[value.name] = ir.serde.serialize_type(value.type)
        if value.shape is not None:
            ir.serde.serialize_shape_into(types[value.name], value.shape)
        tensor = value.const_value
        if tensor is not None and len(tensor.shape) <= 1 and tensor.size <= _LONGEST_SHAPE_OPERAND:
            data[value.name] = ir.serde.serialize_tensor(tensor)
    schema = onnx.defs.get_schema(node.op_type)
    inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
    for value in node.outputs:
        if value.name in inferred:
            value.type = ir.serde.deserialize_type_proto_for_type(inferred[value.name])
            value.shape = ir.serde.deserialize_type_proto_for_shape(inferred[value.name])


def _correct_shape(node: ir.Node) -> None:
    """Follow ONNX Runtime where it differs, and make the checks that ONNX leaves out."""
    result = node.outputs[0]
    if node.op_type in POOLS | CONVOLUTIONS:
        source = shape_of(operand(node, 0))
        channels = source[1] if node.op_type in POOLS else _output_channels(node)
        sizes = window_of(node).output
        if min(sizes) < 1:
            raise ValueError("the input is smaller than the kernel")
        for value in node.outputs:
            value.shape = ir.Shape([source[0], channels, *sizes])
    elif node.op_type == "Resize" and (resampling := resampling_of(node)):
        result.shape = ir.Shape(resampling.output)
    elif node.op_type == "Slice" and (ranges := slice_ranges(node)) is not None:
        result.shape = ir.Shape([len(indices) for indices in ranges])
    elif node.op_type == "Reshape" and is_static(result):
        count = math.prod(shape_of(operand(node, 0)))
        if math.prod(shape_of(result)) != count:
            raise ValueError(f"the elements do not fill the shape {result.shape}")


def _output_channels(node: ir.Node) -> int:
    groups = int(attribute(node, "group", 1))
    first, second = shape_of(operand(node, 1))[:2]
    taken, made = (second * groups, first) if node.op_type == "Conv" else (first, second * groups)
    if taken != shape_of(operand(node, 0))[1]:
        raise ValueError(f"the weights are for {taken} input channels")
    return made
