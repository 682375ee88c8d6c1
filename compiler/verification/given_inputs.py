"""Tensors that the user gives to verify on."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from compiler.errors import CompileError, summarize
from sdk.errors import InputError
from sdk.executor import Tensors
from sdk.manifest import TensorSpec
from sdk.tensors import checked_inputs
from sdk.text import printable


def read_given_inputs(given: Any, specs: Sequence[TensorSpec]) -> Tensors:
    """From a dict of arrays, or a file that ``numpy.savez`` wrote."""
    if isinstance(given, str | os.PathLike):
        given = _read_archive(Path(given).expanduser())
    try:
        arrays = checked_inputs(given, {spec.name: spec for spec in specs})
    except InputError as error:
        raise CompileError(f"--inputs does not fit the model. {error}") from error
    return {spec.name: array for spec, array in zip(specs, arrays, strict=True)}


def _read_archive(path: Path) -> Mapping[str, Any]:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is not an .npz file")
            file.seek(0)
            return dict(np.load(file, allow_pickle=False))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise CompileError(
            f"--inputs: cannot read {printable(str(path))} ({summarize(error)}). Write it with "
            "numpy.savez(path, NAME=array), with an array for each input."
        ) from error
