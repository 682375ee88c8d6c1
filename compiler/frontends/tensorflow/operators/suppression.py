"""Non-maximum suppression: hard, soft, and combined over classes."""

from typing import Any

import numpy as np

from compiler.frontends.tensorflow.nodes import Node, converts
from compiler.frontends.tensorflow.operators.control import write_if, write_while
from compiler.frontends.tensorflow.writer import FLOAT, INT32, Writer


@converts(
    """NonMaxSuppression NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4
    NonMaxSuppressionV5"""
)
def _suppress(node: Node) -> Any:
    boxes, scores = node.inputs[:2]
    most = node.reshape(node.integers(2), [1])
    overlap = node.inputs[3] if len(node.inputs) > 3 else node.attribute("iou_threshold")
    lowest = node.inputs[4] if len(node.inputs) > 4 else None

    def hard(writer: Writer) -> list[Any]:
        lists = writer.op("Unsqueeze", boxes, [0]), writer.op("Unsqueeze", scores, [0, 1])
        rows = writer.op("NonMaxSuppression", *lists, most, overlap, lowest)
        chosen = writer.op("Gather", rows, 2, axis=1)
        return [chosen, writer.op("Gather", scores, chosen)]

    def soft(writer: Writer) -> list[Any]:
        return _suppress_softly(writer, boxes, scores, most, node.inputs[4], node.inputs[5])

    sigma = node.constant(5) if len(node.inputs) > 5 else np.zeros(())
    if sigma is None:
        lists = write_if(node, node.op("Greater", node.inputs[5], 0.0), soft, hard)
    else:
        lists = soft(node) if sigma > 0 else hard(node)
    count = node.size(lists[0], 0)
    lists = [node.cast(lists[0], INT32), *lists[1:] * (node.type == "NonMaxSuppressionV5")]
    if node.attribute("pad_to_max_output_size"):
        pads = node.join([0], node.op("Sub", most, count))
        lists = [node.op("Pad", values, pads) for values in lists]
    return [*lists, node.cast(count, INT32)]


def _suppress_softly(
    writer: Writer, boxes: str, scores: str, most: str, lowest: str, sigma: str
) -> list[Any]:
    """Each chosen box lowers the others' scores. TensorFlow ignores the IoU threshold here."""
    corners = [writer.op("Slice", boxes, [start], [start + 2], [1]) for start in (0, 2)]
    lows, highs = writer.op("Min", *corners), writer.op("Max", *corners)
    areas = writer.op("ReduceProd", writer.op("Sub", highs, lows), [1], keepdims=0)
    numbers, decay = writer.count_to(writer.size(scores, 0)), writer.op("Div", -0.5, sigma)

    def waiting(inner: Writer, values: str) -> str:
        return inner.op("Where", inner.op("Greater", values, lowest), values, -np.inf)

    def go_on(inner: Writer, values: list[Any]) -> list[Any]:
        best = inner.op("ReduceMax", inner.join(values[0], [-np.inf]))
        has_room = inner.op("Less", inner.sizes(values[1]), most)
        return [inner.op("And", has_room, inner.op("Greater", best, lowest))]

    def turn(inner: Writer, values: list[Any]) -> list[Any]:
        current, chosen, ratings = values
        best = inner.op("ArgMax", current)
        low, high, area, rating = (
            inner.op("Gather", v, best) for v in (lows, highs, areas, current)
        )
        sides = inner.op("Sub", inner.op("Min", highs, high), inner.op("Max", lows, low))
        shared = inner.op("ReduceProd", inner.op("Relu", sides), [1], keepdims=0)
        ratio = inner.op("Div", shared, inner.op("Sub", inner.op("Add", areas, area), shared))
        ratio = inner.op("Where", inner.op("Greater", shared, 0.0), ratio, 0.0)
        weight = inner.op("Exp", inner.op("Mul", inner.op("Mul", decay, ratio), ratio))
        lowered = waiting(inner, inner.op("Mul", current, weight))
        lowered = inner.op("Where", inner.op("Equal", numbers, best), -np.inf, lowered)
        return [lowered, inner.join(chosen, best), inner.join(ratings, rating)]

    initial = [waiting(writer, scores), writer.value([]), writer.value(np.zeros(0, np.float32))]
    return write_while(writer, initial, go_on, turn)[1:]


@converts("CombinedNonMaxSuppression")
def _suppress_combined(node: Node) -> Any:
    """Boxes are [batch, box, 1 or class, 4] and scores [batch, box, class]."""
    boxes, scores, _, _, overlap, lowest = node.inputs
    batch, count, classes = (node.sizes(scores, axis, axis + 1) for axis in range(3))
    per_class, most = (node.reshape(node.integers(index), [1]) for index in (2, 3))
    if node.attribute("pad_per_class"):
        most = node.op("Min", most, node.op("Mul", per_class, classes))
    # Each set of boxes, with the classes that share it, counts as a picture of its own.
    sets = node.sizes(boxes, 2, 3)
    lines, sharing = node.op("Mul", batch, sets), node.op("Div", classes, sets)
    boxes = node.reshape(
        node.op("Transpose", boxes, perm=[0, 2, 1, 3]), node.join(lines, count, [4])
    )
    scores = node.reshape(
        node.op("Transpose", scores, perm=[0, 2, 1]), node.join(lines, sharing, count)
    )
    rows = node.op("NonMaxSuppression", boxes, scores, per_class, overlap, lowest)
    line, member = (node.op("Gather", rows, column, axis=1) for column in (0, 1))
    found = node.op("GatherND", boxes, node.op("Gather", rows, [0, 2], axis=1))
    found = node.op("Clip", found, 0.0, 1.0) if node.attribute("clip_boxes") else found
    ratings = node.op("GatherND", scores, rows)
    labels = node.cast(node.op("Add", node.op("Mod", line, sets), member), FLOAT)

    pictures = node.op("Unsqueeze", node.count_to(node.size(node.inputs[1], 0)), [1])
    is_own = node.op("Equal", pictures, node.op("Div", line, sets))
    ranked = node.op("Where", is_own, ratings, -np.inf)
    best, picks = node.ops(
        2, "TopK", node.op("Pad", ranked, node.join([0], most), -np.inf, [1]), most
    )
    is_valid = node.op("Greater", best, -np.inf)
    picks = node.op("Where", is_valid, picks, -1)
    lists = [
        node.op("Gather", node.op("Pad", values, [0, 1], None, [0]), picks)
        for values in (found, ratings, labels)
    ]
    return [*lists, node.op("ReduceSum", node.cast(is_valid, INT32), [1], keepdims=0)]
