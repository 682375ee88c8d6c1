"""Device names, and choosing the variant of a package that suits this machine."""

from __future__ import annotations

import re
from collections.abc import Sequence

from sdk import cpu
from sdk.errors import DeviceError
from sdk.manifest import Variant
from sdk.sessions import SESSIONS
from sdk.text import printable, quoted

_ACCELERATOR = re.compile(r"(cuda|opencl)(:\d+)?|dpu|dpu-sim")
_PORTABLE_TARGETS = {"x86_64": "x86-64-v2", "aarch64": "aarch64"}


def resolve_device(device: object) -> str:
    """Return the device that a ``device`` argument stands for."""
    name = device.lower() if isinstance(device, str) else ""
    if name in ("auto", "cpu"):
        return "cpu"
    if _ACCELERATOR.fullmatch(name):
        raise DeviceError(
            f"The device {quoted([device])} is not available: this release runs models on the "
            "CPU only. Use 'cpu' or 'auto'."
        )
    raise DeviceError(f"Unknown device {quoted([device])}. Use 'cpu' or 'auto'.")


def obstacle(variant: Variant) -> str | None:
    """Say why this machine cannot run a variant; None if it can."""
    if variant.executor not in SESSIONS:
        return f"needs the executor {quoted([variant.executor])} of a newer Sightpack"
    if variant.architecture != cpu.host_architecture():
        return f"is for {printable(variant.architecture)}, not {cpu.host_architecture()}"
    missing = sorted(set(variant.cpu_features) - cpu.host_features())
    return f"needs CPU features that are missing: {quoted(missing)}" if missing else None


def best_variant(variants: Sequence[Variant]) -> Variant | None:
    """Return the runnable variant that uses the most CPU features; the earlier of equals."""
    runnable = [variant for variant in variants if obstacle(variant) is None]
    return max(runnable, key=lambda variant: len(variant.cpu_features), default=None)


def require_variant(package_name: str, variants: Sequence[Variant]) -> Variant:
    """Return the best variant, or explain why none runs here."""
    variant = best_variant(variants)
    if variant is not None:
        return variant
    reasons = "; ".join(f"variant {quoted([each.target])} {obstacle(each)}" for each in variants)
    portable = _PORTABLE_TARGETS.get(cpu.host_architecture())
    elsewhere = f", or anywhere with --target {portable}" if portable else ""
    raise DeviceError(
        f"This machine cannot run {package_name}: {reasons or 'it holds no variant'}. "
        f"Compile the model on this machine{elsewhere}."
    )
