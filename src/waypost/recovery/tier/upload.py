"""Copying a local checkpoint to the run's location, under the same step and attempt."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

import msgspec

from waypost.catalog.attempts import check_still_newest, claimed_numbers, read_attempt, superseded
from waypost.catalog.deletion import delete_remains
from waypost.catalog.names import Folder
from waypost.catalog.stored import Stored
from waypost.catalog.writer import Writer
from waypost.cluster.channel import Operation
from waypost.engine import arguments, pending
from waypost.engine.checkpoint import Checkpoint
from waypost.engine.coordinator import shard_key
from waypost.engine.pending import PendingSave
from waypost.engine.save import explain
from waypost.engine.write import await_claim
from waypost.errors import CorruptError, StorageError
from waypost.format import sealed
from waypost.format.record import CONFIG_NAME, RECORD_NAME, Attachment, File, Record
from waypost.format.shard_reader import ShardReader
from waypost.parallel import each
from waypost.recovery.tier.disk import Disk, key_of
from waypost.recovery.tier.saving import NodeWriter, TierWriter
from waypost.units import format_bytes

log = logging.getLogger("waypost")


class _Has(msgspec.Struct, array_like=True):
    names: list[str]
    prefix: str | None


class _Task(msgspec.Struct, array_like=True):
    block_bytes: int
    files: dict[int, list[tuple[File, str]]]
    """For each rank, the shards that it uploads, with their keys."""


class Uploader(pending.Background):
    """One upload at a time, on a thread of its own, so that local saves go on beside it."""

    def __init__(
        self, writer: TierWriter, nodes: NodeWriter, disk: Disk, prefix_strategy: Callable[[int], str] | None
    ) -> None:
        self._turn, self._nodes, self._disk, self._prefix_strategy = writer, nodes, disk, prefix_strategy
        self._location = Writer(writer.store, pruner=writer.pruner)
        super().__init__()
        self._seen_token: str | None = None
        self.uploaded: Folder | None = None

    def start(self, operation: Operation, local: PendingSave, on_commit: Callable[[Checkpoint], None]) -> PendingSave:
        """Upload the checkpoint of `local` once that is done. `operation` was started on every rank."""
        save = PendingSave(local.step)
        save.stall_seconds = local.stall_seconds
        pending.hand_over(local)
        self._nodes.uploading = local.step
        self._launch("waypost-upload", self._turn.store.url, self._run, operation, local, save, on_commit)
        return save

    def _run(
        self, operation: Operation, local: PendingSave, save: PendingSave, on_commit: Callable[[Checkpoint], None]
    ) -> None:
        started = time.monotonic()
        try:
            checkpoint = local.wait()
        except BaseException as error:
            self._nodes.uploading = None
            pending.end(save, error)
            return
        folder, save.stall_seconds = Folder(checkpoint.step, checkpoint.attempt), local.stall_seconds
        try:
            with operation:
                save.size_bytes = self._upload(operation, folder)
        except BaseException as error:
            explain(error, save.step, self.last_good)
            if operation.rank == 0:
                self._location.swept = False
                log.warning("%s", error)
            pending.end(save, error)
            return
        finally:
            self._nodes.uploading = None
        save.write_seconds = time.monotonic() - started
        self.last_good, self.uploaded, self._turn.has_shared = save.step, folder, True
        on_commit(checkpoint := Checkpoint(Stored(self._turn.store, folder)))
        if operation.rank == 0:
            size = format_bytes(save.size_bytes)
            log.info("Uploaded step %d to %s: %s in %.3f s", save.step, checkpoint.url, size, save.write_seconds)
        pending.end(save, checkpoint)
        if operation.rank == 0:
            self._location.tidy_after(folder, self._turn.attempt)

    def _upload(self, operation: Operation, folder: Folder) -> int:
        token = operation.from_first(lambda: self._begin(folder), str)
        if operation.rank and self._seen_token != token:
            await_claim(self._turn.store, folder.attempt, token)
            self._seen_token = token
        has = _Has(
            list(self._disk.store.list(key_of(token, folder)).files),
            arguments.prefix_for(self._prefix_strategy, operation.rank),
        )
        sources = operation.agree(has, self._note, types=(_Has, dict[str, int]))
        small = {
            name: sealed.fetch(self._disk.store, key_of(token, folder, name))
            for name, rank in sources.items()
            if rank == operation.rank
        }
        task = operation.agree(small, lambda all_: self._announce(folder, token, all_), types=(dict[str, bytes], _Task))

        def copy(job: tuple[File, str]) -> None:
            file, key = job
            shard = ShardReader(self._disk.store, key_of(token, folder, file.path), file, task.block_bytes)
            self._turn.store.write(key, shard.chunks(), file.size)

        each(copy, task.files.get(operation.rank, []), threads=min(3, self._turn.store.hints.parallel))
        return operation.from_first(self._commit, int)

    def _begin(self, folder: Folder) -> str:
        store = self._turn.store
        if attempt := self._turn.attempt:
            check_still_newest(store, attempt)
        elif (newest := max(claimed_numbers(store), default=0)) >= self._turn.noted:
            raise superseded(store, f"it claimed attempt {newest}")
        claim = read_attempt(store, folder.attempt)
        if claim is None:
            raise StorageError(f"{store.url} no longer has attempt {folder.attempt}. Was the run deleted?")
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
            ranks = [file.rank % len(self._has), *range(len(self._has))]
            rank = next((rank for rank in ranks if file.path in self._has[rank].names), None)
            if rank is None:
                raise CorruptError(f"No node has {local.url}/{file.path}.")
            prefix = self._has[rank].prefix
            key = shard_key(folder, file.path, prefix)
            task.files.setdefault(rank, []).append((file, key))
            files.append(file if prefix is None else msgspec.structs.replace(file, path=key, spread=True))
        self._record = msgspec.structs.replace(record, files=files)
        self._is_there = Stored(self._turn.store, folder).exists()  # As after a commit whose answer was lost.
        if self._is_there:
            return _Task(record.block_bytes, {})
        delete_remains(self._turn.store, folder)
        keys = [key for jobs in task.files.values() for _, key in jobs]
        self._location.announce(folder, token, keys, config)
        return task

    def _commit(self) -> int:
        if not self._is_there:
            self._location.put_record(self._record)
        if attempt := self._turn.attempt:
            self._location.check_after_commit(attempt)
        return self._record.size_bytes
