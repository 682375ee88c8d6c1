"""The versions that this release writes into packages and can run."""

from __future__ import annotations

import re

SIGHTPACK_VERSION = "0.1.0"
FORMAT_VERSION = 2
TVM_VERSION = "0.27.0.post1"
TVM_FFI_VERSION = "0.1.16"
# Increase this when compiled code or a decoder's options start to need something that older SDKs
# do not provide.
RUNTIME_FUNCTIONS_VERSION = 5
# A package records the lowest version that it needs, so that as many SDKs as possible open it.
DPU_RUNTIME_FUNCTIONS_VERSION = 3
GPU_RUNTIME_FUNCTIONS_VERSION = 2
CPU_RUNTIME_FUNCTIONS_VERSION = 1


def release_numbers(version: str) -> tuple[int, ...]:
    """Return (0, 27, 0) for "0.27.0.post1", for comparing releases."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])
