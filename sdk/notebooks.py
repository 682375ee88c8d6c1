"""How a result looks in a notebook: its drawing above a table."""

from __future__ import annotations

import base64
import html
import io
from typing import TYPE_CHECKING

from sdk.errors import InputError
from sdk.text import escaped

if TYPE_CHECKING:
    from sdk.results import Result

_LONGEST_SIDE = 800


def result_html(result: Result, heading: str, limit: int) -> str:
    """Return the heading, the drawing if the picture is still there, and the first rows."""
    columns = ["", "label", "score", *(() if result.boxes is None else ("x1", "y1", "x2", "y2"))]
    rows = [_row("th", columns)]
    for index, item in enumerate(result[:limit]):
        corners = (f"{value:.0f}" for value in item.box or ())
        rows.append(_row("td", [str(index), item.label, f"{item.score:.3f}", *corners]))
    more = f"<p>and {len(result) - limit} more</p>" if len(result) > limit else ""
    table = f"<table>{''.join(rows)}</table>" if len(result) else ""
    # The classes keep MathJax from typesetting a label that has dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<p>{html.escape(heading)}</p>{_drawing(result)}{table}{more}</div>"
    )


def _row(tag: str, cells: list[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(escaped(cell))}</{tag}>' for cell in cells)}</tr>"


def _drawing(result: Result) -> str:
    try:
        drawing = result.draw()
    except InputError:
        return ""
    drawing.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    file = io.BytesIO()
    drawing.save(file, "JPEG", quality=88)
    data = base64.b64encode(file.getvalue()).decode("ascii")
    return f'<img alt="The picture with the result on it" src="data:image/jpeg;base64,{data}">'
