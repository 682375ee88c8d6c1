"""``sightpack inspect``: describe a package or a source model, without running it."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from typing import Any

from sdk.base.errors import PackageError, SightpackError
from sdk.base.extras import entry_points, missing_extra
from sdk.cli.common import (
    add_json_argument,
    add_source_arguments,
    add_trust_argument,
    print_json,
    print_table,
    source_settings,
)
from sdk.devices import BACKENDS
from sdk.devices.backend import Rows
from sdk.loading import best_variant, obstacle
from sdk.package.manifest import GpuPlan, Manifest, TensorSpec, Variant
from sdk.package.reading import Package, is_meant_as_package
from sdk.package.recipe import Recipe

_SHOWN_LABELS = 5


def add_command(commands: Any) -> None:
    """Add ``inspect`` to argparse's subparsers."""
    parser = commands.add_parser(
        "inspect",
        help="describe a package or a source model",
        description="Describe a package or a source model. By default no code of it is run.",
        examples=[
            "sightpack inspect model.sight",
            "sightpack inspect model.onnx --json",
        ],
    )
    parser.add_argument(
        "path",
        metavar="PACKAGE|MODEL",
        help="a .sight file, or any model that `sightpack compile` accepts",
    )
    add_trust_argument(parser)
    add_json_argument(parser)
    add_source_arguments(parser)
    parser.set_defaults(handler=_inspect)


def _inspect(arguments: argparse.Namespace) -> int:
    # A source model has no signature, so it must not pass where one is required.
    if arguments.trusted_keys or is_meant_as_package(arguments.path):
        description, rows = _describe_package(arguments.path, arguments.trusted_keys)
    else:
        description, rows = _describe_source(arguments.path, source_settings(arguments))
    if arguments.json:
        print_json(description)
    else:
        print_table(rows)
    return 0


def _describe_package(path: str, trusted_keys: list[str] | None) -> tuple[dict[str, Any], Rows]:
    with Package(path, trusted_keys) as package:
        package.read(())
        signers, signer_rows = _describe_signers(package)
    manifest = package.manifest
    description = {**asdict(manifest), "signers": signers}
    for entry, variant in zip(description["variants"], manifest.variants):
        entry["runs_here"] = obstacle(variant) is None
        entry["chosen"] = variant is best_variant(manifest.variants)
    built = manifest.versions
    rows = [
        ("source", f"{manifest.source_name}, SHA-256 {manifest.source_sha256}"),
        ("format", f"{manifest.format_version}, by Sightpack {built.sightpack}, TVM {built.tvm}"),
        *signer_rows,
        *_tensor_rows(description),
        *_recipe_rows(manifest.recipe),
        *(("", line) for line in (manifest.undecided.lines() if manifest.undecided else ())),
        ("labels", _labels(manifest.labels)),
    ]
    if manifest.quantization is not None:
        first, *others = manifest.quantization.describe()
        rows += [("precision", first), *(("", line) for line in others)]
    for backend in BACKENDS:
        rows += backend.describe(manifest, description)
    for variant in manifest.variants:
        rows += _variant_rows(manifest, variant)
    return description, rows


def _describe_signers(package: Package) -> tuple[list[dict[str, Any]] | None, Rows]:
    try:
        claimed = [signature.signer for signature in package.read_signatures()]
    except PackageError:
        return None, [("signer", "unknown: the signatures are damaged")]
    verified = package.verified_signers
    unverified = "not verified" if verified else "not verified: give --trusted-key"
    rows = [("signer", f"{s} ({'verified' if s in verified else unverified})") for s in claimed]
    signers = [{"fingerprint": signer, "verified": signer in verified} for signer in claimed]
    return signers, rows or [("signer", "none")]


def _describe_source(path: str, settings: dict[str, Any]) -> tuple[dict[str, Any], Rows]:
    point = entry_points("sightpack.extensions").get("describe_model")
    try:
        if point is None:
            raise ImportError("describe_model")
        description = point.load()(path, **settings)
    except ImportError as error:
        raise SightpackError(missing_extra("Inspecting a source model", "compile")) from error
    counts = sorted(description["operators"].items(), key=lambda item: (-item[1], item[0]))
    return description, [
        *_tensor_rows(description),
        ("recipe", description["recipe"] or "none recognised"),
        ("operators", ", ".join(f"{name} {count}" for name, count in counts)),
        *(("unsupported", problem) for problem in description["unsupported"] or ["none"]),
    ]


