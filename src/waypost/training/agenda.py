"""What this rank has to tell the others between two steps, and what follows from all that they tell."""

from __future__ import annotations

import logging

from waypost.training.guard import Guard
from waypost.training.meeting import News
from waypost.training.signals import StopSignals
from waypost.training.step_saver import Metrics, StepSaver

log = logging.getLogger("waypost")


class Agenda:
    def __init__(self, saver: StepSaver, guard: Guard | None, signals: StopSignals) -> None:
        self._core, self._observer, self._best = saver.core, saver.observer, saver.best
        self._schedule, self._local_schedule = saver.schedule, saver.local_schedule
        self._guard, self._signals, self._has_warned = guard, signals, False

    def has_news(self, *, wants_stop: bool) -> bool:
        return bool(self._signals.received or wants_stop or self._observer.alarm(wait=False) or any(self._timers()))

    def news(self, metrics: Metrics, *, wants_snapshot: bool, wants_stop: bool) -> News:
        given = self._observer.metrics(metrics) if self._best else {}
        is_time, is_time_locally = self._timers()
        return News(
            self._observer.alarm(wait=True),
            self._signals.received,
            is_time,
            is_time_locally or wants_snapshot,
            given,
            self._observer.has_watched,
            wants_stop,
        )

    def decide(self, agreed: News) -> None:
        if self._guard and not agreed.has_watched and self._core.has_staged and not self._has_warned:
            self._has_warned = True
            log.warning("The guard watches %s, but no rank has observed any.", " and ".join(self._guard.metrics))
        if self._best and not agreed.alarm:
            if self._core.durable.has_failed:
                self._best.forget()
            agreed.save |= self._best.is_new(agreed.metrics)
            agreed.mistake = self._best.misspelling()

    def _timers(self) -> tuple[bool, bool]:
        """Whether it is time to save, and to save locally. A timed save waits for its turn rather than stall."""
        core, saver = self._core, self._core.saver
        if saver.busy or core.ranks.rank != 0:
            return False, False
        self._schedule.cost_s = saver.cost_s or self._schedule.cost_s
        is_time = self._schedule.is_time() or core.owes_the_location or saver.owes_a_save
        return is_time and not core.uploads, not core.snapshots and self._local_schedule.is_time()
