"""`waypost list`."""

from __future__ import annotations

import sys
from fnmatch import fnmatchcase
from typing import Annotated

import typer

from waypost.cli import terminal
from waypost.cli.terminal import AsJson, Options, Runs, emit, say, storage, table
from waypost.errors import NotFoundError
from waypost.format.sealed import seconds_since
from waypost.tools import listing, sweeps
from waypost.tools.text import brief, counted, number
from waypost.units import format_bytes


def list_checkpoints(
    locations: Runs,
    all: Annotated[bool, typer.Option("--all", "-a", help="Add unfinished, damaged and off-line saves.")] = False,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Show only these metrics. Repeatable.")
    ] = None,
    as_json: AsJson = False,
    option: Options = None,
) -> None:
    """List a run's checkpoints, oldest first."""
    urls = sweeps.several(locations, storage(option))
    runs = [listing.split(each, all=all, storage_options=storage(option)) for each in urls or locations]
    shown, hidden = ([each for run in runs for each in run[side]] for side in (0, 1))
    if as_json:
        emit(shown)
    elif shown:
        names = zip(sweeps.short_names(urls), runs, strict=True) if urls else ()
        _print(shown, metric or [], {each.url: name for name, run in names for each in run[0]}, attempt=all)
    if hidden:
        damaged = sum(each.health == "damaged" for each in hidden)
        which = f", {damaged} of them damaged" if damaged else ""
        say(f"{counted(len(hidden), 'save')} not listed{which}. See --all.", file=sys.stderr)
        if damaged and not shown:
            raise typer.Exit(terminal.DAMAGE_OR_DIFFERENCE)
    elif not shown:
        say("The run has no checkpoint yet.", file=sys.stderr)


def _print(shown: list[listing.Listed], globs: list[str], runs: dict[str, str], *, attempt: bool) -> None:
    """With as many of the metrics as the terminal has room for. `runs` has the name of each one's run, or nothing."""

    def cells(names: list[str]) -> list[list[str]]:
        columns = ["step", *["attempt"] * attempt, "age", "size", "ranks", *names, "pinned", "health"]
        rows = [[runs.get(each.url, ""), *_row(each, names, attempt=attempt)] for each in shown]
        return [row[not runs :] for row in (["run", *columns], *rows)]

    known = list(dict.fromkeys(name for each in shown for name in each.metrics))
    names = list(dict.fromkeys(name for glob in globs or ["*"] for name in known if fnmatchcase(name, glob)))
    if globs and not names:
        raise NotFoundError(f"No metric matches {' or '.join(globs)}. The run has: {', '.join(known) or 'none'}.")
    count = len(names)
    if limit := terminal.width():
        widths = [max(map(terminal.size_of, column)) + 2 for column in zip(*cells(names), strict=True)]
        while count > 1 and sum(widths) - 2 > limit:
            count -= 1
            del widths[-3]
    columns, *rows = cells(names[:count])
    table(columns, rows, right=range(bool(runs), len(columns) - 2), fit=True)
    if left := names[count:]:
        which = brief(", ".join(left), 200)
        terminal.paragraph(f"No room for {counted(len(left), 'metric')}: {which}. Choose with --metric.", sys.stderr)


def _row(each: listing.Listed, metrics: list[str], *, attempt: bool) -> list[str]:
    return [
        str(each.step),
        *[str(each.attempt)] * attempt,
        _age(seconds_since(each.created)) if each.created else "",
        "" if each.size_bytes is None else format_bytes(each.size_bytes),
        number(each.world_size),
        *(brief(number(each.metrics.get(name)), 40) for name in metrics),
        "yes" if each.pinned else "",
        (each.health if each.finite else f"{each.health}, not finite".removeprefix("ok, "))
        + ", best" * each.best
        + ", weights only" * each.thinned
        + ("" if each.on_line else ", off the line"),
    ]


def _age(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(0, seconds):.0f}s"
