"""Hashes of memory, and a program that takes them for another process.

Run as a file, it imports nothing of Waypost's, and so starts in milliseconds.
"""

from __future__ import annotations

import marshal
import mmap
import os
import select
import sys
from collections.abc import Iterable, Mapping

import xxhash

Run = tuple[int, int, int]
"""Bytes of a shared memory: its file descriptor, and where they start and stop."""
Job = tuple[int, list[Run]]
"""The size of the blocks to hash one by one, or 0 for one hash of all; and what to hash."""


class BlockHasher:
    """Hashes a stream in blocks, wherever its chunks happen to end."""

    def __init__(self, block_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._digests: list[bytes] = []
        self._open = xxhash.xxh3_64()
        self._open_bytes = 0

    def update(self, chunk: memoryview) -> None:
        block, start, size = self._block_bytes, 0, len(chunk)
        if self._open_bytes + size < block:
            self._open.update(chunk)
            self._open_bytes += size
            return
        if self._open_bytes:
            start = block - self._open_bytes
            self._open.update(chunk[:start])
            self._close_block()
        stop = size - (size - start) % block
        if stop > start:
            digest = xxhash.xxh3_64_digest
            self._digests += [digest(chunk[at : at + block]) for at in range(start, stop, block)]
        if stop < size:
            self._open.update(chunk[stop:])
            self._open_bytes = size - stop

    def _close_block(self) -> None:
        self._digests.append(self._open.digest())
        self._open.reset()
        self._open_bytes = 0

    def table(self) -> bytes:
        if self._open_bytes:
            self._close_block()
        return b"".join(self._digests)


def digest(block_bytes: int, buffers: Iterable[memoryview]) -> bytes:
    """The table of the blocks' hashes or, without `block_bytes`, one longer hash."""
    hasher = BlockHasher(block_bytes) if block_bytes else xxhash.xxh3_128()
    for buffer in buffers:
        hasher.update(buffer)
    return hasher.table() if isinstance(hasher, BlockHasher) else hasher.digest()


def answer(jobs: Iterable[Job], memories: Mapping[int, memoryview]) -> list[bytes]:
    return [digest(block, (memories[fd][start:stop] for fd, start, stop in runs)) for block, runs in jobs]


def _serve(parent: int, fds: list[int]) -> None:
    memories: dict[int, memoryview] = {}
    while os.getppid() == parent:  # The pipe alone would not tell, since the parent's forks hold it open.
        if select.select([sys.stdin], [], [], 0.2)[0]:
            jobs = marshal.loads(marshal.load(sys.stdin.buffer))
            for fd in fds:
                if (size := os.fstat(fd).st_size) and size != len(memories.get(fd, b"")):
                    memories[fd] = memoryview(mmap.mmap(fd, size, access=mmap.ACCESS_READ))
            marshal.dump(marshal.dumps(answer(jobs, memories)), sys.stdout.buffer)
            sys.stdout.flush()


if __name__ == "__main__":
    _serve(int(sys.argv[1]), list(map(int, sys.argv[2:])))
