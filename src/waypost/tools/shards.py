"""Checking a checkpoint's files against its record, and going on past damage to find all of it."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import msgspec

from waypost.errors import CorruptError, NotFoundError
from waypost.format.layout import Box
from waypost.format.record import CONFIG_NAME, File, Record, TensorEntry, VariedEntry
from waypost.format.sealed import parse
from waypost.format.shard_writer import TABLE_NAME, BlockHasher, file_hash
from waypost.loading.contents import Contents
from waypost.parallel import each
from waypost.run.stored import Stored
from waypost.storage.base import Store
from waypost.tools.progress import Meter
from waypost.tools.targets import key_in

_CACHED_BYTES = 512 << 10  # Read from a disk this much at a time, it is still in the CPU's cache to be hashed.


class Fault(msgspec.Struct, frozen=True):
    """One bad file."""

    file: str
    problem: str
    keys: tuple[str, ...] = ()
    """The tensors and values that cannot be loaded because of it."""


class Shard(NamedTuple):
    store: Store
    key: str
    file: File

    @property
    def url(self) -> str:
        return f"{self.store.url}/{self.key}"


class _Slot(msgspec.Struct):
    data_offsets: tuple[int, int] = (0, 0)


def shards_of(stored: Stored, record: Record) -> list[Shard]:
    return [
        Shard(stored.run, file.path, file) if file.spread else Shard(stored.store, key_in(stored, file.path), file)
        for file in record.files
    ]


def check_checkpoint(stored: Stored, meter: Meter, *, quick: bool) -> list[Fault]:
    """What is wrong with it. One that is deleted meanwhile raises `NotFoundError`."""
    try:
        contents = Contents(stored)
    except CorruptError as error:
        return [Fault(stored.record_url, _problem(error, stored.record_url))]
    shards = shards_of(stored, contents.record)
    found = zip(shards, check_shards(shards, contents.record.block_bytes, meter, quick=quick), strict=True)
    faults = [
        fault if fault.keys else Fault(fault.file, fault.problem, _keys_in(contents, shard.file))
        for shard, fault in found
        if fault
    ]
    try:
        stored.config(contents.record)
    except CorruptError as error:
        url = f"{stored.url}/{CONFIG_NAME}"
        faults.append(Fault(url, _problem(error, url)))
    if faults and isinstance(gone := stored.explain(CorruptError()), NotFoundError):
        raise gone
    return faults


def _problem(error: CorruptError, url: str) -> str:
    return str(error).removeprefix(f"{url} ").removesuffix(".")


def check_shards(shards: Sequence[Shard], block_bytes: int, meter: Meter, *, quick: bool) -> list[Fault | None]:
    if not shards:
        return []
    hints = shards[0].store.hints
    frames = each(_frame, shards, threads=hints.parallel)
    at_once = max(1, (hints.request_bytes if hints.gap_bytes else _CACHED_BYTES) // block_bytes) * block_bytes
    stretch = at_once if hints.gap_bytes else 32 * at_once
    bad: list[list[int]] = [[] for _ in shards]
    memory = threading.local()

    def scan(task: tuple[int, int, bytes]) -> None:
        index, start, table = task
        store, key, file = shards[index]
        if not hasattr(memory, "buffer"):
            memory.buffer = memoryview(bytearray(at_once))
        stop, hasher = min(start + stretch, file.data_bytes), BlockHasher(block_bytes)
        try:
            with closing(store.open(key)) as blob:
                for at in range(start, stop, at_once):
                    buffer = memory.buffer[: stop - at]
                    hasher.update(buffer[: blob.read_into(file.header_bytes + at, [buffer])])
        except NotFoundError:
            pass
        found, first, count = hasher.table(), start // block_bytes, -((start - stop) // block_bytes)
        if found != (expected := table[8 * first : 8 * (first + count)]):
            bad[index] += [first + n for n in range(count) if found[8 * n : 8 * n + 8] != expected[8 * n : 8 * n + 8]]
        meter.add(stop - start)

    tasks = []
    for index, (shard, frame) in enumerate(zip(shards, frames, strict=True)):
        if quick or isinstance(frame, str):
            meter.add(0 if quick else shard.file.size)
        else:
            meter.add(shard.file.size - shard.file.data_bytes)
            tasks += [(index, start, frame[1]) for start in range(0, shard.file.data_bytes, stretch)]
    each(scan, tasks, threads=hints.parallel)
    return [
        Fault(shard.url, frame) if isinstance(frame, str) else _damage(shard, frame[0], sorted(blocks), block_bytes)
        for shard, frame, blocks in zip(shards, frames, bad, strict=True)
    ]


def _frame(shard: Shard) -> tuple[bytes, bytes] | str:
    """The shard's header and block hashes, verified, or what is wrong with it as a whole."""
    file = shard.file
    try:
        with closing(shard.store.open(shard.key)) as blob:
            if blob.size != file.size:
                return f"has {blob.size} bytes, not {file.size}"
            header, table = bytearray(file.header_bytes), bytearray(file.size - file.header_bytes - file.data_bytes)
            blob.read_into(0, [memoryview(header)])
            if table:
                blob.read_into(file.header_bytes + file.data_bytes, [memoryview(table)])
    except NotFoundError:
        return "is missing"
    if file_hash(header, table) != file.hash:
        return "has a damaged header or table of hashes, or belongs to another checkpoint"
    return bytes(header), bytes(table)


def _damage(shard: Shard, header: bytes, blocks: list[int], block_bytes: int) -> Fault | None:
    if not blocks:
        return None
    slots: dict[str, _Slot] = parse(header[8:], dict[str, _Slot], shard.url)
    bad, keys = set(blocks), dict[str, None]()
    for name, slot in slots.items():
        start, stop = slot.data_offsets
        spanned = range(start // block_bytes, -(-min(stop, shard.file.data_bytes) // block_bytes))
        if name != TABLE_NAME and stop > start and not bad.isdisjoint(spanned):
            keys[name.partition("@")[0]] = None
    count = "a damaged block" if len(blocks) == 1 else f"{len(blocks)} damaged blocks, the first"
    return Fault(shard.url, f"has {count} at byte {shard.file.header_bytes + blocks[0] * block_bytes}", tuple(keys))


def _keys_in(contents: Contents, file: File) -> tuple[str, ...]:
    """The tensors of which the record puts a piece in `file`."""
    writers: dict[tuple[int, tuple[int, ...]], set[int]] = {}

    def is_in(entry: TensorEntry, rank: int | None) -> bool:
        if entry.part != file.part or not all(entry.shape):
            return False
        if entry.layout is None:
            return rank == file.rank
        if (alike := (entry.layout, entry.shape)) not in writers:
            pieces = contents.record.layouts[entry.layout].pieces(Box.whole(entry.shape))
            writers[alike] = {writer for _, writer in pieces}
        return file.rank in writers[alike]

    return tuple(
        key
        for key, entry in contents.record.entries.items()
        if isinstance(entry, TensorEntry | VariedEntry)
        and any(isinstance(held.entry, TensorEntry) and is_in(held.entry, held.rank) for _, held in contents.held(key))
    )
