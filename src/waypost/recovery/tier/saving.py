"""Saving into the local tier: each rank writes to its own node, and every node gets the record."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from waypost.catalog import attempts
from waypost.catalog.attempts import Attempt
from waypost.catalog.deletion import sweep
from waypost.catalog.names import Folder
from waypost.catalog.pruning import Pruner
from waypost.catalog.writer import Writer
from waypost.cluster.channel import Operation
from waypost.cluster.peers import Address, FileServer, PeerStore, own_host
from waypost.engine.coordinator import Coordinator
from waypost.engine.plan import Orders
from waypost.engine.stage import StagedSnapshot, Staging
from waypost.engine.write import Cargo, RankWriter
from waypost.errors import CheckpointError
from waypost.format.record import Cut, Record, parse_record
from waypost.format.shard_reader import ShardReader
from waypost.recovery.tier.disk import Disk, key_of
from waypost.storage.base import Store
from waypost.storage.local import LocalStore

log = logging.getLogger("waypost")

_SMALL_FILES_BYTES = 256 << 10


class TierWriter(Writer):
    """Claims at the location as any writer does, but hands its files to the nodes instead of writing them."""

    def __init__(self, store: Store, pruner: Pruner | None) -> None:
        super().__init__(store, pruner=pruner)
        self.has_shared = True
        """Whether the line has a checkpoint in `store`, so that finding none there means a loss."""
        self.small_files: dict[str, bytes] = {}

    def _claim(self) -> None:
        assert self._next is not None
        self._next.local_only = not self.has_shared
        super()._claim()

    def _check(self, attempt: Attempt) -> None:
        """Not at each local save: a stale writer's copies are off the line, and an outage must not stop them."""

    def _create(self, key: str, data: bytes) -> None:
        self.small_files[key] = data

    def take_small_files(self) -> dict[str, bytes]:
        files, self.small_files = self.small_files, {}
        return files

    def tidy(self) -> None:
        """Each node tidies its own disk, and an upload the location."""


class _Node(msgspec.Struct, array_like=True):
    name: str
    size_bytes: int
    address: Address | None


class _Duties(msgspec.Struct, array_like=True):
    small_files: dict[str, bytes]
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


