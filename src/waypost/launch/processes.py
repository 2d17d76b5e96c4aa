"""Signals, and leaving nothing behind: no process, even one that has left its process group (on Linux), and no file."""

from __future__ import annotations

import ctypes
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from waypost.journal import spool
from waypost.parallel import thread_files

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# These remove a dead job's semaphores and shared memory, and then end by themselves.
_JANITORS = (b"multiprocessing.resource_tracker", b"torch_shm_manager")
_JANITORS_S, _SWEEP_S = 5.0, 30.0
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)

USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def end_with_parent(number: int = signal.SIGTERM) -> None:
    """This process gets the signal even if the one that would have ended it gets SIGKILL."""
    _prctl(_PR_SET_PDEATHSIG, number)


def children() -> set[int]:
    return {int(pid) for listed in thread_files("children").values() for pid in listed.split()}


class Reaper:
    """From now on, descendants whose parent dies become this process's children. Those it has now are spared."""

    def __init__(self) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self._spared = children()

    def clear(self, *, but: Callable[[int], bool] = lambda pid: False, spared: int | None = None) -> bool:
        """Kill the other children, and say whether none is left. Their own children come next, so repeat it."""
        left = children() - self._spared - {spared}
        for pid in [pid for pid in left if not but(pid)]:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
        return not left

    def end_all(self) -> None:
        """With SIGKILL: on SIGTERM, a script's handlers would act as they do when its job is preempted."""
        began = time.monotonic()

        def is_janitor(pid: int) -> bool:
            with suppress(OSError):
                command = Path(f"/proc/{pid}/cmdline").read_bytes()
                return time.monotonic() - began < _JANITORS_S and any(name in command for name in _JANITORS)
            return False

        with uninterrupted():
            while not self.clear(but=is_janitor) and time.monotonic() - began < _SWEEP_S:
                time.sleep(0.005)


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


@contextmanager
def handled(handler: Callable[[int, object], object], *, ignored_too: bool = False) -> Iterator[None]:
    """The signals to stop go to `handler`. By default not those that are ignored, as under nohup."""
    heeded = [number for number in STOP_SIGNALS if ignored_too or signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal to stop takes effect at the end of the block."""
    came: list[int] = []
    with handled(lambda number, _: came.append(number)):
        yield
    if came:
        signal.raise_signal(came[0])


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """In the block, a signal to stop is a `SystemExit`, so that whatever tidies up gets to run."""

    def stop(number: int, _: object) -> None:
        for each in STOP_SIGNALS:  # An impatient second Ctrl-C must not cut the tidying short.
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number)

    with handled(stop):
        yield


@contextmanager
def scratch_folder(prefix: str) -> Iterator[Path]:
    """A temporary folder. Meanwhile a signal to stop is an exception, which ends the job and removes the folder."""

    def remove(folder: str) -> None:
        with uninterrupted():
            shutil.rmtree(folder, ignore_errors=True)
            spool.forget_runs_in(Path(folder).resolve())

    with exit_on_signals(), ExitStack() as stack:
        with uninterrupted():
            folder = tempfile.mkdtemp(prefix=prefix)
            stack.callback(remove, folder)
        yield Path(folder).resolve()
