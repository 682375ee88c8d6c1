"""What a back end provides. The defaults are right for code that runs on the CPU alone."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sdk.accelerators import Accelerator
from sdk.base import cpu
from sdk.base.compare import quantiles, relative_error
from sdk.base.errors import PackageError
from sdk.base.memory import Bytes
from sdk.base.text import printable, quoted
from sdk.gpu.base import GpuDevice
from sdk.package.compact.sketch import error_against
from sdk.package.contents import GpuCode, Reference
from sdk.package.manifest import Manifest, Variant
from sdk.package.reading import Package
from sdk.runtime import native
from sdk.runtime.executor import Executor
from sdk.runtime.sessions import SESSIONS
from sdk.runtime.tensors import selected_outputs

# The rows of a two-column table that a command prints.
Rows = list[tuple[str, str]]


class Choice(NamedTuple):
    """A variant, and the device that is to run it."""

    variant: Variant
    # As in "cpu" or "cuda:0".
    device: str
    # The device only imitates a GPU, so "auto" takes it as a last resort.
    is_software: bool = False


class CheckReport(NamedTuple):
    """The outcome of ``sightpack check``."""

    ok: bool
    # One sentence on what was confirmed, or else on what is wrong and what to do about it.
    message: str
    rows: Rows
    # What --json prints besides "ok".
    details: dict[str, Any]


class Diagnosis(NamedTuple):
    """One line of ``sightpack doctor``."""

    name: str
    ok: bool
    detail: str
    fix: str = ""
    # An installation is healthy without the parts that are not required.
    required: bool = True


class Backend(ABC):
    """One kind of device: which variants it runs, and how to find, load and check it.

    A subclass sets ``name`` and ``priority``, and defines ``runs`` and ``diagnose``. It overrides
    the other methods where its device differs from the CPU.
    """

    # What `device=` takes.
    name: str
    # "auto" tries the back ends from the highest priority down, and never one with None.
    priority: int | None
    # A machine can have several such devices, which "name:N" tells apart.
    is_numbered = False
    # The device to load the same package on where this hardware is absent.
    substitute = "auto"
    # A caveat that `sightpack bench` prints with its times.
    timing_note: str | None = None

    @abstractmethod
    def runs(self, variant: Variant) -> bool:
        """Return whether the variant was compiled for this kind of device."""

    @abstractmethod
    def diagnose(self) -> list[Diagnosis]:
        """Return this device's lines for ``sightpack doctor``."""

    def obstacle(self, variant: Variant) -> str | None:
        """Say what hardware or driver this machine lacks for the variant; None if nothing."""
        return None

    def advice(self, variants: Sequence[Variant]) -> str:
        """Return the sentences that precede "Compile the model ..." when none of them can run."""
        return ""

    def target_hint(self, device: str) -> str:
        """Return what to give ``--target`` to get a variant for the device."""
        return self.name

    def absence(self, device: str) -> str | None:
        """Say why this machine has no device of that name, and what to do; None if it has."""
        return None

    def require_ready(self, package: Package) -> None:
        """Raise if the package could not run on such a device on any machine."""
        return

    def choose(self, package_name: str, variants: Sequence[Variant], device: str) -> Choice | None:
        """Return the best of this back end's variants for the device; None if none can run.

        By default that is the one that uses the most CPU features, and the earliest of equals.
        """
        runnable = [variant for variant in variants if not host_obstacle(variant)]
        best = max(runnable, key=lambda variant: len(variant.cpu_features), default=None)
        return None if best is None else Choice(best, device)

    def load(self, package: Package, choice: Choice, threads: int) -> Executor:
        """Read what the choice needs from the package, and start it."""
        members = read_members(package, choice.variant)
        return start_executor(package.manifest, choice.variant, members, threads)

    def check(self, package: Package, choice: Choice, threads: int) -> CheckReport:
        """Run the package's reference input, and compare the outputs with the stored ones."""
        reference, target = package.read_reference(), choice.variant.target
        with self.load(package, choice, threads) as executor:
            if reference is None:
                raise PackageError(
                    f"{package.name} is intact and loads, but holds no reference answer to "
                    "compare with. Compile the model again without --no-verify."
                )
            names = selected_outputs(list(reference.outputs), package.manifest.outputs)
            tensors = executor.run(reference.inputs)
            inner = _score_errors(package, reference, target, executor)
        outputs = {stored: tensors[name] for name, stored in names.items()}
        limits = self.tolerances(reference, choice.variant)
        if not limits:
            raise PackageError(
                f"{package.name} is intact and runs, but its outputs depend so much on rounding "
                f"that they can only be compared on its {printable(str(reference.target))} "
                "variant. Compile the model on this machine."
            )
        errors = {name: error_against(outputs[name], reference.outputs[name]) for name in limits}
        ok = all(errors[name] <= limit for name, limit in limits.items())
        tolerance = max(limits.values())
        ok, errors = ok and all(error <= tolerance for error in inner.values()), errors | inner
        where = f"{printable(target)} variant on {choice.device}, tolerance {tolerance:.2g}"
        if ok:
            message = f"{package.name} agrees with its source model ({where})"
        else:
            message = (
                f"{package.name} disagrees with its source model ({where}). Do not use it on this "
                "machine: compile the model here, or for another --target."
            )
        setting = {"device": choice.device, "target": target, "tolerance": tolerance}
        return CheckReport(ok, message, error_rows(errors), {**setting, "relative_errors": errors})

    def tolerances(self, reference: Reference, variant: Variant) -> dict[str, float]:
        """Return the relative error that ``check`` allows in each output."""
        return reference.tolerances(variant.target)

    def describe(self, manifest: Manifest, description: dict[str, Any]) -> Rows:
        """Return this device's rows for ``sightpack inspect``, and add its keys to the JSON."""
        return []


