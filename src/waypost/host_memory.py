"""Memory that tensors pass through: mapped once, faulted in ahead of time, and pinned for a GPU."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress

from waypost.device import Device, Pin
from waypost.errors import CheckpointError
from waypost.host import available_bytes, ranks_on_node
from waypost.parallel import Latch, Task
from waypost.storage.files import allocate

_ROUNDING_BYTES = 2 << 20
_SLACK_BYTES = 32 << 20
_FAULT_BYTES = 32 << 20
_MADV_WIPEONFORK, _MADV_COLLAPSE = 18, 25
_libc = ctypes.CDLL(None)


class HostMemory:
    """An unnamed file in memory, which another process can be given; or private memory where there is no such thing.

    It is not in /dev/shm, which is often tiny. A first touch costs several times what the copy does, so pages are kept,
    also when the size changes.
    """

    def __init__(self) -> None:
        self.map: mmap.mmap | None = None
        self.fd: int | None = None
        self.will_be_lent = False
        """Then it is private unless it is small, since huge pages are far cheaper to give back and take again."""
        self.generation = 0
        """Goes up whenever the memory may have moved, which makes views of it void."""
        self._faulted, self._owner = 0, os.getpid()
        self._close: weakref.finalize[[int, int], HostMemory] | None = None
        self._pin: Pin | None = None
        self._cannot_pin = False
        self._warming: tuple[Task, Latch] | None = None
        """The task that is making the memory ready, and what tells it to stop."""
        self._giving = threading.Lock()
        self._given: dict[int, int] = {}
        """Stretches that are finished with but not yet freed, from their ends to their starts."""

    @property
    def size(self) -> int:
        return len(self.map) if self.map else 0

    @property
    def is_pinned(self) -> bool:
        return self._pin is not None and not self._cannot_pin

    def warm(self, size: int, *, pin: Device | None) -> None:
        """Make `size` bytes ready in the background. Nobody may be using the memory."""

        def work() -> None:
            if self._fault_in(self.size, stop) and pin:
                self.pin(pin)

        lacking = (size - self._faulted) * ranks_on_node()
        if size <= max(self._faulted, _ROUNDING_BYTES) or (self._warming and size <= self.size):
            return
        if lacking <= available_bytes() / 2:
            self.settle()
            with suppress(CheckpointError):  # It is only an estimate; a save will say what it lacks.
                self._resize(max(size, self.size))
                self._warming = Task("waypost-warm", work, daemon=True), (stop := Latch())
                self._warming[0].start()

    def reserve(self, size: int) -> mmap.mmap:
        """At least `size` bytes, and not much more, to be filled anew."""
        self.settle()
        if self.map is None or not size <= self.size <= size + _SLACK_BYTES:
            if size - self._faulted > max(available_bytes(), _ROUNDING_BYTES):
                raise _shortage(size)
            self._resize(size)
        if not self._fault_in(size, Latch()):
            self.release()
            raise _shortage(size)
        self._given.clear()
        assert self.map is not None
        return self.map

    def pin(self, device: Device) -> None:
        """Or else leave it unpinned for good."""
        if self.map is not None and not (self.is_pinned or self._cannot_pin):
            pin = Pin(device, self.map)
            self._pin, self._cannot_pin = pin, pin.has_failed

    def give_back(self, chunks: Sequence[memoryview]) -> None:
        """Free the pages that lie wholly inside `chunks`, which nobody will read again. Not for memory to be pinned."""
        with self._giving:
            for chunk in chunks:
                if self.map is not None and chunk.obj is self.map and len(chunk):
                    start = address_of(chunk) - address_of(self.map)
                    first, end = self._given.pop(start, start), start + len(chunk)
                    # In whole huge pages, or the buffer would be left in small ones.
                    low, high = first + -first % _ROUNDING_BYTES, end - end % _ROUNDING_BYTES
                    if high > low:
                        self.map.madvise(mmap.MADV_DONTNEED if self.fd is None else mmap.MADV_REMOVE, low, high - low)
                        self._faulted = min(self._faulted, low)
                    self._given[end] = max(first, high) if high > low else first

    def take_back(self) -> None:
        """Make what was given back ready again. Nobody may be using the memory."""
        self._fault_in(self.size, Latch())

    def release(self) -> None:
        self.settle()
        self._let_move()
        self._drop()

    def settle(self) -> None:
        """Stop the warming, which would write over whatever is put into the memory. Pinning is waited for."""
        if self._owner != os.getpid():  # In a fork, it is the parent's.
            self._owner, self._warming = os.getpid(), None
            self._let_move()
            self._drop()
        if self._warming:
            task, stop = self._warming
            stop.set()
            task.wait()
            self._warming = None

    def _drop(self) -> None:
        self.map, self.fd, self._faulted = None, None, 0
        if self._close:
            self._close()

    def _let_move(self) -> None:
        self.generation += 1
        pin, self._pin = self._pin, None
        if pin:
            pin.release()

    def _resize(self, size: int) -> None:
        size = max(size, 1)
        size += -size % _ROUNDING_BYTES
        if size == self.size:
            return
        self._let_move()
        try:
            if self.map is None:
                raise BufferError
            self.map.resize(size)
        except (BufferError, OSError, SystemError):  # Still viewed, or a system without mremap.
            self._drop()
            self._map(size)
        self._faulted = min(self._faulted, size)

    def _map(self, size: int) -> None:
        if not self.will_be_lent or size <= _SLACK_BYTES:
            with suppress(OSError, AttributeError):  # As under a limit on the size of files.
                fd = os.memfd_create("waypost-staging")
                self._close = weakref.finalize(self, _free, fd, self._owner)
                self._close.atexit = False
                os.ftruncate(fd, size)
                self.map, self.fd = mmap.mmap(fd, size), fd
        if self.map is None:
            self._drop()
            try:
                self.map = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            except OSError as error:
                raise _shortage(size) from error
        # Without the second, a loader's fork would make the next save copy every private page before writing it.
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK) if sys.platform == "linux" else ():
            with suppress(OSError):
                self.map.madvise(advice)

    def _fault_in(self, size: int, stop: Latch) -> bool:
        """Returns whether it got that far. Looking before each step counts what the node's other ranks are taking."""
        if self.map is None:
            return False
        with memoryview(self.map) as held:  # While it is viewed, the memory can neither move nor be unmapped.
            while (done := self._faulted) < size:
                count = min(_FAULT_BYTES, size - done)
                if stop.is_set or (size > _ROUNDING_BYTES and available_bytes() < count * (ranks_on_node() + 1)):
                    return False
                try:
                    if self.fd is not None:  # A touch would answer a shortage with SIGBUS.
                        if size > _SLACK_BYTES:
                            _ask_for_huge_pages(self.fd, done, done + count)
                        allocate(self.fd, done, count)
                except OSError as error:
                    if error.errno in (errno.ENOSPC, errno.ENOMEM):
                        return False
                ctypes.memset(address_of(held) + done, 0, count)  # Releases the GIL, unlike madvise.
                self._faulted = done + count
        return True


