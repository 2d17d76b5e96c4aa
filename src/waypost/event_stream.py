"""The one stream of events, from which the log, the journal, the supervisor, plugins and scripts learn of progress."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from waypost.event_log import write_log
from waypost.events import Event, Stalled

Listener: TypeAlias = Callable[[Event], None]
"""Is called at once, on whichever thread the event happens. It must not raise."""

_everywhere: list[Listener] = []
_excused = threading.local()


def stall_clock() -> float:
    """This thread's seconds, less those in which it waited for a GPU to do the training that it had queued.

    A script runs ahead of its GPU. By the wall clock, a save would be charged for most of the step before it.
    """
    return time.monotonic() - getattr(_excused, "seconds", 0.0)


@contextmanager
def stall_clock_stopped() -> Iterator[None]:
    stopped_at = stall_clock()
    yield
    _excused.seconds = time.monotonic() - stopped_at


def subscribe(listener: Listener) -> None:
    """Listen to all the runs of this process."""
    _everywhere.append(listener)


class EventStream:
    """One rank's events about one run."""

    def __init__(self, run: str, rank: Callable[[], int]) -> None:
        self.run, self._rank = run, rank
        self.listeners: list[Listener] = [write_log]
        self.trainer = threading.get_ident()
        """The thread that trains."""
        self.is_stalling = False

    def emit(self, event: Event) -> None:
        event.run, event.rank, event.time = self.run, self._rank(), time.time()
        for listener in (*self.listeners, *_everywhere):
            listener(event)

    @contextmanager
    def stalling(self, *, is_outermost: bool = False) -> Iterator[None]:
        """Around what training waits for. It does nothing inside another, or on another thread."""
        if is_outermost:  # Whatever an interrupt has left of the last.
            self.trainer = threading.get_ident()
        elif self.is_stalling or threading.get_ident() != self.trainer:
            yield
            return
        began = stall_clock()
        try:
            self.is_stalling = True
            yield
        finally:
            self.is_stalling = False
            self.emit(Stalled(stall_clock() - began))
