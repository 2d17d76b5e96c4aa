"""Resuming from the newest step whose every piece is held somewhere: here, by a peer, or at the location."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import msgspec

from waypost.cluster.channel import Operation
from waypost.cluster.peers import Address, PeerStore
from waypost.errors import CorruptError, NotFoundError
from waypost.format import sealed
from waypost.format.record import CONFIG_NAME, RECORD_NAME, Attachment, File, Rollback, Summary
from waypost.format.shard_reader import ShardReader
from waypost.loading.sources import Offer, RunSource
from waypost.loading.tensors import CheckpointReader
from waypost.recovery.tier.assembling import assemble
from waypost.recovery.tier.disk import Disk, Dispensable, LocalCopy, key_of
from waypost.recovery.tier.notes import DUE_NAME, noted_ranks
from waypost.run.line import Attempt, Link, Run, read_attempt
from waypost.run.names import Folder, shard_name
from waypost.run.stored import Stored
from waypost.storage.base import Readable, Store

log = logging.getLogger("waypost")


class Holdings(msgspec.Struct, array_like=True):
    """What one rank can reach on its own node."""

    node: str
    held: list[LocalCopy]
    claims: list[Attempt]
    address: Address | None


class Places(msgspec.Struct, array_like=True):
    """Where the files of one save are."""

    token: str
    holders: dict[str, list[int]]
    """For each file's name, a rank of each node that has it."""
    addresses: dict[int, Address]
    at_location: bool

    @property
    def is_snapshot(self) -> bool:
        """Then its record and shards are not those that the location may have under the same names."""
        return bool(noted_ranks(self.holders))


class PooledCheckpoint(Stored):
    """Each file comes from the nearest place that has it whole."""

    def __init__(self, location: Store, folder: Folder, places: Places, disk: Disk, timeout_s: float) -> None:
        super().__init__(location if places.at_location else disk.run_of(places.token), folder)
        self.places, self._folder, self._disk = places, folder, disk
        self._mirrors_location = places.at_location and not places.is_snapshot
        self._own = set(disk.names(places.token, folder))
        self._peers = {rank: PeerStore(address, rank, timeout_s) for rank, address in places.addresses.items()}

    @property
    def is_remote(self) -> bool:
        return False

    def _copies(self, name: str) -> list[tuple[Readable, str]]:
        key = key_of(self.places.token, self._folder, name)
        stores: list[Readable] = [self._disk.store] * (name in self._own)
        stores += [self._peers[rank] for rank in self.places.holders.get(name, ()) if rank in self._peers]
        return [(Dispensable(store) if self._disk.is_cache else store, key) for store in stores]

    def _first_whole(self, name: str, is_whole: Callable[[bytes], object]) -> bytes | None:
        for store, key in self._copies(name):
            with suppress(CorruptError, NotFoundError):
                if is_whole(data := sealed.fetch(store, key)):
                    return data
        return None

    def fetch(self) -> bytes:
        return self._whole_record

    @cached_property
    def _whole_record(self) -> bytes:
        if self._mirrors_location:
            with suppress(CorruptError, NotFoundError):
                sealed.unseal(data := super().fetch(), Summary, self.record_url)
                return data
        if local := self._first_whole(RECORD_NAME, lambda data: sealed.unseal(data, Summary, self.record_url)):
            return local
        raise CorruptError.of_file(self.record_url, "is damaged wherever it is held")

    def exists(self) -> bool:
        return True

    def config(self, summary: Summary) -> bytes | None:
        local = self._first_whole(CONFIG_NAME, lambda data: Attachment.of(data) == summary.config)
        return local or super().config(summary)

    def shard(self, file: File) -> ShardReader:
        record = self.record()
        copies = self._copies(shard_name(file.part, file.rank, record.world_size))
        if self._mirrors_location:
            copies.append(self.place_of(file))
        copies = copies or [(self._disk.store, key_of(self.places.token, self._folder, file.path))]
        return ShardReader(*copies[0], file, record.block_bytes, spares=copies[1:])


