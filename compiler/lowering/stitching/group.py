"""`StitchedGroup`, and the conditions that all of its parts must meet."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from compiler.graph.values import REFUSAL, is_resolved
from compiler.lowering.context import Lowering
from compiler.lowering.fusion import OBSERVED, FusionGroup

# The stitchable groups by their output, in the order in which they can run.
Producers = Mapping[ir.Value, FusionGroup]


class StitchedGroup(FusionGroup, ABC):
    """Groups that run as one kernel. Its head and its epilogue are those of the last part."""

    def __init__(self, parts: Sequence[FusionGroup]) -> None:
        super().__init__(parts[-1].elementwise, parts[-1].head)
        self.parts = parts

    @property
    def nodes(self) -> list[ir.Node]:
        return [node for part in self.parts for node in part.nodes]

    @abstractmethod
    def lower(self, lowering: Lowering) -> None:
        """Launch the kernel."""


def is_stitchable(group: FusionGroup) -> bool:
    """Return whether each node has one result, known shapes, and no fault to report."""
    return all(
        len(node.outputs) == 1 and is_resolved(node) and REFUSAL not in node.meta
        for node in group.nodes
    )


def is_read_only_by(value: ir.Value, groups: Sequence[FusionGroup]) -> bool:
    """Return whether nothing but these groups needs the value."""
    if value.is_graph_output() or OBSERVED in value.meta:
        return False
    return set(value.consumers()) <= {node for group in groups for node in group.nodes}
