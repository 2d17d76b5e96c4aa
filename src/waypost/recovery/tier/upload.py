"""Copying a local checkpoint to the run's location, under the same step and attempt."""

from __future__ import annotations

import time
from functools import partial

import msgspec

from waypost.cluster.channel import Operation
from waypost.errors import CheckpointError, CorruptError, NotFoundError, StorageError
from waypost.event_stream import EventStream
from waypost.events import UploadDone
from waypost.format import sealed
from waypost.format.record import CONFIG_NAME, RECORD_NAME, Attachment, File, Record
from waypost.format.shard_reader import ShardReader
from waypost.loading.checkpoint import stored_of
from waypost.parallel import each
from waypost.recovery.tier.disk import Disk, Dispensable, key_of
from waypost.run.commit import Announcement, delete_remains, seal_record
from waypost.run.line import read_attempt
from waypost.run.names import Folder, shard_key
from waypost.run.stored import Stored
from waypost.saving import pending
from waypost.saving.destination import RunLocation
from waypost.saving.pending import PendingSave, SaveOutcome, retrying


class _Has(msgspec.Struct, array_like=True):
    node: str
    names: list[str]
    prefix: str | None


class _Task(msgspec.Struct, array_like=True):
    block_bytes: int
    files: dict[int, list[tuple[File, str]]]
    """For each rank, the shards that it uploads, with their keys."""


