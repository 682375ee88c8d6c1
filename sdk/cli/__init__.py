"""The ``sightpack`` command. Other packages add subcommands through entry points."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

from sdk.cli import bench, bundle, check, doctor, dpu, evaluate, inspect, run, sign
from sdk.cli.common import report_error
from sdk.cli.interrupts import Interrupts
from sdk.errors import SightpackError
from sdk.extras import entry_points, missing_extra
from sdk.full_disk import is_disk_full, write_failure
from sdk.text import printable
from sdk.versions import SIGHTPACK_VERSION

_INTERRUPTED, _PIPE_CLOSED = 130, 141
# The subcommands that Sightpack's own extras bring.
_EXTRA_OF_COMMAND = {"compile": "compile", "serve": "serve"}
# SIGTERM and SIGHUP stop these as Ctrl-C does, so that their temporary files are removed.
_WRITING_COMMANDS = ("bundle", "compile", "dpu", "eval", "inspect", "keygen", "sign")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A label must not end the run on a terminal that lacks its alphabet.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            return _dispatch(argv)
        finally:
            _flush_output()
    except SightpackError as error:
        report_error(error)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        return _PIPE_CLOSED
    except OSError as error:
        # The commands report their own files, which leaves standard output and other libraries'.
        written = error.filename or "the output"
        report_error(
            f"Cannot write {written}: {write_failure(error)}" if is_disk_full(error) else error
        )
        return 1


def _dispatch(argv: Sequence[str] | None) -> int:
    parser = _build_parser()
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(map(printable, unknown))}")
    if arguments.command is None:
        parser.print_help(sys.stderr)
        return 2
    with Interrupts() if arguments.command in _WRITING_COMMANDS else nullcontext():
        return int(arguments.handler(arguments))


def _flush_output() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        # Python flushes once more at exit, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """The message quotes what was typed, which may be a camera's address."""
        super().error(printable(message))

    def _print_message(self, message: str, file: Any = None) -> None:
        """argparse would ignore a full disk, and end `--help` with the status of success."""
        if message:
            (file or sys.stderr).write(message)


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="sightpack",
        description="Compile a vision model into one verified file, and run it.",
    )
    parser.add_argument("--version", action="version", version=f"sightpack {SIGHTPACK_VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    failures = dict.fromkeys(_EXTRA_OF_COMMAND, "")
    for name, point in sorted(entry_points("sightpack.commands").items()):
        try:
            point.load()(commands)
            failures.pop(name, None)
        except ImportError as error:
            failures[name] = str(error)
    for name, cause in failures.items():
        _add_unavailable(commands, name, cause)
    for module in (run, evaluate, inspect, check, bench, sign, dpu, bundle, doctor):
        module.add_command(commands)
    return parser


def _add_unavailable(commands: Any, name: str, cause: str) -> None:
    def explain(_: argparse.Namespace) -> int:
        if name in _EXTRA_OF_COMMAND:
            raise SightpackError(missing_extra(f"`sightpack {name}`", _EXTRA_OF_COMMAND[name]))
        raise SightpackError(f"The plug-in behind `sightpack {name}` cannot be imported: {cause}")

    # With no real prefix character, every flag is swallowed as a plain argument.
    parser = commands.add_parser(name, help="(not installed)", prefix_chars="\0", add_help=False)
    parser.add_argument("ignored", nargs="*")
    parser.set_defaults(handler=explain)
