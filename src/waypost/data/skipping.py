"""Going straight to a batch of a torch loader, without loading those before it."""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from waypost.data import resizing, torch_loaders
from waypost.data.draws import MOST_AHEAD, Recording, Streams, Tape
from waypost.data.following import Follower, worth_keeping
from waypost.data.tickets import Answer, Ticket, WorkerReport
from waypost.state.kinds.loaders import loses_its_buffer


class Bookmark(msgspec.Struct):
    """A loader after some batches."""

    batches: int
    """Of the sampler's, counted from its first. With `in_order=False`, some later ones have come `early`."""
    early: list[int] = []
    last: tuple[int, list[int]] | None = None
    """The number and the indices of the last batch, which show whether the sampler draws the same order again."""
    next_worker: int = 0
    reports: dict[int, WorkerReport] = {}
    sampler: Recording = msgspec.field(default_factory=Recording)


class _Mark(NamedTuple):
    received: int
    batches: int
    early: frozenset[int]
    last: tuple[int, Any] | None
    next_worker: int
    reports: dict[int, WorkerReport]


class Skipping:
    """The route of one pass. It marks where the loader stands after each batch, and can begin at a bookmark."""

    def __init__(self, loader: Any, streams: Streams, received: int, start: Bookmark | None) -> None:
        self._loader = weakref.proxy(loader)  # In a cycle with its iterator, its workers would be slow to end.
        self._start, self._is_stream = start, torch_loaders.is_stream(loader.dataset)
        self._wants_state = self._is_stream and not loses_its_buffer(loader.dataset)
        self.follower, self._has_begun = Follower(), False
        self._has_state = start is not None
        self._blanks = 0 if start is None else start.next_worker if loader.num_workers else 1
        """They give the next batch to the worker whose turn it was. Without workers, one has the sampler catch up."""
        self.shuffle: bytes | None = None
        start = start or Bookmark(0)
        self.tape, self._sent = Tape(streams, start.sampler), dict[int, Any]()
        first = _Mark(received, start.batches, frozenset(start.early), start.last, start.next_worker, start.reports)
        self._marks = deque([first], maxlen=MOST_AHEAD + 1)

    def take_over(self, follower: Follower) -> None:
        self.follower, follower.route = follower, self
        follower.reports = {
            worker: WorkerReport(worker, each.draws, each.counts) for worker, each in follower.reports.items()
        }
        if self._start:
            follower.send_back_to(self._start.reports)

    def tickets(self, indices: Iterator[Any]) -> Iterator[Ticket]:
        start = self._start or Bookmark(0)
        for number in itertools.count():
            if number == start.batches:
                yield from [Ticket(None, None)] * self._blanks
            try:
                batch = self.tape(indices.__next__ if number else lambda: self._first_of(indices))
            except StopIteration:
                if number < start.batches:
                    raise resizing.OtherOrderError from None
                return
            if start.last and start.last[0] == number and _as_numbers(batch) != start.last[1]:
                raise resizing.OtherOrderError
            if number >= start.batches and number not in start.early:
                self._sent[number] = batch
                yield Ticket(batch, number, self._wants_state)

    def _first_of(self, indices: Iterator[Any]) -> Any:
        self.shuffle = resizing.shuffle_of(self._loader)
        return next(indices)

    def receive(self, fetch: Callable[[], Answer]) -> Any:
        """After a resume, the first batch is None. So wrappers that fetch ahead are filled, as they were."""
        if self._start and not self._has_begun:
            self._has_begun = True
            for _ in range(self._blanks):
                fetch()
            return None
        while (answer := fetch()).number is None:
            pass
        mark, number = self._marks[-1], answer.number
        batches, early = mark.batches, mark.early
        if self._is_stream or (number == batches and not early):
            batches += 1
        else:
            early |= {number}
            while batches in early:
                batches, early = batches + 1, early - {batches}
        self._has_state = bool(answer.report and answer.report.state)
        turn = (answer.report.worker + 1) % max(1, self._loader.num_workers) if answer.report else 0
        last = number, self._sent.pop(number)
        self._marks.append(_Mark(mark.received + 1, batches, early, last, turn, dict(self.follower.reports)))
        return answer.batch

    def bookmark(self, consumed: int) -> Bookmark | None:
        """None if a resume has to load those batches again."""
        mark = next((each for each in self._marks if each.received == consumed), None)
        if mark is None or not self.goes_straight:
            return None
        indices = None if self._is_stream or mark.last is None else _as_numbers(mark.last[1])
        reports = worth_keeping(mark.reports, self._loader).items()
        return Bookmark(
            mark.batches,
            sorted(mark.early),
            (mark.last[0], indices) if mark.last and indices is not None else None,
            mark.next_worker,
            {worker: each for worker, each in reports if each.state or not self._is_stream},
            self.tape.recording(whole_from=None if self._loader.num_workers else mark.batches),
        )

    @property
    def goes_straight(self) -> bool:
        """Of a stream, that is known once it has served a batch."""
        return not self._is_stream or self._has_state


def _as_numbers(indices: Any) -> list[int] | None:
    try:
        numbers = np.asarray(indices)
    except (TypeError, ValueError, RuntimeError):
        return None
    return numbers.reshape(-1).tolist() if numbers.dtype.kind in "iu" else None
