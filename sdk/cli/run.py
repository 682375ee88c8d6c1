"""``sightpack run``: predict on pictures, folders, videos and cameras."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from sdk.cli.common import (
    add_bits_argument,
    add_model_arguments,
    input_size,
    open_model,
    report_error,
    say,
)
from sdk.cli.gallery import Gallery, inputs_without_drawings
from sdk.cli.interrupts import Interrupts
from sdk.cli.progress import ProgressLine, progress_line
from sdk.cli.records import Ending, Record, Records, open_records, record_text, shares_the_terminal
from sdk.devices import resolve_device
from sdk.errors import InputError
from sdk.full_disk import is_disk_full
from sdk.model import Model
from sdk.results import Result
from sdk.streaming.frames import SourceError
from sdk.streaming.sources import Input, find_inputs
from sdk.streaming.video import VideoFile

_WITHOUT_HARDWARE = {"cpu": "cpu", "dpu": "dpu-sim", "dpu-sim": "dpu-sim"}
_OPTIONS = (
    "score_threshold",
    "iou_threshold",
    "max_detections",
    "top_k",
    "input_size",
    "reduce",
    "bits",
)


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="predict on pictures, videos and cameras",
        description="Predict on pictures, folders, patterns, video files and cameras.",
    )
    add_model_arguments(parser)
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="a picture, a folder, a pattern such as 'a/**/*.jpg', a video, or a camera: 0, rtsp://...",
    )
    add("--jsonl", action="store_true", help="print JSON Lines: one object for each picture")
    add("-o", "--output", type=Path, metavar="FILE", help="write JSON Lines, or --json, to FILE")
    add("--masks", action="store_true", help="add run-length masks to the JSON")
    add("--draw", type=Path, metavar="DIR", help="save annotated pictures and videos in DIR")
    add("--every", type=_positive, default=1, metavar="N", help="take every N-th frame of a video")
    add("--limit", type=_positive, metavar="N", help="stop after N pictures or frames")
    add(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show progress on standard error; by default only on a terminal",
    )
    add("--score-threshold", type=float, metavar="S", help="drop lower scores")
    add("--iou-threshold", type=float, metavar="T", help="detectors: the overlap that suppresses")
    add("--max-detections", type=int, metavar="N", help="detectors: default 300")
    add("--top-k", type=int, metavar="K", help="classifiers: default 5")
    add(
        "--input-size",
        type=input_size,
        metavar="N|H,W",
        help="for a model whose height and width are open: the size that pictures are scaled to",
    )
    add(
        "--reduce",
        action=argparse.BooleanOptionalAction,
        help="decode JPEGs at a reduced size, which is faster; by default from 10 megapixels",
    )
    add_bits_argument(parser)
    add = parser.add_argument_group("large sets of pictures").add_argument
    add(
        "--ray",
        action="store_true",
        help="run on Ray Data, with a model in each actor; --threads is then each one's, default 1",
    )
    add(
        "--ray-address",
        metavar="ADDRESS",
        help="the cluster to join, HOST:PORT or auto; default: RAY_ADDRESS, or else start one here",
    )
    add("--ray-actors", type=_positive, metavar="N", help="default: as many as the cores allow")
    parser.set_defaults(handler=_run)


def _positive(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"give a whole number, 1 or more; got {text!r}")
    return int(text)


def _run(arguments: argparse.Namespace) -> int:
    given = {name: getattr(arguments, name) for name in _OPTIONS}
    options = {name: value for name, value in given.items() if value is not None}
    form = "json" if arguments.json else "jsonl" if arguments.jsonl or arguments.output else "text"
    if arguments.json and arguments.jsonl:
        raise InputError("Give --json or --jsonl, not both.")
    if arguments.masks and form == "text":
        raise InputError("--masks needs --json, --jsonl or --output.")
    device_here = arguments.device
    if arguments.ray:
        # Not at the top: it would slow the start of every command.
        from sdk.cli.on_ray import cluster, driver

        cluster.require_ray()
        # The node that gives the command often has no GPU or DPU, and only checks the options.
        if cluster.cluster_address(arguments.ray_address):
            device_here = _WITHOUT_HARDWARE.get(resolve_device(device_here), "auto")
    elif arguments.ray_address or arguments.ray_actors:
        raise InputError("--ray-address and --ray-actors need --ray.")
    # What goes wrong in a video is reported by us, once and with the file's name.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    with open_model(arguments, device_here) as model:
        # Reports a wrong option, or a package without a recipe, before anything is written.
        model.predict([], **options)
        if arguments.draw:
            inputs = inputs_without_drawings(arguments.inputs, arguments.draw)
        else:
            inputs = [one for name in arguments.inputs for one in find_inputs(name)]
        options["every"] = arguments.every
        on_ray = None
        if arguments.ray:
            on_ray = driver.RayRun(arguments, inputs, options, form)
            model.close()
        gallery = arguments.draw and Gallery(arguments.draw, inputs, arguments.every, say)
        with (
            Interrupts() as interrupts,
            # Ray stops only once the output is in place, so that no trouble with that can cost it.
            ExitStack() as afterwards,
            open_records(form, arguments.output) as records,
            progress_line(None, arguments.progress) as progress,
        ):
            run = _Run(records, gallery, progress, shares_the_terminal(arguments.output))
            if on_ray is None:
                found = _records(model, inputs, options, form, arguments.masks, run.fail)
            else:
                found = on_ray.records(run.fail, interrupts, afterwards)
            run.take(found, arguments.limit, _Total(inputs, arguments), interrupts)
            stop = Ending.HUNG_UP if interrupts.was_hung_up else Ending.STOPPED
            progress.clear()
            with interrupts.held_back():
                records.end(stop if run.was_interrupted else Ending.COMPLETE)
    if run.was_interrupted:
        raise KeyboardInterrupt
    return int(run.has_failed)


def _records(
    model: Model,
    inputs: Any,
    options: Mapping[str, Any],
    form: str,
    masks: bool,
    on_error: Callable[[SourceError], object],
) -> Generator[Record, None, None]:
    with closing(model.stream(inputs, on_error=on_error, **options)) as results:
        for result in results:
            yield Record(record_text(result, form, masks), result)


class _Total:
    """How many results to expect. A video's length is known only once it is open."""

    def __init__(self, inputs: Sequence[Input], arguments: argparse.Namespace) -> None:
        self._others = [one for one in inputs if not isinstance(one, (str, SourceError))]
        self._pictures = sum(isinstance(one, str) for one in inputs)
        self._every: int = arguments.every
        self._limit: int | None = arguments.limit

    def __call__(self) -> int | None:
        total = self._pictures
        for video in reversed(self._others):
            if not isinstance(video, VideoFile) or video.frame_count is None:
                return self._limit
            total += -(-video.frame_count // self._every)
        return min(total, self._limit or total)


class _Run:
    def __init__(
        self, records: Records, gallery: Gallery | None, progress: ProgressLine, clears: bool
    ) -> None:
        self._records, self._gallery, self._progress = records, gallery, progress
        self._clears_progress = clears
        self.has_failed = self.was_interrupted = self._found_disk_full = False

    def take(
        self,
        found: Generator[Record, None, None],
        limit: int | None,
        total: _Total,
        interrupts: Interrupts,
    ) -> None:
        try:
            for text, result in islice(found, limit):
                with interrupts.held_back():
                    extra = self._draw(result)
                    if self._clears_progress:
                        self._progress.clear()
                    self._records.add(text, **extra)
                self._progress.total = total()
                self._progress.advance()
        except KeyboardInterrupt:
            # It is how a camera's run ends, so what is done is kept.
            self.was_interrupted = True
        finally:
            with suppress(KeyboardInterrupt), interrupts.held_back():
                self._finish_video()
            with suppress(KeyboardInterrupt):
                found.close()

    def fail(self, error: SourceError) -> None:
        self._report(error)
        self._records.add_error(error.source, error)

    def _report(self, error: InputError) -> None:
        self.has_failed = True
        if is_disk_full(error):
            # Every further drawing would repeat it. Their records still say so.
            if self._found_disk_full:
                return
            self._found_disk_full = True
        self._progress.clear()
        report_error(error)

    def _draw(self, result: Result | None) -> dict[str, str]:
        if self._gallery is None or result is None:
            return {}
        if not self._gallery.continues(result):
            self._finish_video()
        try:
            path = self._gallery.save(result)
        except InputError as error:
            self._report(error)
            return {"error": str(error)}
        return {} if path is None else {"drawing": str(path)}

    def _finish_video(self) -> None:
        try:
            if self._gallery is not None:
                self._gallery.finish_video()
        except SourceError as error:
            self.fail(error)
