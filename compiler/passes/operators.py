"""The families of operators that the passes reason about."""

OPSET = 21


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE = _names(
    """Add Sub Mul Div Pow Mod Neg Abs Sqrt Reciprocal Exp Log Erf Sin Cos Tanh Sigmoid Relu
    LeakyRelu PRelu Elu Selu Celu Clip HardSigmoid HardSwish Softplus Softsign Mish Gelu
    ThresholdedRelu Floor Ceil Round Sign Min Max Where Equal Less LessOrEqual Greater
    GreaterOrEqual And Or Xor Not IsNaN IsInf Cast Identity"""
)
REDUCTIONS = _names("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd")
COMPOSITE_REDUCTIONS = _names("ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp")
POOLS = _names("MaxPool AveragePool")
CONVOLUTIONS = _names("Conv ConvTranspose")

# Elementwise too, and computed at compile time where their operands allow it.
RARE_ELEMENTWISE = _names(
    """Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh BitShift BitwiseAnd BitwiseOr BitwiseXor
    BitwiseNot Shrink Expm1 Log1p"""
)

INDEXING = _names(
    """Gather GatherElements GatherND ScatterElements ScatterND TopK NonZero Range CumSum
    CumProd"""
)

# What is left after `simplify`, and so what a back end has to implement, besides the operators
# of compiler.shapes.
CORE = (
    ELEMENTWISE
    | RARE_ELEMENTWISE
    | REDUCTIONS
    | POOLS
    | CONVOLUTIONS
    | INDEXING
    | _names("MatMul Resize Softmax ArgMax ArgMin Transpose Reshape Slice Expand Concat Pad")
    | _names("NonMaxSuppression RoiAlign MaxRoiPool GridSample Unique If Loop")
)

# These have no kernel. They become constants or sizes.
FOLDED = _names("Constant Shape Size")
