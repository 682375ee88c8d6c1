"""The folder of annotated pictures and videos that ``sightpack run --draw`` fills."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from sdk.addresses import has_scheme
from sdk.cli.marks import is_drawing, mark_video, marked_image
from sdk.errors import InputError
from sdk.full_disk import write_failure
from sdk.replacing import replacing
from sdk.results import Result
from sdk.streaming.camera import Camera
from sdk.streaming.frames import SourceError
from sdk.streaming.sources import Input, find_inputs
from sdk.streaming.video import VideoFile
from sdk.text import printable

if TYPE_CHECKING:
    from sdk.streaming.recording import Recording


def inputs_without_drawings(names: Sequence[str], folder: Path) -> list[Input]:
    """Return what the names stand for, except the drawings that an earlier run left in the folder.

    One that is named itself stays, unless its original is there too, as after a shell's `*.jpg`.
    """
    found = [(name, list(find_inputs(name, folder))) for name in names]
    paths = {path for _, inputs in found for one in inputs if (path := _path_of(one))}
    place = os.path.realpath(folder)
    parents = {each for each in {path.parent for path in paths} if os.path.realpath(each) == place}
    drawings = {path for path in paths if path.parent in parents and is_drawing(path)}
    original_stems = {path.stem for path in paths - drawings}
    stems = {path.stem for path in paths}

    def is_wanted(name: str, one: Input) -> bool:
        if (path := _path_of(one)) is None or path not in drawings:
            return True
        unnumbered = re.fullmatch(r"(.*)-[0-9]+", path.stem)
        has_original = path.stem in original_stems or (unnumbered and unnumbered[1] in stems)
        return path == Path(name) and not has_original

    kept = [one for name, inputs in found for one in inputs if is_wanted(name, one)]
    problem = f"{printable(names[0])} holds only drawings of an earlier run."
    return kept or [
        SourceError(f"{problem} To run on those, give --draw another folder.", names[0])
    ]


class Gallery:
    """A drawing replaces only an unchanged drawing of an earlier run, and never an input."""

    def __init__(
        self, folder: Path, inputs: Sequence[Input], every: int, say: Callable[[str], object]
    ) -> None:
        if has_scheme(folder):
            raise InputError(f"--draw takes a folder, and {printable(str(folder))} is an address.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot make the folder {printable(str(folder))}: {write_failure(error)}"
            ) from error
        self._folder, self._every, self._say = folder, every, say
        self._videos = {one.name: one for one in inputs if isinstance(one, (VideoFile, Camera))}
        pictures = (one for one in inputs if isinstance(one, str))
        self._taken = {os.path.realpath(path) for path in (*pictures, *self._videos)}
        self._last_numbers: dict[str, int] = {}
        self._recording: Recording | None = None
        # The source and the number of the last frame.
        self._at = "", 0

    def save(self, result: Result) -> Path | None:
        """Return where the drawing goes; None for the rest of a video that cannot be written."""
        source = str(result.source)
        if result.frame is None:
            return self._save_picture(source, result)
        if not self.continues(result):
            self._at = source, result.frame
            self._start_video(source)
        self._at = source, result.frame
        recording = self._recording
        if recording is None:
            return None
        try:
            recording.add(result.draw(), result.time or 0.0)
        except InputError:
            self.finish_video()
            raise
        return recording.path

    def continues(self, result: Result) -> bool:
        """Whether this is a further frame of the video that is being written."""
        return result.source == self._at[0] and (result.frame or 0) > self._at[1]

    def finish_video(self) -> None:
        recording, self._recording = self._recording, None
        if recording is not None:
            try:
                recording.finish(self._settle_video)
            except InputError as error:
                raise SourceError(str(error), self._at[0]) from error

    def _settle_video(self, path: Path, file: BinaryIO) -> Path:
        # A recording can take hours, in which somebody may have used its name.
        if not _is_replaceable(path):
            meant, path = path, self._free_path(path.stem, path.suffix)
            self._say(f"{meant} appeared during the run, so the video is in {path}.")
        mark_video(path, file)
        return path

    def _start_video(self, source: str) -> None:
        from sdk.streaming.recording import Recording

        video = self._videos.get(source)
        if video is None:
            raise InputError(
                f"Cannot draw {printable(source)}: it is a video with a picture's extension. "
                "Rename it."
            )
        stem = re.sub(r"\W+", "-", source).strip("-") if isinstance(video, Camera) else None
        path = self._free_path(stem or Path(source).stem, ".mp4")
        try:
            self._recording = Recording(path, video.rate / self._every)
        except OSError as error:
            raise _unwritable(path, error) from error

    def _save_picture(self, source: str, result: Result) -> Path:
        stem, suffix = Path(source).stem, Path(source).suffix
        is_jpeg = suffix.lower() in (".jpg", ".jpeg")
        drawing = io.BytesIO()
        result.draw().save(drawing, "JPEG" if is_jpeg else "PNG", quality=92)
        path = self._free_path(stem, suffix if is_jpeg else ".png")
        try:
            with replacing(path) as file:
                file.write(marked_image(path, drawing.getvalue()))
        except OSError as error:
            raise _unwritable(path, error) from error
        return path

    def _free_path(self, stem: str, suffix: str) -> Path:
        path = self._folder / f"{stem}{suffix}"
        while os.path.realpath(path) in self._taken or not _is_replaceable(path):
            number = self._last_numbers[stem + suffix] = (
                self._last_numbers.get(stem + suffix, 1) + 1
            )
            path = self._folder / f"{stem}-{number}{suffix}"
        self._taken.add(os.path.realpath(path))
        return path


def _path_of(one: Input) -> Path | None:
    if isinstance(one, VideoFile):
        return Path(one.name)
    return Path(one) if isinstance(one, str) else None


def _is_replaceable(path: Path) -> bool:
    return not os.path.lexists(path) or is_drawing(path)


def _unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write {printable(str(path))}: {write_failure(error)}")
