"""FakeQuant. Weights stored quantized need no handler: TensorFlow computes them as constants."""

from typing import Any

import numpy as np

from compiler.frontends.tensorflow.nodes import Node, converts


@converts("FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel")
def _fake_quantize(node: Node) -> Any:
    constants = node.scope.constants
    if constants.can_compute(node.operation, node.inputs):
        return node.value(constants.compute(node.operation, node.inputs)[0])
    low, high = (
        np.array(node.attribute(name) if len(node.inputs) == 1 else node.fixed(i, "a range"), "f4")
        for i, name in ((1, "min"), (2, "max"))
    )
    if not low.any() and not high.any():
        return node.op("Mul", node.inputs[0], 0.0)
    first = np.float32(node.attribute("narrow_range"))
    last = np.float32(2 ** node.attribute("num_bits") - 1)
    # The range is nudged so that 0 is one of the levels.
    step = (high - low) / (last - first)
    zero = np.floor(np.clip(first - low / step, first, last) + np.float32(0.5))
    low, high = (first - zero) * step, (last - zero) * step
    clamped = node.op("Max", node.op("Min", node.inputs[0], high), low)
    levels = node.op("Mul", node.op("Sub", clamped, low), np.float32(1) / step)
    rounded = node.op("Floor", node.op("Add", levels, 0.5))
    return node.op("Add", node.op("Mul", rounded, step), low)
