"""`waypost average`."""

from __future__ import annotations

from typing import Annotated

import typer

from waypost import tools
from waypost.cli import terminal
from waypost.cli.terminal import AsJson, DestOptions, Options, emit, say, storage, table
from waypost.units import format_bytes


def average(
    sources: Annotated[list[str], typer.Argument(metavar="SRC...", help="Runs, checkpoints' folders, or RUN@STEP.")],
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run to save the mean into.")],
    last: Annotated[int | None, typer.Option(min=1, metavar="N", help="Take the last N of one SRC.")] = None,
    weight: Annotated[
        list[float] | None, typer.Option(metavar="W", help="One for each checkpoint, in their order.")
    ] = None,
    step: Annotated[int | None, typer.Option(min=0, metavar="N", help="By default the last source's.")] = None,
    as_json: AsJson = False,
    option: Options = None,
    dest_option: DestOptions = None,
) -> None:
    """Save the mean of several checkpoints' models as a new checkpoint."""
    own, dest = storage(option), storage(dest_option)
    with terminal.progress_bar("Averaging") as progress:
        mean = tools.average(
            sources,
            run,
            weights=weight or None,
            last=last,
            step=step,
            storage_options=own,
            dest_storage_options=dest,
            progress=progress,
        )
    if as_json:
        emit(mean)
        return
    table(["share", "source"], zip((f"{share:.3g}" for share in mean.weights), mean.sources, strict=True), right=[0])
    say(f"Averaged {', '.join(mean.items)} ({format_bytes(mean.size_bytes)}) as step {mean.step}: {mean.url}")
