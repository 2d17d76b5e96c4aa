"""What the random streams stood at, so that a loader can draw the same again after a resume."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import msgspec
import numpy as np
import torch

from waypost.device import Accelerator
from waypost.state.streams import Stream, global_streams, stream_of

T = TypeVar("T")
Draws: TypeAlias = dict[str, bytes]
"""By name, the states of some streams."""
Streams: TypeAlias = Mapping[str, Stream]

_TAPE_BYTES = 16 << 20
MOST_AHEAD = 3
"""How many batches may have been fetched but not consumed."""


def shared_streams(*, on_devices: bool = False) -> dict[str, Stream]:
    streams = global_streams(Accelerator.find(may_start=False) if on_devices else None)
    return {key.rpartition("/")[2]: stream for key, stream in streams.items()}


def own_streams(objects: Mapping[str, Any]) -> dict[str, Stream]:
    """Of the generators among `objects`, other than the global ones."""
    shared = map(id, (torch.default_generator, random.random.__self__, np.random.random.__self__))  # type: ignore[attr-defined]
    known = set(shared)
    return {path: stream for path, each in objects.items() if id(each) not in known and (stream := stream_of(each))}


def packed(state: Any) -> bytes:
    return state if type(state) is bytes else msgspec.json.encode(state)


def put(stream: Stream, data: bytes) -> None:
    state: Any = data if stream.kind.startswith("torch:") else msgspec.json.decode(data)
    stream.set((state[0], tuple(state[1]), state[2]) if stream.kind == "python" else state)


def take(streams: Streams) -> Draws:
    return {name: packed(stream.get()) for name, stream in streams.items()}


def give(streams: Streams, draws: Draws | None) -> None:
    for name, data in (draws or {}).items():
        if name in streams:
            put(streams[name], data)


@contextmanager
def undrawn(streams: Streams) -> Iterator[None]:
    """What the block draws does not count."""
    before = take(streams)
    try:
        yield
    finally:
        give(streams, before)


class Recording(msgspec.Struct):
    calls: int = 0
    draws: dict[int, Draws] = {}
    """By call, what the streams are to be set to before it."""
    has_gaps: bool = False


class Tape:
    """Makes a series of calls repeatable, though training draws from the same streams between them.

    It notes a stream only before a call that draws from it, and only if the last call left it elsewhere.
    """

    def __init__(self, streams: Streams, recording: Recording) -> None:
        """The calls that `recording` has are made under its draws."""
        self._streams, self._recorded, self.calls = streams, recording.calls, 0
        self._draws, self._has_gaps = dict(recording.draws), recording.has_gaps
        self._bytes = sum(map(_size, self._draws.values()))
        self._left: Draws = {}
        self._recent: deque[tuple[int, Draws]] = deque(maxlen=MOST_AHEAD + 1)

    def __call__(self, call: Callable[[], T]) -> T:
        number, self.calls = self.calls, self.calls + 1
        if number < self._recorded:
            give(self._streams, self._draws.get(number))
            if number >= self._recorded - MOST_AHEAD:
                self._recent.append((number, take(self._streams)))
            return call()
        self._recent.append((number, before := take(self._streams)))
        try:
            return call()
        finally:
            if (after := take(self._streams)) != before:
                self._note(number, before, after)

    def _note(self, number: int, before: Draws, after: Draws) -> None:
        drawn = {name: data for name, data in after.items() if data != before.get(name, data)}
        if moved := {name: before[name] for name in drawn if before[name] != self._left.get(name)}:
            self._draws[number] = moved
            self._bytes += _size(moved)
        self._left |= drawn
        while self._bytes > _TAPE_BYTES and (oldest := next((at for at in self._draws if 1 < at < number), None)):
            self._bytes -= _size(self._draws.pop(oldest))
            self._has_gaps = True

    def go_live(self) -> None:
        """What has not been replayed by now will not be."""
        self._recorded = min(self._recorded, self.calls)
        self._draws = {number: draws for number, draws in self._draws.items() if number < self._recorded}

    def recording(self, *, whole_from: int | None = None) -> Recording:
        """The last calls, from `whole_from` on, get all streams: the batch that is loaded next draws from them too."""
        whole = {at: draws for at, draws in self._recent if whole_from is not None and at >= whole_from}
        return Recording(self.calls, self._draws | whole, self._has_gaps)


def _size(draws: Draws) -> int:
    return sum(map(len, draws.values()))
