"""Saving into the local tier: each rank writes to its own node, and every node gets the record."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import msgspec

from waypost.cluster.channel import Operation
from waypost.cluster.peers import Address, FileServer, PeerStore
from waypost.errors import CheckpointError, CorruptError, StorageError
from waypost.format.record import Cut, Record, parse_record
from waypost.format.shard_reader import ShardReader
from waypost.host_memory import HostMemory
from waypost.recovery.tier.disk import Disk, key_of
from waypost.recovery.tier.reclaiming import origin_of, reclaim
from waypost.run.commit import Announcement, announce, commit, seal_record, sweep
from waypost.run.line import Attempt, check_still_newest, claim_attempt
from waypost.run.names import Folder
from waypost.run.stored import Stored
from waypost.saving.coordinator import Receipt
from waypost.saving.destination import Committed, Destination, RunLocation
from waypost.saving.plan import Assignments
from waypost.saving.snapshot import Snapshot, StagedBytes
from waypost.saving.staging import Staging
from waypost.storage.base import Store
from waypost.storage.local import LocalStore
from waypost.storage.locations import StorageOptions

log = logging.getLogger("waypost")


_SMALL_FILES_BYTES = 256 << 10


class _Node(msgspec.Struct, array_like=True):
    name: str
    size_bytes: int
    address: Address | None
    room_bytes: int


class _Duties(msgspec.Struct, array_like=True):
    announcement: Announcement
    leaders: dict[int, int]
    """The first rank of each node, which writes its small files, and the bytes that the node must hold."""
    replicas: dict[int, list[tuple[int, Address]]]
    """For a rank, the ranks whose shards it copies."""


def place_replicas(nodes: Sequence[str], replicas: int) -> dict[int, list[int]]:
    """For each rank, the ranks whose shards it copies: those in its position on the nodes before its own."""
    ranks: dict[str, list[int]] = {}
    for rank, node in enumerate(nodes):
        ranks.setdefault(node, []).append(rank)
    ring = list(ranks.values())
    copies: dict[int, list[int]] = {}
    for index, owners in enumerate(ring):
        for distance in range(1, min(replicas, len(ring) - 1) + 1):
            keepers = ring[(index + distance) % len(ring)]
            for position, owner in enumerate(owners):
                copies.setdefault(keepers[position % len(keepers)], []).append(owner)
    return copies


class Loan:
    """Frees the staging buffer as a RAM disk takes its bytes, so that the two together hold the state only once.

    The files stay open, so that no part of the snapshot can be lost.
    """

    def __init__(self, memory: HostMemory) -> None:
        self._memory = memory
        self._files: dict[str, tuple[int, list[memoryview]]] = {}

    def on_written(self, path: str, chunks: Sequence[memoryview]) -> None:
        if path not in self._files:
            self._files[path] = os.open(path, os.O_RDONLY), []
        self._files[path][1].extend(chunks)
        self._memory.give_back(chunks)

    def recall(self) -> None:
        """Make the snapshot whole again, for a save that has to go elsewhere."""
        for fd, chunks in self._files.values():
            offset = 0
            for chunk in chunks:
                if chunk.obj is self._memory.map and os.preadv(fd, [chunk], offset) != len(chunk):
                    raise OSError("a file of the local tier was cut short while it was being written")
                offset += len(chunk)

    def end(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1][0])


class TierDestination:
    """The `Destination` that is the nodes' own disks. Beside a location it is a cache, which may fail at no cost."""

    def __init__(
        self,
        location: RunLocation,
        disk: Disk,
        staging: Staging,
        *,
        replicas: int | None,
        timeout_s: float,
        storage_options: StorageOptions | None,
    ) -> None:
        """`location` is where attempts are claimed. Where the tier is the whole run, it is `disk` itself."""
        self._location, self._writer, self._disk, self._memory = location, location.writer, disk, staging.memory
        self._replicas, self._timeout_s, self._storage_options = replicas, timeout_s, storage_options
        self.is_location = not disk.is_cache
        self._server: FileServer | None = None
        self._loan, self._pinned = Loan(staging.memory), staging.pinned
        self._memory.will_be_lent = disk.is_in_memory()
        self._is_leader = self._has_warned = self._is_open = False
        self._attempt: Attempt | None = None
        self.failures = 0
        """How many saves in a row the nodes have failed."""
        self.newest: Folder | None = None
        self.healthy: Folder | None = None
        self.uploading: int | None = None
        """These three stay in the cache; the last is a step."""

    def close(self) -> None:
        self._loan.end()
        self._disk.release()
        self._disk.vacate()
        if self._server:
            self._server.close()
            self._server = None

    @property
    def attempt_number(self) -> int:
        return self._attempt.attempt if self._attempt else 0

    def _stays(self, folder: Folder) -> bool:
        return folder in (self.newest, self.healthy) or folder.step == self.uploading

    def join(self, rank: int) -> str | None:
        self._is_open = False
        self._loan.end()
        return None

    def begin(self, step: int) -> Attempt:
        # With no check that the run is still ours: a stale writer's copies are off the line, and an outage of the
        # location must not stop them.
        attempt = self._writer.begin(step)
        self._writer.saving()
        return attempt

    def announce(self, announcement: Announcement) -> None:
        self._announcement = announcement  # Each node writes it, once it has made room.

    def open(self, operation: Operation, attempt: Attempt, snapshot: Snapshot, assignments: Assignments) -> Store:
        is_new_attempt, self._attempt, self._is_open = self._attempt != attempt, attempt, True
        # Not where the tier is the whole run, since there a peer that cannot be reached would fail the save.
        may_replicate = self._replicas is None and self._disk.is_cache and not operation.is_on_one_machine
        if (self._replicas or may_replicate) and self._server is None:
            self._server = self._disk.serve(operation, self._timeout_s)
        pieces = [piece for part in snapshot.plan.to_write(assignments, operation.rank).values() for piece in part]
        size = sum(content.size_bytes for content, _ in pieces) + sum(map(len, snapshot.values.values()))
        address = self._server.address if self._server else None
        node = _Node(self._disk.node, size, address, self._disk.room_bytes() if may_replicate else 0)
        self._duties = operation.agree(node, self._share_out, types=(_Node, _Duties))
        self._is_leader, store = operation.rank in self._duties.leaders, self._disk.run_of(attempt.token)
        if self._is_leader:
            size_bytes = self._duties.leaders[operation.rank]
            self._make_room(attempt, snapshot.step, size_bytes, is_new_attempt=is_new_attempt)
            announce(store, self._duties.announcement)
        operation.barrier()
        written_once = len({stretch for _, stretch in pieces}) == len(pieces) and not any(
            key in assignments.divided for key in snapshot.plan.manifest.aliases
        )
        if written_once and isinstance(snapshot.tensors, StagedBytes) and self._disk.is_in_memory():
            # The staged copy and the new files then add up to one state, beside the old checkpoint.
            snapshot.tensors.is_lent = True
            return LocalStore(store.url, private=True, on_written=self._loan.on_written)
        return store

    def _share_out(self, nodes: list[_Node]) -> _Duties:
        if self._replicas is None:
            duties = self._duties_for(nodes, 1)
            # Two checkpoints, and a third while one is uploaded.
            fits = all(3 * size < nodes[leader].room_bytes for leader, size in duties.leaders.items())
            return duties if fits else self._duties_for(nodes, 0)
        count = len({node.name for node in nodes})
        if self._replicas >= count and not self._has_warned:
            self._has_warned = True
            log.warning("Local(replicas=%d) needs more nodes than the %d of this job.", self._replicas, count)
        return self._duties_for(nodes, self._replicas)

    def _duties_for(self, nodes: list[_Node], count: int) -> _Duties:
        copies = place_replicas([node.name for node in nodes], count)
        first: dict[str, int] = {}
        leaders: dict[int, int] = {}
        for rank, node in enumerate(nodes):
            leader = first.setdefault(node.name, rank)
            leaders[leader] = leaders.get(leader, 0) + sum(nodes[r].size_bytes for r in [rank, *copies.get(rank, ())])
        replicas = {
            rank: [(owner, address) for owner in owners if (address := nodes[owner].address)]
            for rank, owners in copies.items()
        }
        return _Duties(self._announcement, leaders, replicas)

    def _make_room(self, attempt: Attempt, step: int, size_bytes: int, *, is_new_attempt: bool) -> None:
        disk = self._disk
        disk.release()
        if disk.location is not None:
            if is_new_attempt:
                reclaim(disk, self._storage_options, in_need=False)
            disk.occupy(origin_of(disk.location, self._storage_options))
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
                reclaim(disk, self._storage_options, in_need=True)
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
        data = operation.agree(receipt, lambda receipts: seal_record(record(receipts)), types=(Receipt, bytes))
        if owners := self._duties.replicas.get(operation.rank):
            self._replicate(store, parse_record(data, folder.name), token, dict(owners))
        if self._duties.replicas:
            operation.barrier()
        if self._is_leader:
            commit(store, folder, data)
        operation.barrier()
        self._loan.end()
        self._writer.committed(folder)
        facts = msgspec.json.decode(data, type=_Facts)
        self.newest, self.healthy, self.failures = folder, folder if facts.healthy else self.healthy, 0
        return Committed(Stored(store, folder), facts.size_bytes)

    def _replicate(self, store: Store, record: Record, token: str, owners: dict[int, Address]) -> None:
        folder = Folder(record.step, record.attempt)
        peers = {rank: PeerStore(address, rank, self._timeout_s) for rank, address in owners.items()}
        try:
            here = store.list(folder.name).files  # Two agents on one machine may share a folder.
            for file in record.files:
                if file.rank in peers and file.path not in here:
                    shard = ShardReader(peers[file.rank], key_of(token, folder, file.path), file, record.block_bytes)
                    store.write(f"{folder.name}/{file.path}", shard.chunks(), file.size)
        except (StorageError, CorruptError) as error:
            if not self._disk.is_cache:
                raise
            log.warning("Step %d has no replica on this node: %s", folder.step, error)

    def recover(self, operation: Operation, error: StorageError, snapshot: Snapshot) -> Destination | None:
        if not self._disk.is_cache:
            return None
        if not self._is_open:  # It was the claim that failed, at the location.
            return self if self._location.make_room(operation, error, snapshot.step) else None
        self.failures += 1
        if not snapshot.details.is_durable:
            self._loan.end()
            return None
        self._loan.recall()
        self._loan.end()
        if operation.rank == 0:
            log.warning("Step %d goes straight to %s. %s", snapshot.step, self._location.store.url, error)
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
            disk.reserve(self._duties.leaders[operation.rank] * 101 // 100 + _SMALL_FILES_BYTES)
        # Only when the node's old checkpoint has gone is there room to make the buffer ready again.
        with suppress(CheckpointError), operation:
            operation.barrier()
        self._memory.take_back()


class _Facts(msgspec.Struct):
    healthy: bool
    size_bytes: int
