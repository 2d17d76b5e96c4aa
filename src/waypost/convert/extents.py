"""Stretches of another program's files, and reading them."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

from waypost.errors import CorruptError, NotFoundError
from waypost.parallel import each
from waypost.storage.base import Store

_CHECK_BYTES = 8 << 20
_GAP_BYTES = 4 << 10  # More than a zip file's header between two members.


class Extent:
    """`size` bytes of a file, from `start` on. It keeps no file open."""

    def __init__(self, store: Store, key: str, start: int, size: int) -> None:
        self.store, self.key, self.start, self.size = store, key, start, size
        self.url = f"{store.url}/{key}"

    @classmethod
    def of_file(cls, store: Store, key: str) -> Extent:
        try:
            with closing(store.open(key)) as blob:
                return cls(store, key, 0, blob.size)
        except NotFoundError:
            raise CorruptError(f"{store.url}/{key} is missing, so the checkpoint is incomplete.") from None

    def part(self, start: int, size: int, what: str) -> Extent:
        if not 0 <= start <= start + size <= self.size:
            raise CorruptError(
                f"{self.url} is truncated: {what} ends at byte {self.start + start + size}, "
                f"past the end at {self.start + self.size}. Fetch the file again."
            )
        return Extent(self.store, self.key, self.start + start, size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        hints = self.store.hints

        def read(at: int) -> None:
            piece = buffer[at : at + hints.request_bytes]
            if blob.read_into(self.start + offset + at, [piece]) != len(piece):
                raise CorruptError(f"{self.url} is truncated: it ends before byte {self.start + offset + len(buffer)}.")

        with closing(self.store.open(self.key)) as blob:
            each(read, range(0, len(buffer), hints.request_bytes), threads=hints.parallel if hints.gap_bytes else 1)
        self.note_read(offset, buffer)

    def note_read(self, offset: int, buffer: memoryview) -> None:
        """These of its bytes have just been read."""

    def read(self, offset: int, size: int, what: str) -> bytes:
        self.part(offset, size, what)
        buffer = bytearray(size)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)


class Summed(Extent):
    """A zip member. Its CRC is summed as it is read in order, so that checking it rarely costs a second read."""

    def __init__(self, extent: Extent, crc: int) -> None:
        super().__init__(extent.store, extent.key, extent.start, extent.size)
        self._expected, self._crc, self._summed = crc, 0, 0
        self._lock, self._used = threading.Lock(), False

    def note_read(self, offset: int, buffer: memoryview) -> None:
        with self._lock:
            self._used = True
            if offset == self._summed:
                self._crc, self._summed = zlib.crc32(buffer, self._crc), offset + len(buffer)

    def check(self) -> None:
        """Raise if it has been read from and is damaged. torch writes 0 where it was told to skip the CRC."""
        if not (self._used and self._expected):
            return
        while rest := min(self.size - self._summed, _CHECK_BYTES):
            self.read_into(self._summed, memoryview(bytearray(rest)))
        if self._crc != self._expected:
            raise CorruptError(
                f"{self.url} is damaged: bytes {self.start}-{self.start + self.size} do not match their CRC."
            )


class Filling(NamedTuple):
    """Memory to fill from an offset in an extent."""

    extent: Extent
    offset: int
    buffer: memoryview

    @property
    def start(self) -> int:
        return self.extent.start + self.offset


def read_together(runs: Iterable[Filling], *, threads: int) -> None:
    """Neighbours in a file share one read, since a small tensor costs less than opening the file or a round trip."""
    each(_read_neighbours, list(_neighbours(runs)), threads=threads)


def _neighbours(runs: Iterable[Filling]) -> Iterator[list[Filling]]:
    batch: list[Filling] = []
    end = 0
    for run in sorted(runs, key=lambda run: (run.extent.url, run.start)):
        hints = run.extent.store.hints
        if batch and not (
            run.extent.url == batch[0].extent.url
            and 0 <= run.start - end <= max(_GAP_BYTES, hints.gap_bytes)
            and run.start + len(run.buffer) - batch[0].start <= hints.request_bytes
        ):
            yield batch
            batch = []
        batch.append(run)
        end = run.start + len(run.buffer)
    if batch:
        yield batch


def _read_neighbours(runs: list[Filling]) -> None:
    first, last = runs[0], runs[-1]
    if first is last:
        first.extent.read_into(first.offset, first.buffer)
        return
    # Through memory of its own, since live tensors may overlap, and a CRC must be of the file's bytes.
    space = memoryview(bytearray(last.start + len(last.buffer) - first.start))
    Extent(first.extent.store, first.extent.key, first.start, len(space)).read_into(0, space)
    for run in runs:
        run.buffer[:] = data = space[run.start - first.start :][: len(run.buffer)]
        run.extent.note_read(run.offset, data)