def _score_errors(
    package: Package, reference: Reference, target: str, executor: Executor
) -> dict[str, float]:
    """Return the relative error of each stored tensor from before a selection."""
    places = reference.score_places.get(target)
    if not places:
        return {}
    inputs = executor.checked(reference.inputs)
    _, arena, numbers = executor.call(lambda session: session.trace(inputs))
    errors = {}
    for name, place in places.items():
        try:
            expected = reference.scores[name]
            start = place.start + (0 if place.slot is None else numbers[place.slot])
            found: Any = np.ndarray(place.shape, expected.dtype, arena, start, place.strides)
        except (LookupError, TypeError, ValueError):
            raise PackageError(
                f"{package.name} does not hold the tensor {quoted([name])} where its manifest "
                "says. Compile the model again."
            ) from None
        label = f"{printable(name)} (before the selection)"
        errors[label] = relative_error(quantiles(found), expected.astype(np.float64))
    return errors


def host_obstacle(variant: Variant) -> str | None:
    """Say why this machine's CPU cannot run a variant's host code; None if it can."""
    if variant.executor not in SESSIONS:
        return f"needs the executor {quoted([variant.executor])} of a newer Sightpack"
    if variant.architecture != cpu.host_architecture():
        return f"is for {printable(variant.architecture)}, not {cpu.host_architecture()}"
    missing = sorted(set(variant.cpu_features) - cpu.host_features())
    return f"needs CPU features that are missing: {quoted(missing)}" if missing else None


def read_members(
    package: Package, variant: Variant, others: Collection[str] = ()
) -> dict[str, Bytes]:
    """Return the variant's members and the others named. TVM's runtime loads meanwhile."""
    return package.read({*variant.member_names(), *others}, meanwhile=native.load_runtime)


def start_executor(
    manifest: Manifest,
    variant: Variant,
    members: Mapping[str, Bytes],
    threads: int,
    *,
    gpu: GpuCode | None = None,
    device: GpuDevice | None = None,
    accelerator: Accelerator | None = None,
) -> Executor:
    """Start a variant from its members. The keyword arguments are those of ``Executor``."""
    host = members[variant.code], members[variant.weights], variant.arena_bytes
    tensors = manifest.inputs, manifest.outputs
    return Executor(variant.executor, *host, *tensors, threads, gpu, device, accelerator)


def error_rows(errors: Mapping[str, float]) -> Rows:
    """Return a row for each output's relative error."""
    return [(name, f"relative error {error:.1e}") for name, error in errors.items()]
