"""`waypost prune`."""

from __future__ import annotations

from typing import Annotated

import typer

from waypost import tools
from waypost.cli.terminal import AsJson, Options, Where, emit, say, storage, table
from waypost.run.retention import Keep
from waypost.tools.text import counted
from waypost.units import format_bytes

_BEST = "METRIC[:N]"


def prune(
    location: Where,
    last: Annotated[int | None, typer.Option(min=1, metavar="N", help="Keep the newest N.")] = None,
    every: Annotated[int | None, typer.Option(min=1, metavar="N", help="Keep the steps that N divides.")] = None,
    weights_every: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep the models of the steps that N divides.")
    ] = None,
    lowest: Annotated[str | None, typer.Option(metavar=_BEST, help="Keep the N lowest by a metric.")] = None,
    highest: Annotated[str | None, typer.Option(metavar=_BEST, help="Keep the N highest by a metric.")] = None,
    no_best: Annotated[bool, typer.Option("--no-best", help="Do not spare the run's own best.")] = False,
    damaged: Annotated[bool, typer.Option("--damaged", help="Also delete damaged checkpoints.")] = False,
    off_line: Annotated[bool, typer.Option("--off-line", help="Also delete those off the line.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="Say what would go, and change nothing.")] = False,
    as_json: AsJson = False,
    option: Options = None,
) -> None:
    """Delete the checkpoints that a policy does not keep, and say why the others stay."""
    if (last, every, weights_every, lowest, highest) == (None,) * 5:
        raise ValueError("prune needs a policy. Give --last, --every, --lowest or --highest, as in --last 3.")
    keep = Keep(last, every, _ranking(lowest, "--lowest"), _ranking(highest, "--highest"), weights_every)
    results = tools.prune(
        location,
        keep,
        best=not no_best,
        dry_run=dry_run,
        damaged=damaged,
        off_line=off_line,
        storage_options=storage(option),
    )
    if as_json:
        emit(results)
        return
    verb = "would delete" if dry_run else "deleted"
    rows = (
        [
            str(r.step),
            str(r.attempt),
            format_bytes(r.size_bytes or 0),
            ("would thin" if dry_run else "thinned") if r.thinned else "keep" if r.reasons else verb,
            ", ".join(r.reasons),
        ]
        for r in results
    )
    table(["step", "attempt", "size", "action", "why"], rows, right=[0, 1, 2])
    gone = [result.size_bytes or 0 for result in results if not result.reasons]
    say(f"{verb.capitalize()} {len(gone)} of {counted(len(results), 'checkpoint')}: {format_bytes(sum(gone))}.")


def _ranking(text: str | None, flag: str) -> tuple[str, int] | None:
    if text is None:
        return None
    metric, colon, count = text.rpartition(":")
    metric, count = (metric, count) if colon and count.lstrip("-").isdecimal() else (text, "1")
    if not metric or int(count) < 1:
        raise ValueError(f"{flag} takes a metric and how many to keep, as in val_loss:2.")
    return metric, int(count)
