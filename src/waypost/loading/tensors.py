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


_Prepared: TypeAlias = tuple[str, str | None, list[tuple[ShardReader, int, _Overlap]]]
"""A box's dtype; its part, if other ranks may want the same; and for each overlap the shard and the first byte."""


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
        self._overlaps: dict[Hashable, list[_Overlap]] = {}
        hints = stored.store.hints
        self._scratch_bytes = min(max(_SCRATCH_BYTES[0], hints.request_bytes * hints.parallel), _SCRATCH_BYTES[1])

    @property
    def bytes_read(self) -> int:
        return sum(shard.bytes_read for shard in self._shards.values())

    def prepare(self, found: Found, box: Box) -> _Prepared:
        key, entry, rank = found.key, found.entry, found.rank
        assert isinstance(entry, TensorEntry)
        alike = entry.dtype, entry.shape, entry.part, entry.layout, rank, box
        if (overlaps := self._overlaps.get(alike)) is None:
            overlaps = []
            for batch in _batches(self._pieces(entry, rank, box)):
                overlaps += [_overlap(piece, writer, box, entry) for piece, writer in batch]
                self._open(entry.part, [writer for _, writer in batch])
                self._locate(key, entry, overlaps[-1:])  # A record that lies is found out early.
            self._overlaps[alike] = overlaps
        part = entry.part if self.entries.get(key) is entry else None
        return entry.dtype, part, self._locate(key, entry, overlaps)

    def _pieces(self, entry: TensorEntry, rank: int | None, box: Box) -> Iterator[tuple[Box, int]]:
        if not all(box.size):
            return
        if entry.layout is not None:
            yield from self.record.layouts[entry.layout].pieces(box)
        elif rank is not None:
            yield Box.whole(entry.shape), rank

    def _locate(
        self, key: str, entry: TensorEntry, overlaps: list[_Overlap]
    ) -> list[tuple[ShardReader, int, _Overlap]]:
        sources = []
        for overlap in overlaps:
            shard = self._shards[entry.part, overlap.rank]
            start = shard.locate(key + overlap.name_suffix, overlap.spelled, overlap.piece_bytes)
            sources.append((shard, start + overlap.start, overlap))
        return sources

    def shared_reads(self, reads: Sequence[tuple[_Prepared, torch.Tensor]]) -> dict[str, bytes]:
        wanted: dict[str, list[tuple[int, int, Shape, bool]]] = {}
        sizes: Counter[str] = Counter()
        for (_, part, sources), target in reads:
            if part is not None:
                sizes[part] += target.nbytes
                wanted.setdefault(part, []).extend((o.rank, start, o.size, target.is_cpu) for _, start, o in sources)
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
        work: dict[tuple[str | None, ShardReader], list[tuple[int, memoryview | Bounce]]] = {}
        for (dtype_name, part, sources), target in reads:
            dtype = memory.torch_dtype(dtype_name, self.url)
            raw = memory.bytes_of(target) if sources and target.dtype == dtype and memory.is_raw(target) else None
            for shard, start, overlap in sources:
                jobs = work.setdefault((part if part in shortcuts else None, shard), [])
                if raw is not None and overlap.direct:
                    jobs.append((start, raw[overlap.direct[0] : overlap.direct[1]]))
                else:
                    jobs += self._bounces(
                        start, dtype, overlap.strides, memory.box_of(target, overlap.at, overlap.size)
                    )
        bounces = [job for jobs in work.values() for _, job in jobs if type(job) is Bounce]
        shards = sorted(work, key=lambda each: (each[0] is None, each[1].file.part, each[1].file.rank))
        once = self._is_read_once({shard.file.part for _, shard in shards}, sum([each.nbytes for _, each in reads]))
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