def _ask_for_huge_pages(fd: int, start: int, stop: int) -> None:
    """For a stretch of a file in memory that holds nothing yet. A direct write from small pages takes twice as long.

    By default Linux ignores MADV_HUGEPAGE on such a file, but since 6.1 it heeds MADV_COLLAPSE, through a mapping that
    starts on a huge page's boundary. Where any of this is refused, the pages stay small.
    """
    if not (pages := range(start + -start % _ROUNDING_BYTES, stop, _ROUNDING_BYTES)):
        return
    size = len(pages) * _ROUNDING_BYTES
    _libc.mmap.restype, length, offset = ctypes.c_ssize_t, ctypes.c_size_t(size), ctypes.c_int64(pages[0])
    with suppress(OSError):
        for at in pages:
            os.pwrite(fd, b"\0", at)  # A huge page is made only in place of at least one small one.
        with mmap.mmap(-1, size + _ROUNDING_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as room:
            free = address_of(room)
        hint = ctypes.c_void_p(free + -free % _ROUNDING_BYTES)  # Python's own mmap takes no address.
        if (address := _libc.mmap(hint, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, offset)) != -1:
            _libc.madvise(ctypes.c_void_p(address), length, _MADV_COLLAPSE)
            _libc.munmap(ctypes.c_void_p(address), length)


def prefer_huge_pages(address: int, size: int) -> None:
    """For new private memory that is about to be filled. Faults on small pages would cost more than the copy."""
    first, stop = address + -address % _ROUNDING_BYTES, address + size
    if sys.platform == "linux" and (length := stop - stop % _ROUNDING_BYTES - first) > 0:
        _libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def _free(fd: int, owner: int) -> None:
    """A loader's forks have the memory mapped too, and would keep its pages."""
    if owner == os.getpid() and (size := os.fstat(fd).st_size):
        with suppress(OSError), mmap.mmap(fd, size) as memory:
            memory.madvise(mmap.MADV_REMOVE)
    os.close(fd)


def address_of(memory: mmap.mmap | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _shortage(size: int) -> CheckpointError:
    return CheckpointError(
        f"There is not enough host memory to stage {size >> 20} MiB for an asynchronous save: the machine, or the "
        f"job's cgroup, has {int(min(available_bytes(), sys.maxsize)) >> 20} MiB left for all ranks on this node. "
        "Free some, raise the limit, or use waypost.save, which needs no staging."
    )
