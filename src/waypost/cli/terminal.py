"""What the commands share: options, tables, JSON, progress bars and exit codes."""

from __future__ import annotations

import functools
import itertools
import json
import os
import shutil
import sys
import textwrap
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

_WHERE = "A run, a checkpoint's folder, RUN@STEP or RUN@best."
Where = Annotated[str, typer.Argument(metavar="LOCATION", help=_WHERE, show_default=False)]
Runs = Annotated[
    list[str],
    typer.Argument(metavar="LOCATION...", help=f"{_WHERE} Or several runs, or a folder of them.", show_default=False),
]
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


def code_of(error: Exception) -> int:
    return next((code for kind, code in _CODES if isinstance(error, kind)), USAGE)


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
            if arguments.get("as_json"):
                emit({"error": type(error).__name__, "message": str(error)})
            say(f"waypost: {error}", file=sys.stderr)
            raise typer.Exit(code_of(error)) from None

    return run


def say(*lines: str, file: Any = None) -> None:
    (file or sys.stdout).write("".join(f"{printable(line)}\n" for line in lines))


def emit(result: Any) -> None:
    sys.stdout.write(json.dumps(msgspec.to_builtins(result), indent=2) + "\n")


def width() -> int | None:
    """Of the terminal. A pipe has none, so that scripts get whole lines, unless COLUMNS gives one."""
    return max(shutil.get_terminal_size().columns, 40) if sys.stdout.isatty() or "COLUMNS" in os.environ else None


def paragraph(text: str, file: Any = None, *, indent: int = 2) -> None:
    limit = width()
    margin = " " * (indent if limit and limit > 2 * indent else 2)
    lines = textwrap.wrap(printable(text), limit, subsequent_indent=margin, break_on_hyphens=False) if limit else [text]
    say(*lines, file=file)


def size_of(cell: str) -> int:
    from rich.cells import cell_len

    return len(cell) if cell.isascii() else cell_len(cell)


def table(
    columns: Sequence[str], rows: Iterable[Sequence[str]], *, right: Iterable[int] = (), fit: bool = False
) -> None:
    """Plain aligned columns. To `fit` the terminal, the widest cells go on in further lines; nothing is cut.

    rich would take a second for a thousand rows.
    """
    from rich.cells import chop_cells

    lines = [[printable(cell) for cell in row] for row in [columns, *rows]]
    widths, right = [max(map(size_of, column)) for column in zip(*lines, strict=True)], set(right)
    if fit and (limit := width()):
        room = limit - 2 * (len(widths) - 1)
        widest = next((cap for cap in range(room, 2, -1) if sum(min(each, cap) for each in widths) <= room), 2)
        widths = [min(each, widest) for each in widths]

    def folded(line: list[str]) -> Iterable[Sequence[str]]:
        parts = [
            [cell] if size_of(cell) <= most else chop_cells(cell, most) for cell, most in zip(line, widths, strict=True)
        ]
        return itertools.zip_longest(*parts, fillvalue="")

    def padded(index: int, cell: str) -> str:
        space: str = " " * (widths[index] - size_of(cell))
        return space + cell if index in right else cell + space

    say(*("  ".join(itertools.starmap(padded, enumerate(part))).rstrip() for line in lines for part in folded(line)))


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
