"""Large files, to and from a disk without passing through the page cache. Linux only.

The cache would cost a copy, and would push out the data set for bytes that are seldom read again.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import mmap
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from waypost.parallel import each
from waypost.storage.room import reserve_blocks

SMALLEST_BYTES = 8 << 20
IN_FLIGHT = 4

_SHORTEST_READ_BYTES, _LONGEST_READ_BYTES = 2 << 20, 8 << 20
_WRITE_BYTES = 8 << 20
_LONGEST_WRITE_BYTES = 32 << 20
_ALIGNMENT = 4096
_HUGE_PAGE_BYTES = 2 << 20
_PROBES = 7
_O_DIRECT = getattr(os, "O_DIRECT", 0)
# A Python that was built against an old libc, as conda's are, lacks the names of newer calls on any kernel.
_F_GET_SEALS = getattr(fcntl, "F_GET_SEALS", 1034)


def _set_direct(fd: int, *, is_direct: bool) -> None:
    fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) & ~_O_DIRECT | _O_DIRECT * is_direct)


def _transfer(call: Callable[[int, list[memoryview], int], int], fd: int, data: memoryview, offset: int) -> int:
    try:
        return call(fd, [data], offset)
    except OSError as error:
        # The disk wants a coarser alignment, a short write has spoiled it, or the memory is of a kind that it refuses.
        if error.errno not in (errno.EINVAL, errno.EFAULT):
            raise
    _set_direct(fd, is_direct=False)
    return call(fd, [data], offset)


def _aligned_memory(size: int) -> memoryview:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def _is_aligned(data: memoryview) -> bool:
    return not (data.readonly or (ctypes.addressof(ctypes.c_char.from_buffer(data)) | len(data)) % _ALIGNMENT)


def _copy(target: memoryview, source: memoryview) -> None:
    if len(source) < 256 << 10:
        target[:] = source
    else:  # Without the GIL.
        import numpy as np

        np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))


def prepare_to_write(fd: int, size: int) -> bool:
    """Whether the empty file can be given to `write`. Bucket mounts cannot: they neither allocate nor seek."""
    if not _O_DIRECT:
        return False
    with suppress(OSError):
        fcntl.fcntl(fd, _F_GET_SEALS)
        return False  # Only a RAM disk has seals, and its cache is all that it is.
    try:
        _set_direct(fd, is_direct=True)
    except OSError:
        return False
    try:
        if reserve_blocks(fd, 0, size + -size % _ALIGNMENT):  # Writes that extend a file take turns.
            return True
    except OSError:
        os.ftruncate(fd, 0)
    _set_direct(fd, is_direct=False)
    return False


def _pieces(chunks: Iterable[memoryview]) -> Iterator[tuple[int, list[memoryview]]]:
    """The stream in parts, each with its offset. One that needs no copy may be longer than `_WRITE_BYTES`."""
    offset, room, piece = 0, _WRITE_BYTES, list[memoryview]()
    for chunk in chunks:
        while len(chunk) >= room:
            more = 0  # Fewer calls, since each takes the GIL from training once more.
            if not piece and _is_aligned(chunk[:room]):
                more = (min(len(chunk) // room, _LONGEST_WRITE_BYTES // room) - 1) * room
            yield offset, [*piece, chunk[: room + more]]
            chunk, offset, room, piece = chunk[room + more :], offset + _WRITE_BYTES + more, _WRITE_BYTES, []
        if len(chunk):
            piece.append(chunk)
            room -= len(chunk)
    if piece:
        yield offset, piece


def write(fd: int, chunks: Iterable[memoryview]) -> None:
    """Fill the file with `chunks`. Memory that lies on page boundaries as it will in the file is not copied."""
    pieces, taking, ends, failures = _pieces(chunks), threading.Lock(), [0], list[BaseException]()

    def take() -> tuple[int, list[memoryview]] | None:
        with taking:
            return None if failures else next(pieces, None)

    def work(_: int) -> None:
        bounce = None
        try:
            for offset, piece in iter(take, None):
                data, size = piece[0], len(piece[0])
                if len(piece) > 1 or not _is_aligned(data):
                    bounce, size = bounce or _aligned_memory(_WRITE_BYTES), 0
                    for chunk in piece:
                        _copy(bounce[size : (size := size + len(chunk))], chunk)
                    data = bounce[: size + -size % _ALIGNMENT]
                ends.append(offset + size)
                while data:
                    count = _transfer(os.pwritev, fd, data, offset)
                    data, offset = data[count:], offset + count
        except BaseException as error:
            failures.append(error)
            raise

    each(work, range(IN_FLIGHT), threads=IN_FLIGHT)
    os.ftruncate(fd, max(ends))


def prepare_to_read(fd: int, start: int, stop: int) -> bool:
    """Whether most of these bytes would come from the disk, and the file can now be given to `read_into`."""
    if not _O_DIRECT or not hasattr(os, "RWF_NOWAIT"):
        return False
    misses = 0
    with suppress(OSError):  # As from a filesystem that cannot say what it has cached.
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        try:
            for _ in range(_PROBES):  # At random, since a probe brings its own page into the cache.
                try:
                    os.preadv(fd, [bytearray(1)], start + secrets.randbelow(stop - start), os.RWF_NOWAIT)
                except BlockingIOError:
                    misses += 1
        finally:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_NORMAL)
        if 2 * misses > _PROBES:
            _set_direct(fd, is_direct=True)
            return True
    return False


def request_bytes(size: int) -> int:
    """For reading `size` bytes. Long requests keep a fast disk busy, but the memory for them must pay for itself."""
    return min(max(size // (8 * IN_FLIGHT), _SHORTEST_READ_BYTES), _LONGEST_READ_BYTES)


def read_into(fd: int, offset: int, buffers: Sequence[memoryview], spares: list[memoryview]) -> int:
    """As `Blob.read_into`. `spares` is where the callers keep memory to read through."""
    try:
        bounce = spares.pop()
    except IndexError:
        # In whole huge pages, since a disk takes a request for many small ones slowly.
        bounce = _aligned_memory(_LONGEST_READ_BYTES + _HUGE_PAGE_BYTES)
    position, stop, ready = offset, offset + sum(map(len, buffers)), bounce[:0]
    try:
        for buffer in buffers:
            while buffer:
                if not ready:
                    first = position - position % _ALIGNMENT
                    count = _transfer(os.preadv, fd, bounce[: stop + -stop % _ALIGNMENT - first], first)
                    if not (ready := bounce[position - first : count]):
                        return position - offset
                count = min(len(buffer), len(ready))
                _copy(buffer[:count], ready[:count])
                buffer, ready, position = buffer[count:], ready[count:], position + count
        return position - offset
    finally:
        spares.append(bounce)
