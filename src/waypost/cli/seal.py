"""`waypost seal`."""

from __future__ import annotations

from typing import Annotated

import typer

from waypost import tools
from waypost.cli import terminal
from waypost.cli.terminal import AsJson, Options, Overwrite, emit, say, storage
from waypost.tools.text import counted
from waypost.units import format_bytes


def seal(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="Any folder, or RUN@STEP.")],
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    option: Options = None,
) -> None:
    """Write an integrity.json with the SHA-256 of every file in a folder, for verify to check."""
    with terminal.progress_bar("Hashing") as progress:
        result = tools.seal(folder, overwrite=overwrite, storage_options=storage(option), progress=progress)
    if as_json:
        emit(result)
    else:
        say(f"Sealed {counted(len(result.files), 'file')}, {format_bytes(result.size_bytes)}: {result.url}")
