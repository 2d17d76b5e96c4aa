"""`waypost show`."""

from __future__ import annotations

from typing import Annotated

import typer

from waypost import tools
from waypost.cli.terminal import AsJson, Options, Where, emit, paragraph, say, storage, table
from waypost.tools.showing import TensorInfo
from waypost.tools.text import brief, counted, number, settings
from waypost.units import format_bytes


def show(
    location: Where,
    globs: Annotated[
        list[str] | None, typer.Argument(metavar="[GLOB]...", help="Only these keys, as in 'model/layers.0.*'.")
    ] = None,
    as_json: AsJson = False,
    option: Options = None,
) -> None:
    """Show a checkpoint's keys, shapes, dtypes, sharding, config and data position."""
    found = tools.show(location, keys=globs or (), storage_options=storage(option))
    if as_json:
        emit(found)
        return
    epoch = "" if found.epoch is None else f", epoch {found.epoch}"
    size = f"{format_bytes(found.size_bytes)} from {counted(found.world_size, 'rank')}"
    paragraph(found.url)
    paragraph(f"step {found.step}{epoch}: {size}, saved at {found.created}{', weights only' * found.thinned}")
    if found.metrics:
        paragraph("metrics: " + ", ".join(f"{name} {number(value)}" for name, value in found.metrics.items()))
    for key, place in found.data.items():
        paragraph(f"position of {key}: " + ", ".join(f"{name} {value}" for name, value in place.items()))
    if found.tensors:
        say("")
        rows = ([t.key, t.dtype, str(list(t.shape)), format_bytes(t.size_bytes), _sharding(t)] for t in found.tensors)
        table(["tensor", "dtype", "shape", "size", "sharding"], rows, right=[3], fit=True)
    for heading, values in (("key", found.values.items()), ("config", () if globs else settings(found.config))):
        if listed := [[key, brief(value)] for key, value in values]:
            say("")
            table([heading, "value"], listed, fit=True)


def _sharding(tensor: TensorInfo) -> str:
    if tensor.tied_to:
        return f"tied to {tensor.tied_to}"
    if tensor.per_rank:
        return "per rank"
    if tensor.split is None:
        return counted(tensor.pieces, "piece")
    return ", ".join(f"dim {dim} in {count}" for dim, count in enumerate(tensor.split) if count > 1) or "whole"
