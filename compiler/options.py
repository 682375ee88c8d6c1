"""A compile's options, checked before any work starts. Python 3.9 gets this far too."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from compiler.dpu.request import DpuRequest
from compiler.errors import CompileError
from compiler.gpu.nvrtc import require_nvrtc
from compiler.targets import Target, resolve_targets
from compiler.tuning.request import Tuning
from sdk.depth import as_bits
from sdk.folders import pictures_in
from sdk.package import MANIFEST
from sdk.text import printable

EXECUTORS = ("auto", "graph", "vm")
PRECISIONS = ("fp32", "fp16", "int8")


class ImageFile(NamedTuple):
    """One of ``--images``, and the depth of its data if it has more than 8 bits."""

    path: Path
    bits: int | None = None


@dataclass(frozen=True)
class Options:
    source: Any
    output: Path
    # Those without a DPU.
    targets: list[Target]
    recipe: str
    labels: str | os.PathLike[str] | Sequence[str] | None
    shapes: Mapping[str, Sequence[int | str]] | None
    outputs: Sequence[str] | None
    executor: str
    precision: str
    images: list[ImageFile]
    verify: bool
    inputs: Any
    signature: str | None
    trust_code: bool
    verbose: bool
    tuning: Tuning | None
    dpu: DpuRequest | None = None

    @staticmethod
    def checked(
        source: Any,
        output: Any,
        target: str | Sequence[str],
        recipe: Any,
        labels: Any,
        shapes: Any,
        outputs: Any,
        executor: str,
        precision: str,
        images: Any,
        verify: bool,
        inputs: Any,
        signature: Any = None,
        trust_code: Any = False,
        verbose: bool = False,
        tune: Any = None,
        tuning: Any = None,
        min_agreement: Any = None,
        approximate: Any = None,
        keep_on_cpu: Any = None,
        bits: Any = None,
    ) -> Options:
        _check_choice("executor", executor, EXECUTORS)
        _check_choice("precision", precision, PRECISIONS)
        _check_names("target", target)
        if outputs is not None:
            _check_names("outputs", outputs)
        if not (shapes is None or isinstance(shapes, Mapping)):
            raise CompileError("shapes must be a dict, such as {'images': [1, 3, 640, 640]}.")
        if not (signature is None or isinstance(signature, str)):
            raise CompileError(f"signature must be a name, not {signature!r}.")
        # A string such as "no" must not count as consent.
        if not isinstance(trust_code, bool):
            raise CompileError(f"trust_code must be True or False, not {trust_code!r}.")
        _check_bits(bits, images)
        package, targets = _writable(output, source), resolve_targets(target, precision)
        _check_gpus(targets, precision)
        dpu = DpuRequest.checked(targets, min_agreement, approximate, keep_on_cpu, bool(verify))
        targets = [each for each in targets if not each.dpu]
        return Options(
            source=source,
            output=package,
            targets=targets,
            recipe=os.fspath(recipe) if isinstance(recipe, os.PathLike) else recipe,
            labels=labels,
            shapes=shapes,
            outputs=outputs,
            executor=executor,
            precision=precision,
            images=[]
            if images is None
            else [ImageFile(p, as_bits(bits)) for p in _pictures(images)],
            verify=bool(verify),
            inputs=inputs,
            signature=signature,
            trust_code=trust_code,
            verbose=bool(verbose),
            tuning=Tuning.checked(tune, tuning, package, targets),
            dpu=dpu,
        )


def _check_choice(option: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise CompileError(
            f"The {option} {value!r} is not available. Choose from: {', '.join(choices)}."
        )


def _check_bits(bits: Any, images: Any) -> None:
    if bits is not None and as_bits(bits) is None:
        raise CompileError(f"bits must be a whole number from 8 to 16, not {bits!r}.")
    if bits is not None and images is None:
        raise CompileError(
            "--bits says how to read --images, and is not stored in the package. Leave it out, "
            "and pass it to `sightpack run` or predict()."
        )


def _check_gpus(targets: Sequence[Target], precision: str) -> None:
    gpus = {target.name: target.gpu for target in targets if target.gpu}
    if precision == "fp16" and not gpus:
        raise CompileError(
            "The precision 'fp16' is for GPUs. Add a target such as --target cuda:sm_90, or choose "
            "from: fp32, int8."
        )
    if precision == "int8" and gpus:
        raise CompileError(
            f"The precision 'int8' is for CPUs, and {next(iter(gpus))} is a GPU. Compile a "
            "separate package for it, with --precision fp16 or fp32."
        )
    for gpu in gpus.values():
        if gpu.architecture:
            require_nvrtc(gpu.architecture)


def _check_names(option: str, value: Any) -> None:
    if not (isinstance(value, Sequence) and all(isinstance(name, str) for name in value)):
        raise CompileError(f"{option} must be a name or a list of names, not {value!r}.")


def _path(value: Any, role: str) -> Path:
    if not isinstance(value, (str, os.PathLike)):
        raise CompileError(f"The {role} must be a path, not a {type(value).__name__}.")
    return Path(value).expanduser()


def _writable(given: Any, source: Any) -> Path:
    output = _path(given, "output")
    problem = f"Cannot write {printable(str(output))}"
    folder = output.absolute().parent
    try:
        if output.is_dir() or os.fspath(given).endswith("/"):
            raise CompileError(f"{problem}: it is a folder. Name a file, such as model.sight.")
        if not folder.is_dir():
            raise CompileError(f"{problem}: its folder does not exist. Create the folder first.")
        if not os.access(folder, os.W_OK):
            raise CompileError(f"{problem}: its folder is not writable. Choose another.")
        both_exist = (
            isinstance(source, (str, os.PathLike)) and Path(source).exists() and output.exists()
        )
        if both_exist and output.samefile(source):
            raise CompileError(f"{problem}: it is the source model. Choose another name.")
        if output.is_file() and not _is_replaceable(output):
            raise CompileError(f"{problem}: it exists and is not a package. Choose another name.")
    except OSError as error:
        raise CompileError(f"{problem}: {error.strerror}.") from error
    return output


def _is_replaceable(file: Path) -> bool:
    """A slip of the shell's completion must not cost a model, its weights or a label file."""
    if file.suffix == ".sight" or file.stat().st_size == 0:
        return True
    try:
        with zipfile.ZipFile(file) as archive:
            return MANIFEST in archive.namelist()
    except zipfile.BadZipFile:
        return False


def _pictures(images: Any) -> list[Path]:
    found: list[Path] = []
    for entry in images if isinstance(images, (list, tuple, Iterator)) else [images]:
        path = _path(entry, "images")
        if not path.exists():
            raise CompileError(f"--images: {printable(str(path))} does not exist.")
        found += pictures_in(path) if path.is_dir() else [path]
    if not found:
        raise CompileError("--images holds no pictures. Name a folder of JPEG or PNG files.")
    return found
