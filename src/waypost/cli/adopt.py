"""`waypost adopt`."""

from __future__ import annotations

import os
import signal
from typing import Annotated

import typer

from waypost.adoption import launching

CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def adopt(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND...", help="The program, and its arguments.")],
    location: Annotated[str | None, typer.Option(metavar="RUN", help=launching.HELP[launching.LOCATION])] = None,
    every: Annotated[str | None, typer.Option(metavar="INTERVAL", help=launching.HELP[launching.EVERY])] = None,
    keep_last: Annotated[str | None, typer.Option(metavar="N", help=launching.HELP[launching.KEEP_LAST])] = None,
) -> None:
    """Run a program whose Transformers or Lightning trainer then saves with Waypost too, with no line edited."""
    launching.turn_on(location=location, every=every, keep_last=keep_last)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, which the program would inherit.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)  # It takes this process's place, with its signals and its exit code.
    except OSError as error:
        script = f" For a script, give: waypost adopt python {command[0]}" if command[0].endswith(".py") else ""
        raise ValueError(f"{command[0]} cannot be run: {error.strerror}.{script}") from None
