"""Finding the pictures that an annotation file means, and checking that they fit it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sdk.errors import InputError
from sdk.evaluation.common import shown
from sdk.images import as_image, load_pixels, open_file
from sdk.picture_files import open_header
from sdk.pillow_setup import orientation_of
from sdk.pixels import turned

ORIENTATIONS = ("upright", "stored")


def locate(file_names: Iterable[str], folder: Path) -> dict[str, Path]:
    """Return a path in the folder for each name, which may begin with another machine's folders."""
    tails = {}
    for name in file_names:
        parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
        tails[name] = [folder.joinpath(*parts[start:]) for start in range(len(parts) or 1)]
    # A shortened name that two pictures share could be either.
    uses = Counter(path for paths in tails.values() for path in paths)
    located = {}
    for name, (whole, *shorter) in tails.items():
        candidates = (whole, *(path for path in shorter if uses[path] == 1))
        located[name] = next(filter(is_file, candidates), whole)
    return located


def is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file can raise)


def as_stored(path: Path, bits: int | None) -> Any:
    """Return a picture without the turn that its EXIF data asks for."""
    with open_file(path) as file:
        orientation = orientation_of(open_header(file, shown(path)))
    # The two quarter turns undo each other, and each other orientation undoes itself.
    back = {6: 8, 8: 6}.get(orientation, orientation)
    return as_image(turned(load_pixels(path, bits), back))


def check_size(
    stated: tuple[int, int] | None, size: tuple[int, int], orientation: str | None
) -> None:
    if stated is None or stated == size or (stated == size[::-1] and orientation == "upright"):
        return
    way_out = "Use the pictures that were annotated"
    if stated == size[::-1]:
        way_out = (
            "If EXIF data turns it, say how it was annotated: --orientation upright (as viewers "
            "show it) or --orientation stored (without the turn)"
        )
    raise InputError(f"its annotations are for {stated[0]} x {stated[1]}. {way_out}")
