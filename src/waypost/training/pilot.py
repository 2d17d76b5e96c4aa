"""What a Checkpointer does between two steps: save, roll back, stop, or nothing."""

from __future__ import annotations

import logging
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from waypost.engine.checkpoint import Checkpoint
from waypost.engine.estimate import staging_needs
from waypost.engine.load import Loaded
from waypost.engine.pending import PendingSave
from waypost.engine.save import Remarks
from waypost.engine.stage import Staging
from waypost.errors import CheckpointError, Preempted, SpikeError, StorageError
from waypost.format import sealed
from waypost.recovery import hooks
from waypost.recovery.tier.tier import Tier
from waypost.state.markers import Trainable, trained_names
from waypost.training.best import Best
from waypost.training.guard import Alarm, Guard
from waypost.training.meeting import Meetings, News
from waypost.training.observer import Observer
from waypost.training.restoring import Restoring
from waypost.training.saves import Saves
from waypost.training.schedule import Schedule
from waypost.training.signals import StopSignals
from waypost.training.survey import find

log = logging.getLogger("waypost")
Metrics = Mapping[str, Any] | None


@dataclass(kw_only=True)
class Pilot:
    state: MutableMapping[str, Any]
    config: bytes | None
    guard: Guard | None
    schedule: Schedule
    local_schedule: Schedule
    signals: StopSignals
    observer: Observer
    best: Best | None
    meetings: Meetings
    restoring: Restoring
    staging: Staging
    saves: Saves
    tier: Tier | None

    def __post_init__(self) -> None:
        self.completed: int | None = None
        """The step that `steps()` goes on from; None until something is resumed."""
        self.restores = self._size = 0
        self._has_staged = self._has_stepped = self._owes_upload = self._has_warned = False
        self._saved_metrics: set[str] = set()
        self._trained_on: int | None = None  # The world size, once this is a training job and not a look.
        timed = self.schedule.is_timed or self.local_schedule.is_timed
        self._needs_meetings = bool(timed or self.guard or self.best or self.signals.signals)
        self.restoring.on_loaded = self._loaded
        self._warm()

    def resume(self, step: int | None) -> int:
        failure = self.saves.settle(forgive=True)
        is_first, self._size = self.completed is None, self.meetings.size
        hooks.restoring()
        loaded = self.restoring.resume(step, at=self.completed, initialise=not hooks.is_rescue())
        if summary := loaded.summary:
            # With a tier, the location's schedule counts from the location's last commit.
            behind = 0.0
            if self.tier and self.tier.is_ahead:
                behind = summary.trained_seconds - (loaded.shared.trained_seconds if loaded.shared else 0.0)
                self._owes_upload = self.schedule.was_due_between(
                    loaded.shared.step if loaded.shared else 0, summary.step
                )
            age_s = sealed.seconds_since(summary.created) + behind
            self.schedule.resumed(age_s=age_s, trained_s=summary.trained_seconds, restarts=summary.restarts + is_first)
            self.schedule.cost_s = self.schedule.cost_s or summary.stall_seconds or None
        self.observer.begin_step()
        hooks.restored()
        if hooks.is_rescue():
            self.finish()
            self.close(ended_well=True)
            raise SystemExit(0)
        self._warm()
        if failure:
            raise failure
        assert self.completed is not None
        return self.completed

    def _loaded(self, loaded: Loaded) -> None:
        local_only = self.tier.restored(loaded) if self.tier else False
        checkpoint = Checkpoint(loaded.stored) if loaded.stored else None
        self.saves.resumed(checkpoint, loaded.summary.epoch if loaded.summary else None, local_only=local_only)
        self.observer.restored()
        if self.best:
            self.best.forget()
        self.completed = loaded.summary.step if loaded.summary else 0
        self.restores += 1

    def save_by_hand(self, step: int, metrics: Metrics, *, in_steps: bool) -> PendingSave:
        self._reached(step, metrics)
        try:
            # A loop that never calls maybe_save has no other place to stop.
            if self.signals.signals and not in_steps and (agreed := self._meet(step, metrics)).signal:
                self._stop(step, metrics, agreed.signal)
            return self._save(step, metrics, scheduled=False)
        finally:
            if not in_steps:
                self.observer.begin_step()

    def between_steps(self, step: int, metrics: Metrics, *, in_steps: bool, is_last: bool) -> PendingSave | None:
        hooks.step_done(step)
        if not self._has_stepped:
            self._has_stepped = True
            self._warm()  # The optimizers have their state now.
        if self._owes_upload:  # The job failed between a local save and its upload.
            self._owes_upload = False
            self._upload_newest(scheduled=True)
        self._reached(step, metrics)
        due, due_locally = is_last or self.schedule.is_due_at(step), self.local_schedule.is_due_at(step)
        agreed = News()
        # Unless all meet now, state from after a spike could be saved, or a best metric be seen a step late.
        if self._needs_meetings and (
            self.best or (self.guard and (due or due_locally)) or self.meetings.is_called(wish=self._has_news())
        ):
            agreed = self._meet(step, metrics)
        try:
            if agreed.alarm and self._handle(agreed.alarm, may_roll_back=in_steps):
                assert self.completed is not None
                if agreed.signal:
                    self._stop(self.completed, None, agreed.signal)
                return None
            if agreed.signal and not is_last:
                self._stop(step, metrics, agreed.signal)
            if is_last:
                hooks.pause()
            if due or agreed.save:
                return self._save(step, metrics, scheduled=not is_last)
            if due_locally or agreed.save_locally:
                return self._save(step, metrics, scheduled=True, durable=False)
            return None
        finally:
            self.observer.begin_step()

    def _reached(self, step: int, metrics: Metrics) -> None:
        self._size = self._size or self.meetings.size
        if self.meetings.size != self._size:
            raise ValueError(
                f"This Checkpointer resumed or saved as one of {self._size} ranks, and the process group has changed "
                "since. Resume after init_process_group(), and save before destroy_process_group()."
            )
        if self.completed is not None:
            self.completed = step
        self.observer.end_step(step, metrics)
        for trainable in find(self.state, Trainable).values():
            trained_names(trainable)  # A parameter may train between two saves only.

    def _timers(self) -> tuple[bool, bool]:
        """Whether it is time to save, and to save locally. A timed save waits for its turn rather than stall."""
        saver = self.saves.saver
        if not (self.schedule.is_timed or self.local_schedule.is_timed) or saver.busy or self.meetings.rank != 0:
            return False, False
        self.schedule.cost_s = saver.cost_s or self.schedule.cost_s
        return not self.saves.busy and self.schedule.is_time(), self.local_schedule.is_time()

    def _has_news(self) -> bool:
        return bool(self.signals.received or self.observer.alarm(wait=False) or any(self._timers()))

    def _meet(self, step: int, metrics: Metrics) -> News:
        def news() -> News:
            given = self.observer.metrics(metrics) if self.best else {}
            return News(
                self.observer.alarm(wait=True), self.signals.received, *self._timers(), given, self.observer.has_watched
            )

        def decide(agreed: News) -> None:
            if self.guard and not agreed.has_watched and self._has_staged and not self._has_warned:
                self._has_warned = True
                log.warning("The guard watches %s, but no rank has observed any.", " and ".join(self.guard.metrics))
            if self.best and not agreed.alarm:
                if self.saves.durable.has_failed:
                    self.best.forget()
                agreed.save |= self.best.is_new(agreed.metrics)

        return self.meetings.meet(step, news, decide)

    def _handle(self, alarm: Alarm, *, may_roll_back: bool) -> bool:
        """Returns whether the state was rolled back."""
        assert self.guard is not None
        what = f"At step {alarm.step}, {alarm.cause}."
        if self.guard.action == "warn":
            self.observer.set_alarm(None)
            log.warning("%s", what)
            return False
        self.observer.set_alarm(alarm)  # So that a save after the error is caught is marked on every rank.
        hooks.pause()
        if failure := self.saves.settle(forgive=True):
            raise failure
        last = self.saves.staged.last
        if last and last.step >= alarm.step > 0 and self.saves.staged.holding(last.step):
            self.restoring.disown(last.wait(), alarm)
        if self.guard.action == "stop":
            raise SpikeError(
                f"{what} The guard stopped training; the checkpoints before that step are intact. If it happens "
                "again right after a restart, go back further with resume(step=...)."
            )
        if not may_roll_back:
            raise SpikeError(f"{what} A rollback needs the loop of steps(); the healthy checkpoints are intact.")
        hooks.restoring()
        self.restoring.roll_back(alarm, self.guard.max_rollbacks)
        hooks.restored()
        return True

    def _stop(self, step: int, metrics: Metrics, signal_name: str) -> None:
        hooks.pause()
        try:
            self._save(step, metrics, scheduled=False)
        except CheckpointError as error:
            # An earlier save's failure must not keep the job from ending well, if this one commits.
            if not self.saves.durable.holding(step):
                raise
            log.warning("%s", error)
        self.wait()
        self.signals.received = None
        if self.meetings.rank == 0:
            log.warning("Stopping on %s; step %d is saved.", signal_name, step)
        raise Preempted(step)

    def _save(self, step: int, metrics: Metrics, *, scheduled: bool, durable: bool = True) -> PendingSave:
        if same := (self.saves.durable if durable else self.saves.staged).holding(step):
            self._warn_of_late_metrics(step, metrics)
            return same
        self._has_staged, self._trained_on = True, self.meetings.size
        self.local_schedule.saving()
        if durable:
            self.schedule.saving()
        remarks = Remarks(
            metrics=partial(self._metrics_to_save, metrics),
            healthy=self.observer.is_healthy(),
            own=self.observer.own_state,
            config=self.config,
            trained_seconds=self.schedule.trained_s,
            restarts=self.schedule.restarts,
        )
        return self.saves.start(self.state, step, remarks, scheduled=scheduled, durable=durable)

    def _metrics_to_save(self, given: Metrics) -> dict[str, Any]:
        metrics = self.observer.metrics(given)
        self._saved_metrics = set(metrics)
        return metrics

    def _warn_of_late_metrics(self, step: int, given: Metrics) -> None:
        if self.best and (late := self.best.names.intersection(self.observer.metrics(given)) - self._saved_metrics):
            self.best.forget()
            log.warning(
                "Step %d was saved before %s was given, so Keep cannot rank it. Give metrics before the step's save.",
                *(step, " and ".join(sorted(late))),
            )

    def _upload_newest(self, *, scheduled: bool) -> None:
        last = self.saves.staged.last
        if self.tier and self.tier.is_ahead and last and self.saves.staged.holding(last.step):
            self._save(last.step, None, scheduled=scheduled)

    def wait(self) -> None:
        hooks.pause()
        if failure := self.saves.settle(forgive=False):
            raise failure

    def finish(self) -> None:
        """Training is done, perhaps already in a local checkpoint that this process only resumed from."""
        self.wait()
        if self.best and self.best.unseen and self._has_stepped and self.meetings.rank == 0:
            log.warning("Keep ranks by %s, which no rank has given.", " and ".join(sorted(self.best.unseen)))
            self.best.unseen.clear()
        self._trained_on = self.meetings.size
        self._upload_newest(scheduled=False)
        self.wait()

    def close(self, *, ended_well: bool) -> None:
        try:
            self.wait()
            # Without its process group, as after destroy_process_group(), a rank must not upload alone.
            if self.tier and ended_well and self._trained_on is not None:
                if self._trained_on == self.meetings.size:
                    self.finish()
                with suppress(StorageError):
                    self.tier.clear()
        finally:
            self.signals.release()
            if not self.saves.busy:
                self.staging.release()
                if self.tier:
                    self.tier.nodes.close()

    def _warm(self) -> None:
        if not self._has_staged:
            size, on_gpu = staging_needs(self.state)
            self.staging.memory.warm(size, pin=on_gpu)
