"""A run's history as one HTML page that needs nothing else."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from html import escape
from importlib.resources import files

from waypost.errors import CorruptError, NotFoundError
from waypost.format import sealed
from waypost.format.record import Summary
from waypost.loading.checkpoint import Checkpoint
from waypost.loading.contents import jsonable
from waypost.parallel import each
from waypost.run.line import Attempt, read_attempt
from waypost.run.marks import Marks, metrics_of
from waypost.run.names import Folder
from waypost.run.stored import Stored
from waypost.storage.locations import StorageOptions
from waypost.tools.charts import Marker, Point, chart
from waypost.tools.listing import Listed, survey
from waypost.tools.targets import Target, Where, resolve
from waypost.tools.text import brief, number, printable, settings
from waypost.units import format_bytes

_Save = tuple[Listed, Summary | None]

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LEGEND = {
    "save": '<circle class="save" cx="8" cy="8" r="4"/>',
    "off the line, damaged or spiked": '<circle class="aside" cx="8" cy="8" r="4"/>',
    "off the scale, or not finite": '<path class="beyond" d="M4 4l8 8m0 -8l-8 8"/>',
    "restart": '<line class="restart" x1="8" x2="8" y1="1" y2="15"/>',
    "rollback": '<rect class="rollback" x="3" width="13" height="16"/><line class="rollback" x1="3" x2="3" y2="16"/>',
}


def report(where: Where, *, storage_options: StorageOptions | None = None) -> str:
    """The HTML of a page about a run; given one checkpoint, about the run up to it. Only records are read."""
    target = resolve(where, storage_options)
    run, last = target.run, target.chosen.place if target.chosen else None
    marked = Marks(run.store) if run else None
    saves = survey(Target(target.url, run, None) if run else target, marked)
    claims = each(lambda n: read_attempt(run.store, n), run.claimed, threads=run.store.hints.parallel) if run else []
    attempts = [claim for claim in claims if claim and (last is None or claim.attempt <= last.attempt)]
    saves = [save for save in saves if last is None or (save[0].attempt, save[0].step) <= (last.attempt, last.step)]
    if not (whole := [(listed, summary) for listed, summary in saves if summary]):
        target.one().summary()
        raise NotFoundError(f"{target.url} has no finished checkpoint yet.")
    newest = max(whole, key=lambda save: (save[0].on_line, save[0].step))[1]
    events = _events(attempts, newest)
    steps = [listed.step for listed, _ in whole] + [step for e, _ in events for step in (e.step, e.until or e.step)]

    def draw(title: str, points: list[Point], label: Callable[[float], str] | None = None) -> str:
        shared = printable(title), points, [event for event, _ in events], (min(steps), max(steps))
        return chart(*shared, label=label, from_zero=True) if label else chart(*shared)

    def series(value: Callable[[Summary], object]) -> list[Point]:
        return [
            Point(listed.step, _as_float(found), "save" if listed.on_line and listed.health == "ok" else "aside")
            for listed, summary in whole
            if isinstance(found := value(summary), int | float)
        ]

    def metric(name: str, summary: Summary) -> object:
        scores = marked.scores(Folder(summary.step, summary.attempt)) if marked else {}
        return (metrics_of(summary) | scores).get(name)

    names = list(dict.fromkeys(name for listed, _ in whole for name in listed.metrics))
    metrics = {name: series(partial(metric, name)) for name in names}
    totals = itertools.accumulate(summary.size_bytes for _, summary in whole)
    used = [Point(listed.step, total) for (listed, _), total in zip(whole, totals, strict=True)]
    url = run.store.url if run else target.url
    facts = {
        "newest step": f"{newest.step:,}",
        "checkpoints": f"{len(whole):,}",
        "storage used": format_bytes(used[-1].value),
        "restarts": str(max(newest.restarts, sum(event.kind == "restart" for event, _ in events))),
        "rollbacks": str(sum(event.kind == "rollback" for event, _ in events)),
        "longest stall": _seconds(max(summary.stall_seconds for _, summary in whole)),
    }
    costs = [
        draw("Stall: how long training waited", series(lambda summary: summary.stall_seconds), _seconds),
        draw("Write: how long until it was durable", series(lambda summary: summary.write_seconds), _seconds),
        draw("Size of each checkpoint", series(lambda summary: summary.size_bytes), format_bytes),
        draw("Storage used by the checkpoints up to each step", used, format_bytes),
    ]
    charts = [draw(name, points) for name, points in metrics.items() if points]
    stored = Stored(run.store, Folder(newest.step, newest.attempt)) if run else target.one()
    body = [
        f"<h1>{_text(url.rpartition('/')[2])}</h1><p>{_text(url)}, as of {_when(sealed.timestamp())}</p><dl>",
        *(f"<div><dt>{name}</dt><dd>{fact}</dd></div>" for name, fact in facts.items()),
        '</dl><p class="legend">',
        *(f'<span><svg viewBox="0 0 16 16">{shape}</svg>{name}</span> ' for name, shape in _LEGEND.items()),
        "</p><h2>Metrics</h2>",
        _charts(charts) if charts else "<p>None were saved. Pass them to observe(), or to save(metrics=...).</p>",
        f"<h2>Cost of saving</h2>{_charts(costs)}",
        _table("Restarts and rollbacks", ["when", "what"], [(when, event.text) for event, when in events]),
        _saves(saves, names),
        _table("Config", ["setting", "value"], _config(stored)),
    ]
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{_text(url.rpartition('/')[2])} - Waypost</title>"
        f"<style>{files(__package__).joinpath('report.css').read_text()}</style></head><body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def _events(attempts: Sequence[Attempt], newest: Summary) -> list[tuple[Marker, str]]:
    """Each with when it happened, if that is known."""
    events, seen = [], 0

    def rollbacks(of: Attempt | Summary, when: str) -> None:
        nonlocal seen
        for back in of.rollbacks[seen:]:
            text = printable(f"Rolled back from step {back.step:,} to {back.to_step:,}: {back.cause}")
            events.append((Marker(back.to_step, "rollback", text, max(back.step, back.to_step)), when))
        seen = max(seen, len(of.rollbacks))

    for attempt in attempts:
        rollbacks(attempt, _when(attempt.created))
        if attempt.reason == "resume" and attempt.parent:
            text = f"Restarted from step {attempt.parent.step:,}, as attempt {attempt.attempt}"
            events.append((Marker(attempt.parent.step, "restart", text), _when(attempt.created)))
    rollbacks(newest, "")
    return events


def _saves(saves: Sequence[_Save], metrics: Sequence[str]) -> str:
    rows = []
    for listed, summary in reversed(saves):
        known = [""] * 5
        if summary:
            times = map(_seconds, (summary.stall_seconds, summary.write_seconds))
            known = [_when(summary.created), str(summary.world_size), format_bytes(summary.size_bytes), *times]
        flags = {"weights only": listed.thinned, "pinned": listed.pinned, "off the line": not listed.on_line}
        state = [listed.health, *(flag for flag, is_set in flags.items() if is_set)]
        values = [brief(number(listed.metrics.get(name)), 40) for name in metrics]
        rows.append([f"{listed.step:,}", str(listed.attempt), *known, *values, ", ".join(state)])
    return _table("Saves", ["step", "attempt", "when", "ranks", "size", "stall", "write", *metrics, "health"], rows)


def _config(stored: Stored) -> list[tuple[str, str]]:
    try:
        return [(name, brief(value, 2000)) for name, value in settings(jsonable(Checkpoint(stored).config))]
    except (CorruptError, NotFoundError) as error:
        return [("(not readable)", str(error))]


def _table(title: str, columns: Sequence[str], rows: Sequence[Iterable[str]]) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    cells = row("th", columns) + "".join(row("td", each) for each in rows)
    return f'<h2>{title}</h2><div class="wide"><table>{cells}</table></div>' if rows else ""


def _charts(charts: Iterable[str]) -> str:
    return f'<div class="charts">{"".join(charts)}</div>'


def _text(text: str) -> str:
    return escape(printable(text))


def _as_float(value: float) -> float:
    return float(value) if abs(value) < 1e308 or value != value else float("inf" if value > 0 else "-inf")


def _seconds(seconds: float) -> str:
    return (
        f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s" if seconds < 999 else f"{seconds:.0f} s"
    )


def _when(stamp: str) -> str:
    return f"{stamp[:19].replace('T', ' ')} UTC"
