"""One checkpoint where it lies: its record and its shards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

import xxhash

from waypost.errors import CorruptError, NotFoundError
from waypost.format import finite, sealed
from waypost.format.record import (
    CONFIG_NAME,
    DEFAULT_PART,
    RECORD_NAME,
    Attachment,
    File,
    Record,
    Summary,
    ValueEntry,
    parse_record,
)
from waypost.format.shard_reader import ShardReader
from waypost.format.values import Tree
from waypost.parallel import each
from waypost.run.names import Folder
from waypost.run.reader import Found, ValueReader
from waypost.storage.base import Store
from waypost.storage.local import LocalStore
from waypost.storage.locations import StorageOptions, parent_store


class Stored:
    """The checkpoint in `folder` of a run, or at the root of `store` if `folder` is None.

    `open_run` gives the store one level up, where a lone folder's spread shards and marks lie.
    """

    def __init__(self, store: Store, folder: Folder | None, open_run: Callable[[], Store] | None = None) -> None:
        self.store, self.folder, self._open_run = store, folder, open_run
        self._prefix = f"{folder.name}/" if folder else ""
        self.url = f"{store.url}/{folder.name}" if folder else store.url
        self.record_url = f"{self.url}/{RECORD_NAME}"
        self._parsed: tuple[bytes, Record] | None = None
        self._first_token: str | None = None
        self.checksum = ""
        """Of the record, once that has been parsed."""

    @cached_property
    def run(self) -> Store:
        return self._open_run() if self._open_run else self.store

    @cached_property
    def place(self) -> Folder:
        """Its step and attempt, which a folder that lies in no run has only in its record."""
        if self.folder:
            return self.folder
        summary = self.summary()
        return Folder(summary.step, summary.attempt)

    @property
    def is_remote(self) -> bool:
        """Whether each rank that reads a byte fetches it anew. In a folder, a node's ranks share its page cache."""
        return not isinstance(self.store, LocalStore)

    def fetch(self) -> bytes:
        """The record's bytes, read anew. `NotFoundError` means that there is no checkpoint."""
        try:
            return sealed.fetch(self.store, self._prefix + RECORD_NAME)
        except NotFoundError:
            raise NotFoundError(f"There is no checkpoint at {self.url}: it has been deleted or moved.") from None

    def exists(self) -> bool:
        """Once its record has been read, another run's checkpoint of the same name does not count."""
        try:
            with suppress(CorruptError):
                self.summary() if self._first_token else self.store.read(self._prefix + RECORD_NAME, 1)
        except NotFoundError:
            return False
        return True

    def is_going(self) -> bool:
        """Whether retention has begun to delete or to thin it."""
        with suppress(NotFoundError):
            self.store.read(self.place.going_key, 1)
            return True
        return False

    def is_thinned(self) -> bool:
        """As of now, whatever has been read before."""
        with suppress(CorruptError, NotFoundError):
            return self.summary().is_thinned
        return False

    def has_changed(self) -> bool:
        """Whether it has been deleted or thinned since its record was read."""
        return not self.exists() or bool(self._parsed and not self._parsed[1].is_thinned and self.is_thinned())

    def summary(self) -> Summary:
        summary = sealed.unseal(self.fetch(), Summary, self.record_url)
        self._check_place(summary)
        return summary

    def record(self, data: bytes | None = None) -> Record:
        """It is fetched and parsed once. `data`, as from a new `fetch`, is parsed only if it is another record."""
        if data is None and self._parsed:
            return self._parsed[1]
        digest = xxhash.xxh3_128_digest(data := self.fetch() if data is None else data)
        if self._parsed is None or self._parsed[0] != digest:
            self._check_place(record := parse_record(data, self.record_url))
            self._parsed, self.checksum = (digest, record), sealed.checksum_of(data)
        return self._parsed[1]

    def _check_place(self, summary: Summary) -> None:
        belongs = Folder(summary.step, summary.attempt)
        if self.folder not in (None, belongs):
            raise CorruptError.of_file(self.record_url, f"is misplaced: it is the record of {belongs.name}")
        if self._first_token not in (None, summary.token):
            raise NotFoundError(f"{self.url} was deleted with its run. The checkpoint there now is another run's.")
        self._first_token = summary.token

    def place_of(self, file: File) -> tuple[Store, str]:
        """The store and the key of a shard."""
        return (self.run, file.path) if file.spread else (self.store, self._prefix + file.path)

    def shard(self, file: File) -> ShardReader:
        return ShardReader(*self.place_of(file), file, self.record().block_bytes)

    def config(self, summary: Summary) -> bytes | None:
        """The bytes of `config.yaml`, verified, if the checkpoint has one."""
        if summary.config is None:
            return None
        url = f"{self.url}/{CONFIG_NAME}"
        try:
            data = self.store.read(self._prefix + CONFIG_NAME, summary.config.size + 1)
        except NotFoundError:
            raise CorruptError.of_file(url, "is missing") from None
        if Attachment.of(data) != summary.config:
            raise CorruptError.of_file(url, "is damaged: it does not match its checksum in the record")
        return data

    def explain(self, damage: CorruptError) -> CorruptError | NotFoundError:
        """Deletion removes the record first, so shards that fail after it has gone are not damage."""
        if not self.has_changed():
            return damage
        fate = "thinned" if self.exists() else "deleted"
        return NotFoundError(
            f"{self.url} was {fate} while it was being read. A reader that may write to the run is spared; "
            "otherwise have it pinned."
        )

    def count_nonfinite(self) -> int:
        """Read the weights, and count those that hold a NaN or an infinity."""
        record = self.record()
        keys = finite.weight_keys(record.entries)
        return len({key for file in record.files for key in self.shard(file).nonfinite(keys)})


def lone_checkpoint(store: Store, storage_options: StorageOptions | None) -> Stored:
    return Stored(store, None, lambda: parent_store(store.url, storage_options))


class RecordReader(ValueReader):
    """Reads a checkpoint's record and values. It opens a shard only when something in it is wanted."""

    def __init__(self, stored: Stored) -> None:
        record = self.record = stored.record()
        self.stored, self.url, self.step, self.world_size = stored, stored.url, record.step, record.world_size
        self.entries, self.per_rank = record.entries, record.per_rank
        self._files = {(file.part, file.rank): file for file in record.files}
        self._shards: dict[tuple[str, int], ShardReader] = {}

    def _open(self, part: str, ranks: Sequence[int]) -> None:
        wanted = list({(part, rank) for rank in ranks} - self._shards.keys())
        for _, rank in wanted:
            if (part, rank) not in self._files:
                raise CorruptError.of_file(self.stored.record_url, f"is malformed: rank {rank} has no {part} shard")
        opened = each(
            lambda which: self.stored.shard(self._files[which]), wanted, threads=self.stored.store.hints.parallel
        )
        self._shards.update(zip(wanted, opened, strict=True))

    def value(self, found: Found) -> Tree:
        assert isinstance(found.entry, ValueEntry)
        if found.entry.json or found.rank is None:
            return sealed.parse(found.entry.json, Tree, self.stored.record_url)
        self._open(DEFAULT_PART, [found.rank])
        shard = self._shards[DEFAULT_PART, found.rank]
        return sealed.parse(shard.value(found.key), Tree, shard.url)
