"""Saving whole checkpoints into the local tier: each rank writes to its own node, and the nodes get the record."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec

from waypost.cluster.channel import Operation
from waypost.cluster.peers import PeerStore
from waypost.errors import CheckpointError, CorruptError, StorageError
from waypost.format.record import Cut, File, Record
from waypost.format.shard_reader import ShardReader
from waypost.format.shard_writer import BLOCK_BYTES
from waypost.recovery.tier.disk import Disk, key_of
from waypost.recovery.tier.nodes import Nodes
from waypost.recovery.tier.reclaiming import reclaim
from waypost.run.commit import Announcement, announce, commit, seal_record, sweep
from waypost.run.line import Attempt, check_still_newest, claim_attempt
from waypost.run.names import Folder
from waypost.run.stored import Stored
from waypost.saving.coordinator import Receipt
from waypost.saving.destination import Committed, Destination, RunLocation
from waypost.saving.payload import Payload, SaveDetails, StagedBytes
from waypost.saving.plan import Assignments
from waypost.saving.staging import Staging
from waypost.storage.base import Store
from waypost.storage.local import LocalStore

log = logging.getLogger("waypost")


_SMALL_FILES_BYTES = 256 << 10


class TierDestination:
    """The `Destination` that is the nodes' own disks. Beside a location it is a cache, which may fail at no cost."""

    def __init__(
        self,
        location: RunLocation,
        disk: Disk,
        nodes: Nodes,
        staging: Staging,
        is_being_uploaded: Callable[[int], bool] = lambda step: False,
    ) -> None:
        """`location` is where attempts are claimed. Where the tier is the whole run, it is `disk` itself."""
        self._location, self._writer, self._disk, self._memory = location, location.writer, disk, staging.memory
        self._nodes, self._is_being_uploaded, self._pinned = nodes, is_being_uploaded, staging.pinned
        self.is_location = not disk.is_cache
        self._memory.will_be_lent = disk.is_in_memory()
        self._is_leader = self._is_open = False
        self._attempt: Attempt | None = None
        self.failures = 0
        """How many saves in a row the nodes have failed."""
        self.newest: Folder | None = None
        self._healthy: Folder | None = None
        """The newest checkpoint and the newest healthy one stay in the cache."""

    def go_on_from(self, folder: Folder | None) -> None:
        self.newest = self._healthy = folder

    @property
    def attempt_number(self) -> int:
        return self._attempt.attempt if self._attempt else 0

    def _stays(self, folder: Folder) -> bool:
        return folder in (self.newest, self._healthy) or self._is_being_uploaded(folder.step)

    def join(self, rank: int) -> str | None:
        self._is_open = False
        return None

    def begin(self, step: int, details: SaveDetails) -> Attempt:
        # A cache has no check that the run is still ours: a stale writer's copies are off the line, and an outage of
        # the location must not stop them.
        attempt = self._location.claim(step, details)
        if self.is_location:
            self._writer.check_same_run()
        self._writer.saving()
        return attempt

    def announce(self, announcement: Announcement) -> None:
        self._announcement = announcement  # Each node writes it, once it has made room.

    def leave_room(self, size_bytes: int) -> None:
        pass  # The nodes check their room as they open the save.

    def open(self, operation: Operation, attempt: Attempt, payload: Payload, assignments: Assignments) -> Store:
        is_new_attempt, self._attempt, self._is_open = self._attempt != attempt, attempt, True
        if is_new_attempt:
            self._location.claimed(operation, attempt)
            self._disk.inherit_all(attempt)
        pieces = [piece for part in payload.plan.to_write(assignments, operation.rank).values() for piece in part]
        size = sum(content.size_bytes for content, _ in pieces) + sum(map(len, payload.values.values()))
        announcement = self._nodes.share_out(operation, size, self._own_announcement, Announcement)
        leaders, store = self._nodes.duties.leaders, self._disk.run_of(attempt.token)
        self._is_leader = operation.rank in leaders
        if self._is_leader:
            self._make_room(attempt, payload.step, leaders[operation.rank], is_new_attempt=is_new_attempt)
            announce(store, announcement)
        operation.barrier()
        written_once = len({stretch for _, stretch in pieces}) == len(pieces) and not any(
            key in assignments.divided for key in payload.plan.manifest.aliases
        )
        if written_once and isinstance(payload.tensors, StagedBytes) and self._memory.will_be_lent:
            # The staged copy and the new files then add up to one state, beside the old checkpoint.
            payload.tensors.is_lent = True
            return LocalStore(store.url, private=True, on_written=self._memory.give_back)
        return store

    def _own_announcement(self) -> Announcement:
        """A cache is emptied folder by folder, so the ranks need not be sent the name of every file."""
        return msgspec.structs.replace(self._announcement, shard_keys=[]) if self._disk.is_cache else self._announcement

    def _make_room(self, attempt: Attempt, step: int, size_bytes: int, *, is_new_attempt: bool) -> None:
        disk = self._disk
        disk.release()
        if disk.location is not None:
            if is_new_attempt:
                reclaim(disk, in_need=False)
            disk.occupy()
            # A claim that has just been won is the newest, whatever numbers the cache has from a namesake.
            disk.evict(self._stays, up_to_attempt=math.inf if is_new_attempt else attempt.attempt)
        else:
            if is_new_attempt:
                claim_attempt(disk.store, attempt)
            check_still_newest(disk.store, attempt)
        try:
            disk.check_room(size_bytes)
        except StorageError:
            if disk.is_cache:
                reclaim(disk, in_need=True)
            elif self._writer.pruner:
                sweep(disk.store, up_to=Cut(attempt.attempt, step))
                self._writer.pruner.prune(partial(check_still_newest, disk.store, attempt), coming=step)
            disk.check_room(size_bytes)

    def commit(
        self, operation: Operation, folder: Folder, receipt: Receipt, record: Callable[[list[Receipt]], Record]
    ) -> Committed:
        assert self._attempt is not None
        token = self._disk.filed_under(self._attempt.token)
        store = self._disk.run_of(token)
        duties = self._nodes.duties

        def decide(receipts: list[Receipt]) -> _Facts:
            if self.is_location:
                self._writer.check_same_run()
            made = record(receipts)
            operation.leave("record", seal_record(made), readers=len(duties.leaders))  # It grows with the job.
            return _Facts(made.healthy, made.size_bytes)

        if copies := sum(owner == operation.rank for owners in duties.replicas.values() for owner, _ in owners):
            operation.leave(f"files/{operation.rank}", msgspec.json.encode(receipt.files), readers=copies)
        facts = operation.agree(receipt, decide, types=(Receipt, _Facts))
        for owner, address in duties.replicas.get(operation.rank, ()):
            files = msgspec.json.decode(operation.collect(f"files/{owner}"), type=list[File])
            self._replicate(PeerStore(address, owner, self._nodes.timeout_s), files, token, folder)
        if duties.replicas:
            operation.barrier()
        if self._is_leader:
            commit(store, folder, operation.collect("record"))
        operation.barrier()
        self._writer.committed(folder)
        self.newest, self._healthy, self.failures = folder, folder if facts.healthy else self._healthy, 0
        return Committed(Stored(store, folder), facts.size_bytes)

    def _replicate(self, peer: PeerStore, files: list[File], token: str, folder: Folder) -> None:
        store = self._disk.run_of(token)
        try:
            here = store.list(folder.name).files  # Two agents on one machine may share a folder.
            for file in files:
                if file.path not in here:
                    shard = ShardReader(peer, key_of(token, folder, file.path), file, BLOCK_BYTES)
                    store.write(f"{folder.name}/{file.path}", shard.chunks(), file.size)
        except (StorageError, CorruptError) as error:
            if not self._disk.is_cache:
                raise
            log.warning("Step %d has no replica on this node: %s", folder.step, error)

    def recover(self, operation: Operation, error: StorageError, payload: Payload) -> Destination | None:
        if not self._disk.is_cache:
            return None
        if not self._is_open:  # It was the claim that failed, at the location.
            return self if self._location.make_room(operation, error, payload.step) else None
        self.failures += 1
        if not payload.details.is_durable:
            return None
        if operation.rank == 0:
            log.warning("Step %d goes straight to %s. %s", payload.step, self._location.store.url, error)
        operation.barrier()
        return self._location

    def tidy(self, operation: Operation, folder: Folder) -> None:
        assert self._attempt is not None
        disk, pruner = self._disk, self._writer.pruner
        try:
            if disk.is_cache and self._is_leader:
                disk.evict(self._stays, up_to_attempt=self._attempt.attempt)
            elif pruner and not disk.is_cache:
                with operation:  # The old checkpoint is of use only if no node deletes its part.
                    is_sound = operation.agree(not self._is_leader or pruner.is_sound(), all, types=(bool, bool))
                if is_sound and self._is_leader:
                    sweep(disk.store, up_to=Cut(folder.attempt, folder.step))
                    pruner.prune(partial(check_still_newest, disk.store, self._attempt))
        except CheckpointError as error:
            log.warning("Old local checkpoints were left in place for now: %s", error)
        # In RAM, a staging buffer that is given back stands for the next save, which must not count twice.
        if self._is_leader and (self._pinned.size or not disk.is_in_memory()):
            disk.reserve(self._nodes.duties.leaders[operation.rank] * 101 // 100 + _SMALL_FILES_BYTES)
        # Only when the node's old checkpoint has gone is there room to make the buffer ready again.
        with suppress(CheckpointError), operation:
            operation.barrier()
        self._memory.take_back()


class _Facts(msgspec.Struct):
    healthy: bool
    size_bytes: int
