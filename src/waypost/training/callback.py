"""`on_event=`: handing events to the script."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable

from waypost import events
from waypost.event_stream import EventStream

log = logging.getLogger("waypost")

_PUBLIC = frozenset(getattr(events, name) for name in events.__all__)


def check_callback(function: object) -> None:
    if function is not None and not callable(function):
        raise TypeError(f"on_event must be a function of one event, not {function!r}.")


class Callback:
    """Calls `function` on the training thread, and only when Waypost is about to hand that back to the script.

    On a save's own thread, a function that waited for the save, or loaded it, would wait for itself.
    """

    def __init__(self, function: Callable[[events.Event], object], stream: EventStream) -> None:
        self._function, self._stream = function, stream
        self._waiting: deque[events.Event] = deque()
        self._is_calling = False
        self._has_failed_on: set[type] = set()

    def __call__(self, event: events.Event) -> None:
        if type(event) in _PUBLIC:
            self._waiting.append(event)
        elif isinstance(event, events.Closed) or (
            isinstance(event, events.Stalled) and threading.get_ident() == self._stream.trainer
        ):
            self._deliver()

    def _deliver(self) -> None:
        if self._is_calling:
            return
        try:
            self._is_calling = True
            while self._waiting:
                self._call(self._waiting.popleft())
        finally:
            self._is_calling = False

    def _call(self, event: events.Event) -> None:
        try:
            self._function(event)
        except Exception:  # A dashboard that is down must not end the job.
            if type(event) not in self._has_failed_on:
                self._has_failed_on.add(type(event))
                log.exception("on_event failed on %s. Training goes on; this is logged once.", type(event).__name__)
