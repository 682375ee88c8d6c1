"""What this machine's processor can do, and how much of it this process may use."""

from __future__ import annotations

import math
import os
import platform
import sys
from functools import cache
from pathlib import Path

from sdk.base import cgroups
from sdk.base.cgroups import read_system_file

_ARCHITECTURE_ALIASES = {"amd64": "x86_64", "arm64": "aarch64"}
_ZEN_3 = 25  # Its number as a "cpu family".
# Maps a feature's name in /proc/cpuinfo, or the prefix of a family of them, to numpy's name.
_NUMPY_FEATURES = {
    "avx": "AVX",
    "avx2": "AVX2",
    "avx512": "AVX512F",
    "avx512_vnni": "AVX512VNNI",
    "fma": "FMA3",
    "f16c": "F16C",
    "asimddp": "ASIMDDP",
}


def host_architecture() -> str:
    """Return "x86_64" or "aarch64"; on any other machine, its own name."""
    machine = platform.machine().lower()
    return _ARCHITECTURE_ALIASES.get(machine, machine)


@cache
def host_features() -> frozenset[str]:
    """Return the instruction set extensions, named as in /proc/cpuinfo."""
    features = {"fp", "asimd"} if host_architecture() == "aarch64" else set()
    features.update(_cpuinfo("flags", "Features").split())
    detected = _features_from_numpy()
    if detected.get("ASIMDDP"):
        features.add("asimddp")
    absent = tuple(ours for ours, its in _NUMPY_FEATURES.items() if detected.get(its) is False)
    return frozenset(feature for feature in features if not feature.startswith(absent))


@cache
def has_separate_adders() -> bool:
    """Return whether vector additions run at full rate beside FMAs, as on AMD's Zen 3 and later."""
    family = _cpuinfo("cpu family")
    return _cpuinfo("vendor_id") == "AuthenticAMD" and family.isdigit() and int(family) >= _ZEN_3


def allowed_cpus() -> list[int]:
    """Return the processors that the calling thread may run on."""
    if not hasattr(os, "sched_getaffinity"):
        return list(range(os.cpu_count() or 1))
    return sorted(os.sched_getaffinity(0))


def usable_cores() -> int:
    """Return how many threads can run at once within the affinity and the cgroup's quota."""
    # Rounded down: one throttled thread would hold up all the others at every kernel.
    return max(1, int(min(len(allowed_cpus()), quota())))


def quota() -> float:
    """Return how many cores' worth of time the cgroups allow; infinity without a limit."""
    return min(cgroups.cpu_quotas(cgroups.membership(), cgroups.MOUNT), default=math.inf)


def _cpuinfo(*keys: str) -> str:
    """Return the first value in /proc/cpuinfo that has one of these keys, or an empty string."""
    for line in read_system_file(Path("/proc/cpuinfo")).splitlines():
        key, _, value = line.partition(":")
        if key.strip() in keys:
            return value.strip()
    return ""


def _features_from_numpy() -> dict[str, bool]:
    """Return the features that numpy detected.

    Under an emulator, /proc/cpuinfo describes the real processor, and numpy the emulated one.
    """
    for name in ("numpy._core._multiarray_umath", "numpy.core._multiarray_umath"):
        found = getattr(sys.modules.get(name), "__cpu_features__", None)
        if found:
            return dict(found)
    return {}
