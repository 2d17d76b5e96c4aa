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
from waypost.journal.accounts import Accounts
from waypost.journal.curves import Curve
from waypost.journal.files import read as read_journal
from waypost.journal.journal import Journal
from waypost.loading.checkpoint import Checkpoint
from waypost.loading.contents import jsonable
from waypost.parallel import each
from waypost.run.line import Attempt, read_attempt
from waypost.run.marks import Marks, metrics_of
from waypost.run.names import Folder
from waypost.run.stored import Stored
from waypost.storage.locations import StorageOptions
from waypost.tools.charts import ChartPoint, Marker, chart
from waypost.tools.listing import Listed, Save, survey_with_best
from waypost.tools.statuses import Status, look, suspicions
from waypost.tools.targets import Target, Where, resolve
from waypost.tools.text import brief, in_utc, number, printable, settings
from waypost.tools.timeline import split, timeline
from waypost.units import format_bytes, format_seconds

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_MOST_MARKERS, _LEADING_CHARTS, _MOST_COLUMNS = 50, 2, 8
_LEGEND = {
    "checkpoint": '<circle class="save" cx="8" cy="8" r="4"/>',
    "off the line, damaged or spiked": '<circle class="aside" cx="8" cy="8" r="4"/>',
    "off the scale, or not finite": '<path class="beyond" d="M4 4l8 8m0 -8l-8 8"/>',
    "restart": '<line class="restart" x1="8" x2="8" y1="1" y2="15"/>',
    "rollback": '<rect class="rollback" x="3" width="13" height="16"/><line class="rollback" x1="3" x2="3" y2="16"/>',
}


