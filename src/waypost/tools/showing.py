"""What is inside one checkpoint. No tensor is read."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import msgspec

from waypost.errors import CorruptError, NotFoundError
from waypost.format.keys import leaves
from waypost.format.layout import Grid
from waypost.format.record import TensorEntry
from waypost.loading.checkpoint import Checkpoint
from waypost.loading.contents import Contents, jsonable, matches, size_of
from waypost.run.reader import Found
from waypost.run.stored import RecordReader
from waypost.storage.locations import StorageOptions
from waypost.tools.targets import Where, resolve

_PLACE = ("position", "length", "epoch", "seed", "file_name", "file_index", "chunk_index")


class TensorInfo(msgspec.Struct, frozen=True, kw_only=True):
    key: str
    dtype: str
    shape: tuple[int, ...]
    size_bytes: int
    pieces: int
    split: tuple[int, ...] | None
    """Into how many slices each dimension is cut; None if the pieces form no grid."""
    per_rank: bool
    """The ranks held different tensors under this key. The other fields describe the first one's."""
    tied_to: str | None


class Overview(msgspec.Struct, frozen=True, kw_only=True):
    url: str
    step: int
    attempt: int
    epoch: int | None
    created: str
    world_size: int
    size_bytes: int
    metrics: dict[str, Any]
    thinned: bool
    config: Any
    data: dict[str, dict[str, Any]]
    """By key, where each stream of batches stood."""
    tensors: list[TensorInfo]
    values: dict[str, Any]
    """By key, what is not a tensor. Where the ranks differed, it is the first one's."""


def show(where: Where, *, keys: str | Iterable[str] = (), storage_options: StorageOptions | None = None) -> Overview:
    """Describe a checkpoint, or the newest of a run. `keys` are globs that choose tensors and values."""
    patterns = [keys] if isinstance(keys, str) else list(keys)
    stored = resolve(where, storage_options).one()
    try:
        contents = Contents(RecordReader(stored))
        values, config = contents.values(), contents.config()
    except CorruptError as error:
        raise stored.explain(error) from None
    record = contents.record
    overview = Overview(
        url=stored.url,
        step=record.step,
        attempt=record.attempt,
        epoch=record.epoch,
        created=record.created,
        world_size=record.world_size,
        size_bytes=record.size_bytes,
        metrics=jsonable(Checkpoint(stored).metrics),
        thinned=record.is_thinned,
        config=config,
        data=_positions(values),
        tensors=[describe(contents, key, held) for key, held in contents.tensors().items() if matches(key, patterns)],
        values={key: value for key, value in values.items() if matches(key, patterns)},
    )
    if patterns and not overview.tensors and not overview.values:
        example = next(iter(leaves([*contents.tensors(), *values])), "model/weight")
        raise NotFoundError(f"No key of {stored.url} matches {' or '.join(patterns)}. Keys look like {example}.")
    return overview


def describe(contents: Contents, key: str, held: Found) -> TensorInfo:
    entry = held.entry
    assert isinstance(entry, TensorEntry)
    split: tuple[int, ...] | None = (1,) * len(entry.shape)
    pieces = 1
    if entry.layout is not None and all(entry.shape):
        layout = contents.record.layouts[entry.layout]
        if isinstance(layout, Grid):
            split = tuple(sum(count for _, count in dim) for dim in layout.split)
            pieces = sum(count for _, count, _ in layout.ranks)
        else:
            split, pieces = None, len(layout.boxes)
    return TensorInfo(
        key=key,
        dtype=entry.dtype,
        shape=entry.shape,
        size_bytes=size_of(entry),
        pieces=pieces,
        split=split,
        per_rank=contents.is_varied(key),
        tied_to=None if held.key == key else held.key,
    )


def _positions(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Those of `Batches`, and of an imported llmq loader."""
    owners = [key.removesuffix("/seed") for key in values if key.endswith("/seed")]
    return {
        owner: {name: values[f"{owner}/{name}"] for name in _PLACE if f"{owner}/{name}" in values}
        for owner in owners
        if f"{owner}/position" in values or f"{owner}/chunk_index" in values
    }
