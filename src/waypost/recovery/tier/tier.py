"""`Tier`: how a job keeps recent steps nearby, and gets them to the location. `modes.py` chooses the class."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from waypost.cluster.groups import Ranks
from waypost.event_stream import EventStream
from waypost.host import ranks_on_node, spare_bytes
from waypost.loading.checkpoint import Checkpoint
from waypost.loading.sources import RunSource
from waypost.recovery import environment
from waypost.recovery.tier.admission import Circumstances, Finiteness, admits, share_of
from waypost.recovery.tier.outcomes import Outcomes, raise_first
from waypost.run.commit import delete_checkpoint
from waypost.run.line import Run
from waypost.saving.destination import Destination, RunLocation
from waypost.saving.payload import SaveRequest
from waypost.saving.pending import PendingSave
from waypost.saving.save import Saver
from waypost.saving.schedule import Budget, Schedule
from waypost.saving.staging import Staging
from waypost.storage.locations import StorageOptions


@dataclass(frozen=True, kw_only=True)
class Parts:
    """What every mode works with."""

    ranks: Ranks
    events: EventStream
    location: RunLocation
    storage_options: StorageOptions | None
    saver: Saver
    staging: Staging
    finiteness: Finiteness
    max_failed_saves: int | None
    is_guarded: bool
    is_asked_for: bool
    """Whether the user has set up a tier, by an argument or a variable."""


class Due(NamedTuple):
    """Whether a step is to be saved locally."""

    by_step: bool
    """Every rank finds the same."""
    by_clock: bool
    """This rank asks for it, and the others have yet to be told."""
    needs_meeting: bool
    """The ranks write a local save together, so they must first agree on all that bears on it."""
    is_shared: bool
    """A clock says when, so Checkpointers that one loop drives take their local saves together."""


class TierFolder(NamedTuple):
    path: str
    interval_s: float | None
    to_hand_in: str | None
    """The folder from which a launcher can upload, unless the folder is the run itself."""


class Tier:
    """The mode that keeps nothing nearby: each save goes straight to the location. The other modes build on it.

    Call its methods on every rank, unless they say otherwise.
    """

    folder: TierFolder | None = None
    _needs_meeting = False

    def __init__(self, parts: Parts, schedule: Schedule | None = None) -> None:
        self._parts, self._saver, self._ranks = parts, parts.saver, parts.ranks
        self._schedule = schedule or Schedule(None)
        self.is_on_a_budget = isinstance(schedule, Budget)
        self._destination: Destination = parts.location
        self._durable = self._local = Outcomes(parts.saver, parts.max_failed_saves)
        self.has_saved = False
        """Whether the job has saved through this tier, or has flushed it."""

    # Saving

    def is_due(self, step: int, circumstances: Circumstances) -> Due:
        """Call once after every step. It never waits."""
        self._schedule.stepped()
        is_admitted = admits(circumstances, is_on_a_budget=self.is_on_a_budget, is_asked_for=self._parts.is_asked_for)
        by_clock, is_shared = is_admitted and self._is_time(), self._schedule.is_timed
        return Due(self._schedule.is_due_at(step), by_clock, self._needs_meeting, is_shared)

    def _is_time(self) -> bool:
        return False

    def take(self, request: SaveRequest) -> PendingSave | None:
        """Start a local save that is due. None if it is left out, or if no script would want to wait for it."""
        return None

    def save(self, request: SaveRequest) -> PendingSave:
        """Start a save to the location. If an earlier save's error is still to be raised, it is raised afterwards."""
        self._begin()
        start = partial(self._saver.save, request, self._destination)
        raise_first(self._durable.follow(start, request.details))
        assert self._durable.last is not None
        return self._durable.last

    def _begin(self) -> None:
        self.has_saved = True  # Before the copy, since `warm` would write over it.
        self._schedule.saving()

    def warm(self, state: Mapping[str, Any], *, has_trained: bool) -> None:
        """Get staging memory ready for the first save, if the job can spare it. Any rank may call this alone."""
        if not (self.has_saved or environment.is_short_of_memory()):
            share_bytes = share_of(self._parts.staging.held_bytes * ranks_on_node() + spare_bytes())
            # Before its first step, a job has not shown what it needs.
            self._saver.warm(state, most_bytes=share_bytes / ranks_on_node() / (1 if has_trained else 4))

    # Where the saves stand. Any rank may ask alone.

    def last(self, *, at_location: bool) -> PendingSave | None:
        """The last save that was started, or what stands for the checkpoint that was resumed."""
        return (self._durable if at_location else self._local).last

    def step_to_secure(self) -> int | None:
        return None

    @property
    def is_behind(self) -> bool:
        """Whether the location lacks a save that was due there, so that another should follow soon."""
        return self._saver.last_was_mixed

    @property
    def is_saving(self) -> bool:
        """Whether a save to the location would have to wait for an earlier one."""
        return self._saver.busy

    @property
    def is_busy(self) -> bool:
        return self.is_saving

    def settle(self, *, forgive: bool) -> BaseException | None:
        """Wait for all saves, and return the error that is still to be raised. For `forgive`, see `Outcomes`."""
        failure = self._local.settle(forgive=forgive)
        return (None if self._durable is self._local else self._durable.settle(forgive=forgive)) or failure

    # Going back

    def source(self, *, step: int | None, before: int | None) -> RunSource:
        """The steps that a resume or a rollback can load."""
        location, options = self._parts.location, self._parts.storage_options
        check = location.writer.check_same_run
        return RunSource(location.store, options, step=step, before=before, to_resume=True, check=check)

    def adopt(self, source: RunSource) -> None:
        """The state is now what was loaded from `source`, so that counts as the last save."""
        checkpoint = Checkpoint(source.stored) if source.stored else None
        self._durable.resumed(checkpoint if source.is_at_location else None)
        self._local.resumed(checkpoint)

    def resumed(self, source: RunSource, schedule: Schedule) -> None:
        """After `adopt`, for a resume: take up what an earlier process left undone. `schedule` is the location's."""

    def give_up_first_save(self) -> bool:
        """Before a resume: a mate has no part of this run's first save, which is therefore an unfinished one.

        Returns whether the run is empty now. A checkpoint that somebody asked for stays, and so does any later one.
        """

        def delete() -> bool:
            line = list(itertools.islice(Run(store := self._parts.location.store).line(), 2))
            first = line[0].summary() if len(line) == 1 else None
            if first and first.unasked and first.mates and first.parent is None:
                delete_checkpoint(store, line.pop().place)
            return not line

        return self._ranks.from_first("resume()", delete, bool)

    def catch_up(self) -> None:
        """Training has made its first step, so the job may write to the location what it has missed."""

    def rollback_limits(self, step: int, *, of_replicas: bool, in_vain: int | None) -> list[int]:
        """The steps to roll back before, by preference, for an alarm at `step`. The last is the first suspect.

        `in_vain` is the step of the last rollback, if the spike has come again. Leaving out one step's batches did not
        help then, so all batches since that checkpoint are left out. With none between, the checkpoint is suspect.
        """
        if in_vain is None:
            return [step]
        return [in_vain] * (step == in_vain + 1) + [min(in_vain + 1, step), step]

    def distrust(self, *, since: int) -> None:
        """No snapshot from that step on may reach the location by `secure`, as after an alarm of the guard."""

    # Ending

    def expect_close(self) -> bool:
        """`close` is now certain to be called. Returns whether the tier has anything to `secure` before a signal."""
        return False

    def secure(self, why: str) -> None:
        """The process may be about to end, so save what would end with it. Any thread of any rank may call this."""

    def flush(self) -> None:
        """Start bringing the location up to the newest step that is held nearby. No save may be running."""

    def give_up_newest(self) -> None:
        """Training has ended, and nobody wants the steps after the location's newest."""

    def close(self, error: BaseException | None) -> None:
        """Wait for all saves, and give back what the tier holds. After an `error`, what a restart needs stays."""
        try:
            self._end(error)
        finally:
            if not self.is_busy:
                self._release()

    def _end(self, error: BaseException | None) -> None:
        raise_first(self.settle(forgive=False))

    def _release(self) -> None:
        self._parts.staging.release()
        self.has_saved = False
