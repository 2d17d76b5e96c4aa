"""A word with the workers of a `DataLoader` that the script has built.

A *ticket* goes to a worker in place of a batch's indices, and an *answer* comes back in place of the batch. The answer
says where the worker's random streams stand, and a ticket can put them back there. So the data set, the collate
function and the workers' start stay as the script made them.
"""

from __future__ import annotations

import copy
import functools
from typing import Any, NamedTuple

import msgspec
from torch.utils.data import get_worker_info

from waypost.data import draws, torch_loaders
from waypost.data.draws import Draws
from waypost.state.markers import is_stateful
from waypost.state.reach import attributes_of, reachable

_LOOK_EVERY = 256


class WorkerReport(msgspec.Struct):
    """Where one worker stood after a batch. A loader without workers counts as having one."""

    worker: int
    draws: Draws = {}
    counts: dict[str, int] = {}
    """The whole numbers among the attributes of the worker's copy of the data set."""
    has_ended: bool = False
    state: Any = None
    """That of a stream, and that of its iterator, if either has one."""


class Ticket(NamedTuple):
    indices: Any
    number: int | None
    """None for a blank, which loads nothing and only takes a worker's turn."""
    wants_state: bool = False
    go_back_to: WorkerReport | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, tuple(self)


class Answer(NamedTuple):
    batch: Any
    number: int | None
    report: WorkerReport | None


def _arrive(*fields: Any) -> Ticket:
    _serve_tickets()
    return Ticket(*fields)


@functools.cache
def _serve_tickets() -> None:
    """In a worker, when the first ticket is unpickled there."""
    desk = Desk()

    def serving(fetch: Any) -> Any:
        def serve(fetcher: Any, index: Any) -> Any:
            load = functools.partial(fetch, fetcher)
            return desk.answer(fetcher, load, index) if type(index) is Ticket else load(index)

        return serve

    for kind in torch_loaders.FETCHERS:
        kind.fetch = serving(kind.fetch)


class Desk:
    """Answers the tickets of one worker, or of a loader without workers."""

    def __init__(self, *, is_worker: bool = True) -> None:
        info = get_worker_info() if is_worker else None
        self._worker, self._is_worker, self._answered = info.id if info else 0, is_worker, 0
        self._streams = draws.shared_streams() if is_worker else {}
        self._at_first: Draws | None = None
        """A stream that still stands there needs no report: the worker's seed brings it back."""

    def answer(self, fetcher: Any, load: Any, ticket: Ticket) -> Answer:
        is_stream = torch_loaders.is_stream(fetcher.dataset)
        if self._at_first is None:
            self._at_first = {} if is_stream else draws.take(self._streams)
        if ticket.go_back_to:
            self._go_back(fetcher, ticket.go_back_to, is_stream=is_stream)
        if ticket.number is None:
            return Answer(None, None, None)
        had_ended = is_stream and fetcher.ended
        try:
            batch, number = load(ticket.indices), ticket.number
        except StopIteration:
            if had_ended or not is_stream:
                raise
            fetcher.ended = True  # One last report, since a stream may draw or count as it ends.
            return Answer(None, None, self._report(fetcher, ticket, is_stream=True))
        return Answer(batch, number, self._report(fetcher, ticket, is_stream=is_stream))

    def _report(self, fetcher: Any, ticket: Ticket, *, is_stream: bool) -> WorkerReport | None:
        if not (self._is_worker or is_stream):
            return None
        report = WorkerReport(self._worker, has_ended=is_stream and fetcher.ended)
        if self._is_worker:
            if self._answered % _LOOK_EVERY == 0:
                self._look(fetcher)
            self._answered += 1
            at_first = self._at_first or {}
            report.draws = {name: at for name, at in draws.take(self._streams).items() if at != at_first.get(name)}
            report.counts = counts_of(fetcher.dataset)
        if ticket.wants_state and is_stream and any(map(is_stateful, holders := _holders(fetcher))):
            report.state = copy.deepcopy([each.state_dict() if is_stateful(each) else None for each in holders])
        return report

    def _look(self, fetcher: Any) -> None:
        roots = {"dataset": fetcher.dataset, "collate_fn": fetcher.collate_fn}
        self._streams |= draws.own_streams(reachable(roots, torch_loaders.may_draw))

    def _go_back(self, fetcher: Any, report: WorkerReport, *, is_stream: bool) -> None:
        dataset = fetcher.dataset
        if self._is_worker:
            self._look(fetcher)
            if report.draws.keys() - self._streams.keys():  # A generator that is made with the first sample.
                torch_loaders.load_a_sample(dataset)
                self._look(fetcher)
        if report.state is None:
            draws.give(self._streams, report.draws)
            for name, count in report.counts.items():
                setattr(dataset, name, count)
            if is_stream:
                fetcher.dataset_iter = iter(dataset)
        else:
            torch_loaders.go_to(fetcher, *copy.deepcopy(report.state))
            draws.give(self._streams, report.draws)
        if is_stream:
            fetcher.ended = report.has_ended


def _holders(fetcher: Any) -> tuple[Any, Any]:
    return fetcher.dataset, None if fetcher.dataset_iter is fetcher.dataset else fetcher.dataset_iter


def counts_of(dataset: Any) -> dict[str, int]:
    return {name: value for name, value in attributes_of(dataset).items() if type(value) is int}
