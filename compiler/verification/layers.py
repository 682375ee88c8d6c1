"""Verifies a quantized model layer by layer.

Two right implementations of a layer can round a number to neighbouring steps, and later layers
amplify that without bound. So the source computes each quantized tensor from our values of the ones
before it, and the two may then differ by that one step.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from compiler.build import build
from compiler.errors import VerificationError
from compiler.frontends import Source
from compiler.lowering.graph import lower_graph
from compiler.passes import simplify
from compiler.quantize.recognize import recognize_quantized_layers
from compiler.targets import Target
from sdk.compare import relative_error
from sdk.executor import Tensors
from sdk.text import printable

STEP_TOLERANCE = 1


class LayerComparison:
    def __init__(self, source: Source, target: Target, executor: str, tolerance: float) -> None:
        self._source, self._target, self._tolerance = source, target, tolerance
        model = source.with_outputs(source.quantized)
        simplify(model)
        recognize_quantized_layers(model)
        self._exposed = build(model.graph, lower_graph(model.graph, target), target, executor)
        self._differing = self._compared = 0

    def check(self, sample: str, feeds: Tensors, actual: Tensors) -> float:
        """The error of the outputs that are not quantized. `actual` comes from the real build."""
        with self._exposed.start() as executor:
            ours = executor.run({name: feeds[name] for name in executor.inputs})
        layers = {name: ours[name] for name in self._source.quantized}
        theirs = self._source.run_reference(feeds, [*layers, *actual], layers)
        errors = [0.0]
        for name, array in (*layers.items(), *actual.items()):
            if name in layers:
                steps = _steps_apart(array, theirs[name])
                if steps > STEP_TOLERANCE:
                    self._fail(sample, name, f"is {steps:g} quantization steps off", STEP_TOLERANCE)
                self._differing += int(np.count_nonzero(array != theirs[name]))
                self._compared += array.size
            else:
                errors.append(error := relative_error(array, theirs[name]))
                if error > self._tolerance:
                    self._fail(
                        sample, name, f"has a relative error of {error:.1e}", self._tolerance
                    )
        return max(errors)

    def summary(self, inputs: int) -> str:
        share = self._differing / max(self._compared, 1)
        return (
            f"Layer by layer on {inputs} inputs, {share:.2%} of the numbers in "
            f"{len(self._source.quantized)} quantized tensors round to the next step, and none "
            "further."
        )

    def _fail(self, sample: str, name: str, fault: str, limit: float) -> None:
        raise VerificationError(
            f"The compiled model ({self._target.name}) disagrees with {self._source.framework} on "
            f"{sample}: computed from the same quantized tensors, '{printable(name)}' {fault}, "
            f"where at most {limit:g} passes. No package was written. Please report this. If you "
            "accept the difference, pass --no-verify."
        )


def _steps_apart(ours: NDArray[np.integer], theirs: NDArray[np.integer]) -> float:
    if ours.shape != theirs.shape:
        return math.inf
    return float(np.abs(ours.astype(np.int32) - theirs).max(initial=0))
