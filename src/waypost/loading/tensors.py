"""Reading boxes of tensors out of a checkpoint's shards, and no more bytes than they need."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple, TypeAlias

import msgspec
import torch
import xxhash

from waypost.format.keys import piece_name
from waypost.format.layout import ITEM_BYTES, Box, Shape, in_header, span_of, strides_for
from waypost.format.record import TensorEntry
from waypost.format.shard_reader import ShardReader, Shortcut
from waypost.loading.scratch import Bounce, Scratch
from waypost.run.reader import Found, StateReader
from waypost.run.stored import RecordReader, Stored
from waypost.state import memory

_SCRATCH_BYTES = 16 << 20, 64 << 20
_WORTH_SHARING_BYTES = 1 << 20


class _Overlap(NamedTuple):
    """What one stored piece gives to a wanted box."""

    rank: int
    name_suffix: str
    spelled: tuple[str, Shape]
    piece_bytes: int
    start: int
    """Of the first wanted byte, within the piece."""
    size: Shape
    strides: Shape
    """Of the piece, in elements."""
    at: Shape
    """Its offset within the wanted box."""
    direct: tuple[int, int] | None
    """Its bytes within the wanted box, if they are one run both there and in the piece."""


class _Way:
    """How one box is read from any of the tensors that have one entry."""

    def __init__(self, dtype: str, part: str | None, sources: list[tuple[ShardReader, _Overlap]], box: Box) -> None:
        """It has a `part` if other ranks may want the same."""
        self.dtype, self.part, self.sources = dtype, part, sources
        self.is_one_run = [overlap.direct for _, overlap in sources] == [(0, math.prod(box.size) * ITEM_BYTES[dtype])]

    def starts(self, key: str) -> list[int]:
        """The first byte in each of `sources`."""
        return [_start(shard, overlap, key) for shard, overlap in self.sources]


def _start(shard: ShardReader, overlap: _Overlap, key: str) -> int:
    return shard.locate(key + overlap.name_suffix, overlap.spelled, overlap.piece_bytes) + overlap.start


_Prepared: TypeAlias = tuple[_Way, Sequence[int]]
_Jobs: TypeAlias = list[tuple[int, memoryview | Bounce]]


def _overlap(piece: Box, rank: int, wanted: Box, entry: TensorEntry) -> _Overlap:
    common = piece.overlap(wanted)
    assert common is not None
    item, count = ITEM_BYTES[entry.dtype], math.prod(common.size)
    strides, wanted_strides = strides_for(piece.size, None), strides_for(wanted.size, None)
    within, at = (tuple(a - b for a, b in zip(common.offset, box.offset, strict=True)) for box in (piece, wanted))
    first = item * sum(a * b for a, b in zip(at, wanted_strides, strict=True))
    is_run = span_of(common.size, strides) == span_of(common.size, wanted_strides) == count
    return _Overlap(
        rank=rank,
        name_suffix=piece_name("", piece.offset, whole=piece.size == entry.shape),
        spelled=in_header(entry.dtype, piece.size),
        piece_bytes=math.prod(piece.size) * item,
        start=item * sum(a * b for a, b in zip(within, strides, strict=True)),
        size=common.size,
        strides=strides,
        at=at,
        direct=(first, first + count * item) if is_run else None,
    )


class CheckpointReader(RecordReader, StateReader):
    """Reads all of a checkpoint, wherever `stored` finds its files."""

    def __init__(self, stored: Stored, *, is_remote: bool = False) -> None:
        super().__init__(stored)
        self.created, self.is_remote, self.is_thinned = self.record.created, is_remote, self.record.is_thinned
        self._ways: dict[Hashable, _Way] = {}
        hints = stored.store.hints
        self._scratch_bytes = min(max(_SCRATCH_BYTES[0], hints.request_bytes * hints.parallel), _SCRATCH_BYTES[1])

    @property
    def bytes_read(self) -> int:
        return sum(shard.bytes_read for shard in self._shards.values())

    def prepare(self, found: Found, box: Box) -> _Prepared:
        way = self._way(found, box)
        return way, way.starts(found.key)

    def prepare_all(self, founds: Sequence[Found], box: Box) -> list[_Prepared]:
        way = self._way(founds[0], box)
        if way.is_one_run:
            shard, overlap = way.sources[0]
            return [(way, (_start(shard, overlap, found.key),)) for found in founds]
        return [(way, way.starts(found.key)) for found in founds]

    def _way(self, found: Found, box: Box) -> _Way:
        key, entry, rank = found.key, found.entry, found.rank
        assert isinstance(entry, TensorEntry)
        is_common = self.entries.get(key) is entry
        alike = entry.dtype, entry.shape, entry.part, entry.layout, rank, box, is_common
        if (way := self._ways.get(alike)) is None:
            sources: list[tuple[ShardReader, _Overlap]] = []
            for batch in _batches(self._pieces(entry, rank, box)):
                self._open(entry.part, [writer for _, writer in batch])
                sources += [(self._shards[entry.part, by], _overlap(piece, by, box, entry)) for piece, by in batch]
                _start(*sources[-1], key)  # A record that lies is found out early.
            way = self._ways[alike] = _Way(entry.dtype, entry.part if is_common else None, sources, box)
        return way

    def _pieces(self, entry: TensorEntry, rank: int | None, box: Box) -> Iterator[tuple[Box, int]]:
        if not all(box.size):
            return
        if entry.layout is not None:
            yield from self.record.layouts[entry.layout].pieces(box)
        elif rank is not None:
            yield Box.whole(entry.shape), rank

    def shared_reads(self, reads: Sequence[tuple[_Prepared, torch.Tensor]]) -> dict[str, bytes]:
        wanted: dict[str, list[tuple[int, int, Shape, bool]]] = {}
        sizes: Counter[str] = Counter()
        for (way, starts), target in reads:
            if way.part is not None:
                sizes[way.part] += target.nbytes
                sources = zip(way.sources, starts, strict=True)
                wanted.setdefault(way.part, []).extend((o.rank, at, o.size, target.is_cpu) for (_, o), at in sources)
        return {
            part: xxhash.xxh3_128_digest(msgspec.msgpack.encode(sorted(ranges)))
            for part, ranges in wanted.items()
            if sizes[part] >= _WORTH_SHARING_BYTES
        }

    @torch.inference_mode()
    def read(
        self, reads: Sequence[tuple[_Prepared, torch.Tensor]], shortcuts: Mapping[str, Shortcut] | None = None
    ) -> None:
        shortcuts = shortcuts or {}
        work: dict[tuple[str | None, ShardReader], _Jobs] = {}
        ways: dict[_Way, tuple[torch.dtype, list[_Jobs]]] = {}
        for way in dict.fromkeys([way for (way, _), _ in reads]):
            part = way.part if way.part in shortcuts else None
            lists = [work.setdefault((part, shard), []) for shard, _ in way.sources]
            ways[way] = memory.torch_dtype(way.dtype, self.url), lists
        targets = [target for _, target in reads]
        for ((way, starts), target), raw in zip(reads, memory.bytes_if_raw(targets), strict=True):
            dtype, lists = ways[way]
            raw = raw if target.dtype is dtype else None
            if raw is not None and way.is_one_run:
                lists[0].append((starts[0], raw))
                continue
            for (_, overlap), start, jobs in zip(way.sources, starts, lists, strict=True):
                if raw is not None and overlap.direct:
                    jobs.append((start, raw[overlap.direct[0] : overlap.direct[1]]))
                else:
                    box = memory.box_of(target, overlap.at, overlap.size)
                    jobs += self._bounces(start, dtype, overlap.strides, box)
        bounces = [job for jobs in work.values() for _, job in jobs if type(job) is Bounce]
        shards = sorted(work, key=lambda each: (each[0] is None, each[1].file.part, each[1].file.rank))
        once = self._is_read_once({shard.file.part for _, shard in shards}, sum([each.nbytes for each in targets]))
        with Scratch(bounces, self._scratch_bytes) as scratch:
            # What is shared comes first, and in one order on all ranks, so that none waits for long or in a circle.
            for part, shard in shards:
                read = partial(shard.read, shortcut=None if part is None else shortcuts[part], once=once)
                scratch.read(sorted(work[part, shard], key=itemgetter(0)), read)

    def _is_read_once(self, parts: set[str], size_bytes: int) -> bool:
        """False where ranks seem to want the same bytes, which the page cache then fetches once for a whole node."""
        stored = sum(file.data_bytes for file in self.record.files if file.part in parts)
        return size_bytes * self.loading_ranks <= 1.25 * stored

    def _bounces(
        self, start: int, dtype: torch.dtype, strides: Shape, target: torch.Tensor
    ) -> Iterator[tuple[int, Bounce]]:
        """Cut a strided read where it would not fit the scratch memory, or would cross wide gaps."""
        size, item = tuple(target.shape), dtype.itemsize
        span = span_of(size, strides) * item
        dim = next((dim for dim, n in enumerate(size) if n > 1), None)
        if dim is not None:
            gap = (strides[dim] - span_of(size[dim + 1 :], strides[dim + 1 :])) * item
            if span > self._scratch_bytes or gap > 2 * self.record.block_bytes:
                half = size[dim] // 2
                for first, count in ((0, half), (half, size[dim] - half)):
                    yield from self._bounces(
                        start + first * strides[dim] * item,
                        dtype,
                        strides,
                        target.detach().narrow(dim, first, count),
                    )
                return
        yield start, Bounce(span, dtype, strides, target)


def _batches(pieces: Iterator[tuple[Box, int]]) -> Iterator[list[tuple[Box, int]]]:
    while batch := list(itertools.islice(pieces, 256)):
        yield batch
