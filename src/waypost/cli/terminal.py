"""What the commands share: options, tables, JSON, progress bars and exit codes."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import msgspec
import typer

from waypost.errors import CheckpointError, CorruptError, NotFoundError, StorageError, SupersededError
from waypost.tools.progress import Progress
from waypost.tools.text import printable

DAMAGE_OR_DIFFERENCE, USAGE, NOT_FOUND, STORAGE = 1, 2, 3, 4
_CODES = (
    (CorruptError, DAMAGE_OR_DIFFERENCE),
    (NotFoundError, NOT_FOUND),
    (StorageError | SupersededError | OSError, STORAGE),
)

_WHERE = "A run, a checkpoint's folder, or RUN@STEP."
Where = Annotated[str, typer.Argument(metavar="LOCATION", help=_WHERE, show_default=False)]
SourceArgument = Annotated[str, typer.Argument(metavar="SRC", help=_WHERE, show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what is there.")]
Options = Annotated[
    list[str] | None,
    typer.Option("--option", "-o", metavar="NAME=VALUE", help="A storage option, such as endpoint=URL. Repeatable."),
]
DestOptions = Annotated[
    list[str] | None,
    typer.Option("--dest-option", metavar="NAME=VALUE", help="A storage option for the destination, if it differs."),
]


def pairs(given: Iterable[str], flag: str, form: str) -> dict[str, str]:
    found = {}
    for text in given:
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise ValueError(f"{flag} takes {form}.")  # Without the text, which may be a secret.
        found[name] = value
    return found


def storage(given: list[str] | None) -> dict[str, Any] | None:
    """`storage_options`. A value in braces is JSON, as `client_options` needs."""
    if not given:
        return None
    found: dict[str, Any] = pairs(given, "A storage option", "NAME=VALUE")
    for name, value in found.items():
        if value.startswith("{") and name.endswith(("options", "config")):
            try:
                found[name] = json.loads(value)
            except ValueError as error:
                raise ValueError(f"The storage option {name} is not valid JSON: {error}.") from None
    return found


def reporting(command: Callable[..., None]) -> Callable[..., None]:
    """Turn the errors that are no fault of Waypost's into a message and an exit code."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
            sys.stdout.flush()
        except BrokenPipeError:  # As under `| head`. Python would try to flush again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(141) from None
        except (CheckpointError, ValueError, OSError) as error:
            code = next((code for kind, code in _CODES if isinstance(error, kind)), USAGE)
            if arguments.get("as_json"):
                emit({"error": type(error).__name__, "message": str(error)})
            say(f"waypost: {error}", file=sys.stderr)
            raise typer.Exit(code) from None

    return run


def say(*lines: str, file: Any = None) -> None:
    (file or sys.stdout).write("".join(f"{printable(line)}\n" for line in lines))


def emit(result: Any) -> None:
    sys.stdout.write(json.dumps(msgspec.to_builtins(result), indent=2) + "\n")


def table(columns: Sequence[str], rows: Iterable[Sequence[str]], *, right: Iterable[int] = ()) -> None:
    """Plain aligned columns that are never cut or wrapped. rich would take a second for a thousand rows."""
    from rich.cells import cell_len

    lines = [[printable(cell) for cell in row] for row in [columns, *rows]]
    sizes = [[len(cell) if cell.isascii() else cell_len(cell) for cell in line] for line in lines]
    widths, right = [max(column) for column in zip(*sizes, strict=True)], set(right)

    def padded(index: int, cell: str, size: int) -> str:
        space: str = " " * (widths[index] - size)
        return space + cell if index in right else cell + space

    say(*("  ".join(map(padded, range(len(widths)), *pair)).rstrip() for pair in zip(lines, sizes, strict=True)))


@contextmanager
def progress_bar(verb: str) -> Iterator[Progress | None]:
    """A bar on stderr if that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    sizes = progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn()
    with progress.Progress(
        verb, progress.BarColumn(), *sizes, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(verb, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