class NodeWriter(RankWriter):
    """One rank's side of a local save."""

    def __init__(self, writer: TierWriter, disk: Disk, staging: Staging, *, replicas: int, timeout_s: float) -> None:
        super().__init__(disk.store, Coordinator(writer))
        self._writer, self._disk, self._staging = writer, disk, staging
        self._replicas, self._timeout_s = replicas, timeout_s
        self._server: FileServer | None = None
        self._is_leader = self._has_warned = False
        self._attempt: Attempt | None = None
        self.newest: Folder | None = None
        self.healthy: Folder | None = None
        self.uploading: int | None = None
        """These three stay in the cache; the last is a step."""

    def close(self) -> None:
        self._disk.release()
        if self._server:
            self._server.close()
            self._server = None

    @property
    def attempt_number(self) -> int:
        return self._attempt.attempt if self._attempt else 0

    def _stays(self, folder: Folder) -> bool:
        return folder in (self.newest, self.healthy) or folder.step == self.uploading

    def _begun(self, operation: Operation, attempt: Attempt) -> None:
        self._is_new_attempt = self._attempt != attempt
        self._attempt, self.store = attempt, self._disk.run_of(attempt.token)

    def _prepare(self, operation: Operation, cargo: Cargo, orders: Orders) -> None:
        assert self._attempt is not None
        if self._replicas and operation.size > 1 and self._server is None:
            host = own_host(one_machine=operation.is_on_one_machine)
            self._server = FileServer(self._disk.store.url, host, self._timeout_s)
        pieces = [piece for part in cargo.share.to_write(orders, operation.rank).values() for piece in part]
        size = sum(content.size_bytes for content, _ in pieces) + sum(map(len, cargo.values.values()))
        node = _Node(self._disk.node, size, self._server.address if self._server else None)
        self._duties = operation.agree(node, self._share_out, types=(_Node, _Duties))
        self._is_leader = operation.rank in self._duties.leaders
        if self._is_leader:
            self._make_room(self._attempt, self._duties.leaders[operation.rank])
            self._put(self._duties.small_files)
        operation.from_first(lambda: None, None)
        written_once = len({stretch for _, stretch in pieces}) == len(pieces) and not any(
            key in orders.divided for key in cargo.share.manifest.aliases
        )
        if written_once and isinstance(cargo.snapshot, StagedSnapshot) and self._disk.is_in_memory():
            # The staged copy and the new files then add up to one state, beside the old checkpoint.
            self.store = LocalStore(self.store.url, on_written=self._staging.memory.give_back)

    def _share_out(self, nodes: list[_Node]) -> _Duties:
        copies = place_replicas([node.name for node in nodes], self._replicas)
        count = len({node.name for node in nodes})
        if self._replicas >= count and not self._has_warned:
            self._has_warned = True
            log.warning("Local(replicas=%d) needs more nodes than the %d of this job.", self._replicas, count)
        first: dict[str, int] = {}
        leaders: dict[int, int] = {}
        for rank, node in enumerate(nodes):
            leader = first.setdefault(node.name, rank)
            leaders[leader] = leaders.get(leader, 0) + sum(nodes[r].size_bytes for r in [rank, *copies.get(rank, ())])
        replicas = {
            rank: [(owner, address) for owner in owners if (address := nodes[owner].address)]
            for rank, owners in copies.items()
        }
        return _Duties(self._writer.take_small_files(), leaders, replicas)

    def _make_room(self, attempt: Attempt, size_bytes: int) -> None:
        if self._disk.is_cache:
            # A claim that has just been won is the newest, whatever numbers the cache has from a namesake.
            self._disk.evict(self._stays, up_to_attempt=math.inf if self._is_new_attempt else attempt.attempt)
        else:
            attempts.claim(self._disk.store, attempt)
            attempts.check_still_newest(self._disk.store, attempt)
        self._disk.release()
        self._disk.check_room(size_bytes)

    def _put(self, files: dict[str, bytes]) -> None:
        for key, data in files.items():
            self.store.create(key, data)

    def _conclude(self, operation: Operation, cargo: Cargo, folder: Folder) -> None:
        assert self._attempt is not None
        token = self._disk.filed_under(self._attempt.token)
        self.store = self._disk.run_of(token)
        files = operation.from_first(self._writer.take_small_files, dict[str, bytes])
        if owners := self._duties.replicas.get(operation.rank):
            self._copy(parse_record(files[folder.record_key], folder.name), token, dict(owners))
        if self._duties.replicas:
            operation.from_first(lambda: None, None)
        if self._is_leader:
            self._put(files)
        operation.from_first(lambda: None, None)
        self.newest = folder
        self.healthy = folder if msgspec.json.decode(files[folder.record_key], type=_Health).healthy else self.healthy

    def _copy(self, record: Record, token: str, owners: dict[int, Address]) -> None:
        folder = Folder(record.step, record.attempt)
        here = self.store.list(folder.name).files  # Two agents on one machine may share a folder.
        for file in record.files:
            if file.rank in owners and file.path not in here:
                peer = PeerStore(owners[file.rank], file.rank, self._timeout_s)
                shard = ShardReader(peer, key_of(token, folder, file.path), file, record.block_bytes)
                self.store.write(f"{folder.name}/{file.path}", shard.chunks(), file.size)

    def tidy(self, operation: Operation) -> None:
        assert self._attempt is not None and self.newest is not None
        try:
            if self._is_leader and self._disk.is_cache:
                self._disk.evict(self._stays, up_to_attempt=self._attempt.attempt)
            elif self._is_leader and self._writer.pruner:
                sweep(self._disk.store, up_to=Cut(self.newest.attempt, self.newest.step))
                self._writer.pruner.prune(self._attempt)
        except CheckpointError as error:
            log.warning("Old local checkpoints were left in place for now: %s", error)
        # In RAM, a staging buffer that is given back stands for the next save, which must not count twice.
        if self._is_leader and (self._staging.memory.is_pinned or not self._disk.is_in_memory()):
            self._disk.reserve(self._duties.leaders[operation.rank] * 101 // 100 + _SMALL_FILES_BYTES)
        # Only when the node's old checkpoint has gone is there room to make the buffer ready again.
        with suppress(CheckpointError), operation:
            operation.from_first(lambda: None, None)
        self._staging.memory.take_back()


class _Health(msgspec.Struct):
    healthy: bool
