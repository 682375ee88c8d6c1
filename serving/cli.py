"""``sightpack serve``. Every command imports this file, so the server is imported only to serve."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from sdk.cli.common import add_trust_argument, trusted_keys
from sdk.errors import SightpackError
from sdk.executor import MAX_THREADS
from sdk.extras import missing_extra
from serving.settings import (
    DEFAULT_MEMORY_MB,
    DEFAULT_METRICS_PORT,
    LEAST_MEMORY_MB,
    TOKEN_VARIABLE,
    Settings,
)


def add_serve_command(commands: Any) -> None:
    parser = commands.add_parser(
        "serve",
        help="serve packages over gRPC",
        description="Serve packages to Triton's and KServe's clients, and to Sightpack's own.",
    )

    def number(group: Any, flag: str, kind: type, least: int, most: int, purpose: str) -> None:
        default = getattr(Settings, flag[2:].replace("-", "_"))
        shown = purpose if default is None else f"{purpose} (default: {default:g})"
        parse = _within(kind, least, most)
        group.add_argument(flag, type=parse, default=default, metavar="N", help=shown)

    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PACKAGE|DIR", help="a .sight file, or a folder")
    add("--name", help="serve the one model of a package or folder under this name")
    add("--host", default=Settings.host, metavar="H", help="default: %(default)s")
    number(parser, "--port", int, 0, 65535, "0 takes any free port")
    number(parser, "--poll-seconds", float, 0, 86400, "between looks at the files; 0 for never")
    number(parser, "--drain-seconds", float, 0, 86400, "for calls to finish after SIGTERM")

    group = parser.add_argument_group("running")
    group.add_argument(
        "--device",
        action="append",
        metavar="[NAME=]DEVICE",
        help="auto (the default), cpu, cuda[:N], opencl[:N], dpu or dpu-sim; with NAME, for that "
        "model alone",
    )
    number(group, "--threads", int, 1, MAX_THREADS, "for each model; default: all usable cores")
    number(group, "--instances", int, 1, MAX_THREADS, "that share a model's threads under load")
    number(group, "--max-batch", int, 1, 1024, "items that are run together")
    number(group, "--batch-delay-ms", float, 0, 60000, "that a request waits for a fuller batch")

    group = parser.add_argument_group("limits")
    usual_memory = f"default: half of what is free, up to {DEFAULT_MEMORY_MB}"
    memory = f"MiB for uploads, images, working memory and replies; {usual_memory}"
    number(group, "--max-memory-mb", int, LEAST_MEMORY_MB, 1 << 24, memory)
    number(group, "--stall-seconds", float, 1, 86400, "that a half-sent or unread message may rest")
    number(group, "--max-queue", int, 1, 1 << 20, "requests that wait for each model")
    number(group, "--max-queue-mb", int, 1, 1 << 20, "MiB of all unanswered requests")
    number(group, "--max-message-mb", int, 1, 2047, "MiB of one request or reply")
    number(group, "--max-calls", int, 1, 1 << 20, "inference calls that are being answered")
    number(group, "--max-megapixels", int, 1, Settings.max_megapixels, "of one picture")

    group = parser.add_argument_group("watching")
    usual_port = f"for Prometheus; default: {DEFAULT_METRICS_PORT}, if it is free"
    number(group, "--metrics-port", int, 0, 65535, usual_port)
    group.add_argument("--no-metrics", dest="metrics", action="store_false", help="serve none")
    group.add_argument("--log-requests", action="store_true", help="log a line for each request")

    group = parser.add_argument_group("security")
    for flag, purpose in (
        ("--tls-cert", "the server's certificate chain, in PEM"),
        ("--tls-key", "its private key, in PEM"),
        ("--tls-client-ca", "require client certificates from this authority"),
        ("--token-file", f"require this bearer token; or set {TOKEN_VARIABLE}"),
    ):
        group.add_argument(flag, type=Path, metavar="FILE", help=purpose)
    add_trust_argument(group)
    group.add_argument("--allow-load", action="store_true", help="let clients load and unload")
    parser.set_defaults(handler=_serve)


def _within(kind: type, least: int, most: int) -> Callable[[str], object]:
    def parse(text: str) -> object:
        try:
            if least <= kind(text) <= most:
                return kind(text)
        except ValueError:
            pass
        wanted = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"give {wanted} from {least} to {most}; got {text!r}")

    return parse


def _serve(arguments: argparse.Namespace) -> int:
    try:
        from serving.models.placement import parse_devices
        from serving.server import serve
    except ModuleNotFoundError as error:
        raise SightpackError(missing_extra("`sightpack serve`", "serve")) from error

    trusted_keys(arguments)
    arguments.device, arguments.model_devices = parse_devices(arguments.device or ())
    serve(Settings(**{field.name: getattr(arguments, field.name) for field in fields(Settings)}))
    return 0
