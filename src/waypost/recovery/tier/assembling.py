"""Agreeing on snapshots after the fact: one that has every rank's part somewhere gets its record."""

from __future__ import annotations

import logging
import time
from contextlib import suppress

import msgspec

from waypost.cluster.channel import Operation
from waypost.errors import CheckpointError, NotFoundError, StorageError
from waypost.format.record import RECORD_NAME
from waypost.recovery.tier.disk import Disk, LocalCopy, key_of
from waypost.recovery.tier.notes import DUE_NAME, Note, completed, noted_ranks, record_of
from waypost.run.commit import commit_jointly
from waypost.run.names import Folder
from waypost.run.stored import Stored

log = logging.getLogger("waypost")

_LAG_S = 10.0


class _Job(msgspec.Struct, array_like=True):
    token: str
    folder: Folder
    readers: list[int]
    """For each rank that took the snapshot, one of today's that has its part."""


def assemble(operation: Operation, disk: Disk) -> None:
    """Call on every rank. The records are left on the first rank's node."""
    jobs = operation.agree(disk.holdings(), _find_whole, types=(list[LocalCopy], list[_Job]))
    if not jobs:
        return
    notes = []
    for job in jobs:
        for rank in (rank for rank, reader in enumerate(job.readers) if reader == operation.rank):
            try:
                notes.append(completed(disk.store, key_of(job.token, job.folder), rank, len(job.readers)))
            except CheckpointError as error:
                log.warning("The snapshot of step %d is passed over: %s", job.folder.step, error)

    def write(by_reader: list[list[Note]]) -> None:
        found = {(note.attempt.token, note.folder, note.rank): note for each in by_reader for note in each}
        for job in jobs:
            keys = [(job.token, job.folder, rank) for rank in range(len(job.readers))]
            if all(key in found for key in keys):
                try:
                    _write_record(disk, job.token, [found[key] for key in keys])
                except CheckpointError as error:
                    log.warning("The snapshot of step %d is passed over: %s", job.folder.step, error)

    operation.agree(notes, write, types=(list[Note], None))


def _find_whole(holdings: list[list[LocalCopy]]) -> list[_Job]:
    holders: dict[tuple[str, Folder, int], dict[int, list[int]]] = {}
    recorded = set()
    for reader, held in enumerate(holdings):
        for each in held:
            if RECORD_NAME in each.names:
                recorded.add((each.token, each.folder))
            for rank, ranks in noted_ranks(each.names).items():
                holders.setdefault((each.token, each.folder, ranks), {}).setdefault(rank, []).append(reader)
    return [
        _Job(token, folder, [r if r in have[r] else have[r][r % len(have[r])] for r in range(ranks)])
        for (token, folder, ranks), have in holders.items()
        if (token, folder) not in recorded and have.keys() >= set(range(ranks))
    ]


def _write_record(disk: Disk, token: str, notes: list[Note]) -> None:
    record, first, store = record_of(notes), notes[0], disk.run_of(token)
    if first.is_durable:
        store.create(f"{first.folder.name}/{DUE_NAME}", b"")
    commit_jointly(store, first.folder, record, first.config)


class LazySnapshot(Stored):
    """One that a script has been handed. It gets its record when that is first wanted, if this node has all parts."""

    def __init__(self, disk: Disk, token: str, folder: Folder, ranks: int) -> None:
        super().__init__(disk.run_of(token), folder)
        self._disk, self._token, self._ranks = disk, token, ranks

    def fetch(self) -> bytes:
        if self._first_token:  # It has had its record, and from then on `exists` calls this.
            return super().fetch()
        deadline = time.monotonic() + _LAG_S
        while not self.exists() and (held := noted_ranks(self._disk.names(self._token, self.place))):
            if len(held) == self._ranks:
                notes = [completed(self.store, self.place.name, rank, self._ranks) for rank in range(self._ranks)]
                with suppress(StorageError):
                    _write_record(self._disk, self._token, notes)
                break
            if time.monotonic() > deadline:
                raise NotFoundError(f"{self.url} is this node's part of a snapshot. To read a step, save() it.")
            time.sleep(0.01)
        return super().fetch()
