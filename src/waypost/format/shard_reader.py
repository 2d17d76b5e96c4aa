"""Reading ranges of a shard, with every byte checked against the hashes taken at the save."""

from __future__ import annotations

import bisect
import logging
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from operator import itemgetter
from typing import NamedTuple, Protocol, TypeVar

import msgspec
import xxhash

from waypost.errors import CorruptError, NotFoundError
from waypost.format import finite
from waypost.format.hashing import BlockHasher
from waypost.format.keys import VALUE_SUFFIX
from waypost.format.record import File
from waypost.format.sealed import parse
from waypost.format.shard_writer import TABLE_NAME, file_hash
from waypost.parallel import each
from waypost.storage.base import Blob, CachedBlob, Readable, ReadHints

log = logging.getLogger("waypost")
T = TypeVar("T")
_COPY_BYTES = 16 << 20
_CACHED_BYTES = 512 << 10  # Read from a disk this much at a time, it is still in the CPU's cache to be hashed.

Segment = tuple[int, memoryview]
"""Memory to fill with the bytes from an offset in the shard's data."""


class _HeaderEntry(msgspec.Struct, gc=False):
    # All optional, since `__metadata__` sits among the tensors.
    dtype: str = ""
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


class _Request(NamedTuple):
    """Whole blocks from `start`. An int among the buffers stands for that many unwanted bytes."""

    start: int
    buffers: list[memoryview | int]

    @property
    def size(self) -> int:
        return sum([each if isinstance(each, int) else len(each) for each in self.buffers])


class Shortcut(Protocol):
    """Other ranks that make the same requests in the same order, and may spare each other the storage."""

    @property
    def numbers(self) -> Iterator[int]:
        """One for each request."""

    def receive(self, number: int, buffers: Sequence[memoryview], is_right: Callable[[], bool]) -> bool:
        """Whether another rank has filled `buffers`, and `is_right` has approved."""

    def send(self, number: int, buffers: Sequence[memoryview]) -> None: ...

    def abandon(self) -> None:
        """Some request will not be sent, so nobody may wait for it."""


