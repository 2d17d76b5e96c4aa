"""The staging buffer's memory: mapped once, faulted in ahead of time, and pinned for a GPU."""

from __future__ import annotations

import ctypes
import logging
import mmap
import re
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from waypost.errors import CheckpointError

log = logging.getLogger("waypost")

_ROUNDING_BYTES = 2 << 20
_SLACK_BYTES = 32 << 20
_FAULT_BYTES = 32 << 20
_MADV_WIPEONFORK = 18
_HOST_REGISTER_PORTABLE = 1


def _available_bytes() -> float:
    with suppress(OSError):
        if found := re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text()):
            return int(found[1]) << 10
    return float("inf")


class HostMemory:
    """Private memory, not /dev/shm, which is often tiny and answers a shortage with SIGBUS.

    A first touch costs several times what the copy does, so pages are kept, also when the size changes.
    """

    def __init__(self) -> None:
        self.map: mmap.mmap | None = None
        self.generation = 0
        """Goes up whenever the memory may have moved, which makes views of it void."""
        self._address = self._faulted = 0
        self.is_pinned = False
        self._warming: threading.Thread | None = None
        self._stop = threading.Event()
        self._giving = threading.Lock()
        self._given: dict[int, int] = {}
        """Stretches that are finished with but not yet freed, from their ends to their starts."""

    @property
    def size(self) -> int:
        return len(self.map) if self.map else 0

    def warm(self, size: int, *, pin: bool) -> None:
        """Make `size` bytes ready in the background. Nobody may be using the memory."""
        if size <= max(self._faulted, _ROUNDING_BYTES) or size - self._faulted > _available_bytes() / 2:
            return
        self._settle()
        with suppress(CheckpointError):  # It is only an estimate; a save will say what it lacks.
            self._resize(max(size, self.size))
            self._warming = threading.Thread(target=self._fault_in, name="waypost-warm", daemon=True)
            self._warming.start()
            if pin:
                self._warming.join()
                self._pin()

    def reserve(self, size: int, *, pin: bool) -> mmap.mmap:
        """At least `size` bytes, and not much more."""
        self._settle()
        if self.map is None or not size <= self.size <= size + _SLACK_BYTES:
            if size - self._faulted > _available_bytes():
                raise _shortage(size)
            self._resize(size)
        self._faulted = max(self._faulted, size)
        if pin:
            self._pin()
        assert self.map is not None
        return self.map

    def give_back(self, chunks: Sequence[memoryview]) -> None:
        """Free the pages that lie wholly inside `chunks`, which nobody will read again."""
        if self.is_pinned or self.map is None:
            return
        with self._giving:
            for chunk in chunks:
                if chunk.obj is self.map and len(chunk):
                    start = ctypes.addressof(ctypes.c_char.from_buffer(chunk)) - self._address
                    first, end = self._given.pop(start, start), start + len(chunk)
                    # In whole huge pages, or the buffer would be left in small ones.
                    low, high = first + -first % _ROUNDING_BYTES, end - end % _ROUNDING_BYTES
                    if high > low:
                        self.map.madvise(mmap.MADV_DONTNEED, low, high - low)
                        self._faulted = min(self._faulted, low)
                    self._given[end] = max(first, high) if high > low else first

    def take_back(self) -> None:
        """Make what was given back ready again. Nobody may be using the memory."""
        self._fault_in()

    def forget_given(self) -> None:
        """The memory is about to be filled anew."""
        self._given.clear()

    def release(self) -> None:
        self._settle()
        self._unpin()
        self.map, self._faulted = None, 0
        self.generation += 1

    def _settle(self) -> None:
        if self._warming:
            self._stop.set()
            self._warming.join()
            self._stop.clear()
            self._warming = None

    def _resize(self, size: int) -> None:
        size = max(size, 1)
        size += -size % _ROUNDING_BYTES
        if size == self.size:
            return
        self._unpin()
        self.generation += 1
        try:
            if self.map is None:
                raise BufferError
            self.map.resize(size)
        except (BufferError, OSError, SystemError):  # Still viewed, or a system without mremap.
            self.map, self._faulted = None, 0
            self.map = _map(size)
        self._faulted = min(self._faulted, size)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self.map))

    def _fault_in(self) -> None:
        while self._faulted < self.size and not self._stop.is_set():
            count = min(_FAULT_BYTES, self.size - self._faulted)
            ctypes.memset(self._address + self._faulted, 0, count)  # Releases the GIL, unlike madvise.
            self._faulted += count

    def _pin(self) -> None:
        # Registered in place, because torch's pinned allocator rounds up to a power of two.
        if not self.is_pinned:
            status = torch.cuda.cudart().cudaHostRegister(self._address, self.size, _HOST_REGISTER_PORTABLE)
            if int(status) != 0:
                raise CheckpointError(
                    f"Could not pin {self.size >> 20} MiB of host memory for staging (CUDA error {int(status)}). "
                    "Free some host memory, or use waypost.save, which needs no staging."
                )
            self.is_pinned = True

    def _unpin(self) -> None:
        if self.is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self._address)
            self.is_pinned = False

    def __del__(self) -> None:
        with suppress(Exception):
            self._unpin()


def _shortage(size: int) -> CheckpointError:
    return CheckpointError(
        f"There is not enough host memory to stage {size >> 20} MiB for an asynchronous save. "
        "Free some, or use waypost.save, which needs no staging."
    )


def _map(size: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise _shortage(size) from error
    if sys.platform == "linux":
        # Without the second, a loader's fork would make the next save copy every page before writing it.
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with suppress(OSError):
                memory.madvise(advice)
    return memory
