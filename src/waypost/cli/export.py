"""`waypost export`."""

from __future__ import annotations

import re
from typing import Annotated

import typer

from waypost import tools
from waypost.cli import terminal
from waypost.cli.terminal import AsJson, DestOptions, Options, Overwrite, SourceArgument, emit, say, storage
from waypost.tools.text import counted
from waypost.units import format_bytes


def export(
    source: SourceArgument,
    dest: Annotated[str, typer.Argument(metavar="DEST", help="A folder, a .safetensors file, or a .pt file.")],
    format: Annotated[
        str | None,
        typer.Option(
            "--format", metavar="FORMAT", help="safetensors, dcp, torch or trainer. By default, as DEST ends."
        ),
    ] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="ITEM", help="Only this item. Repeatable.")] = None,
    dtype: Annotated[
        str | None, typer.Option("--dtype", metavar="DTYPE", help="Cast floating-point tensors, as to bfloat16.")
    ] = None,
    max_shard_size: Annotated[str, typer.Option(metavar="SIZE", help="Split safetensors at this size.")] = "5GB",
    merge: Annotated[bool, typer.Option("--merge", help="Fold PEFT's adapters into their base model.")] = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    option: Options = None,
    dest_option: DestOptions = None,
) -> None:
    """Write a checkpoint's whole tensors as Hugging Face safetensors, DCP, a torch.save file or a Trainer's folder."""
    with terminal.progress_bar("Exporting") as progress:
        result = tools.export(
            source,
            dest,
            format=format,
            only=only or (),
            dtype=dtype,
            max_shard_bytes=_bytes(max_shard_size),
            merge=merge,
            overwrite=overwrite,
            storage_options=storage(option),
            dest_storage_options=storage(dest_option),
            progress=progress,
        )
    if as_json:
        emit(result)
    else:
        size = f"{format_bytes(result.size_bytes)} in {counted(len(result.files), 'file')}"
        say(f"Exported {result.source} as {result.format} to {result.url}: {size}.", *result.notes)


def _bytes(size: str) -> int:
    if not (match := re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*", size.lower())):
        raise ValueError(f"--max-shard-size takes a size such as 500MB or 2GiB, not {size!r}.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
