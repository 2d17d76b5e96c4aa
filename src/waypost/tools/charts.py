"""Charts over a run's steps, as SVG that needs no script."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import NamedTuple

from waypost.journal.curves import Curve

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 560, 230, 66, 22, 14, 28
_LARGEST = 1e150  # Past this, the arithmetic of an axis would overflow.


class ChartPoint(NamedTuple):
    step: int
    value: float
    kind: str = "save"
    """A class of the style sheet. Only those of the kind "save" are joined."""


class Marker(NamedTuple):
    step: int
    kind: str
    text: str
    until: int | None = None
    """The last of the steps that a rollback gave up."""


def ticks(low: float, high: float, *, whole: bool = False) -> list[float]:
    """Round numbers that reach from at most `low` to at least `high`."""
    if high - low <= max(abs(high), abs(low)) * 1e-9 + 1e-300:
        margin = 1 if whole else abs(high) * 0.1 or 1
        low, high = (max(0, low - margin) if low >= 0 else low - margin), high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = max(next(power * n for n in (1, 2, 5, 10) if power * n * 5 >= high - low), 1 if whole else 0)
    return [n * gap for n in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]


def chart(
    title: str,
    points: Sequence[ChartPoint],
    events: Sequence[Marker],
    steps: tuple[int, int],
    *,
    label: Callable[[float], str] = "{:.6g}".format,
    from_zero: bool = False,
    curve: Curve | None = None,
) -> str:
    """The line is `curve`, with a band from the lowest to the highest value; without one, it joins the points."""
    line = [each for each in (curve.points if curve else ()) if each.count and max(-each.low, each.high) < _LARGEST]
    finite = [point for point in points if abs(point.value) < _LARGEST]
    # The line sets the scale. A spike that was rolled back would flatten it, so that goes on the edge.
    scaled = [point.value for point in finite if point.kind == "save"] + [v for p in line for v in (p.low, p.high)]
    scaled = scaled or [point.value for point in finite] or [0.0]
    rows, columns = ticks(0 if from_zero else min(scaled), max(scaled)), ticks(*steps, whole=True)
    bottom, right = _HEIGHT - _BOTTOM, _WIDTH - _RIGHT

    def x(step: float) -> float:
        return round(_LEFT + (step - columns[0]) / (columns[-1] - columns[0]) * (right - _LEFT), 1)

    def y(value: float) -> float:
        share = 1 if math.isnan(value) else (value - rows[0]) / (rows[-1] - rows[0])
        return round(bottom - min(1, max(0, share)) * (bottom - _TOP), 1)

    parts = []
    for row in rows:
        parts.append(f'<line class="grid" x1="{_LEFT}" x2="{right}" y1="{y(row)}" y2="{y(row)}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(row) + 4}" text-anchor="end">{escape(label(row))}</text>')
    parts += [f'<text x="{x(at)}" y="{_HEIGHT - 8}" text-anchor="middle">{at:,.0f}</text>' for at in columns]
    for event in events:
        tip, at = f"<title>{escape(event.text)}</title>", x(event.step)
        if event.until is not None:
            box = f'x="{at}" y="{_TOP}" width="{x(event.until) - at:.1f}" height="{bottom - _TOP}"'
            parts.append(f'<rect class="{event.kind}" {box}>{tip}</rect>')
        parts.append(f'<line class="{event.kind}" x1="{at}" x2="{at}" y1="{_TOP}" y2="{bottom}">{tip}</line>')
    if any(each.low < each.high for each in line):
        edge = [(x(each.last), y(each.high)) for each in line] + [(x(each.last), y(each.low)) for each in line[::-1]]
        parts.append(f'<polygon class="range" points="{coordinates(edge)}"/>')
    joined = [(each.last, each.mean) for each in line] or [point[:2] for point in finite if point.kind == "save"]
    parts.append(f'<polyline points="{coordinates((x(step), y(value)) for step, value in joined)}"/>')
    if len(line) == 1 and not points:
        points = [ChartPoint(line[0].last, line[0].mean)]
    points = [*points, *(ChartPoint(each.last, math.nan) for each in (curve.points if curve else ()) if each.nonfinite)]
    radius = 3.5 if len(points) <= 80 else 1.5
    for step, value, kind in points:
        tip = f"<title>step {step:,}: {escape(label(value))}</title>"
        if rows[0] <= value <= rows[-1] or math.isclose(value, rows[-1]) or math.isclose(value, rows[0]):
            parts.append(f'<circle class="{kind}" cx="{x(step)}" cy="{y(value)}" r="{radius}">{tip}</circle>')
        else:
            parts.append(f'<path class="beyond" d="M{x(step)} {y(value)}m-4 -4l8 8m0 -8l-8 8">{tip}</path>')
    return figure(title, "by step", parts, _WIDTH, _HEIGHT)


def coordinates(pairs: Iterable[tuple[float, float]]) -> str:
    return " ".join(f"{x},{y}" for x, y in pairs)


def figure(title: str, axis: str, parts: Iterable[str], width: int, height: int) -> str:
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}, {axis}">'
        f"{''.join(parts)}</svg></figure>"
    )
