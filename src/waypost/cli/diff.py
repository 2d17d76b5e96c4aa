"""`waypost diff`."""

from __future__ import annotations

from typing import Annotated

import typer

from waypost import tools
from waypost.cli import terminal
from waypost.cli.terminal import AsJson, Options, emit, say, storage, table
from waypost.tools.comparing import Difference
from waypost.tools.text import brief, counted, number


def diff(
    first: Annotated[str, typer.Argument(metavar="FIRST", help="A run, a checkpoint's folder, or RUN@STEP.")],
    second: Annotated[str, typer.Argument(metavar="SECOND", help="Another.")],
    globs: Annotated[list[str] | None, typer.Argument(metavar="[GLOB]...", help="Only these keys.")] = None,
    values: Annotated[bool, typer.Option("--values", help="Read both, and measure each tensor's change.")] = False,
    as_json: AsJson = False,
    option: Options = None,
) -> None:
    """Compare the keys, shapes and config of two checkpoints, and with --values their tensors."""
    with terminal.progress_bar("Comparing") as progress:
        found = tools.diff(
            first, second, values=values, keys=globs or (), storage_options=storage(option), progress=progress
        )
    tensors = [each for each in found.differences if each.kind == "tensor"]
    others = [each for each in found.differences if each.kind != "tensor"]
    if as_json:
        emit(found)
    else:
        say(f"--- {found.first}", f"+++ {found.second}")
        if others:
            table(["change", "key", "before", "after"], map(_row, others))
        if tensors:
            say(*[""] * bool(others))
            rows = (
                [t.key, f"{t.changed:,} of {t.elements:,}", number(t.max_abs) or "-", number(t.relative) or "-"]
                for t in tensors
            )
            table(["tensor", "elements changed", "largest change", "relative L2"], rows, right=[1, 2, 3])
        unread = "" if values else " Values were not compared; see --values."
        say(f"{counted(len(found.differences), 'difference')}.{unread}")
    if found.differences:
        raise typer.Exit(terminal.DAMAGE_OR_DIFFERENCE)


def _row(each: Difference) -> list[str]:
    before = "" if each.kind == "added" else brief(each.before, 60)
    return [each.kind, each.key, before, "" if each.kind == "removed" else brief(each.after, 60)]
