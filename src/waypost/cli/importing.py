"""`waypost import`."""

from __future__ import annotations

from typing import Annotated

import typer

from waypost import tools
from waypost.cli import terminal
from waypost.cli.terminal import AsJson, DestOptions, Options, emit, say, storage
from waypost.units import format_bytes


def import_checkpoint(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A file or folder in another format.")],
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run to save it into.")],
    step: Annotated[int | None, typer.Option(min=0, metavar="N", help="By default what SRC says, or 0.")] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="ITEM", help="Only this item. Repeatable.")] = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=ITEM", help="Make a part an item, as in app/model=model. Repeatable."),
    ] = None,
    strip_prefix: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Take this off the names of weights; '' keeps all.")
    ] = None,
    as_json: AsJson = False,
    option: Options = None,
    dest_option: DestOptions = None,
) -> None:
    """Save a checkpoint of DCP, Megatron-LM, llmq, Hugging Face or torch.save into a run."""
    with terminal.progress_bar("Importing") as progress:
        result = tools.import_checkpoint(
            source,
            run,
            step=step,
            only=only or (),
            rename=terminal.pairs(rename or (), "--rename", "KEY=ITEM, as in app/model=model"),
            strip_prefix=strip_prefix,
            storage_options=storage(option),
            dest_storage_options=storage(dest_option),
            progress=progress,
        )
    if as_json:
        emit(result)
    else:
        say(f"Imported {result.source} ({result.format}) as step {result.step}: {result.url}")
        say(f"{format_bytes(result.size_bytes)}; items: {', '.join(result.items)}", *result.notes)
