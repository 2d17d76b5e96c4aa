"""Noting a signal, to be acted on between two steps, and ending the process where that could not help."""

from __future__ import annotations

import ctypes
import logging
import os
import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Final

from waypost import loader_workers
from waypost.cluster.channel import Channel
from waypost.parallel import Latch, Task

log = logging.getLogger("waypost")


class _Default:
    def __repr__(self) -> str:
        return "SIGTERM, unless the script handles it"


DEFAULT: Final[Any] = _Default()

_HANDLED = 0x80
"""Added to a signal's number where Python's handler tells of it, rather than the interpreter."""
# A launcher passes on the signal that a scheduler has also sent directly, and `timeout` sends its own twice.
_ECHO_S, _LAUNCHER_ECHO_S = 0.05, 2.0
_LAUNCHERS = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")
_LOOK_S, _ROLL_CALL_S = 0.25, 1.0
# A rank on another machine cannot answer while its step holds the GIL.
_ABSENCE_S, _FAR_ABSENCE_S = 1.5, 15.0
_STEP_S = 2.0
"""How long a step has to end after SIGTERM, before the steps so far are saved without it."""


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


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class StopSignals:
    """The signals that one Checkpointer stops on."""

    def __init__(self, stop_on: Iterable[int | str] | int | str) -> None:
        self.is_default = stop_on is DEFAULT
        self.received: str | None = None
        self.is_idle = False
        """The loop has ended, so that no step will come at which to stop."""
        self.channel: Channel | None = None
        self.secure: Callable[[str], None] | None = None
        if self.is_default:
            is_free = _is_main_thread() and signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, _note)
            self.signals = {signal.SIGTERM} if is_free else set()
            return
        if not isinstance(stop_on, int | str | Iterable):
            raise TypeError(f"stop_on takes a signal or a list of them, not {stop_on!r}.")
        self.signals = {_as_signal(each) for each in ([stop_on] if isinstance(stop_on, int | str) else stop_on)}
        if self.signals and not _is_main_thread():
            raise ValueError("stop_on needs the Checkpointer to be made on the main thread, which gets the signals.")
        for other in _listeners:
            if not other.is_default and (both := self.signals & other.signals):
                raise ValueError(
                    f"Another open Checkpointer stops on {min(both).name}. Close that one, or give stop_on to only "
                    "one: the others that the loop drives are saved with it."
                )

    def listen(self) -> None:
        if self.signals:
            _listeners.append(self)
            _Watcher.start()
        for each in self.signals:
            if each not in _signs:
                _signs[each] = loader_workers.shielded(each)
            if (before := signal.getsignal(each)) is not _note:
                _before[each] = signal.SIG_DFL if before in (None, _hang_up) else before
                signal.signal(each, _note)

    def secure_with(self, secure: Callable[[str], None]) -> None:
        """`secure` saves the finished steps, on any thread. It is called where no step may come to do that."""
        self.secure = secure
        if self in _listeners and _is_main_thread() and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            signal.signal(signal.SIGHUP, _hang_up)

    def put_off(self) -> None:
        """The loop has ended anyway. If the script begins another, that one stops."""
        if self.received:
            _put_off[:] = [self.received]
        self.dealt_with()

    def take_up(self) -> None:
        if _put_off and signal.Signals[_put_off[0]] in self.signals:
            self.received = self.received or _put_off.pop()

    def joined(self, channel: Channel) -> None:
        self.channel = channel

    def set_idle(self, is_idle: bool) -> None:
        self.is_idle = is_idle

    def dealt_with(self) -> None:
        """The stop has been made, or is no longer needed."""
        self.received = None
        self.no_rank_is_awaited()

    def no_rank_is_awaited(self) -> None:
        """All ranks have saved, so from here on a rank that exits is no sign of a crash."""
        if _Watcher.current:
            _Watcher.current.first_at.clear()

    def all_dealt_with(self) -> None:
        _put_off.clear()
        for each in [self, *_listeners]:
            each.dealt_with()

    def pass_on(self) -> None:
        """After `release`: a SIGTERM that no step came to act on ends the process, as it would have at once."""
        if self.is_default and self.received and not _listening(signal.SIGTERM):
            signal.raise_signal(signal.SIGTERM)

    def release(self) -> None:
        if self in _listeners:
            _listeners.remove(self)
        wanted = {each for listener in _listeners for each in listener.signals}
        for each in _signs.keys() - wanted:
            if sign := _signs.pop(each, None):
                sign.close()
        if _is_main_thread():  # Otherwise `_note` stays, and acts as the handler before it.
            for each in _before.keys() - wanted:
                if signal.getsignal(each) is _note:
                    signal.signal(each, _before[each])
                del _before[each]
            if signal.getsignal(signal.SIGHUP) is _hang_up and not any(each.secure for each in _listeners):
                signal.signal(signal.SIGHUP, signal.SIG_DFL)
            if not _listeners and _Watcher.current:
                _Watcher.current.stop()


_listeners: list[StopSignals] = []
_put_off: list[str] = []
_before: dict[int, Any] = {}
_signs: dict[int, socket.socket | None] = {}


def _listening(number: int) -> list[StopSignals]:
    return [each for each in _listeners if number in each.signals and not (each.is_default and each.is_idle)]


