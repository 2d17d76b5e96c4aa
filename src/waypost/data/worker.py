"""What happens inside a loader's worker process before its first batch."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

from torch.utils.data import get_worker_info

from waypost.data.reader import BatchReader
from waypost.loader_workers import silence_broken_handovers

_JOB_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def set_up(worker_id: int, *, dismissal: Connection, then: Callable[[int], object] | None) -> None:
    """Tie this worker's life to the training process, and run the user's `worker_init_fn`."""
    # torchrun and Slurm signal every process of a job. If a worker died of that, torch would
    # raise in the training process, in the middle of the save that the signal asked for.
    for name in _JOB_SIGNALS:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), _carry_on)
    threading.Thread(target=_exit_when_unwanted, args=(dismissal, os.getppid()), daemon=True).start()
    silence_broken_handovers()

    info: Any = get_worker_info()
    reader: BatchReader = info.dataset
    reader.in_worker = True
    # Users reach their own dataset through this frozen record, to open files in each worker.
    object.__setattr__(info, "dataset", reader.dataset)
    if then is not None:
        then(worker_id)


def _carry_on(number: int, frame: object) -> None:
    """Do nothing. Unlike SIG_IGN, this is not inherited by programs that a dataset runs."""


def _exit_when_unwanted(dismissal: Connection, parent_id: int) -> None:
    # torch's own watchdog lets an orphan hang for good, on a batch that nobody will read.
    parent = multiprocessing.parent_process()
    alarms: list[Connection | int] = [dismissal] if parent is None else [dismissal, parent.sentinel]
    # Other forks of the parent can hold both pipes open after its death, hence the polling.
    while not wait(alarms, timeout=0.5) and os.getppid() == parent_id:
        pass
    os._exit(0)
