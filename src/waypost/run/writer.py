"""One writer's turn on a run: claiming it, checking that it still has it, and tidying. Used by the first rank only."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from waypost.errors import AlreadyExistsError, CheckpointError, StorageError
from waypost.format.record import Cut, Rollback, parse_record
from waypost.run.catalog import Catalog
from waypost.run.commit import commit, sweep, withdraw
from waypost.run.damage import find_faults
from waypost.run.identity import Identity, replaced
from waypost.run.line import (
    Attempt,
    Run,
    check_none_later,
    check_still_newest,
    claim_attempt,
    new_attempt,
    read_attempt,
    superseded,
)
from waypost.run.names import ATTEMPTS, Folder, attempt_key
from waypost.run.pruning import Pruner
from waypost.run.retiring import retire_given_up
from waypost.run.stored import Stored
from waypost.storage.base import Store

log = logging.getLogger("waypost")

_claimed_here: dict[str, Attempt] = {}
"""This process's last claim at each location. A loop around `waypost.save` has no other memory of its run."""
_started_here: set[str] = set()
"""The tokens of the runs that this process has started, which it may since have renamed."""


def forget_claims(url: str) -> None:
    """This process has loaded from `url`, so it knowingly goes on with whatever run is there."""
    above, _, name = url.rpartition("/")
    _claimed_here.pop(above if Folder.parse(name) else url, None)


