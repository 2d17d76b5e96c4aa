"""`waypost prune`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from waypost import tools
from waypost.cli.terminal import AsJson, Options, Runs, code_of, emit, say, storage, table
from waypost.errors import CheckpointError, NotFoundError
from waypost.run.retention import Keep
from waypost.tools import sweeps
from waypost.tools.pruning import Pruned
from waypost.tools.text import counted
from waypost.units import format_bytes

_BEST = "METRIC[:N]"


def prune(
    locations: Runs,
    last: Annotated[int | None, typer.Option(min=1, metavar="N", help="Keep the newest N.")] = None,
    every: Annotated[int | None, typer.Option(min=1, metavar="N", help="Keep the steps that N divides.")] = None,
    weights_every: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep the models of the steps that N divides.")
    ] = None,
    lowest: Annotated[str | None, typer.Option(metavar=_BEST, help="Keep the N lowest by a metric.")] = None,
    highest: Annotated[str | None, typer.Option(metavar=_BEST, help="Keep the N highest by a metric.")] = None,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Reduce what stays of a finished run to its models.")
    ] = False,
    unfinished: Annotated[
        bool, typer.Option("--unfinished", help="Let --weights-only take a run whose job failed or was stopped.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before several runs are pruned.")] = False,
    no_best: Annotated[bool, typer.Option("--no-best", help="Do not spare the run's own best.")] = False,
    damaged: Annotated[bool, typer.Option("--damaged", help="Also delete damaged checkpoints.")] = False,
    off_line: Annotated[bool, typer.Option("--off-line", help="Also delete those off the line.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="Say what would go, and change nothing.")] = False,
    as_json: AsJson = False,
    option: Options = None,
) -> None:
    """Delete the checkpoints that a policy does not keep, and say why the others stay."""
    keep = None
    if (last, every, weights_every, lowest, highest) != (None,) * 5:
        keep = Keep(last, every, _ranking(lowest, "--lowest"), _ranking(highest, "--highest"), weights_every)
    elif not weights_only:
        raise ValueError(
            "prune needs a policy. Give --last, --every, --lowest, --highest or --weights-only, as in --last 3."
        )

    def apply(run: str, is_dry: bool) -> list[Pruned]:
        options: dict[str, Any] = {"best": not no_best, "damaged": damaged, "off_line": off_line, "dry_run": is_dry}
        if keep and not weights_only:
            return tools.prune(run, keep, **options, storage_options=storage(option))
        return tools.shrink(run, keep, **options, unfinished=unfinished, storage_options=storage(option))

    if urls := sweeps.several(locations, storage(option)):
        _prune_several(urls, apply, dry_run=dry_run, yes=yes, as_json=as_json)
    else:
        _print(apply(locations[0], dry_run), dry_run=dry_run, as_json=as_json)


def _prune_several(
    urls: list[str], apply: Callable[[str, bool], list[Pruned]], *, dry_run: bool, yes: bool, as_json: bool
) -> None:
    """A run that is refused is left as it is, and the others go on."""
    names, refused = dict(zip(urls, sweeps.short_names(urls), strict=True)), list[Exception]()

    def each_of(runs: list[str], is_dry: bool) -> dict[str, list[Pruned]]:
        done = {}
        for url in runs:
            try:
                done[url] = apply(url, is_dry)
            except (CheckpointError, ValueError) as error:
                say(f"waypost: {names[url]} is left as it is. {error}", file=sys.stderr)
                refused.extend([error] * (not isinstance(error, NotFoundError)))  # It has no checkpoint yet.
        return done

    def show(done: dict[str, list[Pruned]], is_dry: bool) -> None:
        columns = ["run", *(("would delete", "would thin") if is_dry else ("deleted", "thinned")), "kept"]
        table(columns, ([names[url], *_steps_by_fate(results)] for url, results in done.items()), fit=True)
        say(_total([each for results in done.values() for each in results], is_dry))

    if as_json and not (yes or dry_run):
        raise ValueError("A prune of several runs asks first, which --json cannot. Give --dry-run or --yes.")
    done = each_of(urls, dry_run or not yes)
    if not (dry_run or yes):
        show(done, True)
        changing = [url for url, results in done.items() if any(each.thinned or not each.reasons for each in results)]
        if changing and not _is_confirmed(len(changing)):
            raise ValueError("Nothing was changed. Answer y, or give --yes.")
        done = each_of(changing, False)
    if as_json:
        emit([each for results in done.values() for each in results])
    elif done:
        show(done, dry_run)
    if refused:
        raise typer.Exit(code_of(refused[0]))


def _is_confirmed(count: int) -> bool:
    try:
        return typer.confirm(f"Prune {counted(count, 'run')}?")
    except typer.Abort:  # There is no input, or the user has pressed Ctrl-C.
        return False


def _steps_by_fate(results: list[Pruned]) -> list[str]:
    fates: list[list[int]] = [[], [], []]
    for each in results:
        fates[0 if not each.reasons else 1 if each.thinned else 2].append(each.step)
    return [
        ", ".join(map(str, steps)) if len(steps) <= 6 else f"{len(steps):,} from {steps[0]} to {steps[-1]}"
        for steps in fates
    ]


def _total(results: list[Pruned], dry_run: bool) -> str:
    gone, thinned = [each.size_bytes or 0 for each in results if not each.reasons], sum(r.thinned for r in results)
    delete, thin = ("Would delete", "Would thin") if dry_run else ("Deleted", "Thinned")
    text = f"{delete} {len(gone)} of {counted(len(results), 'checkpoint')}: {format_bytes(sum(gone))}."
    return f"{text} {thin} {thinned:,}." if thinned else text


def _print(results: list[Pruned], *, dry_run: bool, as_json: bool) -> None:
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
    say(_total(results, dry_run))


def _ranking(text: str | None, flag: str) -> tuple[str, int] | None:
    if text is None:
        return None
    metric, colon, count = text.rpartition(":")
    metric, count = (metric, count) if colon and count.lstrip("-").isdecimal() else (text, "1")
    if not metric or int(count) < 1:
        raise ValueError(f"{flag} takes a metric and how many to keep, as in val_loss:2.")
    return metric, int(count)
