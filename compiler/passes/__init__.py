"""Graph passes: from any ONNX graph to a small set of core operators whose shapes are known."""

from compiler.passes.operators import CORE, FOLDED
from compiler.passes.pipeline import REWRITTEN, simplify

__all__ = ["CORE", "FOLDED", "REWRITTEN", "simplify"]
