"""A stand-in for the ONNX model zoo's tiny-yolov3-11.onnx: `python -m benchmarks.stand_in OUT`.

It has that model's architecture, tensors and kinds of node, and seeded random weights. Colour
photos give detections, which mean nothing; a picture of one shade of grey gives none.
"""

from __future__ import annotations

from pathlib import Path

import onnx
from onnx import TensorProto, helper

from benchmarks.stand_in.decoding import decode
from benchmarks.stand_in.network import CLASSES, network
from benchmarks.stand_in.writer import Writer

OUTPUTS = ("yolonms_layer_1", "yolonms_layer_1:1", "yolonms_layer_1:2")


def export_tiny_yolov3(path: Path, narrow: bool = False, flat_indices: bool = False) -> Path:
    """`narrow` keeps an eighth of the channels; `flat_indices` gives K x 3, as full YOLOv3 does."""
    describe = helper.make_tensor_value_info
    writer = Writer([describe("input_1", TensorProto.FLOAT, ["N", 3, "unk__1", "unk__2"])])
    heads = network(writer, "input_1", 8 if narrow else 1)
    writer.inputs.append(describe("image_shape", TensorProto.FLOAT, ["N", 2]))
    boxes, scores, indices = decode(writer, heads, "image_shape")
    if not flat_indices:
        indices = writer.op("Unsqueeze", indices, axes=[0])
    for value, name in zip((boxes, scores, indices), OUTPUTS):
        writer.nodes.append(helper.make_node("Identity", [value], [name], f"{name}/Identity"))
    outputs = [
        describe(OUTPUTS[0], TensorProto.FLOAT, [1, "unk__3", 4]),
        describe(OUTPUTS[1], TensorProto.FLOAT, [1, CLASSES, "unk__4"]),
        describe(
            OUTPUTS[2], TensorProto.INT32, ["unk__5", 3] if flat_indices else [1, "unk__5", 3]
        ),
    ]
    onnx.save(writer.model(outputs), path)
    return path
