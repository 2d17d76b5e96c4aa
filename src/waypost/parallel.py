"""Threads: work on others that an exception on the waiting one cannot lose track of, and keeping the main one free.

Ctrl-C raises between any two bytecodes. It can leave the lock inside a `threading.Event` taken, and before Python 3.13
a thread whose `join()` it interrupted claims to have ended. So neither is relied on here.
"""

from __future__ import annotations

import functools
import gc
import glob
import operator
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ParamSpec, TypeVar, cast

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

_RECHECK_S = 0.25
_AHEAD_BYTES = 8 << 20


class Latch:
    """A flag that is set once. The lock only wakes waiters sooner, so it does no harm if one leaves it taken."""

    def __init__(self) -> None:
        self.is_set = False
        self._wake = threading.Lock()
        self._wake.acquire()
        self._setters = [self._wake.release]

    def set(self) -> None:
        self.is_set = True
        try:
            release = self._setters.pop()
        except IndexError:
            return
        release()

    def wait(self, timeout_s: float = float("inf")) -> None:
        deadline = time.monotonic() + timeout_s
        while not self.is_set and (left := deadline - time.monotonic()) > 0:
            if self._wake.acquire(timeout=min(left, _RECHECK_S)):
                self._wake.release()


class Task:
    """Work that runs exactly once. Store it before you start it: whoever asks after it then starts it if need be."""

    def __init__(self, name: str, work: Callable[[], object], *, daemon: bool = False) -> None:
        self._name, self._daemon, self._work = name, daemon, [work]
        self._is_started, self._ended, self._process = False, Latch(), os.getpid()

    def start(self) -> None:
        if not self._is_started:
            try:
                threading.Thread(target=self.run, name=self._name, daemon=self._daemon).start()
            except RuntimeError:  # The interpreter is shutting down.
                self.run()
            self._is_started = True

    def run(self) -> None:
        """Do the work on this thread, unless another has taken it. Not for the thread that gets the signals."""
        try:
            work = self._work.pop()
        except IndexError:
            return
        self._is_started = True
        try:
            work()
        finally:
            del work
            self._ended.set()

    @property
    def is_running(self) -> bool:
        if self._process != os.getpid():  # A fork has none of its parent's threads.
            return False
        self.start()
        return not self._ended.is_set

    def wait(self, timeout_s: float = float("inf")) -> None:
        if self.is_running:
            self._ended.wait(timeout_s)


def each(function: Callable[[T], R], items: Sequence[T], *, threads: int) -> list[R]:
    """`function` of each item, in order. The first error stops the rest, and is raised.

    No call is still running on return, so that callers may free the memory that the calls use.
    `concurrent.futures` would refuse the work of a save that outlives the main thread.
    """
    if threads <= 1 or len(items) <= 1:
        return [function(item) for item in items]
    results: dict[int, R] = {}
    errors: list[BaseException] = []
    indices = iter(range(len(items)))

    def work() -> None:
        try:
            while not errors and (index := next(indices, None)) is not None:
                results[index] = function(items[index])
        except BaseException as error:
            errors.append(error)

    helpers = [Task("waypost-io", work) for _ in range(min(threads, len(items)) - 1)]
    try:
        for helper in helpers:
            helper.start()
        work()
        for helper in helpers:
            helper.wait()
    except BaseException as interrupt:
        errors.insert(0, interrupt)
        for helper in helpers:
            helper.wait()
    if errors:
        raise next((error for error in errors if not isinstance(error, Exception)), errors[0])
    return [results[index] for index in range(len(items))]


def both(first: Callable[[], T], second: Callable[[], R]) -> tuple[T, R]:
    """The results of two calls that run at once, on the terms of `each`."""
    one, other = each(operator.call, [first, second], threads=2)
    return cast("T", one), cast("R", other)


def read_ahead(chunks: Iterable[memoryview]) -> Generator[memoryview, None, None]:
    """`chunks`, of which a thread makes the next few while the caller writes the last. Close it after an error."""
    source = iter(chunks)
    batch: list[memoryview] = []
    errors: list[BaseException] = []

    def make() -> None:
        room = _AHEAD_BYTES
        try:
            while room > 0 and (chunk := next(source, None)) is not None:
                batch.append(chunk)
                room -= len(chunk)
        except BaseException as error:
            errors.append(error)

    make()
    while batch and not errors:
        ready, task = batch.copy(), Task("waypost-read-ahead", make)
        batch.clear()
        try:
            task.start()
            yield from ready
        finally:
            task.wait()
    if errors:
        raise errors[0]


def thread_files(name: str) -> dict[str, bytes]:
    """Each thread's file `name` in /proc, by thread id, for native threads too. One that ends meanwhile is left out."""
    found = {}
    for path in map(Path, glob.glob(f"/proc/self/task/*/{name}")):
        with suppress(OSError):
            found[path.parent.name] = path.read_bytes()
    return found


def without_collector(work: Callable[P, R]) -> Callable[P, R]:
    """Keeps Python's garbage collector out of a call for which training stands still.

    The short-lived objects of thousands of tensors would set off a pass over all of torch's own. The collector is the
    whole process's, so a call on another thread, beside which training goes on, leaves it on.
    """

    @functools.wraps(work)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not gc.isenabled() or threading.current_thread() is not threading.main_thread():
            return work(*args, **kwargs)
        try:
            gc.disable()
            result = work(*args, **kwargs)
            gc.enable()  # Here too, since an interrupt can strike inside the `finally`.
            return result
        finally:
            gc.enable()

    return call
