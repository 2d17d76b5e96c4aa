"""Where a save goes: the run's location, or the local tier."""

from __future__ import annotations

import logging
import math
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from waypost.cluster.channel import Operation
from waypost.errors import CheckpointError, StorageError
from waypost.format.record import Record, stays_inside
from waypost.journal.rivals import give_way_to_a_rival
from waypost.run.commit import Announcement, announce, seal_record
from waypost.run.identity import Identity
from waypost.run.line import JOB_VARIABLE, Attempt, read_attempt
from waypost.run.names import Folder, attempt_key
from waypost.run.stored import Stored
from waypost.run.writer import RunWriter
from waypost.saving.coordinator import Receipt
from waypost.saving.payload import Payload, SaveDetails
from waypost.saving.plan import Assignments
from waypost.storage.base import Store
from waypost.storage.local import LocalStore
from waypost.units import format_bytes

log = logging.getLogger("waypost")


_VISIBLE_WITHIN_S, _VISIBLE_ON_NFS_WITHIN_S = 5.0, 65.0  # NFS trusts what it knows of a folder for up to 60 s.


class Committed(NamedTuple):
    stored: Stored
    size_bytes: int


class Destination(Protocol):
    """A save calls these in their order here: `begin` and `announce` on the first rank, the others on every rank."""

    is_location: bool
    """False for a cache, from which a checkpoint has yet to be uploaded."""

    def join(self, rank: int) -> str | None:
        """Returns the prefix under which this rank's shards are spread, if they are."""

    def begin(self, step: int, details: SaveDetails) -> Attempt: ...

    def announce(self, announcement: Announcement) -> None: ...

    def leave_room(self, size_bytes: int) -> None:
        """On the first rank, for a save that nobody has asked for: raise if the next save would not fit beside it."""

    def open(self, operation: Operation, attempt: Attempt, payload: Payload, assignments: Assignments) -> Store:
        """Where this rank writes its shards."""

    def commit(
        self, operation: Operation, folder: Folder, receipt: Receipt, record: Callable[[list[Receipt]], Record]
    ) -> Committed: ...

    def tidy(self, operation: Operation, folder: Folder) -> None:
        """After a save that went well."""

    def recover(self, operation: Operation, error: StorageError, payload: Payload) -> Destination | None:
        """After one that failed on every rank with `error`: where to try it again, if anywhere."""