class Pool(Run):
    """The first rank's look at the location and at all nodes together."""

    def __init__(self, location: Store, disk: Disk, holdings: Sequence[Holdings], timeout_s: float) -> None:
        super().__init__(location)
        self._disk, self._timeout_s = disk, timeout_s
        first_ranks = {each.node: rank for rank, each in reversed(list(enumerate(holdings)))}
        self._nodes = {rank: holdings[rank] for rank in sorted(first_ranks.values())}
        known = sorted((claim for each in self._nodes.values() for claim in each.claims), key=lambda c: c.created)
        self._claims: dict[int, Attempt | None] = {claim.attempt: claim for claim in known}
        self.claimed = sorted({*self.claimed, *self._claims})
        # This lists again if a live job has pruned what the listing showed.
        self.newest_shared = next(super().line(), None) if disk.is_cache else None
        self._shared = set(self.folders) if disk.is_cache else set()
        self._local: dict[Folder, Places] = {}
        for rank, each in self._nodes.items():
            for held in each.held:
                # Only a copy with the token of the run's own attempt is of this run, and not of a namesake.
                claim = self._claim(held.folder.attempt)
                if not disk.is_cache or (claim and claim.token == held.token):
                    places = self._local.setdefault(held.folder, Places(held.token, {}, {}, False))
                    for name in held.names:
                        places.holders.setdefault(name, []).append(rank)
                    if each.address:
                        places.addresses[rank] = each.address
        self.folders = sorted({*self.folders, *self._local})

    def _claim(self, number: int) -> Attempt | None:
        if number not in self._claims:
            self._claims[number] = read_attempt(self.store, number)
        return self._claims[number]

    def _read_link(self, number: int) -> Link | None:
        claim = self._claim(number)
        return Link.of(claim) if claim else super()._read_link(number)

    def rollbacks(self) -> list[Rollback]:
        return next((claim.rollbacks for number in reversed(self.claimed) if (claim := self._claim(number))), [])

    def _at_location(self, folder: Folder) -> Stored | None:
        # The newest is not looked for again: if it has gone since, that is an error, not an older or empty run.
        if self.newest_shared and folder == self.newest_shared.folder:
            return self.newest_shared
        stored = Stored(self.store, folder)
        return stored if folder in self._shared and stored.exists() else None

    def line(self, *, replaced: bool = False, wanted: Callable[[int], bool] = lambda step: True) -> Iterator[Stored]:
        has_newest = False
        for folder in self.line_folders():
            if not has_newest or wanted(folder.step):
                for stored in self._copies(folder):
                    has_newest = True
                    yield stored

    def _copies(self, folder: Folder) -> Iterator[Stored]:
        shared, places = self._at_location(folder), self._local.get(folder)
        if places is None or not ((shared and not places.is_snapshot) or RECORD_NAME in places.holders):
            yield from [shared] if shared else []
            return
        places.at_location = shared is not None
        pooled = PooledCheckpoint(self.store, folder, places, self._disk, self._timeout_s)
        # What a cache has lost is no damage to the run. Where the tier is all there is, it is.
        if places.is_snapshot:
            yield from filter(None, [self._is_whole(pooled) and pooled, shared])
        elif shared or not self._disk.is_cache or self._is_whole(pooled):
            yield pooled

    def reached(self) -> int:
        """With what some ranks have of later steps."""
        held = (folder.step for folder in self.line_folders() if folder in self._local and self._local[folder].holders)
        return max(super().reached(), next(held, 0))

    def interrupted_upload(self, up_to: Folder) -> Folder | None:
        """The snapshot on the line whose upload a failure has cut short."""
        for folder in self.line_folders():
            if self.newest_shared and folder == self.newest_shared.folder:
                break
            if folder.step <= up_to.step and (places := self._local.get(folder)) and DUE_NAME in places.holders:
                return folder
        return None

    def _is_whole(self, pooled: PooledCheckpoint) -> bool:
        try:
            lost = [file.path for file in pooled.record().files if file.path not in pooled.places.holders]
        except CorruptError:
            lost = [RECORD_NAME]
        if lost and not pooled.places.at_location:
            log.warning("%s is passed over: no node has %s. Local(replicas=1) prevents that.", pooled.url, lost[0])
        return not lost

    def check_never_committed(self) -> None:
        if not self._disk.is_cache and (self._local_commits() or any(c and c.parent for c in self._claims.values())):
            raise CorruptError(
                f"{self.store.url} has a history on some node, but no checkpoint of its last attempt is left. "
                "Nothing was deleted. To start afresh, empty that folder on every node."
            )
        super().check_never_committed()

    def _local_commits(self) -> bool:
        return any(RECORD_NAME in places.holders for places in self._local.values())


