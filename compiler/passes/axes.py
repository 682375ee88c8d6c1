"""Shapes along axes that may be known only at run time. Their count, and so the rank, is known."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import onnx_ir as ir

from compiler import dims
from compiler.dims import Dim
from compiler.passes.reading import read

if TYPE_CHECKING:
    from compiler.passes.editing import Builder


def read_axes(build: Builder, value: ir.Value, rank: int, count: int | None = None) -> list[Dim]:
    """The axes, counted from the front."""
    axes = []
    for axis in read(build, value, count):
        inside = dims.all_of(dims.at_most(-rank, axis), dims.less(axis, rank))
        build.require(inside, f"is given the axis {{}} of a tensor that has {rank}", axis)
        axes.append(dims.select(dims.less(axis, 0), axis + rank, axis))
    return axes


def per_axis(axes: Sequence[Dim], items: Sequence[Dim], defaults: Sequence[Dim]) -> list[Dim]:
    """The defaults, with each item in the place that its axis names."""
    spread = list(defaults)
    for axis, item in zip(axes, items, strict=True):
        spread = [dims.select(dims.equal(axis, i), item, old) for i, old in enumerate(spread)]
    return spread


def flags_of(axes: Sequence[Dim], rank: int) -> list[Dim]:
    """For each axis of a tensor, whether it is one of these."""
    return per_axis(axes, [1] * len(axes), [0] * rank)


def count_flags(build: Builder, axes: Sequence[Dim], flags: Sequence[Dim]) -> int:
    if dims.is_static(*flags):
        return int(sum(flags))
    build.require(dims.equal(sum(flags), len(axes)), "is given an axis twice")
    return len(axes)


def without(shape: Sequence[Dim], flags: Sequence[Dim], count: int) -> list[Dim]:
    """The shape without its `count` flagged axes."""
    kept = []
    for place in range(len(shape) - count):
        size = shape[place + count]
        for skipped in reversed(range(count)):
            # The first axis by which only `skipped` were flagged is the one for this place.
            seen = sum(flags[: place + skipped + 1])
            size = dims.select(dims.at_most(seen, skipped), shape[place + skipped], size)
        kept.append(size)
    return kept


def with_ones(shape: Sequence[Dim], flags: Sequence[Dim]) -> list[Dim]:
    """The shape with a 1 put in at each flagged place."""
    result = []
    for place, flag in enumerate(flags):
        size, source = 1, place - sum(flags[:place])
        for axis, candidate in enumerate(shape):
            size = dims.select(dims.equal(source, axis), candidate, size)
        result.append(dims.select(flag, 1, size))
    return result
