"""`waypost report`."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from waypost import tools
from waypost.cli.terminal import AsJson, Options, Overwrite, Where, emit, say, storage
from waypost.errors import AlreadyExistsError
from waypost.storage import open as open_file
from waypost.tools.targets import options_for_dest


def report(
    location: Where,
    page: Annotated[str, typer.Argument(metavar="[PAGE]", help="The file to write, or - for stdout.")] = "report.html",
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    option: Options = None,
) -> None:
    """Write one HTML page with a run's metrics, failures, timeline, saves and storage."""
    html = tools.report(location, storage_options=storage(option)).encode()
    if page == "-":
        sys.stdout.buffer.write(html)
        return
    options = options_for_dest(location, page, storage(option), None)
    try:
        with open_file(page, "wb" if overwrite else "xb", storage_options=options) as file:
            file.write(html)
    except AlreadyExistsError:
        raise AlreadyExistsError(f"{page} exists. Name another page, or replace it with --overwrite.") from None
    if as_json:
        emit({"url": file.name, "size_bytes": len(html)})
    else:
        say(f"Wrote {file.name}")
