"""The `waypost` command. Each command has a file, and imports torch only when it runs."""

import io
import sys
from typing import Annotated

import typer

from waypost.cli import (
    adopt,
    average,
    copy,
    demo,
    diff,
    doctor,
    drill,
    export,
    importing,
    listing,
    pin,
    prune,
    report,
    run,
    seal,
    show,
    status,
    verify,
)
from waypost.cli.terminal import reporting

app = typer.Typer(
    help="Checkpointing and failure recovery for PyTorch training.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("list")(reporting(listing.list_checkpoints))
for command in (show.show, verify.verify, diff.diff, prune.prune, pin.pin, pin.unpin, copy.copy, export.export):
    app.command()(reporting(command))
app.command("import")(reporting(importing.import_checkpoint))
app.command()(reporting(average.average))
app.command()(reporting(seal.seal))
app.command()(reporting(status.status))
app.command()(reporting(report.report))
app.command()(reporting(doctor.doctor))
app.command()(demo.demo)
app.command(context_settings=run.CONTEXT_SETTINGS)(reporting(drill.drill))
app.command(context_settings=run.CONTEXT_SETTINGS)(run.run)
app.command(context_settings=adopt.CONTEXT_SETTINGS)(reporting(adopt.adopt))


def _tell_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(version("waypost"))
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_tell_version)] = False,
) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # As Python has it for stderr.


def main() -> None:
    app()
