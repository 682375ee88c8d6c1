"""Lower bounds of sizes that follow from the main graph's requirements.

They hold in every call that succeeds. A picture that a convolution reads is not empty, say, so
its last row is one row and `(height - 1) / 2` rounds down.
"""

import math

import onnx_ir as ir

from compiler import dims
from compiler.dims import Dim


class Facts:
    def __init__(self) -> None:
        self._least: dict[Dim, int] = {}

    def implies(self, condition: Dim) -> bool:
        return condition.func is dims.IsNegative and self.least(-condition.args[0]) >= 1

    def learn(self, condition: Dim) -> None:
        if condition.func is dims.IsNegative:
            self._note(-condition.args[0], 1)

    def _note(self, dim: Dim, least: int) -> None:
        offset, rest = dim.as_coeff_Add()
        least -= int(offset)
        self._least[rest] = max(least, self._least.get(rest, least))
        if _is_share(rest):
            self._note(rest.args[0], least * int(rest.args[1]))

    def least(self, dim: Dim) -> float:
        dim = dims.canonical(dim)
        if isinstance(dim, int):
            return dim
        offset, rest = dim.as_coeff_Add()
        found = [dims.bounds(rest)[0], self._least.get(rest, -math.inf)]
        if rest.is_Add:
            found.append(sum(map(self.least, rest.args)))
        elif rest.is_Mul and min(factors := list(map(self.least, rest.args))) >= 0:
            found.append(math.prod(factors))
        elif _is_share(rest) and math.isfinite(whole := self.least(rest.args[0])):
            found.append(whole // int(rest.args[1]))
        return float(max(found) + int(offset))

    def is_size(self, dim: Dim) -> bool:
        return self.least(dim) >= 0


def _is_share(dim: Dim) -> bool:
    return bool(dim.func is dims.FloorDiv and dim.args[1].is_Integer and dim.args[1] > 0)


def facts_of(graph: ir.Graph) -> Facts:
    facts: Facts = graph.meta.setdefault("facts", Facts())
    return facts
