"""Noting a signal, to be acted on between two steps."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterable
from typing import Any


def _as_signal(given: Any) -> signal.Signals:
    try:
        if isinstance(given, str):
            found = signal.Signals[f"SIG{given.upper().removeprefix('SIG')}"]
        else:
            found = signal.Signals(given)
    except (KeyError, ValueError):
        raise ValueError(f'stop_on takes signals such as signal.SIGTERM or "SIGUSR1", not {given!r}.') from None
    if found in (signal.SIGKILL, signal.SIGSTOP):
        raise ValueError(f"No process can catch {found.name}. Ask the scheduler for an earlier warning signal.")
    return found


class StopSignals:
    def __init__(self, stop_on: Iterable[int | str] | int | str) -> None:
        if not isinstance(stop_on, int | str | Iterable):
            raise TypeError(f"stop_on takes a signal or a list of them, not {stop_on!r}.")
        self.signals = {_as_signal(each) for each in ([stop_on] if isinstance(stop_on, int | str) else stop_on)}
        if self.signals and threading.current_thread() is not threading.main_thread():
            raise ValueError("stop_on needs the Checkpointer to be made on the main thread, which gets the signals.")
        for each in self.signals:
            if isinstance(getattr(signal.getsignal(each), "__self__", None), StopSignals):
                raise ValueError(
                    f"Another open Checkpointer stops on {each.name}, and the first to stop would keep the other "
                    "from saving. Close that one, or give stop_on to only one."
                )
        self.received: str | None = None
        self._before: dict[signal.Signals, Any] = {}

    def listen(self) -> None:
        self._before = {each: signal.signal(each, self._note) for each in self.signals}

    def _note(self, number: int, _: object) -> None:
        self.received = signal.Signals(number).name

    def release(self) -> None:
        if threading.current_thread() is threading.main_thread():
            while self._before:
                each, handler = self._before.popitem()
                if signal.getsignal(each) == self._note:
                    signal.signal(each, signal.SIG_DFL if handler is None else handler)
