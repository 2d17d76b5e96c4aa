"""`waypost drill`."""

from __future__ import annotations

import sys
import textwrap
from typing import TYPE_CHECKING

import typer

from waypost.cli import terminal
from waypost.cli.terminal import say, table
from waypost.format.keys import item_of
from waypost.tools.text import counted

if TYPE_CHECKING:
    from waypost.drill.drill import Drill
    from waypost.drill.messages import Digest
    from waypost.drill.verdict import FirstDifference, Verdict

_KEYS_OF_AN_ITEM = 5
_NOT_DETERMINISTIC = (
    "Likely cause: training is not deterministic to begin with, so resuming cannot be judged. Seed torch, NumPy and "
    "random before the model and the data are made; on a GPU, also call torch.use_deterministic_algorithms(True)."
)
_LEFT_OUT = (
    "Likely cause: state left out, since two unbroken runs agree. Put all that training changes in the Checkpointer's "
    "state: the optimizer, schedulers, the scaler, the data's position, generators and counters. "
    "For a key that is meant to differ, use --ignore."
)


def drill(context: typer.Context) -> None:
    """Check that a script resumes exactly, by killing it in a scratch run."""
    from waypost.drill.drill import Drill, NoVerdict
    from waypost.drill.options import parse
    from waypost.launch.processes import scratch_folder

    options = parse(context.args)
    _progress(f"Drilling {options.script} in a scratch run, with --steps {options.steps} --seed {options.seed}.")
    try:
        with scratch_folder("waypost-drill-") as scratch:
            done = Drill(options, scratch, _progress)
            verdict = done.carry_out()
    except NoVerdict as reason:
        say(*f"waypost: {reason}".splitlines(), file=sys.stderr)
        raise typer.Exit(reason.exit_code) from None
    _report(options.script, done, verdict)
    if verdict.difference:
        raise typer.Exit(terminal.DAMAGE_OR_DIFFERENCE)


def _progress(line: str) -> None:
    say(line, file=sys.stderr)


def _report(script: str, done: Drill, verdict: Verdict) -> None:
    difference = verdict.difference
    if difference is None:
        items = sorted({item_of(key) for keys in done.unbroken.values() for key in keys if key not in verdict.clocks})
        say(
            f"{script} resumes exactly: after {counted(len(done.resumes), 'kill')}, all "
            f"{len(done.unbroken)} checkpoints of {', '.join(items)} are equal to the bit."
        )
    elif verdict.is_deterministic:
        resumed = max(step for step in done.resumes if step < difference.step)
        say(f"{script} differs from the unbroken run at step {difference.step}, after resuming from step {resumed}:")
        _keys(difference, "unbroken", "resumed")
        say(*textwrap.wrap(_LEFT_OUT, 120), *dict.fromkeys(done.hints))
    else:
        say(f"{script} differs from itself at step {difference.step}, with no kill:")
        _keys(difference, "one run", "another")
        say(*textwrap.wrap(_NOT_DETERMINISTIC, 120))
    if verdict.clocks:
        say(f"Not compared, since they also differ between unbroken runs, as clocks do: {', '.join(verdict.clocks)}.")


def _keys(difference: FirstDifference, first: str, second: str) -> None:
    """Plain values first: a counter or a learning rate says more about the cause than the weights do."""
    by_item: dict[str, list[list[str]]] = {}
    for key, pair in sorted(difference.keys.items(), key=lambda entry: not any(d and d.text for d in entry[1])):
        cells = list(map(_cell, pair))
        by_item.setdefault(item_of(key), []).append([key, *(["", ""] if cells == ["a tensor"] * 2 else cells)])
    rows = []
    for item, found in by_item.items():
        rows += found[:_KEYS_OF_AN_ITEM]
        if found[_KEYS_OF_AN_ITEM:]:
            rows.append([f"and {len(found) - _KEYS_OF_AN_ITEM:,} more of {item}", "", ""])
    columns = ["key", first, second] if any(row[1] or row[2] for row in rows) else ["key"]
    table([f"  {columns[0]}", *columns[1:]], ([f"  {row[0]}", *row[1 : len(columns)]] for row in rows))


def _cell(digest: Digest | None) -> str:
    return "absent" if digest is None else "a tensor" if digest.text is None else digest.text