def _tensor_rows(description: dict[str, Any]) -> Rows:
    return [
        (kind, f"{spec['name']}: {TensorSpec(spec['name'], spec['dtype'], spec['shape'] or ())}")
        for kind in ("input", "output")
        for spec in description[f"{kind}s"]
    ]


def _recipe_rows(recipe: Recipe | None) -> Rows:
    if recipe is None:
        return [("recipe", "raw (tensors only)")]
    preprocess = recipe.preprocess
    mean, std = (
        " ".join(f"{value:g}" for value in values) for values in (preprocess.mean, preprocess.std)
    )
    shown = {**recipe.options, **dict.fromkeys(recipe.options.keys() & {"calibration"}, "by class")}
    options = "".join(f", {name} {value}" for name, value in shown.items())
    size = f"{preprocess.width} x {preprocess.height}"
    if preprocess.sizing == "edges":
        size = f"shorter side {preprocess.height}"
        if preprocess.longest_edge:
            size += f", longer side at most {preprocess.longest_edge}"
    elif preprocess.sizing == "nearest":
        size = f"one side of {preprocess.height}, in steps of {preprocess.stride}"
    elif preprocess.sizing == "widened":
        size += ", or wider for a long line"
    elif preprocess.sizing != "whole":
        size = f"at most {size}, {preprocess.sizing} size in steps of {preprocess.stride}"
    return [
        ("recipe", recipe.name),
        ("", f"{preprocess.resize} to {size} ({preprocess.interpolation})"),
        ("", f"{preprocess.channels}, {preprocess.layout}, mean {mean}, std {std}"),
        ("", f"decoder {recipe.decoder}{options}"),
    ]


def _labels(labels: tuple[str, ...] | None) -> str:
    if not labels:
        return "none"
    more = ", ..." if len(labels) > _SHOWN_LABELS else ""
    return f"{len(labels)}: {', '.join(labels[:_SHOWN_LABELS])}{more}"


def _variant_rows(manifest: Manifest, variant: Variant) -> Rows:
    here = "chosen on this machine" if variant is best_variant(manifest.variants) else "runs here"
    members = manifest.members
    on_device = {
        "device code": sum(members[n].size for n in (variant.gpu_source, variant.gpu_binary) if n),
        "device weights": members[variant.gpu_weights].size if variant.gpu_weights else 0,
    }
    sizes = {
        "code": members[variant.code].size,
        "weights": members[variant.weights].size,
        **({"loaded weights": variant.loaded_bytes} if variant.loaded_bytes else {}),
        **{part: size for part, size in on_device.items() if size},
        "arena": variant.arena_bytes,
    }
    calls = f", calls the {variant.accelerator.upper()}" if variant.accelerator else ""
    verification = f"verification: {variant.verification}"
    if variant.relative_error is not None:
        verification += f", relative error {variant.relative_error:.1e}"
    return [
        ("variant", f"{variant.target}: {obstacle(variant) or here}"),
        ("", f"{variant.architecture}, {variant.executor} executor{calls}"),
        *_gpu_rows(variant.gpu),
        ("", ", ".join(f"{part} {size / 1e6:.2f} MB" for part, size in sizes.items())),
        ("", verification),
    ]


def _gpu_rows(plan: GpuPlan | None) -> Rows:
    if plan is None:
        return []
    kind = ", ".join(filter(None, (plan.backend, plan.architecture, plan.precision)))
    on_host = ", ".join(f"{name} {count}" for name, count in plan.host_steps.items())
    return [
        ("", f"GPU: {kind}"),
        ("", f"steps on the device: {plan.device_steps}, kernels: {len(plan.kernels)}"),
        ("", f"steps on the host: {on_host or 'none'}"),
        ("", f"uploads: {plan.uploads}, downloads: {plan.downloads}"),
    ]
