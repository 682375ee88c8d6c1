"""Comparing a DPU with the simulation, region by region, for ``sightpack check``.

Host code rounds a little differently on each processor, and one step at a region's input moves
many of its outputs. So each region is given the input that the compile stored.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdk.accelerators import Accelerator, Arrays, Runner
from sdk.package.compact.residues import Residues
from sdk.package.compact.sketch import error_against
from sdk.package.contents import DpuReference
from sdk.runtime.executor import Executor

_MAX_INPUT_STEPS = 1
# An input that does not lead back to the stored one counts as far off as int8 values can be.
_MAX_POSSIBLE_STEP = 255
_GENERATED_DEVIATION = 32


@dataclass
class RegionCheck:
    """What was found for one region.

    A step is a difference of 1 between int8 values. None stands for what was not compared.
    """

    # The largest difference between the input that the host computed and the stored one.
    input_step: int | None = None
    # These three compare the hardware's outputs with the simulation's.
    values: int | None = None
    differing_values: int | None = None
    largest_step: int | None = None

    def __str__(self) -> str:
        parts = []
        if self.input_step == _MAX_POSSIBLE_STEP:
            parts.append("input more than one step from the stored one")
        elif self.input_step is not None:
            parts.append(f"input's largest step from the stored one {self.input_step}")
        elif self.values is not None:
            parts.append("generated input")
        if self.values is not None:
            parts.append(
                f"{self.differing_values} of {self.values} values differ from the simulation, "
                f"largest step {self.largest_step}"
            )
        return "; ".join(parts) or "not run for the reference input"


@dataclass(frozen=True)
class DpuCheck:
    """What was found for a whole package."""

    device: str
    target: str
    regions: list[RegionCheck]
    # The error of each output. Without a stored reference there are none, and no tolerance.
    relative_errors: dict[str, float]
    tolerance: float | None

    @property
    def ok(self) -> bool:
        """Whether the hardware equals the simulation, and the host code gives the stored answer."""
        return (
            not any(region.differing_values for region in self.regions)
            and all((region.input_step or 0) <= _MAX_INPUT_STEPS for region in self.regions)
            and all(error <= (self.tolerance or 0) for error in self.relative_errors.values())
        )

    def verdict(self, package_name: str, where: str) -> str:
        """Say what was confirmed, or what is wrong. ``where`` names the variant and the device."""
        if faulty := [str(n) for n, region in enumerate(self.regions) if region.differing_values]:
            return (
                f"The DPU disagrees with the simulation in region {', '.join(faulty)} of "
                f"{package_name} ({where}), so figures from dpu-sim do not hold here. Load the "
                "firmware again; if that does not help, measure with `sightpack eval` on the board."
            )
        if not self.ok:
            return (
                f"The host code of {package_name} disagrees with its stored answer ({where}). Do "
                "not use it on this machine: compile the model again, or for another --target."
            )
        as_simulated = "runs on the DPU exactly as simulated"
        if self.device == "dpu-sim":
            confirmed = "gives its stored answer in simulation; no hardware was checked"
        elif self.tolerance is None:
            confirmed = f"{as_simulated}; it has no stored answer to check the host by"
        else:
            confirmed = f"{as_simulated}, and gives its stored answer"
        return f"{package_name} {confirmed} ({where})"


class CheckedDpu(Accelerator):
    """An accelerator that runs each region in simulation and on the hardware, if there is any."""

    def __init__(
        self, hardware: Accelerator | None, simulation: Accelerator, reference: DpuReference | None
    ) -> None:
        self.name, self.regions = (hardware or simulation).name, simulation.regions
        self.hardware, self.simulation, self.reference = hardware, simulation, reference
        self.checks = [RegionCheck() for _ in self.regions]

    def open(self) -> Runner:
        self._runner = _ComparingRunner(self)
        return self._runner

    def check(self, executor: Executor, target: str) -> DpuCheck:
        """Run the reference input on an executor that calls this accelerator, and compare."""
        reference = self.reference
        outputs = executor.run(reference.inputs) if reference else {}
        executor.call(lambda _: self._runner.compare_the_rest())
        expected = reference.outputs if reference else {}
        errors = {name: error_against(outputs.get(name, ()), expected[name]) for name in expected}
        tolerance = reference.tolerance if reference else None
        return DpuCheck(self.name, target, self.checks, errors, tolerance)


class _ComparingRunner(Runner):
    def __init__(self, owner: CheckedDpu) -> None:
        self._regions, self._checks = owner.regions, owner.checks
        self._stored = owner.reference.region_inputs if owner.reference else {}
        with ExitStack() as stack:
            self._simulation = owner.simulation.open()
            stack.callback(self._simulation.close)
            self._hardware = None if owner.hardware is None else owner.hardware.open()
            if self._hardware is not None:
                stack.callback(self._hardware.close)
            self._closing = stack.pop_all()

    def run(self, region: int, inputs: Arrays, outputs: Arrays) -> None:
        check = self._checks[region]
        stored = {name: self._stored_input(name, array) for name, array in inputs.items()}
        if all((stored[n].shape, stored[n].dtype) == (a.shape, a.dtype) for n, a in inputs.items()):
            steps = [int(_steps(stored[name], array).max()) for name, array in inputs.items()]
            check.input_step, inputs = max(check.input_step or 0, *steps), stored
        else:
            check.input_step = _MAX_POSSIBLE_STEP
        self._compare(region, inputs, outputs)

    def compare_the_rest(self) -> None:
        """Give a generated input to each region that the hardware has not run."""
        random = np.random.default_rng(0)
        for region, (inputs, outputs, _) in enumerate(self._regions):
            if self._hardware is None or self._checks[region].values is not None:
                continue
            generated = {
                name: random.normal(0, _GENERATED_DEVIATION, (1, *shape)).clip(-128, 127)
                for name, shape in inputs.items()
            }
            self._compare(
                region,
                {name: array.astype(np.int8) for name, array in generated.items()},
                {name: np.empty((1, *shape), np.int8) for name, shape in outputs.items()},
            )

    def close(self) -> None:
        self._closing.close()

    def _stored_input(self, name: str, computed: NDArray[Any]) -> NDArray[Any]:
        """Return the input that the compile stored, or an empty array if it cannot be had."""
        stored = self._stored.get(name)
        tensor = stored.recovered(computed) if isinstance(stored, Residues) else stored
        return np.empty(0) if tensor is None else tensor

    def _compare(self, region: int, inputs: Arrays, outputs: Arrays) -> None:
        """Run a region both ways, and record the differences.

        The simulation's outputs go on, so that one faulty region spoils no other's figures.
        """
        self._simulation.run(region, inputs, outputs)
        if self._hardware is None:
            return
        # Start from the complement, so that a value that the hardware leaves unwritten differs.
        measured = {name: ~array for name, array in outputs.items()}
        self._hardware.run(region, inputs, measured)
        steps = np.concatenate([_steps(measured[name], outputs[name]).ravel() for name in outputs])
        # A call that outgrows its arena starts again, so a region may run twice.
        check = self._checks[region]
        check.values = steps.size
        check.differing_values = max(check.differing_values or 0, int(np.count_nonzero(steps)))
        check.largest_step = max(check.largest_step or 0, int(steps.max()))


def _steps(one: NDArray[Any], other: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.abs(one.astype(np.int16) - other))
