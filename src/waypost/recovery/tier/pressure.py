"""Giving the snapshots' memory back when the job needs it, which may be in the middle of a step."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress

from waypost.parallel import Latch, Task

_WORTH_BYTES = 1 << 20
_FASTEST_GROWTH_BYTES_S = 4e9
_SHORTEST_S, _LONGEST_S = 0.02, 1.0


class PressureWatch:
    """A thread that looks the more often, the nearer the job is to needing the memory."""

    def __init__(self, relieve: Callable[[], float]) -> None:
        """`relieve` is a method that gives back what it must, and returns the `slack_bytes` that it found."""
        self._relieve = weakref.WeakMethod(relieve)  # type: ignore[arg-type, unused-ignore]
        self._running: tuple[Task, Latch] | None = None

    def start(self, held_bytes: int) -> None:
        if held_bytes >= _WORTH_BYTES and self._running is None:
            stop = Latch()
            self._running = Task("waypost-pressure", lambda: self._watch(stop), daemon=True), stop
            self._running[0].start()

    def _watch(self, stop: Latch) -> None:
        while not stop.is_set and (relieve := self._relieve()):
            slack_bytes = float("inf")
            with suppress(OSError):
                slack_bytes = relieve()
            del relieve
            stop.wait(min(max(slack_bytes / _FASTEST_GROWTH_BYTES_S, _SHORTEST_S), _LONGEST_S))

    def stop(self) -> None:
        running, self._running = self._running, None
        if running:
            running[1].set()
