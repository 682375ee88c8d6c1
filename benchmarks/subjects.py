"""The models that are measured, their packages, and the inputs that they get."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from benchmarks import ROOT
from sdk import TensorSpec

Tensors = dict[str, NDArray[Any]]

COMPILE = """
import sys
from compiler import compile_model
from sdk import SightpackError
try:
    compile_model(*sys.argv[1:])
except SightpackError as error:
    sys.exit(str(error))
"""


@dataclass(frozen=True)
class Subject:
    name: str
    source: Path
    package: Path
    compile_seconds: float
    # The input value of a white pixel.
    white: float = 1.0


def compile_subject(name: str, source: Path, package: Path, white: float = 1.0) -> Subject:
    """Compiles in a fresh process, so that the time has the imports and verification in it."""
    command = [sys.executable, "-c", COMPILE, str(source.resolve()), str(package)]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{name} did not compile:\n{done.stderr}")
    return Subject(name, source, package, time.perf_counter() - start, white)


def sample_inputs(specs: Sequence[TensorSpec], white: float) -> Tensors:
    """A real photo for inputs shaped like pictures, since noise leaves detectors silent."""
    generator = np.random.default_rng(0)
    inputs = {}
    for spec in specs:
        shape = tuple(int(size) for size in spec.shape)
        if len(shape) == 4 and shape[1] == 3:
            values = _photo(shape[2], shape[3]).transpose(2, 0, 1)
        elif len(shape) == 4 and shape[3] == 3:
            values = _photo(shape[1], shape[2])
        else:
            values = generator.random(shape)
        scale = 255 if spec.dtype == "uint8" else white
        inputs[spec.name] = np.broadcast_to(values * scale, shape).astype(spec.dtype, order="C")
    return inputs


def _photo(height: int, width: int) -> NDArray[np.float64]:
    with Image.open(ROOT / "examples" / "cat.jpg") as photo:
        return np.asarray(photo.resize((width, height)), np.float64) / 255