class Uploader(pending.Background):
    """One upload at a time, on a thread of its own, so that local saves go on beside it."""

    def __init__(self, location: RunLocation, disk: Disk, events: EventStream) -> None:
        super().__init__(events)
        self._location, self._writer, self._store, self._disk = location, location.writer, location.store, disk
        self._reading: int | None = None
        self.uploaded: Folder | None = None
        self.found_damage = False
        """Whether the last upload failed because no node had the checkpoint whole any more."""
        self._tries = self._most_copies = 0

    def go_on_from(self, uploaded: Folder | None, last_good: int | None) -> None:
        self.uploaded, self.last_good, self.found_damage = uploaded, last_good, False

    def is_reading(self, step: int) -> bool:
        return step == self._reading

    def start(self, operation: Operation, local: PendingSave) -> PendingSave:
        """Upload the checkpoint of `local` once that is done. `operation` was started on every rank."""
        save = PendingSave(local.step)
        save.stall_seconds = local.stall_seconds
        pending.hand_over(local)
        self._reading, self.found_damage, self._tries, self._most_copies = local.step, False, 0, 0
        return self._start(save, "waypost-upload", partial(self._follow, operation, local, save))

    def _follow(self, operation: Operation, local: PendingSave, save: PendingSave) -> SaveOutcome | BaseException:
        started = time.monotonic()
        try:
            try:
                source = stored_of(local.wait())
            except BaseException as error:
                return error
            folder, save.stall_seconds, save.size_bytes = source.place, local.stall_seconds, local.size_bytes
            outcome = SaveOutcome(stored := Stored(self._store, folder), None)
            if source.store is not self._store:  # Otherwise the tier failed the save, which went straight there.
                save.size_bytes, last = retrying(
                    operation, partial(self._upload, folder), partial(self._recover, folder)
                )
                done = UploadDone(save.step, stored.url, save.size_bytes, time.monotonic() - started)
                outcome = SaveOutcome(stored, done, partial(self._location.tidy, last, folder))
        finally:
            self._reading = None
        save.write_seconds, self.uploaded = time.monotonic() - started, folder
        return outcome

    def _recover(self, folder: Folder, operation: Operation, error: CheckpointError) -> bool:
        self._writer.swept = False
        if isinstance(error, CorruptError | NotFoundError):
            with operation:
                if operation.from_first(self._has_other_copies, bool):
                    return True
            self.found_damage = True
            text = f"The local tier lost it before its upload: {error} The next save bypasses the tier."
            raise StorageError(text) from None
        if not isinstance(error, StorageError):
            return False
        with operation:
            return self._location.make_room(operation, error, *folder)

    def _has_other_copies(self) -> bool:
        self._tries += 1
        return self._tries < self._most_copies

    def _upload(self, folder: Folder, operation: Operation) -> int:
        with operation:
            return self._copy(operation, folder)

    def _copy(self, operation: Operation, folder: Folder) -> int:
        token = operation.from_first(lambda: self._begin(folder), str)
        self._location.await_claim(operation, folder.attempt, token)
        has = _Has(self._disk.node, list(self._disk.names(token, folder)), self._location.join(operation.rank))
        sources, cache = operation.agree(has, self._note, types=(_Has, dict[str, int])), Dispensable(self._disk.store)
        small = {
            name: sealed.fetch(cache, key_of(token, folder, name))
            for name, rank in sources.items()
            if rank == operation.rank
        }
        task = operation.agree(small, lambda all_: self._announce(folder, token, all_), types=(dict[str, bytes], _Task))

        def copy(job: tuple[File, str]) -> None:
            file, key = job
            shard = ShardReader(cache, key_of(token, folder, file.path), file, task.block_bytes)
            self._store.write(key, shard.chunks(), file.size)

        each(copy, task.files.get(operation.rank, []), threads=min(3, self._store.hints.parallel))
        return operation.from_first(lambda: self._commit(folder), int)

    def _begin(self, folder: Folder) -> str:
        self._writer.check()
        claim = read_attempt(self._store, folder.attempt)
        if claim is None:
            text = f"{self._store.url} no longer has attempt {folder.attempt}. Was the run deleted?"
            raise StorageError(text, is_outage=False)
        return claim.token

    def _note(self, has: list[_Has]) -> dict[str, int]:
        """A rank that has each of the small files."""
        self._has = has
        names = (RECORD_NAME, CONFIG_NAME)
        return {name: rank for rank, each in reversed(list(enumerate(has))) for name in names if name in each.names}

    def _announce(self, folder: Folder, token: str, small: list[dict[str, bytes]]) -> _Task:
        found = {name: data for each in small for name, data in each.items()}
        local = Stored(self._disk.run_of(token), folder)
        record: Record = local.record(found.get(RECORD_NAME, b""))
        config = found.get(CONFIG_NAME)
        if record.config != (None if config is None else Attachment.of(config)):
            raise CorruptError(f"{local.url}/{CONFIG_NAME} is damaged or missing.")
        task, files = _Task(record.block_bytes, {}), []
        for file in record.files:
            holders: dict[str, int] = {}
            for rank in [file.rank % len(self._has), *range(len(self._has))]:
                if file.path in self._has[rank].names:
                    holders.setdefault(self._has[rank].node, rank)
            if not holders:
                raise CorruptError(f"No node has {local.url}/{file.path}.")
            rank = list(holders.values())[self._tries % len(holders)]
            self._most_copies = max(self._most_copies, len(holders))
            prefix = self._has[rank].prefix
            key = shard_key(folder, file.path, prefix)
            task.files.setdefault(rank, []).append((file, key))
            files.append(file if prefix is None else msgspec.structs.replace(file, path=key, spread=True))
        self._record = msgspec.structs.replace(record, files=files)
        self._is_there = Stored(self._store, folder).exists()  # As after a commit whose answer was lost.
        if self._is_there:
            return _Task(record.block_bytes, {})
        delete_remains(self._store, folder, token=token)
        keys = [key for jobs in task.files.values() for _, key in jobs]
        self._location.announce(Announcement(folder, token, keys, config, record.requires))
        return task

    def _commit(self, folder: Folder) -> int:
        if self._is_there:
            self._writer.check_same_run()
        else:
            self._writer.commit(folder, seal_record(self._record), is_unasked=self._record.unasked)
        return self._record.size_bytes
