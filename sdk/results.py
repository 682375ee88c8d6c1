"""What a model found in one picture."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray

from sdk.classes import Classes
from sdk.depth import checked_bits
from sdk.errors import InputError
from sdk.exports import CategoryIds, coco_records, supervision_result, without_non_finite
from sdk.forking import no_fork
from sdk.images import AnySource, ImageSource, as_image, load_picture
from sdk.masks import Bools, BuildOnce, BuiltMasks, LazyMasks
from sdk.run_lengths import encode_masks
from sdk.selection import matching_rows, rows_at
from sdk.text import escaped

if TYPE_CHECKING:
    from PIL.Image import Image

_SHOWN_ROWS = 20


@dataclass(frozen=True)
class ResultItem:
    """One class or object of a result. ``box`` is x1 y1 x2 y2, or None."""

    class_id: int
    label: str
    score: float
    box: tuple[float, ...] | None
    _masks: LazyMasks | None = field(default=None, repr=False, compare=False)

    @property
    def mask(self) -> Bools | None:
        """bool (height, width), built at each use; None if the model gives no masks."""
        return None if self._masks is None else self._masks.mask(0)


class Result:
    """Classes or detected objects, best first.

    Attributes:
        class_ids: int64 (N,), indices into the model's labels.
        labels: N names; the ids as text if the package has no labels.
        scores: float32 (N,); in semantic segmentation, each class's share of the picture.
        boxes: float32 (N, 4), x1 y1 x2 y2 in pixels of the upright picture; None without objects.
        image_size: the upright picture's width and height.
        class_map: int32 (height, width), each pixel's class in semantic segmentation; else None.
        source: in a stream, the file's path or the camera's name; else None.
        frame: the frame's index in a video; else None.
        time: the frame's time in seconds; else None.
    """

    def __init__(
        self,
        class_ids: NDArray[np.int64],
        labels: list[str],
        scores: NDArray[np.float32],
        boxes: NDArray[np.float32] | None,
        image_size: tuple[int, int],
        build_masks: Callable[[], Bools] | None = None,
        class_map: NDArray[np.int32] | None = None,
        *,
        picture: Callable[[], AnySource | None] | None = None,
        bits: int | None = None,
        classes: Classes | None = None,
        source: str | None = None,
        frame: int | None = None,
        time: float | None = None,
    ) -> None:
        self._picture, self._bits = picture, bits
        self._classes = classes
        self.source = source
        self.frame = frame
        self.time = time
        self.class_ids = class_ids
        self.labels = labels
        self.scores = scores
        self.boxes = boxes
        self.image_size = image_size
        self.class_map = class_map
        self._masks: LazyMasks | None
        if build_masks is None or isinstance(build_masks, LazyMasks):
            self._masks = build_masks
        else:
            self._masks = self._whole(build_masks)

    @property
    def masks(self) -> Bools | None:
        """bool (N, height, width), built on first use; None if the model gives no masks."""
        if self._masks is None:
            return None
        masks = self._masks()
        self._masks = self._whole(masks)  # This lets go of the model's outputs.
        return masks

    def _whole(self, masks: Callable[[], Bools] | Bools) -> BuiltMasks:
        width, height = self.image_size
        return BuiltMasks(BuildOnce(masks), range(len(self)), height, width)

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[ResultItem]:
        return map(self._item, range(len(self)))

    @overload
    def __getitem__(self, key: int | np.integer[Any]) -> ResultItem: ...

    @overload
    def __getitem__(self, key: slice | Sequence[int] | NDArray[Any]) -> Result: ...

    def __getitem__(self, key: Any) -> ResultItem | Result:
        """A number gives one item; a slice, indices or N booleans give a result."""
        rows = rows_at(key, len(self))
        return self._item(rows) if isinstance(rows, int) else self._subset(rows)

    def _item(self, row: int) -> ResultItem:
        box = None if self.boxes is None else tuple(self.boxes[row].tolist())
        masks = None if self._masks is None else self._masks.select([row])
        class_id, score = int(self.class_ids[row]), float(self.scores[row])
        return ResultItem(class_id, self.labels[row], score, box, masks)

    def _subset(self, rows: list[int]) -> Result:
        return Result(
            self.class_ids[rows],
            [self.labels[row] for row in rows],
            self.scores[rows],
            None if self.boxes is None else self.boxes[rows],
            self.image_size,
            None if self._masks is None else self._masks.select(rows),
            self.class_map,
            picture=self._picture,
            bits=self._bits,
            classes=self._classes,
            source=self.source,
            frame=self.frame,
            time=self.time,
        )

    def filter(
        self,
        labels: str | Iterable[str] | None = None,
        *,
        class_ids: int | Iterable[int] | None = None,
        min_score: float | None = None,
        min_area: float | None = None,
        max_area: float | None = None,
    ) -> Result:
        """Return the entries that meet every condition given; limits count as met.

        An area is in pixels: that of the box, or of the class in semantic segmentation.
        A label or class id that the model does not have is an error.
        """
        limits = min_score, min_area, max_area
        return self._subset(matching_rows(self, self._classes, labels, class_ids, *limits))

    def __repr__(self) -> str:
        return self.describe(_SHOWN_ROWS)

    def _repr_html_(self) -> str:
        with no_fork:
            from sdk.notebooks import result_html

        return result_html(self, self._heading(), _SHOWN_ROWS)

    def _heading(self) -> str:
        one, many = ("class", "classes") if self.boxes is None else ("object", "objects")
        width, height = self.image_size
        return f"{len(self)} {one if len(self) == 1 else many} in a {width} x {height} image"

    def describe(self, limit: int | None = None) -> str:
        """Return a heading and a line for each class or object, or for the first ``limit``."""
        lines = [self._heading()]
        labels = [escaped(label) for label in self.labels[:limit]]
        label_width = max(map(len, labels), default=0)
        for index, label in enumerate(labels):
            line = f"  {self.scores[index]:.3f}  {label}"
            if self.boxes is not None:
                corners = ", ".join(f"{value:.0f}" for value in self.boxes[index])
                line += f"{' ' * (label_width - len(label))}  [{corners}]"
            lines.append(line)
        if len(labels) < len(self):
            lines.append(f"  and {len(self) - len(labels)} more")
        return "\n".join(lines)

    def to_dict(self, masks: bool = False) -> dict[str, Any]:
        """Return plain values; with ``masks``, also the masks as COCO's run lengths, or None."""
        origin = {"source": self.source, "frame": self.frame, "time": self.time}
        values = {
            "image_size": list(self.image_size),
            "class_ids": self.class_ids.tolist(),
            "labels": list(self.labels),
            "scores": self.scores.tolist(),
            "boxes": None if self.boxes is None else self.boxes.tolist(),
            **{key: value for key, value in origin.items() if value is not None},
        }
        if masks:
            values["masks"] = None if self._masks is None else encode_masks(self._masks)
        return values

    def to_json(self, masks: bool = False, indent: int | None = None) -> str:
        """Return ``to_dict()`` as strict JSON: NaN and infinity become null."""
        return json.dumps(without_non_finite(self.to_dict(masks)), indent=indent, allow_nan=False)

    def to_coco(
        self, image_id: int | str, category_ids: CategoryIds | None = None, *, masks: bool = True
    ) -> list[dict[str, Any]]:
        """Return a record for each object, as COCO results files and pycocotools have them.

        Args:
            image_id: The picture's id in the annotation file.
            category_ids: That file's ``categories``; a dict from label or class id to category
                id; or a list with an id for each class. By default COCO's own ids, from 1 to 90,
                and an error for a class that is not COCO's.
            masks: Whether to include the masks, if the model gives any.
        """
        return coco_records(self, self._masks if masks else None, image_id, category_ids)

    def to_supervision(self) -> Any:
        """Return ``supervision.Detections``; for a classifier, ``supervision.Classifications``."""
        return supervision_result(self, self._masks)

    def draw(
        self,
        image: ImageSource | None = None,
        *,
        font: str | os.PathLike[str] | None = None,
        bits: int | None = None,
    ) -> Image:
        """Return a copy of the picture that gave this result, with the result drawn on it.

        Args:
            image: That picture; needed only if the result no longer has it.
            font: A font file for the captions, in place of the system's.
            bits: As in ``predict``; by default what that was given.
        """
        with no_fork:
            from sdk.drawing import draw_result

        source = self._picture() if image is None and self._picture is not None else image
        if source is None:
            raise InputError(
                "This result no longer has its picture. Pass the one given to predict(): "
                "result.draw(picture)."
            )
        canvas = as_image(load_picture(source, bits=checked_bits(bits) or self._bits)).copy()
        if canvas.size != self.image_size:
            raise InputError(
                f"This result is for a picture of {self.image_size[0]} x {self.image_size[1]} "
                f"pixels, not {canvas.width} x {canvas.height}. Pass the one given to predict()."
            )
        # The pixels are upright RGB now: the old orientation and colour profile would spoil them.
        canvas.info.clear()
        draw_result(canvas, self, self._masks, None if font is None else os.fspath(font))
        return canvas


def lazy_masks(result: Result) -> LazyMasks | None:
    """Return a result's masks without building them."""
    return result._masks


def model_classes(result: Result) -> Classes | None:
    """Return the classes of the model that gave a result, if they are known."""
    return result._classes
