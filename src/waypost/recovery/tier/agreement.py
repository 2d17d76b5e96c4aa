"""Resuming from the newest step whose every piece is held somewhere: here, by a peer, or at the location."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from waypost.cluster.peers import Address, PeerStore
from waypost.errors import CorruptError, NotFoundError
from waypost.format import sealed
from waypost.format.record import CONFIG_NAME, RECORD_NAME, Attachment, Cut, File, Record, Rollback, Summary
from waypost.format.shard_reader import ShardReader
from waypost.loading.load import Load, Loaded, Offer
from waypost.loading.sources import Candidates
from waypost.recovery.tier.disk import Disk, Dispensable, LocalCopy, key_of
from waypost.run.line import Attempt, Run, Unknown, read_attempt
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


class PooledCheckpoint(Stored):
    """Each file comes from the nearest place that has it whole."""

    def __init__(self, location: Store, folder: Folder, places: Places, disk: Disk, timeout_s: float) -> None:
        super().__init__(location if places.at_location else disk.run_of(places.token), folder)
        self.places, self._folder, self._disk = places, folder, disk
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
        if self.places.at_location:
            with suppress(CorruptError, NotFoundError):
                sealed.unseal(data := super().fetch(), Summary, self.record_url)
                return data
        if local := self._first_whole(RECORD_NAME, lambda data: sealed.unseal(data, Summary, self.record_url)):
            return local
        raise CorruptError(f"{self.record_url} is damaged wherever it is held.")

    def exists(self) -> bool:
        return True

    def config(self, summary: Summary) -> bytes | None:
        local = self._first_whole(CONFIG_NAME, lambda data: Attachment.of(data) == summary.config)
        return local or super().config(summary)

    def shard(self, record: Record, file: File) -> ShardReader:
        copies = self._copies(shard_name(file.part, file.rank, record.world_size))
        if self.places.at_location or not copies:
            copies.append((self.store, file.path if file.spread else f"{self._folder.name}/{file.path}"))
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

    def _read_parent(self, number: int) -> Cut | Unknown | None:
        claim = self._claim(number)
        return claim.parent if claim else super()._read_parent(number)

    def rollbacks(self) -> list[Rollback]:
        return next((claim.rollbacks for number in reversed(self.claimed) if (claim := self._claim(number))), [])

    def _at_location(self, folder: Folder) -> Stored | None:
        # The newest is not looked for again: if it has gone since, that is an error, not an older or empty run.
        if self.newest_shared and folder == self.newest_shared.folder:
            return self.newest_shared
        stored = Stored(self.store, folder)
        return stored if folder in self._shared and stored.exists() else None

    def line(self, *, replaced: bool = False) -> Iterator[Stored]:
        for folder in self.line_folders():
            shared, places = self._at_location(folder), self._local.get(folder)
            if places is None or not (shared or RECORD_NAME in places.holders):
                yield from [shared] if shared else []
                continue
            places.at_location = shared is not None
            pooled = PooledCheckpoint(self.store, folder, places, self._disk, self._timeout_s)
            # What a cache has lost is no damage to the run. Where the tier is all there is, it is.
            if shared or not self._disk.is_cache or self._is_whole(pooled):
                yield pooled

    def _is_whole(self, pooled: PooledCheckpoint) -> bool:
        try:
            lost = [file.path for file in pooled.record().files if file.path not in pooled.places.holders]
        except CorruptError:
            lost = [RECORD_NAME]
        if lost:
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


class _Where(msgspec.Struct, array_like=True):
    """What an offer adds for the local tier."""

    record: bytes
    places: Places | None
    shared: Summary | None
    """The newest checkpoint at the location."""


class PooledLoad(Load):
    def __init__(self, *arguments: Any, disk: Disk) -> None:
        super().__init__(*arguments)
        self._disk = disk
        self._shared: Summary | None = None

    def run(self) -> Loaded:
        operation, held = self._operation, self._disk.holdings()
        server = self._disk.serve(operation, self._options.timeout_s) if held else None
        try:
            mine = Holdings(self._disk.node, held, self._disk.claims(), server.address if server else None)
            operation.agree(mine, self._pool, types=(Holdings, None))
            return super().run()._replace(shared=self._shared)
        finally:
            if server:
                server.close()

    def _pool(self, holdings: list[Holdings]) -> None:
        assert not isinstance(self._where, Stored)
        options = self._options
        pool = Pool(self._where, self._disk, holdings, options.timeout_s)
        self._candidates = Candidates(pool, self._step, options.storage_options, to_resume=True, before=options.before)
        self._newest_shared = pool.newest_shared

    def _offer(self) -> Offer:
        offer = super()._offer()
        if self._chosen:
            stored, data, _ = self._chosen
            shared = None
            if self._newest_shared:
                with suppress(CorruptError, NotFoundError):
                    shared = self._newest_shared.summary()
            places = stored.places if isinstance(stored, PooledCheckpoint) else None
            offer.more = msgspec.msgpack.encode(_Where(data if places else b"", places, shared))
        return offer

    def _open(self, offer: Offer) -> tuple[Stored, Record]:
        where = msgspec.msgpack.decode(offer.more, type=_Where)
        self._shared = where.shared
        if where.places is None or self._chosen:
            return super()._open(offer)
        assert offer.folder is not None and not isinstance(self._where, Stored)
        stored = PooledCheckpoint(self._where, offer.folder, where.places, self._disk, self._options.timeout_s)
        return stored, stored.record(where.record)
