"""How a GraphDef spells tensors: "node", "node:1", and "^node" for an edge that only orders."""

from collections.abc import Callable, Iterable
from typing import Any


def node_of(tensor: str) -> str:
    return tensor.removeprefix("^").partition(":")[0]


def short(tensor: str) -> str:
    return tensor.removesuffix(":0")


def full(tensor: str) -> str:
    return tensor if ":" in tensor else f"{tensor}:0"


def data_inputs(node: Any) -> list[str]:
    """The nodes whose results this one reads."""
    return [node_of(tensor) for tensor in node.input if not tensor.startswith("^")]


def reach(starts: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    """The starts, and everything that their neighbours lead to."""
    found, pending = set(), list(starts)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending.extend(neighbours(name))
    return found
