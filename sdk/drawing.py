"""Drawing results on pictures."""

from __future__ import annotations

import colorsys
import contextlib
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from sdk.text import printable

if TYPE_CHECKING:
    from sdk.results import Result

Colour = tuple[int, int, int]

_GOLDEN_RATIO = 0.618033988749895
_MAX_LABEL_LETTERS = 48
_MASK_OPACITY = 110


def draw_result(canvas: Image.Image, result: Result) -> None:
    """Draw masks, boxes and captions on an RGB picture, in place."""
    text_size = max(11, round(sum(canvas.size) / 80))
    pen = _Pen(canvas, text_size)
    colours = [_colour(class_id) for class_id in result.class_ids.tolist()]
    style = ".2f" if result.class_map is None else ".1%"
    captions = [
        f"{printable(label)[:_MAX_LABEL_LETTERS]} {score:{style}}"
        for label, score in zip(result.labels, result.scores)
    ]
    if result.class_map is not None:
        for index, class_id in enumerate(result.class_ids):
            if result.labels[index].strip("_").lower() == "background":
                colours[index] = (255, 255, 255)
            else:
                _tint(canvas, result.class_map == class_id, colours[index])
        _outline(canvas, result.class_map)
    if result.boxes is None:
        for row, (caption, colour) in enumerate(zip(captions, colours)):
            pen.caption(0, row * pen.caption_height, caption, colour)
        return
    for mask, colour in zip(() if result.masks is None else result.masks, colours):
        _tint(canvas, mask, colour)
    # Worst first, and captions last, so that the best ones stay readable.
    objects = list(zip(result.boxes.tolist(), captions, colours))[::-1]
    for box, _, colour in objects:
        pen.draw.rectangle(box, outline=colour, width=max(2, text_size // 7))
    for box, caption, colour in objects:
        pen.caption(box[0], max(0, box[1] - pen.caption_height), caption, colour)


def _tint(canvas: Image.Image, mask: NDArray[np.bool_], colour: Colour) -> None:
    rows = np.flatnonzero(mask.any(axis=1)).tolist()
    if rows:
        opacity = mask[rows[0] : rows[-1] + 1].astype(np.uint8) * _MASK_OPACITY
        canvas.paste(colour, (0, rows[0], canvas.width, rows[-1] + 1), Image.fromarray(opacity))


def _outline(canvas: Image.Image, classes: NDArray[np.int32]) -> None:
    """Borders tell classes apart where the photo's own colours drown their tints."""
    borders = np.zeros(classes.shape, bool)
    borders[1:] = classes[1:] != classes[:-1]
    borders[:, 1:] |= classes[:, 1:] != classes[:, :-1]
    canvas.paste("white", mask=Image.fromarray(borders))


class _Pen:
    def __init__(self, canvas: Image.Image, text_size: int) -> None:
        self.draw = ImageDraw.Draw(canvas)
        self._canvas_width = canvas.width
        self._font = _font(text_size)
        self._margin = max(1, text_size // 6)
        self.caption_height = self._font.getbbox("Ag")[3] + 2 * self._margin

    def caption(self, left: float, top: float, text: str, colour: Colour) -> None:
        if not isinstance(self._font, ImageFont.FreeTypeFont):
            text = text.encode("latin-1", "replace").decode("latin-1")
        width = self._font.getbbox(text)[2] + 2 * self._margin
        left = max(0, min(left, self._canvas_width - width))
        # The outline keeps overlapping captions of one colour from reading as one.
        outline = colour[0] // 3, colour[1] // 3, colour[2] // 3
        self.draw.rectangle((left, top, left + width, top + self.caption_height), colour, outline)
        self.draw.text((left + self._margin, top + self._margin), text, "black", self._font)


def _font(size: int) -> Any:
    # DejaVu covers far more alphabets than Pillow's own font, which has no sizes before 10.1.
    with contextlib.suppress(ImportError, OSError):
        return ImageFont.truetype("DejaVuSans.ttf", size)
    with contextlib.suppress(ImportError, TypeError):
        return ImageFont.load_default(size)
    return ImageFont.load_default()


def _colour(class_id: int) -> Colour:
    """Return a light colour; neighbouring classes get distant hues."""
    red, green, blue = colorsys.hsv_to_rgb((0.33 + class_id * _GOLDEN_RATIO) % 1, 0.6, 1)
    return round(red * 255), round(green * 255), round(blue * 255)
