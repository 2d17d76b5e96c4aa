"""`waypost demo`."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Annotated

import typer


def demo(cpu: Annotated[bool, typer.Option("--cpu", help="Leave this machine's GPUs alone.")] = False) -> None:
    """Train a small GPT, kill it, damage it and resize it, and check that nothing is lost."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn
    from rich.table import Table

    from waypost.drill.demo import Demo, DemoFailed
    from waypost.drill.demo_ranks import choose_ranks, count_gpus
    from waypost.drill.messages import Message, RankStepped
    from waypost.launch.processes import scratch_folder

    console = Console(highlight=False)
    columns = "{task.description}", BarColumn(), "{task.fields[status]}", TimeElapsedColumn()
    # With no thread of its own, since each job is forked from this process.
    progress = Progress(*columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal)

    def watch(title: str, last_step: int) -> Callable[[Message], None]:
        for done in progress.task_ids:
            progress.remove_task(done)
        task = progress.add_task(title, total=last_step, status="starting torchrun")

        def show(event: Message) -> None:
            if isinstance(event, RankStepped):
                loss = "not finite" if event.loss is None else f"{event.loss:.2f}"
                progress.update(task, completed=event.step, status=f"step {event.step}, loss {loss}", refresh=True)

        return show

    ranks, resized = choose_ranks(0 if cpu else count_gpus())
    first, last = (f"{each} over {'NCCL' if each.on_gpus else 'gloo'}" for each in (ranks, resized))
    console.print("Five jobs train a small GPT on Python's source, with FSDP2 under torchrun.")
    console.print(f"Four run on {first}, and the last on {last}.")
    table, started = Table("job", "what happened"), time.monotonic()
    try:
        with scratch_folder("waypost-demo-") as scratch, progress:
            for finding in Demo(scratch, watch, ranks=ranks, resized=resized).play():
                console.print(f"[green]ok[/]  {finding.job}")
                table.add_row(*finding)
    except DemoFailed as failure:
        typer.echo(failure, err=True)
        raise typer.Exit(1) from None
    console.print(table)
    console.print(f"Nothing was lost. That took {time.monotonic() - started:.0f} s.")
