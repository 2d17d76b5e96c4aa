"""`waypost copy`."""

from __future__ import annotations

from typing import Annotated

import typer

from waypost import tools
from waypost.cli import terminal
from waypost.cli.terminal import AsJson, DestOptions, Options, SourceArgument, emit, storage, table
from waypost.units import format_bytes

_OUTCOMES = {"present": "there already", "damaged": "NOT COPIED:"}


def copy(
    source: SourceArgument,
    dest: Annotated[str, typer.Argument(metavar="DEST", help="A new run, or an earlier copy of this one.")],
    as_json: AsJson = False,
    option: Options = None,
    dest_option: DestOptions = None,
) -> None:
    """Copy a checkpoint or a whole run to any backend, verified. Run it again to finish or update a copy."""
    with terminal.progress_bar("Copying") as progress:
        results = tools.copy(
            source, dest, storage_options=storage(option), dest_storage_options=storage(dest_option), progress=progress
        )
    if as_json:
        emit(results)
    else:
        rows = (
            [str(r.step), format_bytes(r.bytes_written), f"{_OUTCOMES.get(r.outcome, r.url)} {r.problem or ''}"]
            for r in results
        )
        table(["step", "written", "copy"], rows, right=[0, 1])
    if any(result.outcome == "damaged" for result in results):
        raise typer.Exit(terminal.DAMAGE_OR_DIFFERENCE)
