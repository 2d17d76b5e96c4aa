"""Running torch's `DataLoader` from any point of the stream, and ending its workers."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.context import BaseContext
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from waypost.data.arguments import DataShare
from waypost.data.order import Cursor
from waypost.data.reader import BatchReader
from waypost.loader_workers import silence_broken_handovers

_GRACE_SECONDS = 2.0
_JOB_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


@dataclass(frozen=True)
class LoaderOptions:
    num_workers: int
    prefetch_factor: int
    pin_memory: bool
    worker_init_fn: Callable[[int], object] | None
    multiprocessing_context: str | BaseContext | None


class _Sampler:
    """One rank's positions in each global batch, from `start` on. It runs ahead of training."""

    def __init__(self, batch_size: int, share: DataShare) -> None:
        self.start = Cursor()
        self._batch_size = batch_size
        self._share = share

    def __iter__(self) -> Iterator[list[range]]:
        cursor = self.start
        while True:
            yield cursor.advance(self._share.rank * self._batch_size).peek(self._batch_size)
            cursor = cursor.advance(self._share.world_size * self._batch_size)


class Feed:
    """One rank's batches. Its workers end on `close()`, with the last reference, or at exit."""

    def __init__(
        self, reader: BatchReader, options: LoaderOptions, *, batch_size: int, share: DataShare, worker_seed: int
    ) -> None:
        self.share = share
        self._global_batch = batch_size * share.world_size
        self._sampler = _Sampler(batch_size, share)
        self._expected: Cursor | None = None
        self._running = _Running()
        # Unlike atexit, this also runs in a rank that multiprocessing started, and always before
        # multiprocessing waits for its children. It does nothing in a fork of this process.
        self.close = Finalize(self, self._running.stop, exitpriority=20)
        for_workers: dict[str, Any] = {}
        if options.num_workers:
            self._running.pipe = multiprocessing.Pipe(duplex=False)
            for_workers = {
                "num_workers": options.num_workers,
                "prefetch_factor": options.prefetch_factor,
                "multiprocessing_context": options.multiprocessing_context,
                "worker_init_fn": partial(_set_up_worker, dismissal=self._running.pipe[0], then=options.worker_init_fn),
                "persistent_workers": True,
            }
        self._loader = DataLoader(
            reader,
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_as_it_is,
            pin_memory=options.pin_memory,
            # Without a generator of its own, the loader draws from the global one.
            generator=torch.Generator("cpu").manual_seed(worker_seed),
            **for_workers,
        )

    def take(self, cursor: Cursor) -> tuple[Any, Cursor]:
        """The batch at `cursor`, and the cursor after it. After an error, close the feed."""
        if cursor != self._expected:
            self._sampler.start = cursor
            # The loader draws its seed on the default device, which its CPU generator must match.
            with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
                # Running workers are kept, and what they had prefetched is dropped.
                self._running.iterator = iter(self._loader)
        batch = next(self._running.iterator)
        self._expected = cursor.advance(self._global_batch)
        return batch, self._expected


class _Running:
    """What must be ended, kept apart from the feed so that the feed's finalizer can hold it."""

    def __init__(self) -> None:
        self.iterator: Any = None
        self.pipe: tuple[Connection, Connection] | None = None

    def stop(self) -> None:
        if self.pipe is None:
            return
        try:
            self._ask_torch()
        finally:
            # At exit torch does nothing, and workers do not die of the SIGTERM that follows.
            # Nobody reads this message, so every worker sees it.
            self.pipe[1].send_bytes(b"stop")
            for process in getattr(self.iterator, "_workers", ()):
                process.join(_GRACE_SECONDS)
                if process.is_alive():
                    process.kill()
                    process.join(_GRACE_SECONDS)
            for end in self.pipe:
                end.close()

    def _ask_torch(self) -> None:
        # Private to torch. Dropping the iterator is not enough: a traceback may still hold it.
        shut_down = getattr(self.iterator, "_shutdown_workers", None)
        if shut_down is None:
            return
        # On a thread, because it never returns if a worker was killed while it held a lock.
        thread = threading.Thread(target=shut_down, name="waypost-loader-shutdown", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts no threads at exit
            return
        thread.join(_GRACE_SECONDS)


def _as_it_is(batch: Any) -> Any:
    return batch


def _set_up_worker(worker_id: int, *, dismissal: Connection, then: Callable[[int], object] | None) -> None:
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
