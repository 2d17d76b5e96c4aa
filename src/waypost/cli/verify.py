"""`waypost verify`."""

from __future__ import annotations

from typing import Annotated

import typer

from waypost import tools
from waypost.cli import terminal
from waypost.cli.terminal import AsJson, Options, emit, say, storage
from waypost.units import format_bytes


def verify(
    location: Annotated[
        str, typer.Argument(metavar="LOCATION", help="A run, a checkpoint's folder, RUN@STEP, or a sealed folder.")
    ],
    quick: Annotated[bool, typer.Option("--quick", help="Check structure and sizes only.")] = False,
    as_json: AsJson = False,
    option: Options = None,
) -> None:
    """Read every byte, and name each bad file and tensor."""
    with terminal.progress_bar("Verifying") as progress:
        results = tools.verify(location, quick=quick, storage_options=storage(option), progress=progress)
    damaged = sum(bool(result.faults) for result in results)
    if as_json:
        emit(results)
    else:
        for result in results:
            say(f"{'DAMAGED' if result.faults else 'ok':7}  {result.url}")
            for fault in result.faults:
                say(f"  {fault.file.removeprefix(result.url + '/')} {fault.problem}")
                say(*(f"    {key}" for key in fault.keys))
        read = "contents not read" if quick else f"{format_bytes(sum(each.bytes_read for each in results))} read"
        say(f"{len(results) - damaged} whole, {damaged} damaged; {read}.")
    if damaged:
        raise typer.Exit(terminal.DAMAGE_OR_DIFFERENCE)
