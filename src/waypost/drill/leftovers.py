"""Leaving no process and no file behind, on Ctrl-C too."""

from __future__ import annotations

import ctypes
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from waypost.launch.processes import Reaper

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# These remove a dead job's semaphores and shared memory, and then end by themselves.
_JANITORS = (b"multiprocessing.resource_tracker", b"torch_shm_manager")
_PR_SET_PDEATHSIG = 1
_JANITORS_S, _SWEEP_S = 5.0, 60.0


@contextmanager
def _handled(handler: Callable[[int, object], object]) -> Iterator[None]:
    heeded = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # As under nohup.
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
    with _handled(lambda number, _: came.append(number)):
        yield
    if came:
        signal.raise_signal(came[0])


@contextmanager
def scratch_folder(prefix: str) -> Iterator[Path]:
    """A temporary folder. Meanwhile a signal to stop is an exception, which ends the job and removes the folder."""

    def stop(number: int, _: object) -> None:
        for each in STOP_SIGNALS:  # An impatient second Ctrl-C must not cut the tidying short.
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number)

    def remove(folder: str) -> None:
        with uninterrupted():
            shutil.rmtree(folder, ignore_errors=True)

    with _handled(stop), ExitStack() as stack:
        with uninterrupted():
            folder = tempfile.mkdtemp(prefix=prefix)
            stack.callback(remove, folder)
        yield Path(folder).resolve()


def end_all(orphans: Reaper) -> None:
    """With SIGKILL: on SIGTERM, a script's handlers would act as they do when its real job is preempted."""
    began = time.monotonic()

    def is_janitor(pid: int) -> bool:
        with suppress(OSError):
            command = Path(f"/proc/{pid}/cmdline").read_bytes()
            return time.monotonic() - began < _JANITORS_S and any(name in command for name in _JANITORS)
        return False

    with uninterrupted():
        while not orphans.clear(but=is_janitor) and time.monotonic() - began < _SWEEP_S:
            time.sleep(0.005)


def end_with_parent() -> None:
    """For torchrun, which then ends its ranks even if the process that would have done so gets SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, *map(ctypes.c_ulong, (signal.SIGTERM, 0, 0, 0)))
