"""Verifies a model that we quantized, kernel by kernel.

No framework has that model, and its answer is not the float model's. So ONNX Runtime computes each
kernel's result in floats, from the very tensors that the kernel read.
"""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from compiler.build import Build
from compiler.errors import VerificationError
from compiler.frontends.onnx.reference import OnnxReference
from compiler.graph import dims
from compiler.graph.inference.windows import PADS
from compiler.graph.operators import ELEMENTWISE, OPSET
from compiler.graph.values import Array, attribute, constant_of, describe_node, operands
from compiler.verification.comparison import TOLERANCE
from compiler.verification.selections import is_step_function
from compiler.verification.tracing import Trace, trace
from sdk.base.compare import relative_error
from sdk.runtime.executor import Tensors

_OURS = frozenset({"IntegerConv", "IntegerMatMul", "ToByte"})
# Other operators only move elements, or are unchanged from the float model.
_COMPARED = ELEMENTWISE | _OURS | {"Conv", "MatMul", "MaxPool", "Concat", "ReduceMean", "Softmax"}
_BYTES = (ir.DataType.UINT8, ir.DataType.INT8)


class KernelComparison:
    """Compares each kernel of an int8 graph with ONNX Runtime's float result."""

    def __init__(self, graph: ir.Graph, traceable: Build) -> None:
        self._graph, self._traceable = graph, traceable
        self._compared: set[ir.Value] = set()

    def check(self, feeds: Tensors, actual: Tensors) -> float:
        """Return the worst error of a float result. ``actual`` is the answer of the real build."""
        traced = trace(self._graph, self._traceable, feeds)
        errors = [0.0]
        for value, ours in traced.values.items():
            nodes = _kernel_of(value, traced)
            if nodes and ours.size:
                errors.append(self._compare(nodes, ours, _compute(nodes, traced)))
                self._compared.add(value)
        for name, answer in traced.outputs.items():
            if (error := relative_error(actual[name], answer)) > TOLERANCE:
                self._fail(f"its kernels are right, but its output {name!r} is off by {error:.1e}")
        return max(errors)

    def summary(self, inputs: int) -> str:
        """Return the line for the progress report."""
        return (
            f"On {inputs} inputs, {len(self._compared)} kernels round to the nearest step, or have "
            f"a relative error of at most {TOLERANCE:g}."
        )

    def _compare(self, nodes: list[ir.Node], ours: Array, theirs: Array) -> float:
        label = describe_node(next((n for n in nodes if n.op_type not in ELEMENTWISE), nodes[0]))
        if nodes[-1].op_type == "ToByte":
            finite = np.isfinite(theirs)
            steps = float(np.abs(ours - theirs.clip(0, 255))[finite].max(initial=0))
            if steps > 0.5 + TOLERANCE * np.abs(theirs[finite]).max(initial=255):
                self._fail(f"{label} is {steps:.1f} quantization steps off")
            return 0.0
        if (error := relative_error(ours, theirs)) > TOLERANCE:
            self._fail(f"{label} has a relative error of {error:.1e}")
        return error

    def _fail(self, fault: str) -> NoReturn:
        raise VerificationError(
            f"The int8 model ({self._traceable.target.name}) disagrees with ONNX Runtime: computed "
            f"from the same tensors, {fault}. No package was written. Please report this, and "
            "leave --precision out meanwhile."
        )


def _kernel_of(result: ir.Value, traced: Trace) -> list[ir.Node]:
    """Return the nodes that compute this tensor from stored ones, or none if int8 changed none."""
    nodes: list[ir.Node] = []

    def add(value: ir.Value) -> bool:
        node = value.producer()
        if node is None or node.op_type not in _COMPARED or len(node.outputs) != 1:
            return False
        if node not in nodes:
            made = [
                v for v in operands(node) if v not in traced.all_values and v.const_value is None
            ]
            # Rounding may tip a step function either way, so nothing after one can be compared.
            if is_step_function(node) or not all(map(add, made)):
                return False
            nodes.append(node)
        return True

    if not add(result):
        return []
    has_bytes = any(v.dtype in _BYTES for node in nodes for v in (*operands(node), *node.outputs))
    return nodes if has_bytes or nodes[0].op_type in ("Conv", "MatMul") else []


def _compute(nodes: list[ir.Node], traced: Trace) -> Array:
    """Compute the nodes with ONNX Runtime. A final ToByte is left unrounded."""
    names = {value: f"v{i}" for i, value in enumerate(_values_of(nodes))}
    made = {node.outputs[0] for node in nodes}
    feeds: dict[str, Any] = {
        name: traced.all_values.get(value, constant_of(value))
        for value, name in names.items()
        if value not in made
    }
    protos = [proto for node in nodes for proto in _as_onnx(node, names, traced)]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in feeds.items()
    ]
    graph = helper.make_graph(protos, "kernel", inputs, [])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
    wanted = names[nodes[-1].outputs[0]]
    feeds = {name: np.asarray(array, order="C") for name, array in feeds.items()}
    return OnnxReference(model.SerializeToString(), None).run(feeds, [wanted], {})[wanted]


def _values_of(nodes: list[ir.Node]) -> list[ir.Value]:
    return list(dict.fromkeys(v for node in nodes for v in (*operands(node), *node.outputs)))


def _as_onnx(node: ir.Node, names: dict[ir.Value, str], traced: Trace) -> list[onnx.NodeProto]:
    inputs, result = [names[v] if v else "" for v in node.inputs], names[node.outputs[0]]
    settings = {name: item.value for name, item in node.attributes.items() if name != "zero"}
    if PADS in node.meta:
        settings["pads"] = [dims.evaluate(pad, traced.sizes) for pad in node.meta[PADS]]
    protos: list[onnx.NodeProto] = []

    def op(op_type: str, *operands: str, **attributes: Any) -> str:
        name = f"{result}_{len(protos)}"
        protos.append(helper.make_node(op_type, operands, [name], **attributes))
        return name

    if node.op_type == "ToByte":
        op("Add", op("Mul", *inputs[:2]), inputs[2])
    elif node.op_type in _OURS:
        zero = numpy_helper.from_array(np.array(attribute(node, "zero"), np.float32))
        source, weights = (op("Cast", name, to=onnx.TensorProto.FLOAT) for name in inputs)
        steps = op("Sub", source, op("Constant", value=zero))
        op(node.op_type.removeprefix("Integer"), steps, weights, **settings)
    elif node.op_type == "Sigmoid":
        # ONNX Runtime's Sigmoid has few correct digits when all its results are small.
        one = op("CastLike", op("Constant", value_float=1.0), *inputs)
        op("Reciprocal", op("Add", op("Exp", op("Neg", *inputs)), one))
    else:
        op(node.op_type, *inputs, **settings)
    protos[-1].output[0] = result
    return protos
