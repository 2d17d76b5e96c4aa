"""Saving a Checkpointer's state at a step, with all that the loop knows of that step."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from waypost.errors import CheckpointError, StorageError
from waypost.events import Waiting
from waypost.format import sealed
from waypost.format.record import Summary
from waypost.saving.pending import PendingSave
from waypost.saving.schedule import Schedule
from waypost.saving.snapshot import SaveDetails
from waypost.training.core import Core
from waypost.training.observer import Best, Observer

log = logging.getLogger("waypost")
Metrics = Mapping[str, Any] | None


class _Collected(Mapping[str, Any]):
    """Made when it is first looked at: inside the save, which times that, and tells all ranks if it fails."""

    def __init__(self, collect: Callable[[], Mapping[str, Any]]) -> None:
        self._items = cache(collect)

    def __getitem__(self, name: str) -> Any:
        return self._items()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def __len__(self) -> int:
        return len(self._items())


@dataclass(kw_only=True)
class StepSaver:
    state: Mapping[str, Any]
    config: bytes | None
    schedule: Schedule
    local_schedule: Schedule
    observer: Observer
    best: Best | None
    core: Core

    def __post_init__(self) -> None:
        self.provisional: int | None = None
        """The step that was last saved because a clock said so, which the script could not foresee."""
        self._saved_metrics: set[str] = set()
        self.collect: Callable[[], Mapping[str, Any]] | None = None
        """For a framework, which builds what is saved anew each time. `state` then has only its live objects."""

    @property
    def items(self) -> Mapping[str, Any]:
        """For one save."""
        return _Collected(self.collect) if self.collect else self.state

    def start(self, step: int, metrics: Metrics, *, scheduled: bool, durable: bool = True) -> PendingSave | None:
        same = (self.core.durable if durable else self.core.staged).holding(step)
        if same and (scheduled or step != self.provisional):
            self._warn_of_late_metrics(step, metrics)
            return same
        details = self._details(durable)
        self.provisional = None
        self.local_schedule.saving()
        if durable:
            self.schedule.saving()
        return self.core.start(self.items, step, partial(self._metrics_to_save, metrics), details, scheduled=scheduled)

    def hold(self, step: int, metrics: Metrics) -> None:
        """Keep a snapshot in memory, if this process does that and can afford one now."""
        if self.core.held.is_due() and (details := self._details(durable=True)).healthy:
            self.core.held.take(self.items, step, partial(self.observer.metrics, metrics), details)

    def _details(self, durable: bool) -> SaveDetails:
        return SaveDetails(
            healthy=self.observer.is_healthy(),
            config=self.config,
            trained_seconds=self.schedule.trained_s,
            restarts=self.schedule.restarts,
            is_durable=durable,
        )

    def save_for_good(self, step: int, metrics: Metrics, *, despite_earlier: bool = False) -> PendingSave:
        """Return once `step` is at the location. The state stands still, so a tier that loses it costs nothing."""
        self.core.events.emit(Waiting())
        while True:
            try:
                self.start(step, metrics, scheduled=False)
            except CheckpointError as error:
                # An earlier save's failure must not keep the job from ending well, if this one commits.
                if not (despite_earlier and self.core.durable.holding(step)):
                    raise
                log.warning("%s", error)
            save = self.core.durable.last
            assert save is not None
            try:
                save.wait()
            except StorageError:
                self.core.settle(forgive=True)
                if self.core.owes_the_location:
                    continue
                raise
            return save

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

    def go_on_counting(self, resumed: Summary, at_location: Summary | None, *, is_restart: bool) -> bool:
        """Set the schedule by the checkpoint resumed. Returns whether the location has missed a save that was due."""
        behind_s, owes_upload, tier, schedule = 0.0, False, self.core.tier, self.schedule
        if tier and tier.is_ahead:  # The location's schedule counts from its own last commit.
            behind_s = resumed.trained_seconds - (at_location.trained_seconds if at_location else 0.0)
            uploaded = tier.owed or at_location
            owes_upload = schedule.was_due_between(uploaded.step if uploaded else 0, resumed.step)
        age_s = sealed.seconds_since(resumed.created) + behind_s
        schedule.resumed(age_s=age_s, trained_s=resumed.trained_seconds, restarts=resumed.restarts + is_restart)
        schedule.cost_s = schedule.cost_s or resumed.stall_seconds or None
        return owes_upload
