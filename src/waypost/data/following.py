"""Following the iterators of a script's own loaders, by handing out tickets in place of their indices."""

from __future__ import annotations

import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from waypost.data import draws, torch_loaders
from waypost.data.tickets import Answer, Desk, Ticket, WorkerReport, counts_of
from waypost.state.streams import Stream, stream_of

Open = Callable[[Any], Any]
"""A loader's `__iter__`."""

_openers: list[tuple[int, Callable[[Any, Open], Any]]] = []
_hooked: set[type] = set()
os.register_at_fork(after_in_child=_openers.clear)


def intercept(opener: Callable[[Any, Open], Any]) -> None:
    """Until `release`, `opener` stands in for `iter()` of any loader on this thread, behind whatever wrappers."""
    _openers.append((threading.get_ident(), opener))
    for kind in set(torch_loaders.loader_classes()) - _hooked:
        _hooked.add(kind)
        kind.__iter__ = _intercepted(kind.__iter__)


def release(opener: Callable[[Any, Open], Any]) -> None:
    _openers[:] = [each for each in _openers if each[1] != opener]


def _intercepted(original: Open) -> Open:
    @functools.wraps(original)
    def opening(loader: Any) -> Any:
        if _openers and _openers[-1][0] == threading.get_ident():
            return _openers[-1][1](loader, original)
        return original(loader)

    return opening


class Itinerary(Protocol):
    """What one pass over a loader does otherwise than handing out every index."""

    def tickets(self, indices: Iterator[Any]) -> Iterator[Ticket]: ...

    def receive(self, fetch: Callable[[], Answer]) -> Any: ...


class Follower:
    """Of one loader. It must not hold the loader or its iterator, whose workers end when those are dropped."""

    def __init__(self) -> None:
        self.route: Itinerary | None = None
        self.reports: dict[int, WorkerReport] = {}
        """By worker, as of the last batch that was received."""
        self.birth: bytes | None = None
        """The generator that gave the workers their seeds, as it was before that."""
        self.is_silent = False
        """The sampler seems to have run out."""
        self._to_send: dict[int, WorkerReport] = {}
        self._seeder: Stream | None = None

    def send_back_to(self, reports: dict[int, WorkerReport]) -> None:
        """With the first tickets of the next pass."""
        self.reports, self._to_send = self.reports | reports, self._to_send | reports

    def open(self, loader: Any, original: Open) -> Any:
        torch_loaders.LOADER.require(loader)
        sampler, kept = _Tickets(self, loader._index_sampler), loader._iterator if is_persistent(loader) else None
        self.is_silent = False
        if kept is None:
            self._seeder = _seeder_of(loader)
        else:
            kept._index_sampler = sampler
        with torch_loaders.with_attributes(loader, **{torch_loaders.sampler_name(loader): sampler}):
            iterator = original(loader)
        torch_loaders.ITERATOR.require(iterator)
        if not loader.num_workers:
            iterator._dataset_fetcher = _OwnFetcher(iterator._dataset_fetcher)
        iterator._next_data = functools.partial(self._next_data, weakref.ref(iterator))
        return iterator

    def start_workers(self, loader: Any, original: Open, birth: bytes | None) -> None:
        """As they were started in an earlier epoch: with the same seeds, and at no cost to any stream now."""
        seeder = {"": _seeder_of(loader)}
        with draws.undrawn(seeder), torch_loaders.with_attributes(loader, **{torch_loaders.sampler_name(loader): ()}):
            draws.give(seeder, {"": birth} if birth else None)
            original(loader)
        self.birth = birth

    def each_ticket(self, sampler: Any) -> Iterator[Ticket]:
        indices = iter(sampler)
        if seeder := self._seeder:  # torch draws the workers' seed right after this.
            self._seeder, self.birth = None, draws.packed(seeder.get())
        return self._with_reports(indices)

    def _with_reports(self, indices: Iterator[Any]) -> Iterator[Ticket]:
        tickets = self.route.tickets(indices) if self.route else map(Ticket, indices, itertools.count())
        to_send, self._to_send = self._to_send, {}
        for turn in itertools.count():
            if self.is_silent or ((ticket := next(tickets, None)) is None and not to_send):
                return
            ticket = ticket or Ticket(None, None)
            yield ticket._replace(go_back_to=to_send.pop(turn, None)) if to_send else ticket

    def _next_data(self, iterator: weakref.ref[Any]) -> Any:
        fetch = functools.partial(self._fetch, iterator())
        if self.route:
            return self.route.receive(fetch)
        while (answer := fetch()).number is None:
            pass
        return answer.batch

    def _fetch(self, iterator: Any) -> Answer:
        answer: Answer = type(iterator)._next_data(iterator)
        if answer.report:
            self.reports[answer.report.worker] = answer.report
        return answer


def worth_keeping(reports: dict[int, WorkerReport], loader: Any) -> dict[int, WorkerReport]:
    """Without the counts that are as in the script's own data set, which may be given other settings later."""
    own = counts_of(loader.dataset).items()
    return {
        worker: WorkerReport(worker, each.draws, dict(each.counts.items() - own), each.has_ended, each.state)
        for worker, each in reports.items()
    }


def is_persistent(loader: Any) -> bool:
    return bool(loader.persistent_workers and loader.num_workers)


def _seeder_of(loader: Any) -> Stream:
    stream = stream_of(loader.generator or torch.default_generator)
    assert stream is not None
    return stream


class _Tickets:
    def __init__(self, follower: Follower, sampler: Any) -> None:
        self._follower, self._sampler = follower, sampler

    def __iter__(self) -> Iterator[Ticket]:
        return self._follower.each_ticket(self._sampler)

    def __len__(self) -> int:
        return len(self._sampler)


class _OwnFetcher:
    """For a loader without workers."""

    def __init__(self, fetcher: Any) -> None:
        self._fetcher, self._desk = fetcher, Desk(is_worker=False)

    def fetch(self, ticket: Ticket) -> Answer:
        return self._desk.answer(self._fetcher, self._fetcher.fetch, ticket)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)