class _Choice(msgspec.Struct, array_like=True):
    offer: Offer
    places: Places | None
    """None if only the location has the checkpoint."""
    record: bytes
    newest_at_location: Summary | None
    interrupted_upload: Folder | None = None


class TierSource(RunSource):
    """A run's checkpoints, wherever their files are. While it is read, each rank serves its node's to the others."""

    def __init__(
        self,
        store: Store,
        disk: Disk,
        timeout_s: float,
        *,
        step: int | None,
        before: int | None,
        check: Callable[[], None],
    ) -> None:
        super().__init__(store, None, step=step, before=before, to_resume=True, check=check)
        self._store, self._disk, self._timeout_s = store, disk, timeout_s
        self._newest_at_location: Summary | None = None
        self.interrupted_upload: Folder | None = None

    @property
    def is_at_location(self) -> bool:
        return not (self._disk.is_cache and isinstance(self.stored, PooledCheckpoint)) or self.stored.places.at_location

    @property
    def newest_at_location(self) -> Summary | None:
        return self._newest_at_location

    def readers(self, operation: Operation) -> Generator[CheckpointReader, None, None]:
        def pool(holdings: list[Holdings]) -> None:
            self._pool = Pool(self._store, self._disk, holdings, self._timeout_s)

        if self._disk.is_cache:
            assemble(operation, self._disk)
        held = self._held = self._disk.holdings()
        server = self._disk.serve(operation, self._timeout_s) if held else None
        try:
            mine = Holdings(self._disk.node, held, self._disk.claims(), server.address if server else None)
            operation.agree(mine, pool, types=(Holdings, None))
            yield from super().readers(operation)
        finally:
            if server:
                server.close()

    def _look(self, store: Store) -> Run:
        return self._pool

    def _agree(self, operation: Operation, candidates: Iterator[Stored]) -> Stored | None:
        def choose() -> _Choice:
            choice = _Choice(self._choose(candidates), None, b"", None)
            if isinstance(self.stored, PooledCheckpoint):
                choice.places, choice.record = self.stored.places, self.stored.fetch()
                choice.interrupted_upload = self._pool.interrupted_upload(self.stored.place)
            if self.stored and self._pool.newest_shared:
                with suppress(CorruptError, NotFoundError):
                    choice.newest_at_location = self._pool.newest_shared.summary()
            return choice

        choice = operation.from_first(choose, _Choice)
        self._disk.inherit(each.token for each in self._held)
        self.offer, self._newest_at_location, self.interrupted_upload = (
            choice.offer,
            choice.newest_at_location,
            choice.interrupted_upload,
        )
        if operation.rank and choice.places and self.offer.folder:
            self.stored = PooledCheckpoint(self._store, self.offer.folder, choice.places, self._disk, self._timeout_s)
            self.stored.record(choice.record)
        elif operation.rank:
            self.stored = self._open()
        return self.stored
