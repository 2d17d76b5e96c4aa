"""Checking a checkpoint's files against its record, and going on past damage to find all of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from functools import cache
from typing import TypeAlias

import msgspec

from waypost.errors import CorruptError, NotFoundError
from waypost.format.keys import VALUE_SUFFIX, piece_name
from waypost.format.layout import ITEM_BYTES, Box, Shape, in_header
from waypost.format.record import CONFIG_NAME, DEFAULT_PART, AliasEntry, File, TensorEntry
from waypost.format.shard_reader import ShardReader
from waypost.parallel import each
from waypost.run.reader import Found, variants
from waypost.run.stored import RecordReader, Stored

_Wanted: TypeAlias = dict[tuple[str, int], list[tuple[str, tuple[tuple[str, Shape], int] | None]]]
"""By a shard's part and rank, the names in its header. A tensor's name comes with its dtype, shape and size."""


class Fault(msgspec.Struct, frozen=True):
    """One bad file."""

    file: str
    problem: str
    keys: tuple[str, ...] = ()
    """The tensors and values that cannot be loaded because of it."""

    @classmethod
    def of(cls, error: CorruptError, url: str, keys: tuple[str, ...] = ()) -> Fault:
        """`url` is the file that was being read."""
        return cls(error.file or url, error.problem or f"cannot be read: {error}", keys)

    def __str__(self) -> str:
        keys = f" ({', '.join(self.keys[:3])}{', ...' * (len(self.keys) > 3)})" if self.keys else ""
        return f"{self.file} {self.problem}{keys}."


def verify(stored: Stored, *, only: Container[str] | None = None) -> None:
    """Read every byte, or `only` the shards of these names, and raise one `CorruptError` with each bad file."""
    if faults := find_faults(stored, only=only):
        raise CorruptError(f"Some files are missing, or do not match their checksums: {' '.join(map(str, faults))}")


def find_faults(
    stored: Stored,
    *,
    quick: bool = False,
    only: Container[str] | None = None,
    on_read: Callable[[int], object] = lambda size_bytes: None,
) -> list[Fault]:
    """`quick` leaves out the shards' data. A checkpoint that is deleted meanwhile raises `NotFoundError`."""
    try:
        record = stored.record(stored.fetch())
    except CorruptError as error:
        return [Fault.of(error, stored.record_url)]
    files = [file for file in record.files if only is None or file.path in only]
    reader, faults = RecordReader(stored), []
    wanted = _wanted_of_shards(reader)
    for part, rank in sorted(wanted.keys() - {(file.part, file.rank) for file in record.files}):
        faults.append(Fault(stored.record_url, f"is malformed: rank {rank} has no {part} shard"))
    for file, fault in zip(
        files, check_shards(stored, files, quick=quick, on_read=on_read, wanted=wanted), strict=True
    ):
        if fault:
            faults.append(fault if fault.keys else Fault(fault.file, fault.problem, _keys_in(reader, file)))
    try:
        stored.config(record)
    except CorruptError as error:
        faults.append(Fault.of(error, f"{stored.url}/{CONFIG_NAME}"))
    if faults and isinstance(gone := stored.explain(CorruptError()), NotFoundError):
        raise gone
    return faults


def check_shards(
    stored: Stored,
    files: Sequence[File],
    *,
    quick: bool = False,
    on_read: Callable[[int], object] = lambda size_bytes: None,
    wanted: _Wanted | None = None,
) -> list[Fault | None]:
    """What is wrong with each of `files`. `wanted` is what a load would look for in them."""
    faults: dict[File, Fault] = {}
    bad: dict[ShardReader, list[int]] = {}

    def opened(file: File) -> ShardReader | None:
        try:
            shard = stored.shard(file)
            for name, piece in (wanted or {}).get((file.part, file.rank), ()):
                shard.locate(name, *piece) if piece else shard.check_holds(name)
        except CorruptError as error:
            shard, faults[file] = None, Fault.of(error, f"{stored.url}/{file.path}")
        if not quick:
            on_read(file.size - (file.data_bytes if shard else 0))
        return shard

    def scan(job: tuple[ShardReader, range]) -> None:
        shard, stretch = job
        try:
            if blocks := shard.bad_blocks(stretch):
                bad.setdefault(shard, []).extend(blocks)
        except CorruptError as error:
            faults[shard.file] = Fault.of(error, shard.url)
        on_read(len(stretch))

    threads = stored.store.hints.parallel
    shards = filter(None, each(opened, files, threads=threads))
    each(scan, [] if quick else [(shard, part) for shard in shards for part in shard.stretches()], threads=threads)
    for shard, blocks in bad.items():
        blocks.sort()
        count = "a damaged block" if len(blocks) == 1 else f"{len(blocks)} damaged blocks, the first"
        keys = tuple(dict.fromkeys(name.partition("@")[0] for name in shard.names_in(blocks)))
        faults[shard.file] = Fault(shard.url, f"has {count} at byte {shard.file.header_bytes + blocks[0]}", keys)
    return [faults.get(file) for file in files]


def _wanted_of_shards(reader: RecordReader) -> _Wanted:
    wanted: _Wanted = {}

    @cache
    def pieces(layout: int, shape: Shape) -> list[tuple[Box, int]]:
        return list(reader.record.layouts[layout].pieces(Box.whole(shape)))

    for key in [key for key, entry in reader.entries.items() if not isinstance(entry, AliasEntry)]:
        for _, found in variants(reader, key):
            entry, rank = found.entry, found.rank
            if not isinstance(entry, TensorEntry):
                if not entry.json and rank is not None:
                    wanted.setdefault((DEFAULT_PART, rank), []).append((key + VALUE_SUFFIX, None))
            elif all(entry.shape):
                whole = [] if rank is None else [(Box.whole(entry.shape), rank)]
                for box, writer in whole if entry.layout is None else pieces(entry.layout, entry.shape):
                    name = piece_name(key, box.offset, whole=box.size == entry.shape)
                    piece = in_header(entry.dtype, box.size), math.prod(box.size) * ITEM_BYTES[entry.dtype]
                    wanted.setdefault((entry.part, writer), []).append((name, piece))
    return wanted


def _keys_in(reader: RecordReader, file: File) -> tuple[str, ...]:
    """The tensors of which the record puts a piece in `file`."""

    @cache
    def writers(layout: int, shape: Shape) -> set[int]:
        return {writer for _, writer in reader.record.layouts[layout].pieces(Box.whole(shape))}

    def is_in(found: Found) -> bool:
        entry = found.entry
        if not isinstance(entry, TensorEntry) or entry.part != file.part or not all(entry.shape):
            return False
        return found.rank == file.rank if entry.layout is None else file.rank in writers(entry.layout, entry.shape)

    return tuple(
        key
        for key, entry in reader.entries.items()
        if not isinstance(entry, AliasEntry) and any(is_in(found) for _, found in variants(reader, key))
    )
