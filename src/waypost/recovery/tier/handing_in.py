"""Copying what one node holds to the location, with no script and no word to the other nodes.

Each rank's part is copied by the node that takes it first, and is followed by its note. Whichever node then finds all
the notes writes the record.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from waypost.errors import CorruptError, NotFoundError
from waypost.format import sealed
from waypost.format.record import CONFIG_NAME, RECORD_NAME, File, parse_record
from waypost.format.shard_reader import ShardReader
from waypost.format.shard_writer import BLOCK_BYTES
from waypost.parallel import each
from waypost.recovery.environment import node_name
from waypost.recovery.tier.disk import Disk, Dispensable, LocalCopy, key_of
from waypost.recovery.tier.notes import Note, completed, note_name, noted_ranks, record_of
from waypost.recovery.tier.reclaiming import judge_need, thin
from waypost.run.commit import announce_jointly, commit_jointly
from waypost.run.identity import Identity, device_of
from waypost.run.line import read_attempt
from waypost.run.names import shard_name
from waypost.run.stored import Stored
from waypost.storage.base import Store


class HandedIn(NamedTuple):
    step: int
    is_whole: bool
    """False if other nodes have yet to copy their parts."""


def hand_in(disk: Disk, location: Store) -> HandedIn | None:
    """Then the cache is emptied of all that is safe. None if it had nothing that the location lacks."""
    held = [
        each
        for each in disk.holdings()
        if (claim := read_attempt(location, each.folder.attempt)) and claim.token == each.token
    ]
    is_needed, result = judge_need(location, [each.folder for each in held]), None
    # The newest may be one that some rank did not finish, which no node can tell alone.
    for copy in sorted(held, key=lambda each: each.folder, reverse=True):
        with suppress(CorruptError, NotFoundError):
            if is_needed(copy.folder) and (part := _part_of(disk, copy)):
                if _copy(disk, location, copy, part):
                    result = HandedIn(copy.folder.step, True)
                    break
                result = result or HandedIn(copy.folder.step, False)
    if disk.seize():
        try:
            thin(disk, location, is_same_place=True)
        finally:
            disk.vacate()
    return result


class _Part(NamedTuple):
    """What a node has of one save."""

    ranks: int
    needed: set[int]
    files: dict[int, list[tuple[File, str]]]
    """For each rank that it has, the shards, with their names at the location."""
    notes: dict[int, bytes]
    small_files: Callable[[list[bytes]], tuple[bytes, bytes | None]]
    """From the notes of all `needed`: the record and the config."""


def _part_of(disk: Disk, copy: LocalCopy) -> _Part | None:
    if noted := noted_ranks(copy.names):
        return _part_of_snapshot(disk, copy, noted)
    if RECORD_NAME not in copy.names:
        return None
    stored = Stored(disk.run_of(copy.token), copy.folder)
    record, files = stored.record(data := stored.fetch()), dict[int, list[tuple[File, str]]]()
    for file in record.files:
        files.setdefault(file.rank, []).append((file, file.path))
    here = {rank: own for rank, own in files.items() if all(name in copy.names for _, name in own)}
    part = _Part(
        record.world_size, set(files), here, dict.fromkeys(here, b"{}"), lambda _: (data, stored.config(record))
    )
    return part if record.healthy else None


def _part_of_snapshot(disk: Disk, copy: LocalCopy, noted: dict[int, int]) -> _Part | None:
    ranks, files, notes = max(noted.values()), {}, {}
    for rank in noted:
        note = completed(Dispensable(disk.store), key_of(copy.token, copy.folder), rank, ranks)
        if not note.healthy:
            return None
        # Not the names of an ordinary save of that step, whose shards hold other bytes.
        files[rank] = [(file, _renamed(file.path)) for file in note.files]
        note.files = [msgspec.structs.replace(file, path=name) for file, name in files[rank]]
        notes[rank] = sealed.seal(note)

    def small_files(data: list[bytes]) -> tuple[bytes, bytes | None]:
        parsed = [sealed.unseal(each, Note, copy.folder.name) for each in data]
        return record_of(parsed), parsed[0].config

    return _Part(ranks, set(range(ranks)), files, notes, small_files)


def _renamed(shard: str) -> str:
    part, _, rest = shard.rpartition(".shard_")
    return f"{part}.snapshot_{rest}"


def _copy(disk: Disk, location: Store, copy: LocalCopy, part: _Part) -> bool:
    """Returns whether the location now has the checkpoint."""
    folder, stored, cache = copy.folder, Stored(location, copy.folder), Dispensable(disk.store)
    if stored.exists():
        return False  # And it is unhealthy, or it would not have been needed.
    notes = {rank: f"{folder.name}/{note_name(rank, part.ranks)}" for rank in sorted(part.needed)}
    signs = [*notes.values(), *(f"{key}.taken" for key in notes.values())]
    parts = {file.part for own in part.files.values() for file, _ in own}
    names = [shard_name(each, rank, part.ranks) for each in parts for rank in notes]
    shards = [f"{folder.name}/{each}" for each in (*names, *map(_renamed, names))]
    announce_jointly(location, folder, copy.token, [*signs, *shards])

    def is_wanted() -> bool:
        """Not if a job has gone on meanwhile, since that job may be sweeping these files."""
        Identity(folder.attempt, copy.token, device_of(location.url)).check(location)
        return judge_need(location, [folder])(folder)

    def copy_rank(rank: int) -> None:
        if location.create(f"{notes[rank]}.taken", node_name().encode()) and not stored.exists():
            for file, name in part.files[rank]:
                shard = ShardReader(cache, key_of(copy.token, folder, file.path), file, BLOCK_BYTES)
                location.write(f"{folder.name}/{name}", shard.chunks(), file.size)
            location.create(notes[rank], part.notes[rank])

    each(copy_rank, sorted(part.files), threads=min(4, location.hints.parallel))
    if not noted_ranks(location.list(folder.name).files).keys() >= part.needed:
        return stored.exists()
    with suppress(NotFoundError):  # Another node has been quicker.
        record, config = part.small_files([sealed.fetch(location, key) for key in notes.values()])
        if not (parsed := parse_record(record, stored.record_url)).healthy:
            return False
        keys = [f"{folder.name}/{name}" for name in (CONFIG_NAME, *(file.path for file in parsed.files))]
        announce_jointly(location, folder, copy.token, keys)
        commit_jointly(location, folder, record, config, is_wanted)
        each(location.delete, signs if stored.exists() else [], threads=location.hints.parallel)
    return stored.exists()
