"""The one way in which a saved state is read, whether it lies in a run, a tier, a peer or a foreign file."""

from __future__ import annotations

import heapq
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import msgspec

from waypost.errors import CorruptError
from waypost.format.keys import OWN_ITEM
from waypost.format.layout import Box, Runs, from_runs, in_runs
from waypost.format.record import AliasEntry, Copy, Entry, Holders, TensorEntry, ValueEntry, VariedEntry
from waypost.format.shard_reader import Shortcut
from waypost.format.values import Tree

if TYPE_CHECKING:
    import torch


class Found(msgspec.Struct, frozen=True, gc=False):
    """One stored tensor or value. `key` is where its bytes are, which for an alias is another key."""

    key: str
    entry: TensorEntry | ValueEntry
    rank: int | None
    """The rank whose shard holds it whole, if one does."""


class ValueReader(ABC):
    """The entries and the plain values of one saved state. Reading them needs no torch."""

    url: str
    step: int
    world_size: int
    entries: Mapping[str, Entry]
    per_rank: Mapping[str, Sequence[Holders]]

    @abstractmethod
    def value(self, found: Found) -> Tree:
        """A value's tree, verified."""

    @cached_property
    def children(self) -> dict[str, list[str]]:
        """The names directly below each key. The items are below ""."""
        children: dict[str, list[str]] = {}
        for key in self.entries:
            parent, _, name = key.rpartition("/")
            children.setdefault(parent, []).append(name)
        return children

    @property
    def items(self) -> list[str]:
        """The keys of the user's items."""
        return [item for item in self.children.get("", ()) if item != OWN_ITEM]


class StateReader(ValueReader):
    """All of one saved state: also any box of its tensors."""

    created = ""
    is_remote = False
    """Whether ranks that want the same bytes should fetch them once, and pass them on."""
    loading_ranks = 1
    """How many are reading it together."""
    is_thinned = False
    optional: Collection[str] = ()
    """Live keys that such a state is not meant to have, such as tables that the model computes."""
    excused: Collection[str] = ()
    """Keys that may be missing or extra, with a warning, because the program that wrote it lets them be."""
    moved: Collection[str] = ()
    """The keys that have been renamed."""
    hidden: Collection[str] = ()
    """Those that are stored, but have been left out."""

    @property
    @abstractmethod
    def bytes_read(self) -> int: ...

    @abstractmethod
    def prepare(self, found: Found, box: Box) -> Any:
        """Find a box of a tensor, and check that it is there. The result is for `read`."""

    def prepare_all(self, founds: Sequence[Found], box: Box) -> list[Any]:
        """`prepare`, for tensors that have one entry and one rank."""
        return [self.prepare(found, box) for found in founds]

    @abstractmethod
    def read(self, reads: Sequence[tuple[Any, torch.Tensor]], shortcuts: Mapping[str, Shortcut] | None = None) -> None:
        """Fill each tensor with its prepared box, verified, and cast if its dtype is another."""

    def renamed(self, key: str) -> str | None:
        """What the load calls a key that a stored value names. None if it leaves that out."""
        return key

    def shared_reads(self, reads: Sequence[tuple[Any, torch.Tensor]]) -> dict[str, bytes]:
        """For each part that could take a shortcut, a digest that is equal on the ranks that read it alike."""
        return {}

    def usage(self, taken: Collection[str]) -> dict[str, bool]:
        """Whether each stored key is used by a rank that takes `taken`. The keys are the same on all ranks."""
        return {key: key in taken for key in self.entries}


def follow(source: ValueReader, key: str) -> tuple[str, TensorEntry | ValueEntry | VariedEntry]:
    """The entry at `key`, through an alias, and its own key."""
    entry = source.entries.get(key)
    if entry is None:
        raise CorruptError(f"The record of {source.url} is malformed: it lacks {key!r}.")
    if isinstance(entry, AliasEntry):
        key, entry = entry.of, source.entries[entry.of]
    assert not isinstance(entry, AliasEntry)
    return key, entry


def _is_shared(entry: TensorEntry | ValueEntry) -> bool:
    """Whether the ranks of a copy hold one thing, rather than each its own."""
    if isinstance(entry, ValueEntry):
        return bool(entry.json) or entry.rank is not None
    return entry.rank is not None or entry.layout is not None or not all(entry.shape)


def _found_in(key: str, entry: TensorEntry | ValueEntry, rank: int) -> Found:
    """What `rank`, one of the ranks of a copy, held."""
    return Found(key, entry, entry.rank if _is_shared(entry) else rank)


def held_by(source: ValueReader, key: str, rank: int | None, peers: Sequence[int] = ()) -> Found | None:
    """What `rank` saved under `key`. None if the ranks differed, and it was none of them or differed from `peers`."""
    key, entry = follow(source, key)
    if not isinstance(entry, VariedEntry):
        return Found(key, entry, entry.rank)
    for copy in entry.copies:
        if rank is not None and in_runs(rank, copy.ranks):
            agree = len(peers) < 2 or (_is_shared(copy.entry) and all(in_runs(peer, copy.ranks) for peer in peers))
            return _found_in(key, copy.entry, rank) if agree else None
    return None


def variants(source: ValueReader, key: str) -> Iterator[tuple[int, Found]]:
    """Each different thing that the ranks held under `key`, with the lowest rank that held it, in that order."""
    key, entry = follow(source, key)
    if not isinstance(entry, VariedEntry):
        return iter([(0, Found(key, entry, entry.rank))])

    def of(copy: Copy) -> Iterator[tuple[int, Found]]:
        ranks = [lowest(copy.ranks)] if _is_shared(copy.entry) else sorted(from_runs(copy.ranks))
        return ((rank, _found_in(key, copy.entry, rank)) for rank in ranks)

    return heapq.merge(*map(of, entry.copies), key=itemgetter(0))


def first_held(source: ValueReader, key: str) -> Found:
    """What the lowest rank that had `key` saved there."""
    return next(variants(source, key))[1]


def lowest(ranks: Runs) -> int:
    return min(min(first, first + (count - 1) * stride) for first, count, stride in ranks)


def holders(source: ValueReader, key: str) -> list[int]:
    """The saved ranks that had a value which says whose it is, and so was equal on no two."""
    entry = follow(source, key)[1]
    if isinstance(entry, VariedEntry):
        return sorted(rank for copy in entry.copies for rank in from_runs(copy.ranks))
    return [entry.rank or 0]
