"""Drawing results on pictures."""

from __future__ import annotations

import colorsys
import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from sdk.caption_layout import CaptionLayout, Rectangle
from sdk.lettering import font_for, lettering, require_font
from sdk.masks import LazyMasks, Patch
from sdk.text import escaped

if TYPE_CHECKING:
    from sdk.results import Result

Colour = tuple[int, int, int]

_GOLDEN_RATIO = 0.618033988749895
_MAX_LABEL_LETTERS = 48
_MASK_OPACITY = 110
_WHITE = (255, 255, 255)
_SMALLEST_TEXT = 10
# Above this many objects, captions are smaller.
_CROWD = 20


def draw_result(
    canvas: Image.Image, result: Result, masks: LazyMasks | None, font: str | None = None
) -> None:
    """Draw masks, boxes and captions on an RGB picture, in place."""
    if font is not None:
        require_font(font)
    is_crowded = result.boxes is not None and len(result) > _CROWD
    text_size = round(math.sqrt(canvas.width * canvas.height) / (52 if is_crowded else 40))
    pen = _Pen(canvas, max(_SMALLEST_TEXT, text_size), font)
    is_semantic = result.class_map is not None
    colours = [
        _WHITE if is_semantic and item.label.strip("_").lower() == "background" else _colour(id_)
        for id_, item in zip(result.class_ids.tolist(), result)
    ]
    if masks is not None:
        # Worst first, so that the best ones lie on top.
        for index in reversed(range(len(result))):
            if colours[index] != _WHITE:
                pen.mask(masks.patch(index), colours[index])
    style = ".1%" if is_semantic else ".2f"
    captions = [
        pen.lettering(item.class_id, item.label, f"{item.score:{style}}") for item in result
    ]
    if result.boxes is None:
        _draw_legend(pen, captions, colours)
    else:
        _draw_objects(pen, result.boxes, captions, colours)


def _draw_legend(pen: _Pen, captions: list[Image.Image], colours: list[Colour]) -> None:
    top = 0
    for caption, colour in zip(captions, colours):
        width, height = pen.caption_size(caption)
        if top + height > pen.canvas.height or width > pen.canvas.width:
            break
        pen.caption((0, top, width, top + height), caption, colour)
        top += height


def _draw_objects(
    pen: _Pen, corners: NDArray[np.float32], captions: list[Image.Image], colours: list[Colour]
) -> None:
    points = np.sort(np.nan_to_num(corners).reshape(-1, 2, 2), axis=1).round()
    boxes = points.clip(0, np.array(pen.canvas.size) - 1).reshape(-1, 4).astype(np.int64)
    layout = CaptionLayout(boxes, pen.canvas.size)
    places = [layout.place(index, pen.caption_size(text)) for index, text in enumerate(captions)]
    objects = list(zip(boxes.tolist(), places, captions, colours))[::-1]
    for box, place, _, colour in objects:
        pen.box(box, colour)
        if place is not None:
            pen.leader(box, place, colour)
    for _, place, caption, colour in objects:
        if place is not None:
            pen.caption(place, caption, colour)


class _Pen:
    def __init__(self, canvas: Image.Image, text_size: int, font: str | None) -> None:
        self.canvas = canvas
        self._draw = ImageDraw.Draw(canvas)
        self._text_size, self._font = text_size, font
        self._margin = max(2, text_size // 5)
        self._line = max(2, text_size // 7)

    def mask(self, patch: Patch, colour: Colour) -> None:
        """A tint with a pale rim, which parts touching objects of one class."""
        if not patch.pixels.size:
            return
        rows, columns = patch.window
        window = columns.start, rows.start, columns.stop, rows.stop
        opacity = patch.pixels.view(np.uint8) * np.uint8(_MASK_OPACITY)
        self.canvas.paste(colour, window, Image.fromarray(opacity))
        reach = self._line // 2
        # Where the picture ends, the object does not.
        around = np.pad(patch.pixels, reach, mode="edge")
        around[:reach] &= rows.start == 0
        around[-reach:] &= rows.stop == self.canvas.height
        around[:, :reach] &= columns.start == 0
        around[:, -reach:] &= columns.stop == self.canvas.width
        middle, before, after = slice(reach, -reach), slice(-2 * reach), slice(2 * reach, None)
        core = around[before, middle] & around[after, middle]
        core &= around[middle, before] & around[middle, after]
        pale = tuple((channel + 2 * 255) // 3 for channel in colour)
        self.canvas.paste(pale, window, Image.fromarray(patch.pixels & ~core))

    def box(self, box: list[int], colour: Colour) -> None:
        left, top, right, bottom = box
        # The dark edge shows on snow and sky, where the light colour does not.
        edge = self._line // 2
        outer = left - edge, top - edge, right + edge, bottom + edge
        self._draw.rectangle(outer, outline=_dark(colour), width=edge)
        width = max(1, min(self._line, (right - left) // 4, (bottom - top) // 4))
        self._draw.rectangle(box, outline=colour, width=width)

    def leader(self, box: list[int], place: Rectangle, colour: Colour) -> None:
        """A line to a caption that had to stand apart from its box."""
        on_box = _nearest(((box[0] + box[2]) // 2, (place[1] + place[3]) // 2), box)
        on_caption = _nearest(on_box, list(place))
        if on_box != on_caption:
            self._draw.line([on_box, on_caption], _dark(colour), self._line // 2 * 3)
            self._draw.line([on_box, on_caption], colour, self._line // 2)

    def lettering(self, class_id: int, label: str, score: str) -> Image.Image:
        """The label and score, shortened until they fit the picture's width."""
        label = escaped(label)
        if font_for(label, self._font) is None:
            label = f"class {class_id}"
        if len(label) > _MAX_LABEL_LETTERS:
            label = f"{label[: _MAX_LABEL_LETTERS - 2]}.."
        font = font_for(f"{label}0.", self._font) or ""
        shortened = (f"{label[:length]}.." for length in range(len(label) - 2, 0, -2))
        for text in (f"{label} {score}", label, *shortened):
            image = lettering(text, font, self._text_size)
            if self.caption_size(image)[0] <= self.canvas.width:
                break
        return image

    def caption_size(self, text: Image.Image) -> tuple[int, int]:
        return text.width + 2 * self._margin, text.height + self._margin

    def caption(self, place: Rectangle, text: Image.Image, colour: Colour) -> None:
        left, top, right, bottom = place
        # The outline keeps neighbouring captions of one colour from reading as one.
        self._draw.rectangle((left, top, right - 1, bottom - 1), colour, _dark(colour))
        self.canvas.paste((0, 0, 0), (left + self._margin, top + self._margin // 4), text)


def _nearest(point: tuple[int, int], box: list[int]) -> tuple[int, int]:
    return min(max(point[0], box[0]), box[2]), min(max(point[1], box[1]), box[3])


def _dark(colour: Colour) -> Colour:
    return colour[0] // 3, colour[1] // 3, colour[2] // 3


def _colour(class_id: int) -> Colour:
    """Return a light colour; neighbouring classes get distant hues."""
    hue = (0.33 + class_id * _GOLDEN_RATIO) % 1
    # Blue is too dark for black text unless it is paler.
    red, green, blue = colorsys.hsv_to_rgb(hue, 0.42 if 0.6 < hue < 0.78 else 0.6, 1)
    return round(red * 255), round(green * 255), round(blue * 255)
