"""Small ONNX graphs for tests, and ONNX Runtime's answers to them.

g = Graph()
x = g.input(1, 3, 8, 8)
g.output(g.Relu(g.Conv(x, g.weights(4, 3, 3, 3), pads=[1, 1, 1, 1])))
expected = run_onnxruntime(g.model(), g.feeds)
"""

import functools

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


class Graph:
    """Tensors are names. An operand may also be an array, a float (float32) or integers (int64)."""

    def __init__(self, opset=21, seed=0):
        self.opset = opset
        self.rng = np.random.default_rng(seed)
        self.feeds = {}
        self.nodes, self.outputs = [], []
        self._inputs, self._constants = [], []

    def input(self, *shape, dtype=np.float32, name=None, low=-2, high=2, declared=None):
        """A graph input with random numbers in `feeds`; `declared` may state open dimensions."""
        if np.dtype(dtype) == bool:
            return self.feed(self.rng.random(shape) < 0.5, name, declared)
        draw = self.rng.integers if np.dtype(dtype).kind in "iu" else self.rng.uniform
        return self.feed(draw(low, high, shape).astype(dtype), name, declared)

    def feed(self, array, name=None, declared=None):
        name = name or f"x{len(self.feeds)}"
        self.feeds[name] = array = np.asarray(array)
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        self._inputs.append(helper.make_tensor_value_info(name, dtype, declared or array.shape))
        return name

    def constant(self, value):
        if not isinstance(value, (np.ndarray, np.generic)):
            value = np.array(value)
            value = value.astype(np.float32) if value.dtype.kind == "f" else value
        name = f"c{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def weights(self, *shape, low=-1, high=1, dtype=np.float32):
        return self.constant(self.rng.uniform(low, high, shape).astype(dtype))

    def op(self, op_type, *inputs, outputs=None, name=None, **attributes):
        """The result's name, which is also the node's; a list of names if `outputs` counts them."""
        name = name or f"{op_type}_{len(self.nodes)}"
        results = [name] + [f"{name}_{index}" for index in range(1, outputs or 1)]
        operands = [
            item if isinstance(item, str) else "" if item is None else self.constant(item)
            for item in inputs
        ]
        self.nodes.append(helper.make_node(op_type, operands, results, name, **attributes))
        return results if outputs else name

    def __getattr__(self, op_type):
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.op, op_type)

    def output(self, *names):
        self.outputs += names
        return self

    def model(self, **metadata):
        outputs = [onnx.ValueInfoProto(name=name) for name in self.outputs]
        graph = helper.make_graph(self.nodes, "test", self._inputs, outputs, self._constants)
        domains = sorted({node.domain for node in self.nodes} | {""})
        opsets = [helper.make_opsetid(name, 1 if name else self.opset) for name in domains]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        helper.set_model_props(model, metadata)
        return model

    def save(self, path, **metadata):
        onnx.save(self.model(**metadata), path)
        return path


def run_onnxruntime(model, feeds):
    """The outputs by name, with no graph optimisation in between."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feeds)))


def mismatch(actual, expected, tolerance=1e-4):
    """Why two arrays differ, or None. Floats may differ by `tolerance` of the largest value."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{actual.shape} instead of {expected.dtype}{expected.shape}"
    if expected.dtype.kind in "iub":
        wrong = actual != expected
    else:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        wrong = ~np.isclose(actual, expected, 0, tolerance * scale + 1e-6, equal_nan=True)
    if not wrong.any():
        return None
    first = tuple(np.argwhere(wrong)[0].tolist())
    return f"{wrong.sum()} of {wrong.size} differ; at {first}, {actual[first]} != {expected[first]}"


def mismatches(model, actual, expected, tolerance=1e-4):
    """A line for each output that differs, with the node that makes it."""
    assert list(actual) == list(expected)
    nodes = {name: node for node in model.graph.node for name in node.output}
    return [
        f"{name}: {reason}; {_describe(nodes.get(name))}"
        for name in expected
        if (reason := mismatch(actual[name], expected[name], tolerance))
    ]


def _describe(node):
    settings = (
        {item.name: helper.get_attribute_value(item) for item in node.attribute} if node else {}
    )
    return f"{node.op_type}{list(node.input)} {settings}" if node else "no node"
