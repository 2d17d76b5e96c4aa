"""What a load reads from: Waypost's shards, or anything else that can serve boxes of named tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import msgspec
import torch

from waypost.format.layout import Box, Runs, from_runs
from waypost.format.record import AliasEntry, Entry, Holders, TensorEntry, ValueEntry, VariedEntry
from waypost.format.values import Tree


class Found(msgspec.Struct, frozen=True, gc=False):
    """One stored tensor or value. `key` is where its bytes are, which for an alias is another key."""

    key: str
    entry: TensorEntry | ValueEntry
    rank: int | None
    """The rank whose shard holds it whole, if one does."""


class StateReader(Protocol):
    @property
    def url(self) -> str: ...
    @property
    def step(self) -> int: ...
    @property
    def world_size(self) -> int: ...
    @property
    def entries(self) -> Mapping[str, Entry]: ...
    @property
    def per_rank(self) -> Mapping[str, Sequence[Holders]]: ...

    def value(self, found: Found) -> Tree:
        """A value's tree, verified."""

    def prepare(self, found: Found, box: Box) -> Any:
        """Find a box of a tensor, and check that it is there. The result is for `read`."""

    def read(self, reads: Sequence[tuple[Any, torch.Tensor]]) -> None:
        """Fill each tensor with its prepared box, verified, and cast if its dtype is another."""


def follow(source: StateReader, key: str) -> tuple[str, TensorEntry | ValueEntry | VariedEntry]:
    """The entry at `key`, through an alias, and its own key."""
    entry = source.entries[key]
    if isinstance(entry, AliasEntry):
        key, entry = entry.of, source.entries[entry.of]
    assert not isinstance(entry, AliasEntry)
    return key, entry


def is_shared(entry: TensorEntry | ValueEntry) -> bool:
    """Whether the ranks of a copy hold one thing, rather than each its own."""
    if isinstance(entry, ValueEntry):
        return bool(entry.json) or entry.rank is not None
    return entry.rank is not None or entry.layout is not None or not all(entry.shape)


def found_in(key: str, entry: TensorEntry | ValueEntry, rank: int) -> Found:
    """What `rank`, one of the ranks of a copy, held."""
    return Found(key, entry, entry.rank if is_shared(entry) else rank)


def variants(source: StateReader, key: str) -> Iterator[Found]:
    """Each different thing that the ranks held under `key`, the lowest rank's first."""
    key, entry = follow(source, key)
    if not isinstance(entry, VariedEntry):
        yield Found(key, entry, entry.rank)
        return
    for copy in sorted(entry.copies, key=lambda each: lowest(each.ranks)):
        ranks = [lowest(copy.ranks)] if is_shared(copy.entry) else sorted(from_runs(copy.ranks))
        yield from (found_in(key, copy.entry, rank) for rank in ranks)


def lowest(ranks: Runs) -> int:
    return min(min(first, first + (count - 1) * stride) for first, count, stride in ranks)


def holders(source: StateReader, key: str) -> list[int]:
    """The saved ranks that had a value which says whose it is, and so was equal on no two."""
    entry = follow(source, key)[1]
    if isinstance(entry, VariedEntry):
        return sorted(rank for copy in entry.copies for rank in from_runs(copy.ranks))
    return [entry.rank or 0]
