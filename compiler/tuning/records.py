"""The tuning file: for each layer, its time under each schedule over its time under the rules."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from compiler.errors import CompileError
from sdk.full_disk import write_failure
from sdk.replacing import replacing
from sdk.text import printable

Records = dict[str, dict[str, float]]

_MARK, _VERSION = "sightpack_tuning", 1
_MOST_BYTES = 64 << 20


def read_records(path: Path) -> Records:
    problem = f"Cannot use {printable(str(path))} as a tuning file"
    try:
        if not path.is_file():
            raise CompileError(f"{problem}: it is not a file. Name another with --tuning.")
        if path.stat().st_size > _MOST_BYTES:
            raise CompileError(f"{problem}: it is over {_MOST_BYTES >> 20} MiB. Start a new one.")
        data = path.read_bytes()
        content = json.loads(data) if data else {_MARK: _VERSION, "layers": {}}
    except OSError as error:
        raise CompileError(f"{problem}: {error.strerror}.") from error
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict) or _MARK not in content:
        raise CompileError(
            f"{problem}: it is damaged, or --tune did not write it. Name another with --tuning."
        )
    if content[_MARK] != _VERSION:
        raise CompileError(f"{problem}: a later release wrote it. Upgrade, or start a new one.")
    records = content.get("layers")
    if not (isinstance(records, dict) and all(map(_are_ratios, records.values()))):
        raise CompileError(f"{problem}: its measurements are damaged. Start a new one.")
    return records


def write_records(path: Path, records: Records) -> None:
    try:
        with replacing(path) as file:
            content = {_MARK: _VERSION, "layers": records}
            file.write(json.dumps(content, indent=1).encode() + b"\n")
    except OSError as error:
        raise CompileError(
            f"Cannot write {printable(str(path))}: {write_failure(error)}"
        ) from error


def _are_ratios(ratios: Any) -> bool:
    return isinstance(ratios, dict) and all(
        type(ratio) in (int, float) and 0 < ratio < math.inf for ratio in ratios.values()
    )