def _note(number: int, frame: Any) -> None:
    if listeners := _listening(number):
        for each in listeners:
            each.received = signal.Signals(number).name
        if _Watcher.current:
            _Watcher.current.tell(number | _HANDLED)
    elif callable(before := _before.get(number)):
        before(number, frame)
    elif before != signal.SIG_IGN and signal.getsignal(number) is _note:  # Not if a later handler only passes it on.
        die_of(number)


def _hang_up(number: int, frame: Any) -> None:
    if signal.getsignal(number) is _hang_up:  # Not if a later handler only passes it on.
        die_of(number)


def _secure(number: int) -> None:
    for each in _listeners.copy():
        if each.secure:
            each.secure(f"{signal.Signals(number).name} has come")


def die_of(number: int) -> None:
    """As if there were no handler, once the finished steps are safe. Only libc lets any thread change a handler."""
    _secure(number)
    ctypes.CDLL(None).signal(number, None)
    os.kill(os.getpid(), number)


class _Watcher:
    """Hears of SIGTERM at once, even while the main thread is stuck in a collective and runs no handler."""

    current: _Watcher | None = None

    @classmethod
    def start(cls) -> None:
        if cls.current is None:
            cls.current = watcher = cls()
            if (taken := signal.set_wakeup_fd(watcher._write.fileno(), warn_on_full_buffer=False)) != -1:
                signal.set_wakeup_fd(taken)  # An event loop's. Then only the handler tells of signals.
        for task in cls.current._tasks:
            task.start()

    def __init__(self) -> None:
        self._read, self._write = socket.socketpair()
        self._write.setblocking(False)
        self._stopped = Latch()
        self.first_at: dict[int, float] = {}
        """When the interpreter, and when the handler, first told of SIGTERM."""
        self._missing_s = 0.0
        """For how long some rank has been missing since then."""
        # The second may wait for good on a store whose host has vanished.
        self._tasks = [Task("waypost-signals", work, daemon=True) for work in (self._listen, self._count_ranks)]

    def tell(self, message: int) -> None:
        with suppress(OSError):
            self._write.send(bytes([message]))

    def stop(self, *, in_fork: bool = False) -> None:
        if (taken := signal.set_wakeup_fd(-1)) not in (-1, self._write.fileno()):
            signal.set_wakeup_fd(taken)
        _Watcher.current = None
        if not in_fork:
            self._stopped.set()
            self.tell(0)
            self._tasks[0].wait()
        self._read.close()
        self._write.close()

    def _listen(self) -> None:
        looked_at, securing = time.monotonic(), None
        with selectors.DefaultSelector() as selector:
            selector.register(self._read, selectors.EVENT_READ)
            while not self._stopped.is_set:
                for message in self._read.recv(64) if selector.select(_LOOK_S if self.first_at else None) else b"":
                    if message & ~_HANDLED == signal.SIGTERM and signal.getsignal(signal.SIGTERM) is _note:
                        self._terminated(message)
                    elif message == signal.SIGHUP:
                        _hang_up(message, None)
                # A step may hold the GIL for seconds. No rank could be counted meanwhile, so that time is left out.
                now = time.monotonic()
                self._missing_s, looked_at = self._missing_s + min(now - looked_at, 2 * _LOOK_S), now
                if not (first_at := list(self.first_at.values())):
                    self._missing_s, securing = 0.0, None
                elif securing is None and now - min(first_at) > _STEP_S:
                    (securing := Task("waypost-secure", lambda: _secure(signal.SIGTERM), daemon=True)).start()
                listeners = _listening(signal.SIGTERM)
                channels = [each.channel for each in listeners if each.channel and each.channel.size > 1]
                is_near = all(each.is_on_one_machine for each in channels)
                is_gone = any(each.has_lost_a_neighbour() for each in channels)
                if channels and self._missing_s > (_ABSENCE_S if is_near or is_gone else _FAR_ABSENCE_S):
                    log.warning("Ending on SIGTERM with no last save, since a rank is missing.")
                    die_of(signal.SIGTERM)

    def _terminated(self, message: int) -> None:
        now = time.monotonic()
        if not _listening(signal.SIGTERM):
            if _before.get(signal.SIGTERM) == signal.SIG_DFL:
                die_of(signal.SIGTERM)
            return
        if not self.first_at:
            self._missing_s = 0.0
        first_at = self.first_at.setdefault(message, now)
        # A handler can run long after its signal, so its word counts only where there is no other.
        is_timely = message == signal.SIGTERM or signal.SIGTERM not in self.first_at
        if is_timely and now - first_at > (_LAUNCHER_ECHO_S if os.environ.keys() & _LAUNCHERS else _ECHO_S):
            log.warning("Ending on a second SIGTERM, without waiting for the step.")
            die_of(signal.SIGTERM)

    def _count_ranks(self) -> None:
        """After a crash, the launcher ends the other ranks with SIGTERM, and they would wait for the dead one."""
        while not self._stopped.is_set:
            channels = [each.channel for each in _listeners if each.channel]
            with suppress(RuntimeError):  # The store has gone, so a rank has.
                for channel in channels:
                    if not channel.is_on_one_machine:
                        channel.answer_roll_call()
                if self.first_at and not any(channel.lacks_a_rank() for channel in channels):
                    self._missing_s = 0.0
            self._stopped.wait(_LOOK_S if self.first_at else _ROLL_CALL_S)


def _forget_in_fork() -> None:
    if _Watcher.current:
        _Watcher.current.stop(in_fork=True)
    for listener in _listeners.copy():
        listener.release()


os.register_at_fork(after_in_child=_forget_in_fork)
