"""Persistent workers, whose seeds and random streams outlast an epoch. Those of validation count too."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sized
from dataclasses import dataclass, field
from typing import Any

import msgspec

from waypost.data import torch_loaders
from waypost.data.following import Follower, Open, worth_keeping
from waypost.data.tickets import WorkerReport


class StoredCrew(msgspec.Struct):
    """The workers of one loader, between two of its passes."""

    loader: str
    birth: bytes | None
    reports: dict[int, WorkerReport]
    is_reused: bool
    """They have served two passes, so the script does not build their loader anew for each."""


@dataclass
class _Crew:
    follower: Follower = field(default_factory=Follower)
    passes: int = 0


_crews: weakref.WeakKeyDictionary[Any, _Crew] = weakref.WeakKeyDictionary()
"""Of the process, since a loader's iterator keeps its follower."""


class Crews:
    def __init__(self) -> None:
        self._unclaimed: list[StoredCrew] = []
        self._older: weakref.WeakSet[Any] | None = weakref.WeakSet()
        self._known: weakref.WeakKeyDictionary[Any, _Crew] = weakref.WeakKeyDictionary()

    def follower_of(self, loader: Any, original: Open) -> Follower:
        """Before `loader` is opened. After a resume, this starts the workers that it had."""
        if (crew := self._known.get(loader)) is None:
            crew = self._known[loader] = _crews.setdefault(loader, _Crew())
            is_older, name = self._older is None or loader in self._older, _name_of(loader)
            fits = (each for each in self._unclaimed if each.loader == name and (is_older or each.is_reused))
            if stored := next(fits, None):
                self._unclaimed.remove(stored)
                if stored.birth or loader._iterator is None or torch_loaders.has_iterator_in_hand(loader):
                    torch_loaders.forget_iterator(loader)
                    crew.follower.start_workers(loader, original, stored.birth)
                crew.follower.send_back_to(stored.reports)
                crew.passes = 1 + stored.is_reused
        return crew.follower

    def opened(self, loader: Any) -> None:
        self._known[loader].passes += 1

    def of(self, loader: Any) -> StoredCrew | None:
        """None if its workers have yet to start."""
        crew = self._known[loader]
        if loader._iterator is None:
            return None
        kept = worth_keeping(crew.follower.reports, loader)
        reports = {worker: WorkerReport(worker, each.draws, each.counts) for worker, each in kept.items()}
        return StoredCrew(_name_of(loader), crew.follower.birth, reports, crew.passes > 1)

    def stored(self, in_a_pass: Iterable[tuple[Any, StoredCrew | None]]) -> list[StoredCrew]:
        """`in_a_pass` has the loaders that a resume will open again, each with its workers as they were before."""
        before = {id(loader): crew for loader, crew in in_a_pass}
        crews = [before[id(loader)] if id(loader) in before else self.of(loader) for loader in self._known]
        return [*filter(None, crews), *(each for each in self._unclaimed if each.is_reused or self._is_awaited(each))]

    def _is_awaited(self, stored: StoredCrew) -> bool:
        return self._older is None or any(_name_of(each) == stored.loader for each in self._older)

    def load(self, stored: list[StoredCrew], older: Iterable[Any] | None) -> None:
        """`older` are the loaders that exist by now. One that is built later is new, unless `older` is None."""
        for loader, crew in list(self._known.items()):
            if crew.follower.birth:
                torch_loaders.forget_iterator(loader)
                del _crews[loader]
        self._known.clear()
        self._unclaimed, self._older = list(stored), None if older is None else weakref.WeakSet(older)


def _name_of(loader: Any) -> str:
    """What tells a loader from the script's others, in every process."""
    dataset = loader.dataset
    length = len(dataset) if isinstance(dataset, Sized) and not torch_loaders.is_stream(dataset) else ""
    return f"{type(dataset).__name__} {length} {loader.num_workers}"
