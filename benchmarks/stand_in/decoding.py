"""From tiny YOLOv3's heads to boxes in the original picture, in the nodes of keras2onnx."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto, helper

from benchmarks.stand_in.network import ANCHORS_PER_CELL, CLASSES
from benchmarks.stand_in.writer import Writer

# Widths and heights in pixels, for the heads of strides 32 and 16.
_ANCHORS = (((81, 82), (135, 169), (344, 319)), ((23, 27), (37, 58), (81, 82)))
_BOXES_PER_CLASS, _IOU_THRESHOLD, _SCORE_THRESHOLD = 20, 0.5, 0.3
_END = 2**31 - 1


def decode(writer: Writer, heads: Sequence[str], image_shape: str) -> tuple[str, str, str]:
    """Returns boxes (1 x B x 4), scores (1 x classes x B) and the chosen indices (K x 3)."""
    op = writer.op
    # As in the original, a batch of more than one picture fails here.
    picture = op("Squeeze", image_shape, axes=[0])
    canvas = _floats(writer, op("Mul", _grid_size(writer, heads[0]), np.int32(32)))
    levels = [_level(writer, *level, canvas, picture) for level in zip(heads, _ANCHORS)]
    boxes, scores = (op("Concat", *parts, axis=0) for parts in zip(*levels))
    boxes = op("Unsqueeze", boxes, axes=[0])
    scores = op("Unsqueeze", op("Transpose", scores, perm=[1, 0]), axes=[0])
    limits = [_BOXES_PER_CLASS], [_IOU_THRESHOLD], [_SCORE_THRESHOLD]
    chosen = op("NonMaxSuppression", boxes, scores, *limits)
    return boxes, scores, op("Cast", chosen, to=TensorProto.INT32)


def _level(
    writer: Writer, head: str, anchors: Sequence[Sequence[int]], canvas: str, picture: str
) -> tuple[str, str]:
    op = writer.op
    size = _grid_size(writer, head)
    rows, columns = (op("Squeeze", _last(writer, size, i, i + 1), axes=[0]) for i in (0, 1))
    cells = op("Reshape", head, _pack(writer, -1, rows, columns, ANCHORS_PER_CELL, 5 + CLASSES))

    down = op("Reshape", _arange(writer, rows), [-1, 1, 1, 1])
    across = op("Reshape", _arange(writer, columns), [1, -1, 1, 1])
    down = op("Tile", down, _pack(writer, 1, columns, 1, 1))
    across = op("Tile", across, _pack(writer, rows, 1, 1, 1))
    grid = _floats(writer, op("Concat", across, down, axis=-1))

    centres = op("Add", op("Sigmoid", _last(writer, cells, 0, 2)), grid)
    centres = op("Div", centres, _floats(writer, _reversed(writer, size)))
    priors = np.reshape(anchors, (1, 1, 1, -1, 2)).astype(np.float32)
    sizes = op("Mul", op("Exp", _last(writer, cells, 2, 4)), priors)
    sizes = op("Div", sizes, _reversed(writer, canvas))
    boxes = _undo_letterbox(writer, centres, sizes, canvas, picture)

    objectness = op("Sigmoid", _last(writer, cells, 4, 5))
    scores = op("Mul", objectness, op("Sigmoid", _last(writer, cells, 5, _END)))
    return op("Reshape", boxes, [-1, 4]), op("Reshape", scores, [-1, CLASSES])


def _undo_letterbox(writer: Writer, centres: str, sizes: str, canvas: str, picture: str) -> str:
    """From x y and w h as fractions of the canvas to y1 x1 y2 x2 in the picture's pixels."""
    op = writer.op
    fit = op("ReduceMin", op("Div", canvas, picture), axes=[0], keepdims=0)
    resized = op("Round", op("Mul", picture, fit))
    margin = op("Div", op("Div", op("Sub", canvas, resized), 2.0), canvas)
    zoom = op("Div", canvas, resized)
    centres = op("Mul", op("Sub", _reversed(writer, centres), margin), zoom)
    halves = op("Div", op("Mul", _reversed(writer, sizes), zoom), 2.0)
    corners = op("Sub", centres, halves), op("Add", centres, halves)
    sides = [_last(writer, corner, i, i + 1) for corner in corners for i in (0, 1)]
    return op("Mul", op("Concat", *sides, axis=-1), op("Concat", picture, picture, axis=-1))


def _arange(writer: Writer, limit: str) -> str:
    """0 up to an int32 scalar, as the converter wrote Range: a Loop that counts and scans."""
    describe, op = helper.make_tensor_value_info, writer.op
    prefix = f"arange_{len(writer.nodes)}/"
    turn, going, count = (prefix + name for name in ("turn", "going", "count"))
    types = TensorProto.INT64, TensorProto.BOOL, TensorProto.INT32
    body = Writer([describe(*item, []) for item in zip((turn, going, count), types)], prefix)
    results = [
        describe(body.op("Identity", going), TensorProto.BOOL, []),
        describe(body.op("Add", count, np.int32(1)), TensorProto.INT32, []),
        describe(body.op("Identity", count), TensorProto.INT32, []),
    ]
    span = _floats(writer, op("Sub", limit, np.int32(0)))
    turns = op("Cast", op("Ceil", op("Div", span, 1.0)), to=TensorProto.INT64)
    return op("Loop", turns, True, np.int32(0), results=2, body=body.graph(results))


def _grid_size(writer: Writer, head: str) -> str:
    return _last(writer, writer.op("Cast", writer.op("Shape", head), to=TensorProto.INT32), 1, 3)


def _pack(writer: Writer, *sizes: str | int) -> str:
    op = writer.op
    parts = [
        op("Unsqueeze", size, axes=[0]) if isinstance(size, str) else np.array([size], np.int32)
        for size in sizes
    ]
    return op("Cast", op("Concat", *parts, axis=0), to=TensorProto.INT64)


def _last(writer: Writer, x: str, start: int, stop: int) -> str:
    return writer.op("Slice", x, [start], [stop], [-1], [1])


def _reversed(writer: Writer, x: str) -> str:
    return writer.op("Slice", x, [-1], [-_END], [-1], [-1])


def _floats(writer: Writer, x: str) -> str:
    return writer.op("Cast", x, to=TensorProto.FLOAT)