def report(where: Where, *, storage_options: StorageOptions | None = None) -> str:
    """The HTML of a page about a run; given one checkpoint, about the run up to it. No shard is read."""
    target = resolve(where, storage_options)
    run, last = target.run, target.chosen.place if target.chosen else None
    marked, journal = (Marks(run.store), read_journal(run.store).journal) if run else (None, Journal.empty())
    saves = survey_with_best(Target(target.url, run, None) if run else target, marked)
    claims = each(lambda n: read_attempt(run.store, n), run.claimed, threads=run.store.hints.parallel) if run else []
    attempts = [claim for claim in claims if claim and (last is None or claim.attempt <= last.attempt)]
    saves = [save for save in saves if last is None or (save[0].attempt, save[0].step) <= (last.attempt, last.step)]
    if last:
        for curve in (*journal.metrics.values(), *journal.saves.values()):
            curve.rewind(last.step)
    known = look(run, journal) if run and journal.spans and last is None else None
    if not ((whole := [(listed, summary) for listed, summary in saves if summary]) or known):
        target.one().summary()
        raise NotFoundError(f"{target.url} has no finished checkpoint yet.")
    newest = max(whole, key=lambda save: (save[0].on_line, save[0].step))[1] if whole else None
    events = _events(attempts, newest)
    names = list(dict.fromkeys(name for listed, _ in whole for name in listed.metrics))
    metrics, costs = _draw(whole, names, [event for event, _ in events], journal, marked)
    leading = [name for name in journal.foremost if name in metrics] or list(metrics)[:_LEADING_CHARTS]
    others = [drawn for name, drawn in metrics.items() if name not in leading]
    columns = sorted(names, key=lambda name: name not in leading)[:_MOST_COLUMNS]
    stored = newest and (Stored(run.store, Folder(newest.step, newest.attempt)) if run else target.one())
    url = run.store.url if run else target.url
    facts = _facts([summary for _, summary in whole], newest, [event for event, _ in events], known and known[0])
    if best := [f"{listed.step:,}" for listed, _ in saves if listed.best]:
        facts["best step" + "s" * (len(best) > 1)] = brief(", ".join(best), 40)
    stalls = [point.high for point in journal.saves.get("stall_seconds", Curve()).points]
    facts["longest stall"] = format_seconds(max([0.0, *stalls, *(summary.stall_seconds for _, summary in whole)]))
    body = [
        f"<h1>{_text(url.rpartition('/')[2])}</h1><p>{_text(url)}, as of {in_utc(sealed.timestamp())}</p><dl>",
        *(f"<div><dt>{name}</dt><dd>{fact}</dd></div>" for name, fact in facts.items()),
        "</dl>",
        *(f'<p class="suspicion">{_text(line)}</p>' for line in (suspicions(known[0], most=5) if known else ())),
        '<h2>Metrics</h2><p class="legend">',
        *(f'<span><svg viewBox="0 0 16 16">{shape}</svg>{name}</span> ' for name, shape in _LEGEND.items()),
        "</p>",
        _charts(metrics[name] for name in leading),
        "" if metrics else "<p>None were saved. Pass them to observe(), or to save(metrics=...).</p>",
        _history(journal, *known) if known else "",
        f"<h2>Cost of saving</h2>{_charts(costs)}" if whole else "",
        _table("Restarts and rollbacks", ["when", "what"], [(when, event.text) for event, when in events]),
        _saves(saves, columns),
        f"<h2>Other metrics</h2>{_charts(others)}" if others else "",
        _table("Config", ["setting", "value"], _config(stored) if stored else []),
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


def _facts(
    whole: Sequence[Summary], newest: Summary | None, events: Sequence[Marker], status: Status | None
) -> dict[str, str]:
    restarts = max(newest.restarts if newest else 0, sum(event.kind == "restart" for event in events))
    facts = {}
    if status and status.goodput is not None:
        restarts = max(restarts, status.restarts)
        facts = {"job": status.state, "step": f"{status.step:,}", "goodput": f"{status.goodput:.1%}"}
        facts |= {"failures": f"{status.failure_count:,}", "steps redone": f"{status.steps_redone:,}"}
    elif newest:
        facts = {"newest step": f"{newest.step:,}"}
    return facts | {
        "restarts": f"{restarts:,}",
        "rollbacks": str(sum(event.kind == "rollback" for event in events)),
        "checkpoints": f"{len(whole):,}",
        "storage used": format_bytes(sum(summary.size_bytes for summary in whole)),
    }


def _draw(
    whole: Sequence[tuple[Listed, Summary]],
    names: Sequence[str],
    events: Sequence[Marker],
    journal: Journal,
    marked: Marks | None,
) -> tuple[dict[str, str], list[str]]:
    """The charts of the metrics, and those of what saving costs. Checkpoints are dots on the journal's lines."""
    ends = [curve.points[at].last for curve in journal.metrics.values() if curve.points for at in (0, -1)]
    ends += [curve.points[0].last for curve in journal.saves.values() if curve.points]
    steps = [*ends, *(listed.step for listed, _ in whole), *(s for e in events for s in (e.step, e.until or e.step))]
    if sum(event.kind == "restart" for event in events) > _MOST_MARKERS:  # They would hide the lines.
        events = [event for event in events if event.kind != "restart"]

    def draw(
        title: str, points: list[ChartPoint], curve: Curve | None, label: Callable[[float], str] | None = None
    ) -> str:
        shared = printable(title), points, events, (min(steps, default=0), max(steps, default=0))
        return chart(*shared, label=label, from_zero=True, curve=curve) if label else chart(*shared, curve=curve)

    def series(value: Callable[[Summary], object]) -> list[ChartPoint]:
        return [
            ChartPoint(listed.step, _as_float(found), "save" if listed.on_line and listed.health == "ok" else "aside")
            for listed, summary in whole
            if isinstance(found := value(summary), int | float)
        ]

    def metric(name: str, summary: Summary) -> object:
        scores = marked.scores(Folder(summary.step, summary.attempt)) if marked else {}
        return (metrics_of(summary) | scores).get(name)

    def cost(title: str, name: str, label: Callable[[float], str]) -> str:
        # A record cannot know how long its own commit takes, so where the journal has the very save, that counts.
        curve = journal.saves.get(name)
        noted = {point.last: point.mean for point in (curve.points if curve else ()) if point.count == 1}
        return draw(title, series(lambda summary: noted.get(summary.step, getattr(summary, name))), curve, label)

    curves = {name: curve for name, curve in journal.metrics.items() if curve.points}
    dots = {name: series(partial(metric, name)) for name in dict.fromkeys([*curves, *names])}
    totals = itertools.accumulate(summary.size_bytes for _, summary in whole)
    used = [ChartPoint(listed.step, total) for (listed, _), total in zip(whole, totals, strict=True)]
    return {name: draw(name, each, curves.get(name)) for name, each in dots.items() if each or name in curves}, [
        cost("Stall: how long training waited", "stall_seconds", format_seconds),
        cost("Write: how long until it was durable", "write_seconds", format_seconds),
        cost("Size of each checkpoint", "size_bytes", format_bytes),
        draw("Storage used by the checkpoints up to each step", used, None, format_bytes),
    ]


def _history(journal: Journal, status: Status, accounts: Accounts) -> str:
    drawn = f'{split(status)}<div class="wide timeline">{timeline(journal.spans, accounts)}</div>'
    rows = [
        [in_utc(f.time), number(f.step), number(f.rank), f.host or "", f"{f.steps_redone:,}", f.cause]
        for f in reversed(status.failures)
    ]
    failures = _table("Failures", ["when", "after step", "rank", "host", "steps redone", "cause"], rows)
    return f"<h2>Where the time went</h2>{drawn}{_phases(status, accounts)}{failures}"


def _phases(status: Status, accounts: Accounts) -> str:
    if not status.restart_seconds:
        return ""
    shown = {"in all": status.restart_phases}
    if len(accounts.restarts) > 1:
        shown["the last"] = accounts.restarts[max(accounts.restarts)]
    rows = [
        [title, *map(format_seconds, [*each.by_name().values(), sum(each.by_name().values())])]
        for title, each in shown.items()
    ]
    return _table("Phases of the restarts", ["", *status.restart_phases.by_name(), "together"], rows)


def _events(attempts: Sequence[Attempt], newest: Summary | None) -> list[tuple[Marker, str]]:
    """Each with when it happened, if that is known."""
    events, seen = [], 0

    def rollbacks(of: Attempt | Summary, when: str) -> None:
        nonlocal seen
        for back in of.rollbacks[seen:]:
            text = printable(f"Rolled back from step {back.step:,} to {back.to_step:,}: {back.cause}")
            events.append((Marker(back.to_step, "rollback", text, max(back.step, back.to_step)), when))
        seen = max(seen, len(of.rollbacks))

    for attempt in attempts:
        rollbacks(attempt, in_utc(attempt.created))
        if attempt.reason == "resume" and attempt.parent:
            text = f"Restarted from step {attempt.parent.step:,}, as attempt {attempt.attempt}"
            events.append((Marker(attempt.parent.step, "restart", text), in_utc(attempt.created)))
    if newest:
        rollbacks(newest, "")
    return events


def _saves(saves: Sequence[Save], metrics: Sequence[str]) -> str:
    rows = []
    for listed, summary in reversed(saves):
        known = [""] * 5
        if summary:
            times = map(format_seconds, (summary.stall_seconds, summary.write_seconds))
            known = [in_utc(summary.created), str(summary.world_size), format_bytes(summary.size_bytes), *times]
        flags = {"best": listed.best, "weights only": listed.thinned, "pinned": listed.pinned}
        flags["off the line"] = not listed.on_line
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
