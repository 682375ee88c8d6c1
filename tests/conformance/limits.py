"""What the page of operators says beside a name. The names themselves come from the compiler."""

_PLANES = "1 to 3 spatial axes."
_WEIGHTS = f"{_PLANES} The weights' shape is fixed."
_SAME = "`SAME` padding counts dilations, as specified; ONNX Runtime's does not."
_QUANTIZED = "8-bit integers."
_SEQUENCE = "Inside the graph only."

LIMITS = {
    "AffineGrid": "With `align_corners`, a lone pixel is at 1, as in ONNX Runtime.",
    "Attention": "`softmax_precision` is ignored: float32 or float64 is used.",
    "AveragePool": f"{_PLANES} {_SAME} With `ceil_mode`, taps beyond the padding do not count, as "
    "in ONNX Runtime. ONNX's reference counts them, and that form with dilations is refused.",
    "BatchNormalization": "Not in training mode.",
    "Col2Im": "With 3 axes and dilations it follows ONNX's reference; ONNX Runtime differs.",
    "Conv": _WEIGHTS,
    "ConvInteger": f"{_QUANTIZED} Exact, but no faster than floats.",
    "ConvTranspose": _WEIGHTS,
    "DeformConv": "2 spatial axes.",
    "DequantizeLinear": "8-, 16- and 32-bit integers; per tensor, axis or block.",
    "Dropout": "Not in training mode, nor with that mode given at run time.",
    "GatherND": "The indices' last dimension is fixed.",
    "GridSample": "Floats. NaN and infinite coordinates read the first edge, as in ONNX Runtime.",
    "LpPool": _PLANES,
    "MatMulInteger": f"{_QUANTIZED} Exact, but no faster than floats.",
    "MaxPool": f"{_PLANES} {_SAME}",
    "NonMaxSuppression": "Of equal scores the earlier box wins.",
    "NonZero": "A scalar counts as a list of one, as in ONNX Runtime.",
    "QLinearConv": _QUANTIZED,
    "QLinearMatMul": _QUANTIZED,
    "QuantizeLinear": "8- and 16-bit integers; per tensor, axis or block.",
    "Range": "Floats are `start + i * delta`, as specified; ONNX Runtime's running sum drifts.",
    "Resize": "Integers only with `nearest`. `keep_aspect_ratio_policy` needs fixed sizes.",
    "RoiAlign": "With `half_pixel` and adaptive sampling, a box with flipped corners gives zeros.",
    "Scan": "Opset 9 or later.",
    "ScatterElements": "Of updates to one element the last wins.",
    "ScatterND": "The indices' last dimension is fixed. Of updates to one element the last wins.",
    "TopK": "Sorted even with `sorted=0`. Of equal elements the earlier wins. NaN is the largest.",
    "Unique": "All NaNs are equal, and sort last.",
    **dict.fromkeys(
        """ConcatFromSequence Optional OptionalGetElement SequenceAt SequenceConstruct SequenceEmpty
        SequenceErase SequenceInsert SequenceLength SequenceMap SplitToSequence""".split(),
        _SEQUENCE,
    ),
}
