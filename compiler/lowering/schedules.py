"""Per-layer overrides of the kernels' default choices, set by tuning and by precision checks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import onnx_ir as ir

from compiler.targets import Target

_SCHEDULES = "sightpack.schedules"


@dataclass(frozen=True)
class Schedule:
    """The overrides for one layer.

    Kernels derive their tiles from the target's caches and registers. A schedule gets other tiles
    by scaling those figures, so every schedule is valid for every layer.
    """

    l1: float = 1.0
    l2: float = 1.0
    registers: float = 1.0
    # Which convolution algorithm to use, by rank of estimated cost, with 0 the cheapest. Direct
    # convolution is one of the ranked candidates, and None forces it, over the paired product too.
    winograd: int | None = 0
    # Whether the layer may use fp16 in an fp16 build.
    fp16: bool = True

    def applied_to(self, target: Target) -> Target:
        """Return the target with its cache sizes and register count scaled."""
        return replace(
            target,
            l1_bytes=int(target.l1_bytes * self.l1),
            l2_bytes=int(target.l2_bytes * self.l2),
            vector_registers=int(target.vector_registers * self.registers),
        )


# Returns the schedule of a layer, given its first node.
Scheduler = Callable[[ir.Node, Target], Schedule]


def scheduler_of(graph: ir.Graph) -> Scheduler:
    """Return the graph's scheduler. The default one overrides nothing."""
    scheduler: Scheduler = graph.meta.get(_SCHEDULES, lambda node, target: Schedule())
    return scheduler


def set_scheduler(graph: ir.Graph, scheduler: Scheduler) -> None:
    """Store a scheduler in the graph, so that verification's builds round in the same way."""
    graph.meta[_SCHEDULES] = scheduler


def disable_winograd(graph: ir.Graph) -> None:
    """Make every layer use direct convolution, which has smaller rounding errors."""
    scheduler = scheduler_of(graph)
    set_scheduler(graph, lambda node, target: replace(scheduler(node, target), winograd=None))


@contextmanager
def winograd_disabled(graph: ir.Graph) -> Iterator[None]:
    """Apply `disable_winograd` for the duration of a ``with`` block."""
    usual = scheduler_of(graph)
    disable_winograd(graph)
    try:
        yield
    finally:
        set_scheduler(graph, usual)


def keep_in_fp32(graph: ir.Graph, layers: Iterable[ir.Node]) -> None:
    """Keep exactly these layers in fp32 in an fp16 build."""
    scheduler, kept = scheduler_of(graph), set(layers)
    set_scheduler(graph, lambda node, on: replace(scheduler(node, on), fp16=node not in kept))