class RunLocation:
    """The folder or bucket that all ranks share."""

    is_location = True

    def __init__(
        self, writer: RunWriter, prefix_strategy: Callable[[int], str] | None, began: float | None = None
    ) -> None:
        """`began` is when the job opened the run, if not now."""
        check_prefix_strategy(prefix_strategy)
        self.writer, self.store, self.prefix_strategy = writer, writer.store, prefix_strategy
        self._seen_token: str | None = None
        self.began = began or time.time()

    def join(self, rank: int) -> str | None:
        return prefix_for(self.prefix_strategy, rank)

    def claim(self, step: int, details: SaveDetails) -> Attempt:
        """The attempt to save under. Every destination gets it here."""
        if details.gives_way and not self.writer.has_claimed:
            job = os.environ.get(JOB_VARIABLE)
            give_way_to_a_rival(self.store, since=self.began, job=job, is_last=details.is_last)
        return self.writer.begin(step)

    def begin(self, step: int, details: SaveDetails) -> Attempt:
        attempt = self.claim(step, details)
        self.writer.check()
        self.writer.saving()
        return attempt

    def announce(self, announcement: Announcement) -> None:
        announce(self.store, announcement)

    def leave_room(self, size_bytes: int) -> None:
        """The newest checkpoint goes only once the next is committed, so the disk must hold two."""
        pruner, free_bytes = self.writer.pruner, math.inf
        with suppress(OSError):
            usage = shutil.disk_usage(self.store.url) if isinstance(self.store, LocalStore) else None
            free_bytes = usage.free if usage and usage.total else math.inf  # A mounted bucket may report no size.
        if free_bytes < 2 * size_bytes:
            free_bytes += sum(each.size_bytes for each in pruner.line() if each.candidate.unasked) if pruner else 0
        if free_bytes < 2 * size_bytes:
            error = CheckpointError(
                f"{self.store.url} has no room for two checkpoints of {format_bytes(size_bytes)}, so the room is left "
                "for a save that the script asks for. A failure costs all steps until then. Free some space."
            )
            error.gave_way = True
            raise error

    def open(self, operation: Operation, attempt: Attempt, payload: Payload, assignments: Assignments) -> Store:
        self.await_claim(operation, attempt.attempt, attempt.token)
        self.claimed(operation, attempt)
        return self.store

    def claimed(self, operation: Operation, attempt: Attempt) -> None:
        """The other ranks note the run's identity too, since the first rank's node may be lost with its note."""
        if operation.rank and (self.writer.identity is None or self.writer.identity.attempt < attempt.attempt):
            self.writer.identify(Identity.of_claim(self.store, attempt))

    def commit(
        self, operation: Operation, folder: Folder, receipt: Receipt, record: Callable[[list[Receipt]], Record]
    ) -> Committed:
        def write(receipts: list[Receipt]) -> int:
            made = record(receipts)
            self.writer.commit(folder, seal_record(made), is_unasked=made.unasked)
            return made.size_bytes

        size_bytes = operation.agree(receipt, write, types=(Receipt, int))
        self.committed(folder)
        return Committed(Stored(self.store, folder), size_bytes)

    def committed(self, folder: Folder) -> None:
        self.writer.committed(folder)

    def tidy(self, operation: Operation, folder: Folder) -> None:
        if operation.rank == 0:
            self.writer.tidy(folder)

    def recover(self, operation: Operation, error: StorageError, payload: Payload) -> Destination | None:
        return self if self.make_room(operation, error, payload.step) else None

    def make_room(self, operation: Operation, error: StorageError, step: int, attempt: int | None = None) -> bool:
        """Whether the disk was full, and has had something deleted from it."""
        has_room = error.is_full and operation.from_first(lambda: self.writer.make_room(step, attempt), bool)
        if has_room and operation.rank == 0:
            log.warning("%s is full, so old files were deleted first. Saving step %d again.", self.store.url, step)
        return has_room

    def await_claim(self, operation: Operation, number: int, token: str) -> None:
        """Shards written to a disk that only looks like the first rank's would be lost without a word."""
        if operation.rank == 0 or self._seen_token == token:
            return
        is_on_nfs = isinstance(self.store, LocalStore) and self.store.is_on_nfs
        deadline = time.monotonic() + (_VISIBLE_ON_NFS_WITHIN_S if is_on_nfs else _VISIBLE_WITHIN_S)
        while (claim := read_attempt(self.store, number)) is None or claim.token != token:
            if time.monotonic() > deadline:
                raise StorageError(
                    f"{self.store.url} is not shared with rank 0, whose {attempt_key(number)} is not there. "
                    "Give all ranks one location, on a shared filesystem or in a bucket, or use waypost.Local.",
                    is_outage=False,
                )
            time.sleep(0.1)
        self._seen_token = token


def prefix_for(strategy: Callable[[int], str] | None, rank: int) -> str | None:
    if strategy is None:
        return None
    prefix = strategy(rank)
    if type(prefix) is not str or not prefix.isprintable() or not stays_inside(prefix + "x" * 128):
        raise ValueError(
            f"prefix_strategy gave {prefix!r} for rank {rank}. A prefix is a short relative path inside the run."
        )
    return prefix


def check_prefix_strategy(strategy: Any) -> None:
    if strategy is not None and (not callable(strategy) or isinstance(strategy, type)):
        raise TypeError(
            f"prefix_strategy must be an instance such as waypost.storage.HexPrefixStrategy(), not {strategy!r}."
        )
