"""A lowered model: its steps in execution order, on storages that have no addresses yet."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypeAlias

import onnx_ir as ir
from numpy.typing import NDArray

from compiler.graph.dims import Dim
from compiler.graph.shapes import Requirement
from compiler.kernels.builder import Address, Kernel
from compiler.kernels.views import Storage, View


@dataclass(eq=False)
class Read:
    """Sets a symbol to a tensor's first element, clamped to ``LARGEST_SIZE``."""

    symbol: Dim
    view: View


@dataclass(eq=False)
class Assign:
    """Gives symbols new values, all at once."""

    values: dict[Dim, Dim]


@dataclass(eq=False)
class Grow:
    """Makes a storage hold at least this many bytes, and keeps its contents."""

    storage: Storage
    size: Dim
    # Whether the GPU holds contents that must be kept too.
    on_device: bool = False


class Location(Enum):
    """The memory of the host or of the GPU."""

    HOST = "host"
    DEVICE = "device"


@dataclass(eq=False)
class Transfer:
    """Copies a whole storage between a GPU and its host."""

    storage: Storage
    to: Location


@dataclass(eq=False)
class Branch:
    """Runs ``then`` if the condition is not 0, and ``otherwise`` if it is."""

    condition: Dim
    then: list[Step]
    otherwise: list[Step]


@dataclass(eq=False)
class Repeat:
    """Runs the body while the condition, which the body changes, is not 0."""

    condition: Dim
    body: list[Step]


Step: TypeAlias = Kernel | Requirement | Read | Assign | Grow | Transfer | Branch | Repeat


@dataclass
class Program:
    """The result of lowering, from which `compiler.codegen` writes a library."""

    inputs: list[View] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    # The storages that are the same in every call. A package stores some, and the `loading`
    # kernels make the others from those, once and on the host.
    constants: set[Storage] = field(default_factory=set)
    stored: dict[Storage, NDArray[Any]] = field(default_factory=dict)
    loading: list[Kernel] = field(default_factory=list)
    # The graph's values that exist in memory, in the order they are made.
    values: dict[ir.Value, View] = field(default_factory=dict)
    # The storages whose final contents are only on the GPU when a call ends.
    left_on_device: set[Storage] = field(default_factory=set)


def blocks_of(step: Step) -> list[list[Step]]:
    """Return the lists of steps directly inside a branch or a loop."""
    if isinstance(step, Branch):
        return [step.then, step.otherwise]
    return [step.body] if isinstance(step, Repeat) else []


def storages_of(step: Step) -> list[Storage]:
    """Return the storages that a step uses, including those of the steps inside it."""
    if isinstance(step, Kernel):
        return [argument.storage for argument in step.arguments if isinstance(argument, Address)]
    if isinstance(step, Read):
        return [step.view.storage]
    if isinstance(step, Grow | Transfer):
        return [step.storage]
    return [s for block in blocks_of(step) for inner in block for s in storages_of(inner)]


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    """Iterate over the steps, including those inside branches and loops."""
    for step in steps:
        yield step
        for block in blocks_of(step):
            yield from all_steps(block)


def all_kernels(steps: Sequence[Step]) -> Iterator[Kernel]:
    """Iterate over the kernels, including those inside branches and loops."""
    return (step for step in all_steps(steps) if isinstance(step, Kernel))


def layers_of(steps: Sequence[Step]) -> dict[tuple[ir.Node, ...], list[Kernel]]:
    """Return the kernels of each layer. A layer is one group of fused nodes."""
    layers: dict[tuple[ir.Node, ...], list[Kernel]] = {}
    for kernel in all_kernels(steps):
        layers.setdefault(kernel.nodes, []).append(kernel)
    return layers
