"""What the subcommands share."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sdk.exports import without_non_finite
from sdk.keys import public_keys
from sdk.model import Model, load_model
from sdk.text import printable


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("package", metavar="PACKAGE", help="a .sight file")
    parser.add_argument(
        "--device",
        default="auto",
        help="auto (the default), cpu, cuda[:N], opencl[:N], dpu or dpu-sim",
    )
    parser.add_argument("--threads", type=int, metavar="N", help="default: all usable cores")
    add_trust_argument(parser)
    add_json_argument(parser)


def add_trust_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trusted-key",
        action="append",
        dest="trusted_keys",
        metavar="KEY",
        help="require a signature by this public key, or by one in this folder; can be repeated",
    )


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def add_bits_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bits",
        type=int,
        metavar="N",
        help="the depth of the camera data in 16-bit images, such as 10, 12 or 16",
    )


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--signature", metavar="NAME", help="of a SavedModel or TFLite model that has several")
    add("--trust-code", action="store_true", help="let loading run code that the model brings")
    add("-v", "--verbose", action="store_true", help="show the source framework's own logs")


def input_size(text: str) -> int | tuple[int, ...]:
    try:
        return tuple(map(int, text.split(","))) if "," in text else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"give one side, as in 640, or a height and a width, as in 480,640; got {text!r}"
        ) from None


def source_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("signature", "trust_code", "verbose")}


def open_model(arguments: argparse.Namespace, device: str | None = None) -> Model:
    keys, device = trusted_keys(arguments), device or arguments.device
    return load_model(arguments.package, device, arguments.threads, trusted_keys=keys)


def trusted_keys(arguments: argparse.Namespace) -> list[bytes] | None:
    """Return the keys of --trusted-key. Each file is read only once, as it may be a pipe."""
    if arguments.trusted_keys is None:
        return None
    keys = arguments.trusted_keys = public_keys(arguments.trusted_keys)
    return keys


def report_error(error: object) -> None:
    say(f"error: {error}")


def say(text: str) -> None:
    """Print on standard error. A closed terminal or a full log must not cost the results."""
    with suppress(OSError):
        print("\n".join(map(printable, text.split("\n"))), file=sys.stderr)


def print_json(value: object, indent: int | None = 2) -> None:
    print(json.dumps(without_non_finite(value), indent=indent), flush=True)


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print rows of equal length in aligned columns."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())
