"""Importing once what every trainer needs, and finding out whether it is still safe to fork."""

from __future__ import annotations

import gc
import importlib
import os
import stat
import threading
from collections.abc import Sequence
from contextlib import suppress

from waypost.device import bad_fork_checks, drivers_left_alone
from waypost.launch.processes import children
from waypost.parallel import thread_files, without_collector

# Any optimizer imports torch._dynamo, which takes as long as torch itself.
_ALWAYS = (
    "botocore.session",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "waypost.data",
    "waypost.training.checkpointer",
)


def preload(modules: Sequence[str]) -> str | None:
    """Import them, and return why trainers cannot be forked from this process now, if they cannot."""
    with drivers_left_alone():
        _import_what_all_need()
        _fork_loses_accelerator()
        threads = _lasting_threads()
        for name in modules:
            importlib.import_module(name)
    gc.freeze()  # A trainer's collector then leaves the inherited pages alone, and shared.
    if _fork_loses_accelerator():
        return "has already used CUDA or another accelerator"
    if threading.active_count() > 1 or _lasting_threads() - threads:
        return "has started threads"
    return None


class Footprint:
    """What this process has that its forks would lack, or would have to share."""

    def __init__(self) -> None:
        self._threads, self._files = _lasting_threads(), _open_files()

    def has_grown(self) -> bool:
        if _open_files() - self._files:
            gc.collect()
        if _open_files() - self._files or children() or threading.active_count() > 1:
            return True
        may_be_unsafe = _lasting_threads() - self._threads
        return bool(may_be_unsafe and (_fork_loses_accelerator() or _lasting_threads() - self._threads))


def _open_files() -> set[tuple[int, int]]:
    """Without devices, such as /dev/urandom, which have no position to share."""
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if not stat.S_ISCHR((status := os.fstat(fd)).st_mode):
                found.add((fd, status.st_ino))
    return found


@without_collector
def _import_what_all_need() -> None:
    """Nearly all that these imports make lasts, so the collector's passes over it would only delay the start."""
    for name in _ALWAYS:
        importlib.import_module(name)
    gc.freeze()


def _fork_loses_accelerator() -> bool:
    """Only a child can tell. Forking also makes the libraries that are prepared for it end their threads."""
    pid = os.fork()
    if pid == 0:
        safe = False
        try:
            safe = not any(check() for check in bad_fork_checks())
        finally:
            os._exit(0 if safe else 1)
    return os.waitpid(pid, 0)[1] != 0


def _lasting_threads() -> set[str]:
    # pyarrow's allocator survives a fork.
    return {thread for thread, name in thread_files("comm").items() if not name.startswith(b"jemalloc")}
