"""``sightpack compile``, and the compiler's part of ``inspect`` and ``doctor``."""

from __future__ import annotations

import argparse
import os
import traceback
from typing import Any

from compiler.api import compile_extra, compile_model
from compiler.diagnosis import diagnose
from compiler.dpu.request import APPROXIMATIONS, NO_APPROXIMATION, USUAL_AGREEMENT
from compiler.errors import CompileError
from compiler.naming import package_name
from compiler.options import EXECUTORS, PRECISIONS
from compiler.progress import print_progress
from compiler.targets import BOARD_TARGETS, GPU_TARGETS, TARGETS
from sdk.cli.common import add_source_arguments, source_settings
from sdk.package import is_intact_package
from sdk.text import printable

__all__ = ["add_compile_command", "describe_model", "diagnose"]


def add_compile_command(commands: Any) -> None:
    parser = commands.add_parser(
        "compile",
        help="compile a model into a package",
        description="Compile a model into one package, verified against its own framework.",
    )
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="an ONNX, TensorFlow, Keras, TFLite or .pt2 file, a folder, an archive or hf://owner/name",
    )
    add("-o", dest="package", metavar="OUT.sight", help="default: the model's name, in this folder")
    add(
        "--target",
        action="append",
        metavar="T",
        help=f"cpu (this machine, the default), {', '.join([*TARGETS, *GPU_TARGETS])}, "
        f"{', '.join(BOARD_TARGETS)}; repeat it for several. A board may end in :2.5, :3.0, "
        ":0xFINGERPRINT or :arch.json",
    )
    add(
        "--recipe",
        default="auto",
        metavar="NAME|FILE.toml",
        help="auto, raw, imagenet, yolox, yolov8, ..., or your own file",
    )
    add("--labels", metavar="FILE", help="class names: one a line, JSON or YAML")
    add(
        "--shape",
        action="append",
        type=_shape,
        metavar="INPUT=1,3,H,W",
        help="an input's dimensions; repeat it for several inputs",
    )
    add("--output", action="append", metavar="TENSOR", help="end the graph at this tensor")
    add("--executor", default="auto", metavar="|".join(EXECUTORS))
    add(
        "--precision",
        default="fp32",
        metavar="|".join(PRECISIONS),
        help="fp16 is for GPUs; int8 is for CPUs, and needs --images",
    )
    add("--images", metavar="DIR", help="pictures to verify on, and to calibrate int8 on")
    add("--inputs", metavar="FILE.npz", help="tensors for the same, by input name")
    add("--bits", type=int, metavar="N", help="the depth of the data in 16-bit images, such as 12")
    add(
        "--min-agreement",
        type=float,
        metavar="SHARE",
        help=f"for a DPU: the least agreement with the float model (default {USUAL_AGREEMENT})",
    )
    add(
        "--approximate",
        action="append",
        metavar="NAME",
        help=f"for a DPU: use {', '.join(APPROXIMATIONS)} even if it costs accuracy; "
        f"{NO_APPROXIMATION} uses no other",
    )
    add(
        "--keep-on-cpu",
        action="append",
        metavar="NODE",
        help="for a DPU: leave this layer on the Arm cores; * stands for any text",
    )
    add("--tune", type=float, metavar="SECONDS", help="measure other schedules on this machine")
    add("--tuning", metavar="FILE", help="measurements to use; --tune adds to them")
    add("--no-verify", action="store_true", help="skip the comparison with the source framework")
    add_source_arguments(parser)
    add("--quiet", action="store_true", help="print errors only")
    add("--traceback", action="store_true", help="print an error's whole trace, for a report")
    parser.set_defaults(handler=_compile)


def describe_model(path: str, **settings: Any) -> dict[str, Any]:
    with compile_extra("Inspecting a source model"):
        from compiler.inspection import describe_source
    return describe_source(path, **settings)


def _compile(arguments: argparse.Namespace) -> int:
    if any(name.endswith(".sight") for name in arguments.output or ()):
        raise CompileError("--output names a tensor to end the graph at. Name the package with -o.")
    try:
        compile_model(
            arguments.model,
            arguments.package or _default_output(arguments.model),
            target=arguments.target or "cpu",
            recipe=arguments.recipe,
            labels=arguments.labels,
            shapes=dict(arguments.shape) if arguments.shape else None,
            outputs=arguments.output,
            executor=arguments.executor,
            precision=arguments.precision,
            images=arguments.images,
            bits=arguments.bits,
            inputs=arguments.inputs,
            tune=arguments.tune,
            tuning=arguments.tuning,
            min_agreement=arguments.min_agreement,
            approximate=arguments.approximate,
            keep_on_cpu=arguments.keep_on_cpu,
            verify=not arguments.no_verify,
            progress=None if arguments.quiet else print_progress,
            **source_settings(arguments),
        )
    except CompileError:
        if arguments.traceback:
            traceback.print_exc()
        raise
    return 0


def _default_output(model: str) -> str:
    """The user did not type this name, so only a package of ours may have it already."""
    name = package_name(model)
    if os.path.lexists(name) and not is_intact_package(name):
        raise CompileError(
            f"Cannot write {printable(name)}: it exists and is not a package as Sightpack wrote "
            "it. Move it away, or name the package with -o."
        )
    return name


def _shape(text: str) -> tuple[str, list[int | str]]:
    name, equals, listed = text.rpartition("=")
    parts = [part.strip() for part in listed.strip("[]() ").split(",")] if listed else []
    if not (name and equals and all(part.isdecimal() or part.isidentifier() for part in parts)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form images=1,3,640,640")
    return name, [int(part) if part.isdecimal() else part for part in parts]
