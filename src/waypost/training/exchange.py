"""What the other ranks tell the first: how long their own work takes, and the metrics that only they observe.

They leave it in the job's store every few seconds, and nobody waits for anybody.
"""

from __future__ import annotations

import socket
import time
from collections import deque
from contextlib import suppress

import msgspec
import xxhash

from waypost import events
from waypost.cluster.board import Board
from waypost.cluster.groups import Ranks
from waypost.errors import Preempted
from waypost.event_stream import EventStream
from waypost.parallel import Task
from waypost.training.recorder import Recorder, as_numbers
from waypost.training.stragglers import Judge, Timer, Work

_EVERY_S, _EVERY_RANK_S = 1.0, 0.01
_CLOSING_S = 2.0


class _Post(msgspec.Struct, array_like=True):
    rank: int
    host: str
    span: int
    """How often its sender had resumed or rolled back. What it says of an earlier history is void."""
    works: list[Work]
    metrics: list[tuple[int, dict[str, float | None]]]


class _Mailbox:
    def __init__(self, board: Board, key: str) -> None:
        self._board, self._key = board, key
        self._taken: deque[_Post] = deque()
        self._taking: Task | None = None
        self._posted_before = 0

    def post(self, post: _Post) -> None:
        key = f"{self._key}/{self._board.values.add(f'{self._key}/posted', 1)}"
        self._board.values.set(key, self._board.pack(msgspec.msgpack.encode(post), f"{key}/part")[0])

    def collect(self, wait_s: float) -> list[_Post]:
        """For one rank. A thread fetches the posts, since those of a thousand ranks would hold up its training."""
        if self._taking:
            self._taking.wait(wait_s)
        if not (self._taking and self._taking.is_running):
            self._taking = Task("waypost-posts", self._take, daemon=True)
            self._taking.wait(wait_s)
        return [self._taken.popleft() for _ in range(len(self._taken))]

    def close(self) -> None:
        """A thread that returns from torch while Python shuts down would abort the process."""
        if self._taking:
            self._taking.wait(_CLOSING_S)

    def _take(self) -> None:
        values = self._board.values
        with suppress(RuntimeError):
            posted, taken = (values.add(f"{self._key}/{name}", 0) for name in ("posted", "taken"))
            overdue, self._posted_before = self._posted_before, posted
            for number in range(taken + 1, posted + 1):
                is_there = self._board.has(key := f"{self._key}/{number}")
                if not is_there and number > overdue:  # If it was missing last time too, its sender was interrupted.
                    return
                values.add(f"{self._key}/taken", 1)
                if is_there:
                    data, parts = self._board.unpack(values.get(key))
                    self._board.delete([key, *parts])
                    self._taken.append(msgspec.msgpack.decode(data, type=_Post))

    def is_mine(self, metric: str, rank: int) -> bool:
        """Of all the ranks that observe a metric, one sends it."""
        return self._board.values.compare_set(f"{self._key}/metric/{metric}", b"", b"%d" % rank) == b"%d" % rank


class Exchange:
    """A listener on every rank. A store that has gone only ends the telling."""

    def __init__(self, ranks: Ranks, stream: EventStream, recorder: Recorder) -> None:
        self._ranks, self._stream, self._recorder = ranks, stream, recorder
        self._mailbox: _Mailbox | None = None
        self._timer: Timer | None = None
        self._span, self._next = 0, 0.0
        self._is_alone = self._is_between_steps = False
        self._works: deque[tuple[int, Work]] = deque()
        self._metrics: list[tuple[int, dict[str, float | None]]] = []
        self._sends: dict[str, bool] = {}
        """For each metric that this rank has observed, whether its values are the ones for the journal."""

    def __call__(self, event: events.Event) -> None:
        if self._is_alone:
            return
        with suppress(RuntimeError):
            match event:
                case events.StepDone(step):
                    if timer := self._timer or self._begin():
                        timer.stepped(step)
                    self._is_between_steps = True
                case events.SaveRequested() if self._timer or self._begin():
                    self._next = 0.0
                case events.Observed(step, metrics) if self._mailbox:
                    self._observed(self._mailbox, step, as_numbers(metrics))
                case events.Waiting() if self._is_between_steps:  # For the last save, after which a rank may exit.
                    self._exchange()
                case events.StepSettled():
                    self._is_between_steps = False
                    if time.monotonic() > self._next:
                        self._exchange()
                case events.RestoreBegan():
                    self._pause()
                    self._span += 1
                case events.Closed(error):
                    self._is_between_steps = False
                    if event.rank == 0 and isinstance(error, Preempted | None) and self._ranks.size > 1:
                        self._exchange(_CLOSING_S)
                    self._pause()

    def _begin(self) -> Timer | None:
        (channel, members), span = self._ranks.job(), self._span
        self._is_alone = channel.board is None
        if channel.board and channel.welcome:
            run = xxhash.xxh3_64_hexdigest(self._stream.run.encode(errors="replace"))
            self._mailbox = _Mailbox(channel.board, f"{channel.welcome.session}/posts/{run}")
            self._rank, self._judge, self._every_s = (
                channel.rank,
                Judge(members),
                max(_EVERY_S, len(members) * _EVERY_RANK_S),
            )
            self._timer = Timer(lambda work: self._works.append((span, work)), lambda: self._stream.is_stalling)
        return self._timer

    def _pause(self) -> None:
        if self._timer:
            self._timer.stop()
        if self._mailbox:
            self._mailbox.close()
        self._timer, self._mailbox, self._metrics = None, None, []

    def _observed(self, mailbox: _Mailbox, step: int, values: dict[str, float | None]) -> None:
        for name in values:
            if name not in self._sends and self._recorder.keeps(name):
                self._sends[name] = self._rank == 0 or mailbox.is_mine(name, self._rank)
        if self._rank and (own := {name: value for name, value in values.items() if self._sends.get(name)}):
            self._metrics.append((step, own))

    def _exchange(self, wait_s: float = 0.0) -> None:
        if self._mailbox is None:
            return
        self._next = time.monotonic() + (self._every_s if self._rank else _EVERY_S)
        works = [work for span, work in (self._works.popleft() for _ in range(len(self._works))) if span == self._span]
        own, self._metrics = _Post(self._rank, socket.gethostname(), self._span, works, self._metrics), []
        if self._rank == 0:
            for post in [own, *self._mailbox.collect(wait_s)]:
                self._hear(post)
        elif own.works or own.metrics:
            self._mailbox.post(own)

    def _hear(self, post: _Post) -> None:
        if post.span != self._span:
            return
        for step, values in post.metrics:
            self._recorder.measured(step, {name: value for name, value in values.items() if name not in self._sends})
        for work in post.works:
            for found in self._judge.hear(post.rank, post.host, work):
                self._stream.emit(found)
