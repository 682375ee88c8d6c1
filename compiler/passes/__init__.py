"""Graph passes: from any ONNX graph to a small set of core operators whose shapes are known."""

from compiler.passes.operators import CORE, FOLDED
from compiler.passes.pipeline import REWRITTEN, simplify
from compiler.passes.values import REFUSAL

__all__ = ["CORE", "FOLDED", "REFUSAL", "REWRITTEN", "simplify"]
