"""Where a run's wall time went, as SVG: its step over time, and under that a band of what each stretch was spent on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from waypost.journal.accounts import Accounts, RestartPhases
from waypost.journal.entries import Span
from waypost.tools.charts import figure, ticks
from waypost.tools.statuses import Status, account_of
from waypost.tools.text import counted, printable
from waypost.units import format_seconds

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BAND, _BOTTOM = 1144, 230, 66, 22, 14, 18, 28
_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
_CLASSES = {"training": "training", "stalls": "stall", "restarts": "down", "steps redone": "redone"}


class _Stretch(NamedTuple):
    """One span on the axis of time. Each of its parts ends where the next begins."""

    span: Span
    kept_step: int
    """The last of its steps that still stands, or its first step if none does."""
    warm_up_s: float
    training_s: float
    stalls_s: float
    redone_s: float
    end_s: float
    next_s: float


def _stretches(spans: Sequence[Span], idle: set[int]) -> Iterator[_Stretch]:
    """The time between a job that finished and the next is left out."""
    fates, lowest, owed_s = [], max(span.step for span in spans), 0.0
    for span in reversed(spans):  # What a span gave up is the last work before it that had still stood.
        lost_s = min(owed_s, max(0.0, span.until - span.began - span.warm_up_s - span.stall_s))
        fates.append((max(span.first_step, min(span.step, lowest)), lost_s))
        lowest, owed_s = min(lowest, span.first_step), owed_s - lost_s + span.lost_s
    at = 0.0
    for index, (span, (kept, lost_s)) in enumerate(zip(spans, reversed(fates), strict=True)):
        start, end = at, at + span.until - span.began
        is_down = index + 1 < len(spans) and index not in idle
        at = end + (max(0.0, spans[index + 1].began - span.until) if is_down else 0.0)
        yield _Stretch(span, kept, start, start + span.warm_up_s, end - lost_s - span.stall_s, end - lost_s, end, at)


def timeline(spans: Sequence[Span], accounts: Accounts) -> str:
    stretches = list(_stretches(spans, accounts.idle))
    total_s = max(stretches[-1].end_s, 0.001)
    unit, size = next((pair for pair in _UNITS if total_s >= 3 * pair[1]), _UNITS[-1])
    rows = ticks(min(span.first_step for span in spans), max(span.step for span in spans), whole=True)
    right, band = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM - _BAND
    bottom = band - 10

    def x(seconds: float) -> float:
        return round(_LEFT + seconds / total_s * (right - _LEFT), 2)

    def y(step: float) -> float:
        return round(bottom - (step - rows[0]) / (rows[-1] - rows[0]) * (bottom - _TOP), 1)

    def box(kind: str, start_s: float, end_s: float, tip: str) -> str:
        place = f'x="{x(start_s)}" y="{band}" width="{x(end_s) - x(start_s):.2f}" height="{_BAND}"'
        return f'<rect class="{kind}" {place}><title>{escape(tip)}</title></rect>' if end_s > start_s else ""

    def line(kind: str, start: tuple[float, int], end: tuple[float, int]) -> str:
        return f'<line class="{kind}" x1="{x(start[0])}" y1="{y(start[1])}" x2="{x(end[0])}" y2="{y(end[1])}"/>'

    parts = []
    for row in rows:
        parts.append(f'<line class="grid" x1="{_LEFT}" x2="{right}" y1="{y(row)}" y2="{y(row)}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(row) + 4}" text-anchor="end">{row:,.0f}</text>')
    for at in filter(lambda at: at * size <= total_s, ticks(0, total_s / size)):
        parts.append(f'<text x="{x(at * size)}" y="{_HEIGHT - 8}" text-anchor="middle">{at:g} {unit}</text>')
    for index, (span, kept, warm_up_s, training_s, stalls_s, redone_s, end_s, next_s) in enumerate(stretches):
        trained = f"Steps {span.first_step:,} to {kept:,}, on {counted(span.ranks, 'rank')}"
        redone = f"{counted(span.step - kept, 'step')} after step {kept:,}, which were redone"
        phases = accounts.restarts.get(index, RestartPhases()).by_name()
        restart = ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in phases.items() if seconds)
        parts += [
            line("training", (training_s, span.first_step), (redone_s, kept)),
            line("redone", (redone_s, kept), (end_s, span.step)) if kept < span.step else "",
            box("down", warm_up_s, training_s, f"A slow first step: {format_seconds(span.warm_up_s)} more than usual"),
            box("training", training_s, stalls_s, trained),
            box("stall", stalls_s, redone_s, f"All stalls of this stretch: {format_seconds(span.stall_s)}"),
            box("redone", redone_s, end_s, redone),
            box("down", end_s, next_s, f"A restart: {restart}"),
        ]
        if span.ending in ("preempted", "rolled back"):
            tip = printable(f"{span.ending.capitalize()} at step {span.step:,}: {span.detail}")
            parts.append(
                f'<circle class="aside" cx="{x(end_s)}" cy="{y(span.step)}" r="4"><title>{escape(tip)}</title></circle>'
            )
    for index, failure in accounts.failures:
        ended = stretches[max(index, 0)]
        at, step = (ended.end_s, ended.span.step) if index >= 0 else (0.0, ended.span.first_step)
        tip = escape(printable(account_of(failure)))
        parts.append(f'<path class="beyond" d="M{x(at)} {y(step)}m-4 -4l8 8m0 -8l-8 8"><title>{tip}</title></path>')
    return figure("Step, by wall time", "with failures", parts, _WIDTH, _HEIGHT)


def split(status: Status) -> str:
    """The legend of `timeline`, with what each kind of time adds up to."""
    keys = [
        f'<span><svg viewBox="0 0 16 16"><rect class="{_CLASSES[name]}" width="16" height="16"/></svg>'
        f"{name} {seconds / (status.wall_seconds or 1):.1%}, {format_seconds(seconds)}</span> "
        for name, seconds in status.shares.items()
    ]
    cross = '<span><svg viewBox="0 0 16 16"><path class="beyond" d="M4 4l8 8m0 -8l-8 8"/></svg>failure</span> '
    ring = (
        '<span><svg viewBox="0 0 16 16"><circle class="aside" cx="8" cy="8" r="4"/></svg>preemption or rollback</span>'
    )
    return f'<p class="legend">{"".join(keys)}{cross}{ring}</p>'
