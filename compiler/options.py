"""A compile's options, checked before any work starts."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compiler.errors import CompileError
from compiler.targets import Target, resolve_targets
from sdk.folders import pictures_in
from sdk.text import printable

EXECUTORS = ("auto", "graph", "vm")
PRECISIONS = ("fp32",)


@dataclass(frozen=True)
class Options:
    source: Any
    output: Path
    targets: list[Target]
    recipe: str
    labels: str | os.PathLike[str] | Sequence[str] | None
    shapes: Mapping[str, Sequence[int | str]] | None
    outputs: Sequence[str] | None
    executor: str
    images: list[Path]
    verify: bool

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
    ) -> Options:
        _check_choice("executor", executor, EXECUTORS)
        _check_choice("precision", precision, PRECISIONS)
        return Options(
            source=source,
            output=_writable(output, source),
            targets=resolve_targets(target),
            recipe=os.fspath(recipe) if isinstance(recipe, os.PathLike) else recipe,
            labels=labels,
            shapes=shapes,
            outputs=outputs,
            executor=executor,
            images=[] if images is None else _pictures(images),
            verify=bool(verify),
        )


def _check_choice(option: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise CompileError(
            f"The {option} {value!r} is not available. Choose from: {', '.join(choices)}."
        )


def _path(value: Any, role: str) -> Path:
    if not isinstance(value, str | os.PathLike):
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
            isinstance(source, str | os.PathLike) and Path(source).exists() and output.exists()
        )
        if both_exist and output.samefile(source):
            raise CompileError(f"{problem}: it is the source model. Choose another name.")
    except OSError as error:
        raise CompileError(f"{problem}: {error.strerror}.") from error
    return output


def _pictures(images: Any) -> list[Path]:
    found: list[Path] = []
    for entry in images if isinstance(images, list | tuple) else [images]:
        path = _path(entry, "images")
        if not path.exists():
            raise CompileError(f"--images: {printable(str(path))} does not exist.")
        found += pictures_in(path) if path.is_dir() else [path]
    if not found:
        raise CompileError("--images holds no pictures. Name a folder of JPEG or PNG files.")
    return found
