"""``sightpack run``: predict on pictures."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sdk.archive import replacing
from sdk.cli.common import add_model_arguments, open_model, print_json, report_error
from sdk.errors import InputError
from sdk.folders import pictures_in
from sdk.images import load_picture
from sdk.results import Result
from sdk.text import printable

_OPTIONS = ("score_threshold", "iou_threshold", "max_detections", "top_k", "input_size")


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "run", help="predict on pictures", description="Predict on pictures and folders of them."
    )
    add_model_arguments(parser)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a picture, or a folder")
    parser.add_argument("--draw", type=Path, metavar="DIR", help="save annotated pictures in DIR")
    parser.add_argument("--score-threshold", type=float, metavar="S", help="drop lower scores")
    parser.add_argument(
        "--iou-threshold", type=float, metavar="T", help="detectors: the overlap that suppresses"
    )
    parser.add_argument("--max-detections", type=int, metavar="N", help="detectors: default 300")
    parser.add_argument("--top-k", type=int, metavar="K", help="classifiers: default 5")
    parser.add_argument(
        "--input-size",
        type=_input_size,
        metavar="N|H,W",
        help="for a model whose height and width are open: the size that pictures are scaled to",
    )
    parser.set_defaults(handler=_run)


def _input_size(text: str) -> int | tuple[int, ...]:
    try:
        return tuple(map(int, text.split(","))) if "," in text else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"give one side, as in 640, or a height and a width, as in 480,640; got {text!r}"
        ) from None


def _run(arguments: argparse.Namespace) -> int:
    given = {name: getattr(arguments, name) for name in _OPTIONS}
    options = {name: value for name, value in given.items() if value is not None}
    records: list[dict[str, Any]] = []
    failed = False
    with open_model(arguments) as model:
        # Reports a wrong option, or a package without a recipe, once and not for every file.
        model.predict([], **options)
        found = list(_find_pictures(arguments.inputs, arguments.draw))
        gallery = arguments.draw and _Gallery(arguments.draw, [path for path, _ in found])
        for path, problem in found:
            record: dict[str, Any] = {"input": path}
            try:
                if problem:
                    raise InputError(problem)
                picture = load_picture(path) if gallery else path
                result = model.predict(picture, **options)
                record.update(result.to_dict())
                if not arguments.json:
                    print(f"{printable(path)}: {result.describe()}", flush=True)
                if gallery:
                    record["drawing"] = str(gallery.save(path, picture, result))
            except InputError as error:
                report_error(error)
                record["error"], failed = str(error), True
            if arguments.json:
                records.append(record)
    if arguments.json:
        print_json(records, indent=None)
    return int(failed)


def _find_pictures(inputs: Sequence[str], drawings: Path | None) -> Iterator[tuple[str, str]]:
    """Yield each picture's path with "", or a folder's path with what is wrong with it."""
    for given in inputs:
        if not os.path.isdir(given):  # noqa: PTH112 (Path.is_dir can raise)
            yield given, ""
            continue
        errors: list[InputError] = []
        pictures = pictures_in(given, drawings, errors.append)
        yield from ((str(picture), "") for picture in pictures)
        yield from ((given, str(error)) for error in errors)
        if not pictures and not errors:
            yield given, f"The folder {printable(given)} holds no pictures."


class _Gallery:
    """A folder of drawings, none of which replaces an input or another drawing of this run."""

    def __init__(self, folder: Path, inputs: Sequence[str]) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot make the folder {printable(str(folder))}: {error.strerror}."
            ) from error
        self._folder = folder
        self._taken = {os.path.realpath(path) for path in inputs}

    def save(self, source: str, picture: Any, result: Result) -> Path:
        stem, suffix = Path(source).stem, Path(source).suffix
        is_jpeg = suffix.lower() in (".jpg", ".jpeg")
        suffix = suffix if is_jpeg else ".png"
        path, number = self._folder / f"{stem}{suffix}", 1
        while os.path.realpath(path) in self._taken:
            number += 1
            path = self._folder / f"{stem}-{number}{suffix}"
        self._taken.add(os.path.realpath(path))
        drawing = result.draw(picture)
        try:
            with replacing(path) as file:
                drawing.save(file, "JPEG" if is_jpeg else "PNG", quality=92)
        except OSError as error:
            raise InputError(
                f"Cannot write {printable(str(path))}: {error.strerror or error}."
            ) from error
        return path
