"""Verifies a partitioned build against the float build, which has agreed with the source.

The float build is given the simulator's results layer by layer. Both builds must then hand each
region the same bytes, get the same back, and end with the same outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NoReturn

import numpy as np
import onnx_ir as ir

from compiler.build import Build
from compiler.dpu.probe import Probe
from compiler.dpu.quantized import QuantizedPart
from compiler.dpu.trials import SimulatingWatcher
from compiler.errors import VerificationError
from compiler.graph.values import Array
from compiler.verification.compaction import compact_answer, compact_region_inputs
from compiler.verification.comparison import TOLERANCE
from sdk.accelerators import Accelerator, Arrays, Runner
from sdk.base.compare import relative_error
from sdk.base.text import printable
from sdk.package.contents import DpuReference
from sdk.package.manifest import Region
from sdk.runtime.executor import Tensors


class _Recording(Accelerator, Runner):
    """Wraps the simulator, and keeps the tensors that go into and out of each region."""

    def __init__(self, simulation: Accelerator) -> None:
        self.name, self.regions = simulation.name, simulation.regions
        self._runner = simulation.open()
        self.inputs: Arrays = {}
        self.outputs: Arrays = {}

    def open(self) -> Runner:
        return self

    def run(self, region: int, inputs: Arrays, outputs: Arrays) -> None:
        self._runner.run(region, inputs, outputs)
        self.inputs |= {name: array.copy() for name, array in inputs.items()}
        self.outputs |= {name: array.copy() for name, array in outputs.items()}


def verify_partitioned(
    parts: Sequence[QuantizedPart],
    regions: Sequence[Region],
    probe: Probe,
    run_floats: Callable[[Tensors], Tensors],
    built: Build,
    feeds: Tensors,
) -> tuple[float, DpuReference]:
    """Return the outputs' relative error, and the run that ``sightpack check`` can replay."""
    assert built.accelerator is not None
    recording = _Recording(built.accelerator)
    with replace(built, accelerator=recording).start() as executor:
        actual = executor.run(feeds)
    given = {
        (quantized, value): recording.inputs[tensor.name]
        for quantized, region in zip(parts, regions, strict=True)
        for value, tensor in zip(quantized.part.inputs, region.inputs, strict=True)
    }
    simulating = SimulatingWatcher(parts)

    def watch(value: ir.Value, array: Array) -> None:
        simulating(value, array)
        for quantized in parts:
            if (ours := given.get((quantized, value))) is not None:
                # The two builds' floats may fall on either side of a step.
                if np.abs(ours.astype(int) - simulating.stored[quantized, value]).max() > 1:
                    _fail(f"it quantizes '{value.name}' wrongly")
                simulating.stored[quantized, value] = ours

    expected = probe.watching(watch, partial(run_floats, feeds))
    for quantized, region in zip(parts, regions, strict=True):
        for value, tensor in zip(quantized.part.outputs, region.outputs, strict=True):
            if not np.array_equal(
                recording.outputs[tensor.name], simulating.stored[quantized, value]
            ):
                _fail(f"its xmodel gives another '{value.name}' than its layers do one by one")
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    for name, error in errors.items():
        if error > TOLERANCE:
            _fail(f"from the same results of the DPU, its output '{name}' is off by {error:.1e}")
    stored = compact_region_inputs(recording.inputs), compact_answer(actual, actual, TOLERANCE)
    return max(errors.values()), DpuReference(feeds, *stored, TOLERANCE)


def _fail(fault: str) -> NoReturn:
    raise VerificationError(
        f"The code for the board disagrees with the float model: {printable(fault)}. No package "
        "was written. Please report this. --no-verify skips this check."
    )
