"""One writer's turn on a run: claim, announce, commit, check, tidy. Used by the first rank only."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress

from waypost.catalog import attempts
from waypost.catalog.attempts import Attempt
from waypost.catalog.deletion import Intent, sweep
from waypost.catalog.line import Run
from waypost.catalog.names import Folder
from waypost.catalog.pruning import Pruner
from waypost.catalog.stored import Stored
from waypost.errors import AlreadyExistsError, CheckpointError, CorruptError, StorageError, UnsavableError
from waypost.format import sealed
from waypost.format.record import CONFIG_NAME, Cut, Record, Rollback, parse_record
from waypost.storage.base import Store

log = logging.getLogger("waypost")


class Writer:
    """Writes nothing until its first `begin`.

    With `append`, it continues from whatever checkpoint is the newest then. Otherwise it starts an
    empty run, unless it is told what was resumed.
    """

    def __init__(self, store: Store, *, append: bool = False, pruner: Pruner | None = None) -> None:
        self.pruner = pruner
        self.store = store
        self._append = append
        self._head: Cut | None = None  # The checkpoint that the live state descends from.
        self._next: Attempt | None = None  # Noted, but not known to be claimed.
        self._attempt: Attempt | None = None
        self._saving = False
        self.swept = False

    def resumed(
        self, head: Cut | None, next_attempt: int, rollbacks: Sequence[Rollback], reason: str = "resume"
    ) -> None:
        self._head = head
        self._next = attempts.new_attempt(next_attempt, head, reason if head else "start", rollbacks)

    def roll_back(self, head: Cut, rollbacks: Sequence[Rollback]) -> None:
        """Cut the line at `head` now, so that a restart cannot resume from what came after it."""
        # Numbered from this writer's own turn, not from a new look, which would take the run from a successor.
        number = self._next.attempt if self._next else self._attempt.attempt + 1 if self._attempt else 1
        if self._next and attempts.read_attempt(self.store, number) == self._next:
            number += 1  # Its claim went through, though the answer was lost.
        self.resumed(head, number, rollbacks, "rollback")
        self._claim()

    def _claim(self) -> None:
        assert self._next is not None
        attempts.claim(self.store, self._next)
        self._attempt, self._next, self.swept, self._saving = self._next, None, False, False

    def begin(self, step: int) -> Attempt:
        """The attempt under which to save `step`, claimed if it is a new one."""
        if self._next is None:
            if self._attempt is None:
                self._look(step)
            elif self._saving:
                # The last save failed. Its files may still be arriving, so none of its keys is used again.
                self.resumed(self._head, self._attempt.attempt + 1, self._attempt.rollbacks, "retry")
        if self._head is not None and step <= self._head.step:
            raise AlreadyExistsError(
                f"{self.store.url} is already at step {self._head.step}, so step {step} was not saved. "
                "Save a higher step, or go back first with Checkpointer.resume(step=...)."
            )
        if self._next is not None:
            if self._attempt is None and self._head is None and not self._append:
                self._refuse_to_bury(Run(self.store))
            elif self._head is not None and self._next.reason == "resume":
                self._refuse_to_cut_at_a_gap(self._next.parent or self._head)
            self._claim()
        assert self._attempt is not None
        self._check(self._attempt)
        self._saving = True
        return self._attempt

    def _check(self, attempt: Attempt) -> None:
        attempts.check_still_newest(self.store, attempt)

    @property
    def attempt(self) -> Attempt | None:
        """The attempt that it has claimed since it last resumed, if it has."""
        return None if self._next and self._next.reason in ("start", "resume") else self._attempt

    @property
    def noted(self) -> int:
        """The number that it means to claim."""
        return self._next.attempt if self._next else 0

    def _look(self, step: int) -> None:
        run = Run(self.store)
        self._refuse_lone_checkpoint(run)
        if not self._append:
            self._refuse_to_bury(run)
        line = run.line()
        newest = next(line, None)
        if newest is None:
            run.check_never_committed()
        elif newest.folder and newest.folder.step == step and _is_damaged(newest):
            newest = next(line, None)
        head = Cut(newest.folder.attempt, newest.folder.step) if newest and newest.folder else None
        self.resumed(head, run.next_attempt, run.rollbacks(), "append")

    def _refuse_lone_checkpoint(self, run: Run) -> None:
        if run.is_lone_checkpoint:
            raise AlreadyExistsError(
                f"{self.store.url} is one checkpoint, which never changes. Save into the run that holds it."
            )

    def _refuse_to_bury(self, run: Run) -> None:
        if newest := next(run.line(), None):
            raise AlreadyExistsError(
                f"{self.store.url} already has checkpoints, up to {newest.url}, and this job did not resume "
                "from them. Nothing was written. Call resume() or steps() first, or use a new location."
            )

    def _refuse_to_cut_at_a_gap(self, head: Cut) -> None:
        """If another job has gone on and pruned `head`, a claim would leave the line without either's work."""
        if Stored(self.store, Folder(head.step, head.attempt)).exists():
            return
        newest = next(Run(self.store).line(), None)
        if not (newest and newest.folder and newest.folder.step > head.step) or _is_damaged(newest):
            return
        if newest.summary().healthy:
            raise attempts.superseded(
                self.store, f"it has gone on to step {newest.folder.step}, and deleted the one resumed here"
            )

    def announce(self, folder: Folder, attempt: Attempt | str, keys: list[str], config: bytes | None = None) -> None:
        """Name the save's files, so that they can be swept if it never commits."""
        token = attempt if isinstance(attempt, str) else attempt.token
        config_key = f"{folder.name}/{CONFIG_NAME}"
        intent = Intent(**sealed.current(), token=token, files=keys if config is None else [*keys, config_key])
        self._create(folder.intent_key, sealed.seal(intent))
        if config is not None:
            self._create(config_key, config)

    def commit(self, record: Record) -> None:
        """Write the record. Every shard must be durable by now."""
        assert self._attempt is not None
        self.put_record(record)
        self.check_after_commit(self._attempt)

    def check_after_commit(self, attempt: Attempt) -> None:
        # An outage now does not undo the commit, and the check is made again before anything is deleted.
        with suppress(StorageError):
            self._check(attempt)

    def put_record(self, record: Record) -> None:
        data = sealed.seal(record)
        if len(data) > sealed.MAX_BYTES:
            raise UnsavableError(
                f"The record would take {len(data)} bytes, past its limit of {sealed.MAX_BYTES}. "
                "Save the state as fewer, larger tensors."
            )
        key = Folder(record.step, record.attempt).record_key
        parse_record(data, key)  # A record that a load would refuse must not become the newest.
        self._create(key, data)

    def committed(self, step: int) -> None:
        """All ranks have learned of the commit."""
        assert self._attempt is not None
        self._head, self._saving = Cut(self._attempt.attempt, step), False

    def tidy(self) -> None:
        """Delete what is no longer needed. Call after a commit; a failure here costs only space."""
        assert self._head is not None
        self.tidy_after(Folder(self._head.step, self._head.attempt), self._attempt)

    def tidy_after(self, folder: Folder, attempt: Attempt | None) -> None:
        """Only the run's writer deletes, so without an attempt this does nothing."""
        if attempt is None:
            return
        try:
            if not self.swept:
                self._check(attempt)
                sweep(self.store, up_to=Cut(folder.attempt, folder.step))
                self.swept = True
            if self.pruner:
                self.pruner.prune(attempt)
        except CheckpointError as error:
            self.swept = False  # A deletion that stopped halfway has left remains.
            log.warning("Old checkpoints were left in place for now: %s", error)

    def _create(self, key: str, data: bytes) -> None:
        if not self.store.create(key, data):
            raise StorageError(
                f"{self.store.url}/{key} exists, though only this attempt may write it. "
                "Check that no other program writes into the run."
            )


def _is_damaged(stored: Stored) -> bool:
    with suppress(CorruptError):
        stored.verify()
        return False
    return True
