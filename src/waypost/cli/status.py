"""`waypost status`."""

from __future__ import annotations

import sys

from waypost import tools
from waypost.cli.terminal import AsJson, Options, Runs, emit, paragraph, say, storage, table
from waypost.format.sealed import seconds_since
from waypost.tools import sweeps
from waypost.tools.statuses import Status, account_of, suspicions
from waypost.tools.text import brief, counted, in_utc, number
from waypost.units import format_bytes, format_seconds

_MOST_FAILURES, _MOST_SUSPICIONS = 10, 5
_ENDS = {
    "finished": "it finished",
    "preempted": "it was preempted",
    "interrupted": "it was interrupted",
    "failed": "it failed",
}


def status(
    locations: Runs,
    as_json: AsJson = False,
    option: Options = None,
) -> None:
    """Say whether a run's job is alive, what is at risk, and what failures have cost. Several runs get a row each."""
    if urls := sweeps.several(locations, storage(option)):
        rows = sweeps.rows_of(urls, storage(option))
        emit(rows) if as_json else _print_rows(rows)
        return
    found = tools.status(locations[0], storage_options=storage(option))
    if as_json:
        emit(found)
    elif found.goodput is None:
        newest = "It has no checkpoint yet" if found.step is None else f"Its newest checkpoint is step {found.step:,}"
        paragraph(f"{found.url} has no journal that can be read, so nothing is known of its jobs. {newest}.")
    else:
        _print(found, found.goodput)


def _print_rows(rows: list[sweeps.SweepRow]) -> None:
    metrics = {row.best.metric for row in rows if row.best}
    shared = metrics.pop() if len(metrics) == 1 else None

    def cells(row: sweeps.SweepRow) -> list[str]:
        best = row.best or sweeps.BestOfRun(0, None, None)
        return [
            row.name,
            "unreadable" if row.error else row.state,
            number(row.step),
            number(best.value) if shared or not best.metric else f"{best.metric} {number(best.value)}",
            str(best.step) if row.best else "",
            "" if row.goodput is None else f"{row.goodput:.1%}",
            format_bytes(row.size_bytes),
            " ".join(f"{name}={brief(str(value), 40)}" for name, value in row.settings.items()),
        ]

    columns = ["run", "state", "step", f"best {shared or ''}".strip(), "at step", "goodput", "size", "settings"]
    table(columns, map(cells, rows), right=range(2, 7))
    say(*(f"waypost: {row.error}" for row in rows if row.error), file=sys.stderr)


def _print(found: Status, goodput: float) -> None:
    ago = format_seconds(max(1, round(seconds_since(found.last_step_time or ""))))
    where = f"{counted(found.world_size or 0, 'rank')}, the first on {found.host}"
    state = f"is {found.state}" if found.alive else f"is not running: {_ENDS[found.state]}"
    paragraph(f"{found.url} {state}. It is at step {found.step:,}, made {ago} ago by {where}.")
    paragraph(_risk(found))
    events = [(found.restarts, "restart"), (found.failure_count, "failure")]
    events += [pair for pair in ((found.preemptions, "preemption"), (found.rollbacks, "rollback")) if pair[0]]
    happened = ", ".join(counted(*pair) for pair in events)
    say("")
    paragraph(f"Goodput is {goodput:.1%}, with {happened} and {counted(found.steps_redone, 'step')} redone.")
    parts = list(found.shares.items())
    phases = [(f"  {name}", seconds) for name, seconds in found.restart_phases.by_name().items()]
    after = list(found.shares).index("restarts") + 1
    parts[after:after] = phases if found.restart_seconds else []
    rows = [(name, format_seconds(each), f"{each / (found.wall_seconds or 1):.1%}") for name, each in parts]
    table(["wall time", format_seconds(found.wall_seconds), ""], rows, right=(1, 2))
    if found.failures:
        say("")
        say(
            f"The last {_MOST_FAILURES} failures; --json has more:"
            if found.failure_count > _MOST_FAILURES
            else "Failures:"
        )
        for failure in found.failures[-_MOST_FAILURES:]:
            step = "before training" if failure.step is None else f"after step {failure.step:,}"
            paragraph(f"{in_utc(failure.time)}, {step}, {failure.steps_redone:,} redone: {account_of(failure)}")
    if lines := suspicions(found, most=_MOST_SUSPICIONS):
        say("")
        for line in lines:
            paragraph(line)


def _risk(found: Status) -> str:
    saved = (
        "there is no checkpoint yet" if found.saved_step is None else f"step {found.saved_step:,} is at the location"
    )
    if not found.steps_at_risk:
        return f"Nothing is at risk: {saved}."
    local = "" if found.local_step is None else f", and step {found.local_step:,} in the local tier"
    work = f"{counted(found.steps_at_risk, 'step')}, or {format_seconds(found.seconds_at_risk)} of training"
    return f"{'At risk' if found.alive else 'Unsaved'}: {work}; {saved}{local}."