class RunWriter:
    """Writes nothing until its first `begin`.

    With `append`, it continues from whatever checkpoint is the newest then. Otherwise it starts an
    empty run, unless it is told what was resumed, and may save the newest step again: the next attempt's
    copy then hides the first, from its commit on.
    """

    def __init__(
        self,
        store: Store,
        *,
        append: bool = False,
        pruner: Pruner | None = None,
        identity: Identity | None = None,
        on_identity: Callable[[Identity], None] = lambda identity: None,
        check_empty_run: Callable[[], None] = lambda: None,
    ) -> None:
        """`identity` is that of the run, if the job has used it before. `on_identity` is told of each later one.

        `check_empty_run` is for a run that had no identity to note. It raises if the run is another job's now.
        """
        self.identity, self._on_identity = identity, on_identity
        self._check_empty_run = check_empty_run
        self.pruner, self._catalog = pruner, pruner or Catalog(store)
        self.store = store
        self._append = append
        self._head: Cut | None = None  # The checkpoint that the live state descends from.
        self._next: Attempt | None = None  # Noted, but not known to be claimed.
        self._attempt: Attempt | None = None
        self._reached: Attempt | None = None
        self._saving = self._last_is_unasked = False
        self._passed_over: Folder | None = None
        self.swept = False
        self._is_stored = True
        """False while the line has checkpoints only in a local tier, so that finding none in `store` is no loss."""
        self._claiming = threading.Lock()  # An upload checks its attempt while a local save may claim the next.

    def resumed(
        self, head: Cut | None, next_attempt: int, rollbacks: Sequence[Rollback], reason: str = "resume"
    ) -> None:
        self._head = head
        self._next = new_attempt(next_attempt, head, reason if head else "start", rollbacks)

    def passed_over(self, newest: Folder | None) -> None:
        """The resume has seen this checkpoint and could not use it, so it is no sign of another job."""
        self._passed_over = newest

    def found_stored(self, is_stored: bool) -> None:
        """For a run with a local tier: say whether the location has a checkpoint of the line that the job is on."""
        self._is_stored = is_stored

    def identify(self, identity: Identity | None) -> None:
        """On any rank: note which run this job is using."""
        if identity and (self.identity is None or identity.token != self.identity.token):
            self.identity = identity
            self._on_identity(identity)

    def check_same_run(self) -> None:
        """Raise if the run that this job has resumed or saved to is gone, or if another is in its place."""
        if self.identity:
            self.identity.check(self.store)
        else:
            self._check_empty_run()

    def roll_back(self, head: Cut, rollbacks: Sequence[Rollback]) -> None:
        """Cut the line at `head` now, so that a restart cannot resume from what came after it."""
        # Numbered from this writer's own turn, not from a new look, which would take the run from a successor.
        number = self._next.attempt if self._next else self._attempt.attempt + 1 if self._attempt else 1
        if self._next and read_attempt(self.store, number) == self._next:
            number += 1  # Its claim went through, though the answer was lost.
        self.resumed(head, number, rollbacks, "rollback")
        self.check_same_run()
        self._claim()

    def _claim(self) -> None:
        assert self._next is not None
        self._next.local_only = not self._is_stored
        # Worked out once, since claiming again must write the same bytes.
        if self.pruner and not self.pruner.is_by_default and self._next.parent and self._reached is not self._next:
            if reach := self.pruner.look().reach_from(self._next.parent):
                self._next.reach, self._next.requires = reach, ["reach"]
            self._reached = self._next
        with self._claiming:
            claim_attempt(self.store, self._next)
            if self.identity and not self.identity.is_at(self.store):
                # The run went just before the claim, which would otherwise take over the next one.
                if read_attempt(self.store, self._next.attempt) == self._next:
                    self.store.delete(attempt_key(self._next.attempt))
                    self.store.remove_folder(ATTEMPTS)
                raise self.identity.loss(self.store)
            self.identify(Identity.of_claim(self.store, self._next))
            _claimed_here[self.store.url] = self._next
            if self._next.parent is None:
                _started_here.add(self._next.token)
            self._attempt, self._next, self.swept, self._saving = self._next, None, False, False

    def begin(self, step: int) -> Attempt:
        """The attempt under which to save `step`, claimed if it is a new one."""
        if self._next is None and self._attempt is None:
            self._look(step)
        head = self._head
        if head is not None and step < head.step + self._append:
            raise AlreadyExistsError(
                f"{self.store.url} is already at step {head.step}, so step {step} was not saved. "
                "Save a higher step, or go back first with Checkpointer.resume(step=...)."
            )
        if self._next is None and self._attempt and (self._saving or (head and head.step == step)):
            # The files of a save that failed may still be arriving, so none of its keys is used again.
            reason = "retry" if self._saving else "append"
            self.resumed(head, self._attempt.attempt + 1, self._attempt.rollbacks, reason)
        if self._next is not None:
            self.check_same_run()
            self.refuse_to_start_over()
            if head is not None and self._next.reason == "resume":
                self._refuse_to_cut_at_a_gap(self._next.parent or head)
            self._claim()
        assert self._attempt is not None
        return self._attempt

    def saving(self) -> None:
        """Files of the attempt are about to be written."""
        self._saving = True

    def check(self) -> None:
        """Raise `SupersededError` unless the run is still this writer's, or is free for it to claim."""
        self.check_same_run()
        self._check_turn()

    def _check_turn(self) -> None:
        with self._claiming:
            mine = self._next
            if self.attempt and not (mine and read_attempt(self.store, mine.attempt) == mine):
                mine = self.attempt
            if mine and self.identity and self.identity.token == mine.token:
                check_none_later(self.store, mine)  # Its own claim was read for the identity.
            elif mine:
                check_still_newest(self.store, mine)

    @property
    def has_claimed(self) -> bool:
        return self._attempt is not None

    @property
    def attempt(self) -> Attempt | None:
        """The attempt that it has claimed since it last resumed, if it has."""
        return None if self._next and self._next.reason in ("start", "resume") else self._attempt

    def _look(self, step: int) -> None:
        run = Run(self.store)
        self._refuse_lone_checkpoint(run)
        identity = Identity.of_run(run)
        self.check_same_run()
        if self._append:
            self._refuse_a_later_run(run)
        line = run.line()
        newest = next(line, None) if self._append else None
        self.refuse_to_start_over()
        if newest is None:
            run.check_never_committed()
        elif newest.folder and newest.folder.step == step and _is_damaged(newest):
            newest = next(line, None)
        head = Cut(newest.folder.attempt, newest.folder.step) if newest and newest.folder else None
        self.identify(identity)
        self.resumed(head, run.next_attempt, run.rollbacks(), "append")

    def _refuse_a_later_run(self, run: Run) -> None:
        """One that another process has started since this one last saved here."""
        mine = _claimed_here.get(self.store.url)
        if mine and run.claimed and not Identity.of_claim(self.store, mine).is_at(self.store):
            first = read_attempt(self.store, run.claimed[0])
            if first and first.created > mine.created and first.token not in _started_here:
                error = replaced(self.store)
                error.args = (f"{error} To add to the new run all the same, waypost.load() from it first.",)
                raise error

    def _refuse_lone_checkpoint(self, run: Run) -> None:
        if run.is_lone_checkpoint:
            raise AlreadyExistsError(
                f"{self.store.url} is one checkpoint, which never changes. Save into the run that holds it."
            )

    def refuse_to_start_over(self, remedy: str = "Call resume() or steps() first") -> None:
        """Raise if this writer has neither resumed nor saved, and the run has checkpoints."""
        if (
            self._attempt is None
            and self._head is None
            and not self._append
            and (newest := next(Run(self.store).line(), None))
        ):
            raise AlreadyExistsError(
                f"{self.store.url} already has checkpoints, up to {newest.url}, and this job did not resume "
                f"from them. Nothing was written. {remedy}, or use a new location."
            )

    def _refuse_to_cut_at_a_gap(self, head: Cut) -> None:
        """If another job has gone on and pruned `head`, a claim would leave the line without either's work."""
        if (stored := Stored(self.store, Folder(head.step, head.attempt))).exists() and not stored.is_thinned():
            return
        newest = next(Run(self.store).line(), None)
        if not (newest and newest.folder and newest.folder.step > head.step) or _is_damaged(newest):
            return
        if newest.summary().healthy and newest.folder != self._passed_over:
            raise superseded(
                self.store, f"it has gone on to step {newest.folder.step}, and deleted the one resumed here"
            )

    def commit(self, folder: Folder, sealed_record: bytes, *, is_unasked: bool = False) -> None:
        self._last_is_unasked = is_unasked
        self._withdraw_if_lost(folder, sealed_record)
        commit(self.store, folder, sealed_record)
        self._is_stored = True
        # An outage now does not undo the commit, and the check is made again before anything is deleted.
        with suppress(StorageError):
            self._withdraw_if_lost(folder, sealed_record)
            self._check_turn()

    def _withdraw_if_lost(self, folder: Folder, sealed_record: bytes) -> None:
        """A checkpoint that outlived its run would be resumed by the next job there, in place of its own."""
        if self.identity and not self.identity.is_at(self.store, but=folder):
            with suppress(CheckpointError):
                withdraw(self.store, folder, parse_record(sealed_record, folder.record_key))
            raise self.identity.loss(self.store)

    def committed(self, folder: Folder) -> None:
        """All ranks have learned of the commit."""
        self._head, self._saving = Cut(folder.attempt, folder.step), False

    def tidy(self, newest: Folder) -> None:
        """Delete what is no longer needed. Call after a commit; a failure here costs only space."""
        if (attempt := self.attempt) is None:  # Only the run's writer deletes.
            return
        up_to = Cut(newest.attempt, newest.step)
        self._catalog.note_new_record()
        try:
            if not self.swept:
                self.check()
                self._catalog.sweep(up_to, self.check)
                if attempt.parent is None and attempt.attempt > 1:
                    retire_given_up(self.store, self.check)
                self.swept = True
            # Only an unasked save can push another out of a run without a `Keep`.
            if self.pruner and (not self.pruner.is_by_default or self._last_is_unasked):
                self.pruner.prune(self.check)
            if self._catalog.has_found_remains:
                self._catalog.sweep(up_to, self.check)
            self._catalog.update_index(attempt, self.check)
        except CheckpointError as error:
            self.swept = False  # A deletion that stopped halfway has left remains.
            log.warning("Old checkpoints were left in place for now: %s", error)

    def make_room(self, step: int, attempt: int | None = None) -> bool:
        """After a full disk has failed the save of `step`: delete now what its commit would, and say if there was any.

        `attempt` is that of the save, if not the latest. Nothing else of this job may be writing to the location.
        """
        if (latest := self._next or self._attempt) is None:
            return False
        try:
            self.check()
            swept = sweep(self.store, up_to=Cut(latest.attempt + (latest is self._attempt), 0), check=self.check)
            if set(swept) - {Folder(step, attempt or latest.attempt)}:
                return True
            return self.pruner is not None and any(
                self.pruner.prune(self.check, head=self._head, coming=coming) for coming in (None, step)
            )
        except StorageError as error:
            log.warning("No room could be made: %s", error)
            return False


def _is_damaged(stored: Stored) -> bool:
    return bool(find_faults(stored))
