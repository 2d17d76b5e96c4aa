"""Saving a Checkpointer's state at a step, with all that the loop knows of that step."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from waypost.errors import CheckpointError, StorageError
from waypost.recovery import hooks
from waypost.saving.host_memory import staging_needs
from waypost.saving.pending import PendingSave
from waypost.saving.save import SaveDetails
from waypost.saving.schedule import Schedule
from waypost.saving.snapshot import Staging
from waypost.state.tracker import Tracker
from waypost.training.core import Saves
from waypost.training.observer import Best, Observer

log = logging.getLogger("waypost")
Metrics = Mapping[str, Any] | None


@dataclass(kw_only=True)
class StepSaver:
    state: Mapping[str, Any]
    config: bytes | None
    schedule: Schedule
    local_schedule: Schedule
    observer: Observer
    best: Best | None
    tracker: Tracker
    staging: Staging
    saves: Saves

    def __post_init__(self) -> None:
        self.has_staged = False
        self.provisional: int | None = None
        """The step that was last saved because a clock said so, which the script could not foresee."""
        self._saved_metrics: set[str] = set()

    def warm(self) -> None:
        if not self.has_staged:
            size, on_gpu = staging_needs(self.state)
            self.staging.memory.warm(size, pin=on_gpu)

    def rehearse(self, *, has_trained: bool) -> None:
        self.saves.saver.rehearse(self.state, self._details(None), has_trained=has_trained)

    def start(self, step: int, metrics: Metrics, *, scheduled: bool, durable: bool = True) -> PendingSave | None:
        same = (self.saves.durable if durable else self.saves.staged).holding(step)
        if same and (scheduled or step != self.provisional):
            self._warn_of_late_metrics(step, metrics)
            return same
        details = self._details(metrics, durable=durable)
        self.has_staged, self.provisional = True, None
        self.local_schedule.saving()
        if durable:
            self.schedule.saving()
        return self.saves.start(self.state, step, details, scheduled=scheduled)

    def save_for_good(self, step: int, metrics: Metrics, *, despite_earlier: bool = False) -> PendingSave:
        """Return once `step` is at the location. The state stands still, so a tier that loses it costs nothing."""
        hooks.pause()
        while True:
            try:
                self.start(step, metrics, scheduled=False)
            except CheckpointError as error:
                # An earlier save's failure must not keep the job from ending well, if this one commits.
                if not (despite_earlier and self.saves.durable.holding(step)):
                    raise
                log.warning("%s", error)
            save = self.saves.durable.last
            assert save is not None
            try:
                save.wait()
            except StorageError:
                self.saves.settle(forgive=True)
                if self.saves.owes_the_location:
                    continue
                raise
            return save

    def _details(self, metrics: Metrics, *, durable: bool = True) -> SaveDetails:
        return SaveDetails(
            metrics=partial(self._metrics_to_save, metrics),
            healthy=self.observer.is_healthy(),
            own=self.observer.own_state,
            tracker=self.tracker,
            config=self.config,
            trained_seconds=self.schedule.trained_s,
            restarts=self.schedule.restarts,
            is_durable=durable,
        )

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
