"""Lets recipes see a model's quantized outputs as the numbers that they stand for."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from compiler.recipes.evidence import Evidence
from compiler.recipes.match import FLOATS
from sdk.decoders.base import dequantized
from sdk.manifest import TensorSpec


def read_scales(
    metadata: Mapping[str, str], specs: Sequence[TensorSpec]
) -> dict[str, tuple[float, float]]:
    """The scale and the zero point of those tensors that have them."""
    try:
        stated = json.loads(metadata.get("quantization", "{}"))
        names = [spec.name for spec in specs if spec.name in stated and spec.dtype not in FLOATS]
        pairs = {name: (float(stated[name][0]), float(stated[name][1])) for name in names}
    except (ValueError, TypeError, LookupError, RecursionError):
        return {}  # Other tools write words such as "int8" under this key.
    return {name: pair for name, pair in pairs.items() if pair[0] > 0}


def in_real_numbers(evidence: Evidence) -> Evidence:
    image, scales = evidence.image, read_scales(evidence.metadata, evidence.outputs)
    quantization = read_scales(evidence.metadata, [image.spec]).get(image.spec.name)
    return replace(
        evidence,
        image=replace(image, quantization=quantization),
        outputs=[replace(o, dtype="float32") if o.name in scales else o for o in evidence.outputs],
        probe=lambda feeds: dequantized(evidence.probe(feeds), scales),
    )
