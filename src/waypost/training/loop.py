"""What a Checkpointer does between two steps: save, roll back, stop, or nothing."""

from __future__ import annotations

import logging
import sys
from dataclasses import dataclass
from functools import partial

from waypost.errors import NotFoundError, Preempted, SpikeError, StorageError
from waypost.events import (
    AlarmRaised,
    Closed,
    LoopBegan,
    LoopEnded,
    NothingLeft,
    Rescued,
    RestoreBegan,
    RestoreDone,
    Resumed,
    SaveRequested,
    Started,
    StepDone,
    StepSettled,
    Stopping,
    Waiting,
)
from waypost.recovery import environment
from waypost.recovery.status import own_status
from waypost.saving.pending import PendingSave
from waypost.saving.schedule import Budget
from waypost.state.markers import Trainable, trained_names
from waypost.state.survey import find
from waypost.state.tracker import Tracker
from waypost.training.agenda import Agenda
from waypost.training.guard import Alarm, Guard
from waypost.training.meeting import Meetings, Sibling
from waypost.training.position import Position
from waypost.training.restoring import Restoring
from waypost.training.signals import StopSignals
from waypost.training.step_saver import Metrics, StepSaver

log = logging.getLogger("waypost")


@dataclass(kw_only=True)
class Loop:
    saver: StepSaver
    restoring: Restoring
    guard: Guard | None
    signals: StopSignals
    tracker: Tracker

    def __post_init__(self) -> None:
        saver = self.saver
        self.state, self.core, self.observer, self.best = saver.state, saver.core, saver.observer, saver.best
        self.schedule, self.local_schedule = saver.schedule, saver.local_schedule
        self.position, self.meetings = Position(), Meetings(self.core.ranks)
        self._agenda = Agenda(saver, self.guard, self.signals)
        self._ranks, self._emit = self.core.ranks, self.core.events.emit
        self._stalling = partial(self.core.events.stalling, is_outermost=True)
        self._error_before = getattr(sys, "last_value", None)
        self.wants_stop = self.has_stopped = self.is_in_with = False
        self._size, self._is_rescue = 0, environment.is_rescue()
        self._has_stepped = self._has_finished = self._owes_upload = self._owes_warning = False
        self.sibling = Sibling(self._ranks.group, self._rescue)
        self.restoring.on_loaded, self.restoring.on_overwrite = self._loaded, self.position.overwriting
        self.core.warm(self.state)

    def begin_loop(self, total: int | None) -> int:
        """The step that `steps()` goes on from."""
        self.tracker.models.take_edits()
        if (unfinished := self.position.unfinished) is not None:
            done = self.resume(None, before=unfinished + 1)
            self._warn(
                "Step %d was cut short, so the state has gone back to the checkpoint of step %d.", unfinished, done
            )
        elif self.position.completed is None or self.position.is_torn:
            done = self.resume(None, total=total)
        else:
            done = self.position.completed
            if total is not None and total <= done and self._has_stepped:  # Otherwise the resume has said so.
                self._emit(NothingLeft(done, total))
        if total is None or done < total:
            self._end_if_rescuing()
            self._emit(LoopBegan())
        self.signals.is_idle = self.has_stopped = False
        return done

    def end_loop(self) -> None:
        with self._stalling():
            done = self.position.completed
            if done and not self.core.staged.holding(done):  # An earlier loop's last save broke off.
                self._save_for_good(done, None)
            self.finish()
        self._emit(LoopEnded())
        self.signals.is_idle = True
        self.signals.dealt_with()

    def resume(self, step: int | None, *, before: int | None = None, total: int | None = None) -> int:
        if self._is_rescue:
            for each in [self.sibling, *self.sibling.others()]:
                each.rescue()
            # Unless the script has yet to open the other runs.
            if (status := own_status()) is None or all(run.is_rescued for run in status.runs().values()):
                self._end_if_rescuing()
        else:
            with self._stalling():
                self._resume(step, before, total)
        assert self.position.completed is not None
        return self.position.completed

    def start_afresh(self, step: int = 0) -> None:
        """For a framework that has nothing of this run to resume, is told not to, or is at `step` already."""
        self._end_if_rescuing()
        self._join()
        self.tracker.start()
        self.tracker.models.take_edits()
        self._emit(RestoreBegan("resume"))
        self._loaded(0)
        self.sibling.has_resumed = True
        self._restored()
        self._emit(Started(step))
        self.core.warm(self.state)

    def _resume(self, step: int | None, before: int | None, total: int | None = None) -> None:
        failure = self.core.settle(forgive=True)
        is_first = self.position.completed is None
        self._join()
        self._emit(RestoreBegan("resume", is_chosen=step is not None))
        if is_first and not self._has_stepped and not self.position.is_torn:
            self.tracker.start()
        self.tracker.models.take_edits()
        newer = max((each.resumed_from for each in self.sibling.others()), default="") if is_first else ""
        try:
            source, report = self.restoring.resume(
                step,
                at=self.position.completed,
                before=before,
                may_be_empty=self.position.unfinished is None,
                rngs_since=newer,
            )
        except NotFoundError:
            if self.position.unfinished is None or step is not None:
                raise
            raise self.position.nowhere_to_go_back() from None
        if source.stored:
            record = source.stored.record()
            self._owes_upload = self.saver.go_on_counting(record, source.newest_at_location, is_restart=is_first)
            self.sibling.resumed_from = record.created
        self.core.held.is_paused = step is not None
        self.sibling.has_resumed = True
        self.observer.begin_step()
        self._restored()
        if not self._is_rescue:
            self._emit(Resumed(report.step, report, total) if report else Started(0))
        self.core.warm(self.state)
        if failure:
            raise failure
        if source.stored is None and not self._is_rescue:
            self.core.saver.rehearse(self.state, has_trained=False)

    def _join(self) -> None:
        self._size, self.signals.channel = self._ranks.size, self._ranks.job().channel

    def _rescue(self) -> None:
        if self.position.completed is None:
            self._resume(None, None)
            self.finish()
            if self.core.tier and self.core.tier.uploader:
                self._emit(Rescued())
                self.core.tier.clear()

    def _end_if_rescuing(self) -> None:
        if self._is_rescue:
            raise SystemExit(0)

    def _restored(self) -> None:
        assert self.position.completed is not None
        self.meetings.start_over()
        self.saver.provisional = None
        self.position.restored()
        self.tracker.look_again()
        self._emit(RestoreDone(self.position.completed))

    def _loaded(self, step: int) -> None:
        self.observer.restored()
        if self.best:
            self.best.forget()
        self.position.loaded(step)

    def save_by_hand(self, step: int, metrics: Metrics, *, in_steps: bool) -> PendingSave:
        with self._stalling():
            self.tracker.is_between_steps = False
            self._reached(SaveRequested(step), metrics, is_whole=not in_steps)
            try:
                save = self.saver.start(step, metrics, scheduled=False)
                assert save is not None
                # A loop that never calls maybe_save has no other place to stop.
                if not in_steps:
                    received = self.signals.received or self.sibling.stop_signal
                    if self.meetings.must_stop_at_save(step, wanted=received is not None):
                        self._stop(step, metrics, received or "another rank's signal")
                self._emit(StepSettled(step))
                return save
            finally:
                if not in_steps:
                    self.observer.begin_step()

    def between_steps(self, step: int, metrics: Metrics, *, in_steps: bool, is_last: bool) -> PendingSave | None:
        with self._stalling():
            self.tracker.is_between_steps = in_steps
            self._reached(StepDone(step), metrics, is_whole=True)
            save = self._act(step, metrics, in_steps=in_steps, is_last=is_last)
            self._emit(StepSettled(step if self.position.completed is None else self.position.completed))
        return save

    def _act(self, step: int, metrics: Metrics, *, in_steps: bool, is_last: bool) -> PendingSave | None:
        is_first, self._has_stepped = not self._has_stepped, True
        if is_first:
            self.core.warm(self.state)  # The optimizers have their state now.
        # The job failed between a local save and its upload.
        owes_upload, self._owes_upload, snapshots = self._owes_upload, False, self.core.snapshots
        if owes_upload and not snapshots:
            self.core.upload_newest(scheduled=True)
        due, due_locally = is_last or self.schedule.is_due_at(step), self.local_schedule.is_due_at(step)
        self.local_schedule.stepped()
        # Each would go by its own budget, and so resume at a step of its own.
        is_shared = isinstance(self.local_schedule, Budget) and self.sibling.shares_its_loop
        agreed, wants_snapshot = None, bool(snapshots and not is_shared and snapshots.is_wanted())
        # Unless all meet now, state from after a spike could be saved, or a best metric be seen a step late.
        if not (self.best or (self.guard and (due or (due_locally and not snapshots)))):
            has_news = self._agenda.has_news(wants_stop=self.wants_stop)
            agreed = self.meetings.pass_by(has_news=has_news, snapshot=wants_snapshot)
        if agreed is None:
            news = partial(self._agenda.news, metrics, wants_snapshot=wants_snapshot, wants_stop=self.wants_stop)
            agreed = self.meetings.meet(step, news, self._agenda.decide)
        signal = agreed.signal or self.sibling.stop_signal
        try:
            if agreed.alarm and self._handle(agreed.alarm, signal, may_roll_back=in_steps):
                return None
            if is_last or agreed.stop:
                self.wants_stop, self.has_stopped = False, True
                save: PendingSave | None = self._save_for_good(step, metrics)
                # All ranks have just learned the same of their replicas, and no later step will act on it.
                alarm = self.observer.alarm(wait=True)
                return (
                    None
                    if alarm and alarm.is_of_replicas and self._handle(alarm, signal, may_roll_back=in_steps)
                    else save
                )
            if signal:
                return self._stop(step, metrics, signal)
            if agreed.mistake:
                self._save_for_good(step, metrics)
                raise ValueError(f"{agreed.mistake} Step {step} is saved, and the job will go on from it.")
            is_durable = due or agreed.save or bool(owes_upload and snapshots)
            is_local = due_locally or agreed.save_locally
            if is_first and not self.core.has_staged and not (is_durable or (is_local and not snapshots)):
                self.core.saver.rehearse(self.saver.items, has_trained=True)
                self.core.warm(self.state)  # The ranks may have turned out to hold different tensors.
            if not (is_durable or is_local):
                if not self.sibling.shares_its_loop:
                    self.saver.hold(step, metrics)
                return None
            save = self.saver.start(step, metrics, scheduled=True, durable=is_durable)
            self.saver.provisional = None if due else step
            return save if is_durable or not isinstance(self.local_schedule, Budget) else None
        finally:
            self.observer.begin_step()

    def _reached(self, event: StepDone | SaveRequested, metrics: Metrics, *, is_whole: bool) -> None:
        self._end_if_rescuing()
        if not self._size:
            self._join()
        if self._ranks.size != self._size:
            raise ValueError(
                f"This Checkpointer resumed or saved as one of {self._size} ranks, and the process group has changed "
                "since. Resume after init_process_group(), and save before destroy_process_group()."
            )
        self._emit(event)
        self.position.reach(step := event.step, is_whole=is_whole)
        self.signals.is_idle = False
        self.tracker.models.end_pause()
        self.sibling.at_boundary()
        self.observer.end_step(step, metrics)
        self._report_metrics(wait=False)
        for trainable in find(self.state, Trainable).values():
            trained_names(trainable)  # A parameter may train between two saves only.

    def _report_metrics(self, *, wait: bool) -> None:
        for observed in self.observer.arrived(wait=wait):
            self._emit(observed)

    def _handle(self, alarm: Alarm, signal: str | None, *, may_roll_back: bool) -> bool:
        """Returns whether the state was rolled back."""
        assert self.guard is not None
        what = f"At step {alarm.step}, {alarm.cause}."
        self._report_metrics(wait=True)
        self._emit(AlarmRaised(alarm.step, alarm.cause, self.guard.action, alarm.is_of_replicas))
        if self.guard.action == "warn":
            self.observer.set_alarm(None)
            return False
        self.core.held.forget(since=alarm.step)
        self.observer.set_alarm(alarm)  # So that a save after the error is caught is marked on every rank.
        self._emit(Waiting())
        if failure := self.core.settle(forgive=True):
            raise failure
        last = self.core.staged.last
        if last and last.step >= alarm.step > 0 and self.core.staged.holding(last.step):
            self.restoring.disown(last.wait(), alarm)
        if self.guard.action == "stop":
            raise SpikeError(
                f"{what} The guard stopped training, and nothing was deleted. If it happens "
                "again right after a restart, go back further with resume(step=...)."
            )
        if not may_roll_back:
            raise SpikeError(f"{what} A rollback needs the loop of steps(). Nothing was deleted.")
        self._emit(RestoreBegan("rollback"))
        self.restoring.roll_back(alarm, self.guard.max_rollbacks)
        self._restored()
        assert self.position.completed is not None
        self.wants_stop = self.has_stopped = False  # What they were decided on has been undone.
        if signal:
            self._stop(self.position.completed, None, signal)
        return True

    def _stop(self, step: int, metrics: Metrics, signal_name: str) -> PendingSave:
        """Returns only if another Checkpointer has yet to save."""
        save = self._save_for_good(step, metrics, despite_earlier=True)
        if not self.sibling.may_exit(step, signal_name):
            return save
        self.signals.all_dealt_with()
        self._emit(Stopping(step, signal_name, is_asked_for=not self.signals.is_default))
        raise Preempted(step)

    def _save_for_good(self, step: int, metrics: Metrics, *, despite_earlier: bool = False) -> PendingSave:
        self._report_metrics(wait=True)
        save = self.saver.save_for_good(step, metrics, despite_earlier=despite_earlier)
        self.signals.dealt_with()  # From here on, a rank that exits is no sign of a crash.
        self.core.wait()
        return save

    def warn_of_unsaved_steps(self) -> None:
        """For a loop that has been left. Inside `with` that waits, since only its end tells a break from an error."""
        if self.is_in_with:
            self._owes_warning = True
            return
        last = self.core.staged.last
        saved = last.step if last and not self.core.staged.has_failed else self.core.saver.last_good
        if text := self.position.left(saved):
            self._warn("%s", text)

    def _warn(self, text: str, *arguments: object) -> None:
        if self._ranks.rank == 0:
            log.warning(text, *arguments)

    def finish(self) -> None:
        """Training is done, perhaps already in a local checkpoint that this process only resumed from."""
        self.core.wait()
        if self.best and self._has_stepped and self._ranks.rank == 0:
            self.best.report_unseen()
        self._has_finished = True
        try:
            self.core.upload_newest(scheduled=False)
            self.core.wait()
        except StorageError:
            lost = self.core.durable.last
            if not (
                self.core.owes_the_location
                and lost
                and lost.step == self.position.completed
                and self.position.unfinished is None
            ):
                raise
            self._save_for_good(lost.step, None)

    def close(self, error: BaseException | None, *, was_open: bool) -> None:
        """`error` is the one that is on its way."""
        ended_well = was_open and isinstance(error, Preempted | None)
        try:
            if not ended_well and self._size == self._ranks.size:
                self.core.held.commit(error)
            self.core.wait()
            self.is_in_with = False
            self._report_metrics(wait=ended_well)
            if ended_well and (self.position.unfinished is None or self._owes_warning):
                self.warn_of_unsaved_steps()
            # Without its process group, as after destroy_process_group(), a rank must not upload alone.
            if self.core.tier and ended_well and (self.core.has_staged or self._has_finished):
                if self._size == self._ranks.size:
                    self.finish()
                self.core.tier.clear()
        finally:
            self._let_go(sys.exception() if was_open else None)
            self.core.release()
            if was_open:
                self.tracker.models.pause()

    def abandon(self) -> None:
        """In place of a `close` that never came. What ended the script is then the error that Python last printed."""
        unhandled = getattr(sys, "last_value", None)
        self._let_go(None if unhandled is self._error_before else unhandled, is_abandoned=True)

    def _let_go(self, error: BaseException | None, *, is_abandoned: bool = False) -> None:
        try:
            self._emit(Closed(error, is_abandoned))  # First, or a signal's echo would kill the journal's last write.
        finally:
            self.signals.release()
            self.sibling.close()
            self.tracker.close()
