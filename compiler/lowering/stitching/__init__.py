"""Stitches several fusion groups into one CPU kernel, so that what they pass on stays in cache.

The graph keeps its simple operators, which is what GPUs, accelerators and recipes read.

group          `StitchedGroup`, and what the patterns share.
normalization  Reductions, with the elementwise work that spreads their results back.
attention      Two matrix products with a Softmax between them.
"""

from __future__ import annotations

from collections.abc import Sequence

from compiler.lowering.fusion import FusionGroup
from compiler.lowering.stitching.attention import find_attention
from compiler.lowering.stitching.group import Producers, StitchedGroup, is_stitchable
from compiler.lowering.stitching.normalization import find_normalization

__all__ = ["StitchedGroup", "stitch"]


def stitch(groups: Sequence[FusionGroup]) -> list[FusionGroup]:
    """Replace the groups of each pattern by one, which runs where the last of them did."""
    producers: Producers = {group.output: group for group in groups if is_stitchable(group)}
    stitched: dict[FusionGroup, FusionGroup | None] = {}
    for last in reversed(list(producers.values())):
        if last in stitched:
            continue
        if found := find_attention(last, producers) or find_normalization(last, producers):
            stitched |= dict.fromkeys(found.parts) | {last: found}
    return list(filter(None, (stitched.get(group, group) for group in groups)))
