"""Hand-made packages and small tools for the SDK's tests. Nothing here needs the compiler."""

import hashlib
import json
import os
import subprocess
import sys
import textwrap
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from sdk.base import cpu
from sdk.base.memory import as_bytes
from sdk.package.contents import BuiltVariant, Reference
from sdk.package.manifest import TensorSpec
from sdk.package.reading import Package
from sdk.package.recipe import Preprocess
from sdk.package.weights import split_tensors, tensor_name
from sdk.package.writing import WEIGHTS, write_package
from tests import ROOT

STORED_PACKAGES = Path(__file__).parent / "packages"


def preprocess(**changes):
    plain = Preprocess("image", 64, 96, "NCHW", "RGB", "letterbox", "linear", (0,) * 3, (1,) * 3)
    return replace(plain, **changes)


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def variant(weights=b"weights" * 9, **changes):
    """A variant whose code is not a library: loading it fails with a DeviceError."""
    tensors = {tensor_name(weights): as_bytes(weights)}
    built = BuiltVariant(
        "cpu", cpu.host_architecture(), (), "graph", b"no code", tensors, 0, "verified", 0.0
    )
    return replace(built, **changes)


def write(path, **changes):
    arguments = {
        "source_name": "model.onnx",
        "source_sha256": "0" * 64,
        "inputs": [TensorSpec("x", "float32", (2,))],
        "outputs": [TensorSpec("y", "int64", ())],
        "recipe": None,
        "labels": None,
        "variants": [variant()],
        "reference": Reference({"x": np.ones(2, np.float32)}, {"y": np.array(7)}, 1e-4),
    }
    write_package(path, **{**arguments, **changes})
    return path


def weights_of(path):
    """The bytes of the first tensor in a package."""
    with Package(path) as package:
        return next(iter(split_tensors(package.read({WEIGHTS})[WEIGHTS]).values())).tobytes()


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rezip(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def with_manifest(source, destination, edit):
    """Copy a package with an edited manifest and a checksum to match."""
    members = members_of(source)
    manifest = json.loads(members["manifest.json"])
    edit(manifest)
    members["manifest.json"] = json.dumps(manifest).encode()
    members["manifest.sha256"] = hashlib.sha256(members["manifest.json"]).hexdigest()
    return rezip(destination, members)


def run_script(script, *arguments):
    """Run Python in a new process, require a clean exit, and return what it printed."""
    finished = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": str(ROOT), "PYTHONWARNINGS": "ignore:This process"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (finished.returncode, finished.stderr) == (0, ""), finished.stderr
    return finished.stdout.strip()
