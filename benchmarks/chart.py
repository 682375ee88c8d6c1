"""The speed table's ratios as an SVG bar chart."""

from __future__ import annotations

import math
from collections.abc import Mapping
from html import escape

MEAN = "Geometric mean"

_WIDTH, _LEFT, _RIGHT, _TOP = 640, 220, 44, 66
_BAR, _GAP = 11, 9
_COLOURS = ("#1f5fa8", "#e08a1e", "#3d8f5a", "#8a5aa8")


def ratio_chart(ratios: Mapping[str, Mapping[int, float]]) -> str:
    """Draw each row's ratio by thread count, on white so that it is legible on dark pages."""
    counts = list(next(iter(ratios.values())))
    largest = max(1.0, *(ratio for row in ratios.values() for ratio in row.values()))
    step = 0.25 * math.ceil(largest / 2)
    ticks = [step * number for number in range(math.ceil(largest / step) + 1)]
    unit, pitch = (_WIDTH - _LEFT - _RIGHT) / ticks[-1], _BAR * len(counts) + _GAP
    bottom = _TOP + pitch * len(ratios)
    title = "Sightpack's time over that of the faster of ONNX Runtime and OpenVINO"
    parts = [
        _box(0, 0, _WIDTH, bottom + 28, "#fff"),
        _text(16, 24, title, 'font-size="14" font-weight="bold"'),
        _text(16, 48, "Lower is better"),
    ]
    for tick in ticks:
        parts.append(_box(_LEFT + tick * unit, _TOP - 6, 1, bottom - _TOP + 6, "#ddd"))
        parts.append(_text(_LEFT + tick * unit, bottom + 16, f"{tick:g}", 'text-anchor="middle"'))
    parts.append(_box(_LEFT + unit, _TOP - 6, 1, bottom - _TOP + 6, "#555"))
    for column, threads in enumerate(counts):
        colour, x = _COLOURS[column % len(_COLOURS)], _LEFT + 90 * column
        parts.append(_box(x, 38, _BAR, _BAR, colour))
        parts.append(_text(x + 16, 48, "1 thread" if threads == 1 else f"{threads} threads"))
        for row, figures in enumerate(ratios.values()):
            y, length = _TOP + row * pitch + column * _BAR, figures[threads] * unit
            parts.append(_box(_LEFT, y, length, _BAR - 1, colour))
            parts.append(_box(_LEFT + length + 1, y, 28, _BAR, "#fff"))  # Hides the grid.
            parts.append(
                _text(_LEFT + length + 4, y + 9, f"{figures[threads]:.2f}", 'font-size="10"')
            )
    for row, name in enumerate(ratios):
        weight = ' font-weight="bold"' if name.startswith(MEAN) else ""
        style = f'text-anchor="end"{weight}'
        parts.append(_text(_LEFT - 8, _TOP + row * pitch + (pitch - _GAP) / 2 + 4, name, style))
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 28}" '
        f'viewBox="0 0 {_WIDTH} {bottom + 28}" font-family="sans-serif" font-size="12" fill="#222">'
    )
    return "\n".join([head, f"<title>{title}</title>", *parts, "</svg>\n"])


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y}" width="{width:.0f}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style and " "}{style}>{escape(words)}</text>'
