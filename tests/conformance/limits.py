"""The limits that docs/operators.md states. The list of operators comes from the compiler."""

_PLANES = "1 to 3 spatial axes."
_WEIGHTS = f"{_PLANES} The weights' shape must be static."
_SAME = "`SAME` padding counts dilations, as specified; ONNX Runtime's does not."
_QUANTIZED = "8-bit integers."
_STATIC_INDICES = "The indices' last dimension must be static."
_LAST_UPDATE = "The last update to an element wins."
_SEQUENCE = "These cannot be the model's inputs or outputs."

LIMITS = {
    "AffineGrid": "With `align_corners`, an axis of size 1 maps to 1, as in ONNX Runtime.",
    "Attention": "`softmax_precision` is ignored: float32 or float64 is used.",
    "AveragePool": f"{_PLANES} {_SAME} With `ceil_mode`, positions beyond the padding do not "
    "count, as in ONNX Runtime. ONNX's reference counts them, and that form with dilations is "
    "refused.",
    "BatchNormalization": "Not in training mode.",
    "Col2Im": "With 3 axes and dilations it follows ONNX's reference; ONNX Runtime differs.",
    "Conv": _WEIGHTS,
    "ConvInteger": f"{_QUANTIZED} Exact, but no faster than floats.",
    "ConvTranspose": _WEIGHTS,
    "DeformConv": "2 spatial axes.",
    "DequantizeLinear": "8-, 16- and 32-bit integers; per tensor, axis or block.",
    "Dropout": "Not in training mode, nor with that mode given at run time.",
    "GatherND": _STATIC_INDICES,
    "GridSample": "Floats. NaN and infinite coordinates read the first edge, as in ONNX Runtime.",
    **dict.fromkeys(
        ("GRU", "LSTM", "RNN"),
        "A sequence longer than 1 runs as a loop, and so on the `vm` executor. As in ONNX Runtime, "
        "a sequence of length 0 ends in a state of zeros.",
    ),
    "com.microsoft.Attention": "No rotary embedding, shared cache or 4-dimensional mask.",
    "com.microsoft.MultiHeadAttention": "No packed inputs or shared cache.",
    **dict.fromkeys(
        ("com.microsoft.MatMulBnb4", "com.microsoft.MatMulNBits"),
        "The package is larger than the file: about twice for MatMulNBits, and MatMulBnb4's "
        "weights are stored as floats. "
        "`accuracy_level` is ignored, in verification too: the products are computed in floats.",
    ),
    "LpPool": _PLANES,
    "MatMulInteger": f"{_QUANTIZED} Exact, but no faster than floats.",
    "MaxPool": f"{_PLANES} {_SAME}",
    "NonMaxSuppression": "The earlier box wins a tie.",
    "NonZero": "A scalar counts as a list of one, as in ONNX Runtime.",
    "QLinearConv": _QUANTIZED,
    "QLinearMatMul": _QUANTIZED,
    "QuantizeLinear": "8- and 16-bit integers; per tensor, axis or block.",
    "Range": "Floats are `start + i * delta`, as specified; ONNX Runtime's running sum drifts.",
    "Resize": "Integers only with `nearest`, and bytes with `linear`, which truncates as in ONNX "
    "Runtime. `keep_aspect_ratio_policy` needs static shapes.",
    "RoiAlign": "With `half_pixel` and adaptive sampling, a box with flipped corners gives zeros.",
    "Scan": "Not with the sequence lengths that it had in opset 8.",
    "ScatterElements": _LAST_UPDATE,
    "ScatterND": f"{_STATIC_INDICES} {_LAST_UPDATE}",
    "TopK": "Sorted even with `sorted=0`. The earlier element wins a tie. NaN is the largest.",
    "Unique": "All NaNs are equal, and sort last.",
    **dict.fromkeys(
        """ConcatFromSequence Optional OptionalGetElement SequenceAt SequenceConstruct SequenceEmpty
        SequenceErase SequenceInsert SequenceLength SequenceMap SplitToSequence""".split(),
        _SEQUENCE,
    ),
}
