"""One lowering per operator. Importing a module adds its operators to the table."""

from compiler.lowering.operators import convolution, matmul, movement, pooling, reduction, resize
from compiler.lowering.operators.registry import OPERATORS

__all__ = ["OPERATORS", "convolution", "matmul", "movement", "pooling", "reduction", "resize"]
