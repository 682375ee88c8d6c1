"""What a model takes on disk and in memory, and how long a fresh process takes to load it."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np

from benchmarks import ROOT
from benchmarks.speed import ONNX_RUNTIME, OURS
from benchmarks.subjects import Subject, compile_subject


def compile_for_three_targets(subject: Subject) -> Subject:
    package = subject.package.with_stem(f"{subject.package.stem}-targets")
    targets = ["x86-64-v3", "x86-64-v4", "aarch64"]
    return compile_subject(subject.entry, subject.source, package, target=targets)


def file_megabytes(path: Path) -> float:
    return path.stat().st_size / 1e6


def make_runtime_environment(folder: Path) -> Path:
    """Return the Python of an environment without the compiler, which tvm_ffi would import."""
    python = folder / "bin" / "python"
    _output(sys.executable, "-m", "venv", folder)
    _output(python, "-m", "pip", "install", ROOT, f"onnxruntime=={version('onnxruntime')}")
    return python


def measure_footprint(
    subject: Subject, python: Path, threads: int, rounds: int
) -> dict[str, dict[str, float]]:
    """The median of each figure, by engine."""
    inputs = subject.package.with_suffix(".npz")
    np.savez(inputs, allow_pickle=False, **subject.inputs())
    script = Path(__file__).with_name("load_once.py")
    loads = {OURS: ("sdk", subject.package), ONNX_RUNTIME: ("onnxruntime", subject.source)}
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in loads}
    for _ in range(rounds + 1):
        for name, (module, file) in loads.items():
            printed = _output(python, "-I", script, module, file, inputs, threads)
            samples[name].append({"file MB": file_megabytes(file), **json.loads(printed)})
    # The first round only brings the files into the page cache.
    return {
        name: {figure: statistics.median(run[figure] for run in runs[1:]) for figure in runs[0]}
        for name, runs in samples.items()
    }


def _output(*command: object) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout
