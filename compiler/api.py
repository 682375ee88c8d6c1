"""The compiler's public call."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from compiler.errors import CompileError
from compiler.options import Options
from compiler.progress import Progress, print_progress
from sdk.extras import missing_extra


def compile_model(
    source: Any,
    output: str | os.PathLike[str],
    target: str | Sequence[str] = "cpu",
    recipe: str | os.PathLike[str] = "auto",
    labels: str | os.PathLike[str] | Sequence[str] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    outputs: Sequence[str] | None = None,
    executor: str = "auto",
    precision: str = "fp32",
    images: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    verify: bool = True,
    *,
    inputs: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    bits: int | None = None,
    signature: str | None = None,
    trust_code: bool = False,
    verbose: bool = False,
    tune: float | None = None,
    tuning: str | os.PathLike[str] | None = None,
    min_agreement: float | None = None,
    approximate: str | Sequence[str] | None = None,
    keep_on_cpu: str | Sequence[str] | None = None,
    progress: Callable[[str], None] | None = print_progress,
) -> Path:
    """Compile a model into a package at ``output``.

    ``source`` is a path, an ``hf://owner/name``, the bytes of an ONNX, GraphDef or TFLite file, an
    ``onnx.ModelProto``, a Keras model or a ``torch.nn.Module``. The other arguments are those of
    ``sightpack compile``. ``progress`` hears each line of the report; None silences it. On any
    error, whatever was at ``output`` stays as it was.
    """
    options = Options.checked(
        source,
        output,
        target,
        recipe,
        labels,
        shapes,
        outputs,
        executor,
        precision,
        images,
        verify,
        inputs,
        signature,
        trust_code,
        verbose,
        tune,
        tuning,
        min_agreement,
        approximate,
        keep_on_cpu,
        bits,
    )
    report = Progress(progress)
    report.announce("Loading the compiler")
    with compile_extra("Compiling"):
        from compiler.pipeline import run_pipeline
    run_pipeline(options, report)
    return options.output


@contextmanager
def compile_extra(purpose: str) -> Iterator[None]:
    """Turns a failed import of the compiler's dependencies into advice."""
    try:
        yield
    except ImportError as error:
        raise CompileError(f"{missing_extra(purpose, 'compile')} ({error})") from error
