"""One checkpoint where it lies: its record and its shards."""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import cached_property

from waypost.errors import CorruptError, NotFoundError
from waypost.format import finite, sealed
from waypost.format.record import CONFIG_NAME, RECORD_NAME, Attachment, File, Record, Summary, parse_record
from waypost.format.shard_reader import ShardReader
from waypost.run.names import Folder
from waypost.storage.base import Store
from waypost.storage.local import LocalStore


class Stored:
    """The checkpoint in `folder` of a run, or at the root of `store` if `folder` is None.

    `open_run` gives the store one level up, where a lone folder's spread shards and marks lie.
    """

    def __init__(self, store: Store, folder: Folder | None, open_run: Callable[[], Store] | None = None) -> None:
        self.store, self.folder, self._open_run = store, folder, open_run
        self._prefix = f"{folder.name}/" if folder else ""
        self.url = f"{store.url}/{folder.name}" if folder else store.url
        self.record_url = f"{self.url}/{RECORD_NAME}"

    @cached_property
    def run(self) -> Store:
        return self._open_run() if self._open_run else self.store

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
        try:
            self.store.read(self._prefix + RECORD_NAME, 1)
        except NotFoundError:
            return False
        return True

    def summary(self) -> Summary:
        summary = sealed.unseal(self.fetch(), Summary, self.record_url)
        self._check_place(summary)
        return summary

    def record(self, data: bytes | None = None) -> Record:
        record = parse_record(self.fetch() if data is None else data, self.record_url)
        self._check_place(record)
        return record

    def _check_place(self, summary: Summary) -> None:
        belongs = Folder(summary.step, summary.attempt)
        if self.folder not in (None, belongs):
            raise CorruptError(f"{self.record_url} is misplaced: it is the record of {belongs.name}.")

    def shard(self, record: Record, file: File) -> ShardReader:
        if file.spread:
            return ShardReader(self.run, file.path, file, record.block_bytes)
        return ShardReader(self.store, self._prefix + file.path, file, record.block_bytes)

    def config(self, summary: Summary) -> bytes | None:
        """The bytes of `config.yaml`, verified, if the checkpoint has one."""
        if summary.config is None:
            return None
        url = f"{self.url}/{CONFIG_NAME}"
        try:
            data = self.store.read(self._prefix + CONFIG_NAME, summary.config.size + 1)
        except NotFoundError:
            raise CorruptError(f"{url} is missing.") from None
        if Attachment.of(data) != summary.config:
            raise CorruptError(f"{url} is damaged: it does not match its checksum in the record.")
        return data

    def explain(self, damage: CorruptError) -> CorruptError | NotFoundError:
        """Deletion removes the record first, so shards that fail after it has gone are not damage."""
        if self.exists():
            return damage
        return NotFoundError(f"{self.url} was deleted while it was being read. Pin it to keep it.")

    def count_nonfinite(self) -> int:
        """Read the weights, and count those that hold a NaN or an infinity."""
        record = self.record()
        keys = finite.weight_keys(record.entries)
        return len({key for file in record.files for key in self.shard(record, file).nonfinite(keys)})

    def verify(self, *, only: Container[str] | None = None) -> None:
        """Read every byte, or `only` the shards of these names, and raise one `CorruptError` with each bad file."""
        record = self.record()
        faults = []
        for file in [*(file for file in record.files if only is None or file.path in only), None]:
            try:
                self.shard(record, file).verify() if file else self.config(record)
            except CorruptError as error:
                faults.append(str(error))
        if faults:
            raise self.explain(CorruptError("\n".join(faults)))