class ShardReader:
    """One shard, with its header and block hashes verified. It keeps no file open."""

    def __init__(
        self, store: Readable, key: str, file: File, block_bytes: int, *, spares: Sequence[tuple[Readable, str]] = ()
    ) -> None:
        """`spares` are other copies of the file, to turn to where this one is damaged."""
        self._store, self._key, self.file, self._block_bytes = store, key, file, block_bytes
        self._spares = list(spares)
        self._values: dict[str, memoryview] = {}
        self.bytes_read = file.size - file.data_bytes
        header = self._from_any_copy(self._read_ends)
        if int.from_bytes(header[:8], "little") != len(header) - 8:
            raise CorruptError.of_file(self.url, "is malformed: its header is not as long as it says")
        self._entries: dict[str, _HeaderEntry] = parse(memoryview(header)[8:], dict[str, _HeaderEntry], self.url)
        self._entries.pop(TABLE_NAME, None)

    @property
    def url(self) -> str:
        return f"{self._store.url}/{self._key}"

    def _from_any_copy(self, read: Callable[[], T]) -> T:
        while True:
            try:
                return read()
            except CorruptError as error:
                if not self._spares:
                    raise
                log.warning("%s Trying another copy.", error)
                self._store, self._key = self._spares.pop(0)

    def _read_ends(self) -> bytearray:
        """Read the header, which is returned, and the block hashes."""
        file = self.file
        with self._open() as blob:
            if blob.size != file.size:
                raise CorruptError.of_file(self.url, f"has {blob.size} bytes, not {file.size}")
            header = bytearray(file.header_bytes)
            self._table = bytearray(file.size - file.header_bytes - file.data_bytes)
            self._fill(blob, 0, [memoryview(header)])
            self._fill(blob, file.header_bytes + file.data_bytes, [memoryview(self._table)])
        if file_hash(header, self._table) != file.hash:
            problem = "has a damaged header or table of hashes, or belongs to another checkpoint"
            raise CorruptError.of_file(self.url, problem)
        return header

    @contextmanager
    def _open(self) -> Iterator[Blob]:
        try:
            with closing(self._store.open(self._key)) as blob:
                yield blob
        except NotFoundError:
            raise CorruptError.of_file(self.url, "is missing") from None

    def _fill(self, blob: Blob, offset: int, buffers: Sequence[memoryview]) -> None:
        size = sum(map(len, buffers))
        if size and blob.read_into(offset, buffers) != size:
            raise CorruptError.of_file(self.url, "is damaged: it ends early")

    def locate(self, name: str, spelled: tuple[str, tuple[int, ...]], size_bytes: int) -> int:
        """Where the tensor `name` starts, given the dtype, shape and size that it must have."""
        entry = self._entries.get(name)
        if entry is None or (entry.dtype, entry.shape) != spelled:
            raise CorruptError.of_file(self.url, f"is malformed: it does not hold {name!r} as the record says")
        start, stop = entry.data_offsets
        if not 0 <= start <= stop <= self.file.data_bytes or stop - start != size_bytes:
            raise CorruptError.of_file(self.url, f"is malformed: {name!r} lies outside its data")
        return start

    def check_holds(self, name: str) -> None:
        if name not in self._entries:
            raise CorruptError.of_file(self.url, f"is malformed: it does not hold {name!r} as the record says")

    def value(self, key: str) -> memoryview:
        """The JSON of the value at `key`."""
        name = key + VALUE_SUFFIX
        if name in self._values:
            return self._values[name]
        # Small values lie side by side, and one read for each would cost a round trip each.
        sizes = {n: s.data_offsets[1] - s.data_offsets[0] for n, s in self._entries.items() if n.endswith(VALUE_SUFFIX)}
        small = {n: size for n, size in sizes.items() if size <= self._block_bytes and n not in self._values}
        wanted = {**small, name: sizes.get(name, 0)}
        if sum(max(0, size) for size in wanted.values()) > self.file.data_bytes:
            raise CorruptError.of_file(self.url, "is malformed: its values are larger than its data")
        segments = {
            n: (self.locate(n, ("U8", (size,)), size), memoryview(bytearray(size))) for n, size in wanted.items()
        }
        self.read(segments.values())
        self._values.update({n: segments[n][1] for n in small})
        return segments[name][1]

    def read(self, segments: Iterable[Segment], shortcut: Shortcut | None = None, *, once: bool = False) -> None:
        """Fill every segment. After an error, what they hold is not to be trusted.

        `once` says that no other process of the node is after the same bytes.
        """
        ordered = sorted(filter(itemgetter(1), segments), key=itemgetter(0))
        if not ordered:
            return
        # Ranks that take a shortcut must cut their requests alike, and number them once, whichever copy they read.
        requests = self._plan(ordered, self._store.hints) if shortcut else []
        shared = list(zip(requests, shortcut.numbers, strict=False)) if shortcut else []

        def read_copy() -> None:
            with self._open() as blob:
                hints, at = self._store.hints, self.file.header_bytes
                if once and not shortcut and isinstance(blob, CachedBlob):
                    hints = blob.bypass_cache(at + ordered[0][0], at + ordered[-1][0] + len(ordered[-1][1])) or hints
                jobs = shared or [(request, 0) for request in self._plan(ordered, hints)]
                self.bytes_read += sum(request.size for request, _ in jobs)
                each(lambda job: self._run(blob, *job, shortcut), jobs, threads=hints.parallel)

        self._from_any_copy(read_copy)

    def _plan(self, pending: list[Segment], hints: ReadHints) -> list[_Request]:
        requests: list[_Request] = []
        while pending:
            # A read puts each byte in one place, so segments that overlap take another turn.
            apart, overlapping, end = [], [], 0
            for segment in pending:
                if segment[0] < end:
                    overlapping.append(segment)
                else:
                    apart.append(segment)
                    end = segment[0] + len(segment[1])
            requests += self._requests(apart, hints)
            pending = overlapping
        return requests

    def stretches(self) -> list[range]:
        """The data, in parts that threads may give to `bad_blocks` at once."""
        size, step = self.file.data_bytes, self._scan_bytes() * (1 if self._store.hints.gap_bytes else 32)
        return [range(start, min(start + step, size)) for start in range(0, size, step)]

    def bad_blocks(self, stretch: range) -> list[int]:
        """Where each block of `stretch` starts that does not match its hash."""
        buffer, hasher = memoryview(bytearray(min(self._scan_bytes(), len(stretch)))), BlockHasher(self._block_bytes)
        with self._open() as blob:
            for at in stretch[:: len(buffer)]:
                self._fill(blob, self.file.header_bytes + at, [part := buffer[: stretch.stop - at]])
                hasher.update(part)
        return self._mismatches(stretch.start, hasher.table())

    def names_in(self, blocks: Sequence[int]) -> list[str]:
        """The tensors and values that have bytes in the blocks that start at `blocks`, which are sorted."""

        def is_hit(start: int, stop: int) -> bool:
            at = bisect.bisect_right(blocks, start - self._block_bytes)
            return start < stop and at < len(blocks) and blocks[at] < stop

        return [name for name, entry in self._entries.items() if is_hit(*entry.data_offsets)]

    def _scan_bytes(self) -> int:
        hints = self._store.hints
        return (
            max(1, (hints.request_bytes if hints.gap_bytes else _CACHED_BYTES) // self._block_bytes) * self._block_bytes
        )

    def nonfinite(self, keys: Container[str]) -> set[str]:
        """Those of `keys` whose pieces here hold a NaN or an infinity."""
        found = set()
        for name, entry in self._entries.items():
            if (key := name.partition("@")[0]) in keys and entry.dtype in finite.FLOATS:
                size = math.prod(entry.shape) * finite.FLOATS[entry.dtype][0]
                start = self.locate(name, (entry.dtype, entry.shape), size)
                if not all(finite.is_finite(entry.dtype, chunk) for chunk in self._range(start, start + size)):
                    found.add(key)
        return found

    def digests(self, keys: Container[str]) -> dict[str, bytes]:
        """For each of `keys` that has pieces here, a hash of their bytes."""
        pieces = [
            (key, *entry.data_offsets)
            for name, entry in self._entries.items()
            if (key := name.partition("@")[0]) in keys
        ]
        if not all(0 <= start <= stop <= self.file.data_bytes for _, start, stop in pieces):
            raise CorruptError.of_file(self.url, "is malformed: a tensor lies outside its data")
        small = {(a, b): memoryview(bytearray(b - a)) for _, a, b in pieces if b - a <= self._block_bytes}
        self.read((start, buffer) for (start, _), buffer in small.items())
        hashers = {key: xxhash.xxh3_128() for key, _, _ in pieces}
        for key, start, stop in pieces:
            for chunk in [small[start, stop]] if (start, stop) in small else self._range(start, stop):
                hashers[key].update(chunk)
        return {key: hasher.digest() for key, hasher in hashers.items()}

    def chunks(self) -> Iterator[memoryview]:
        """The whole file in order, verified, for copying it."""
        yield memoryview(self._from_any_copy(self._read_ends))
        yield from self._range(0, self.file.data_bytes)
        yield memoryview(self._table)

    def _range(self, start: int, stop: int) -> Iterator[memoryview]:
        import numpy as np

        for at in range(start, stop, _COPY_BYTES):
            chunk = np.empty(min(_COPY_BYTES, stop - at), np.uint8).data  # A bytearray would be zeroed first.
            self.read([(at, chunk)], once=True)
            yield chunk

    def _requests(self, segments: Sequence[Segment], hints: ReadHints) -> list[_Request]:
        block, gap = self._block_bytes, hints.gap_bytes
        limit = max(1, hints.request_bytes // block) * block
        requests: list[_Request] = []
        buffers: list[memoryview | int] = []
        position = full = 0  # How far the open request has come, and where it must end.

        def finish() -> None:
            if rest := min(position + -position % block, self.file.data_bytes) - position:
                buffers.append(rest)

        for offset, view in segments:
            if offset == position and offset + len(view) <= full:  # It carries on where the last one ended.
                buffers.append(view)
                position += len(view)
                continue
            while len(view):
                first = offset - offset % block
                if offset >= full or first - position > gap:
                    finish()
                    buffers, position, full = [], first, first + limit
                    requests.append(_Request(first, buffers))
                if offset > position:
                    buffers.append(offset - position)
                count = min(len(view), full - offset)
                buffers.append(view[:count])
                view = view[count:]
                position = offset = offset + count
        finish()
        return requests

    def _run(self, blob: Blob, request: _Request, number: int, shortcut: Shortcut | None) -> None:
        try:
            buffers = [memoryview(bytearray(b)) if isinstance(b, int) else b for b in request.buffers]
            first_bad = partial(self._first_bad, request, buffers)
            if not (shortcut and shortcut.receive(number, buffers, lambda: first_bad() is None)):
                self._fill(blob, self.file.header_bytes + request.start, buffers)
                if (bad := first_bad()) is not None:
                    raise self._damage(bad)
            if shortcut:
                shortcut.send(number, buffers)
        except BaseException:
            if shortcut:
                shortcut.abandon()
            raise

    def _first_bad(self, request: _Request, buffers: Sequence[memoryview]) -> int | None:
        """Where the first block starts that does not match its hash."""
        hasher = BlockHasher(self._block_bytes)
        for buffer in buffers:
            hasher.update(buffer)
        return next(iter(self._mismatches(request.start, hasher.table())), None)

    def _mismatches(self, start: int, found: bytes | bytearray) -> list[int]:
        first = start // self._block_bytes * 8
        if found == (expected := self._table[first : first + len(found)]):
            return []
        bad = (at for at in range(0, len(found), 8) if found[at : at + 8] != expected[at : at + 8])
        return [start + at // 8 * self._block_bytes for at in bad]

    def _damage(self, start: int) -> CorruptError:
        stop, names = min(start + self._block_bytes, self.file.data_bytes), self.names_in([start])
        holds = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        at = self.file.header_bytes
        problem = f"is damaged: bytes {at + start}-{at + stop} ({holds}) do not match their checksum"
        return CorruptError.of_file(self.url, problem)
