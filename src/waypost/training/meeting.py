"""What the ranks tell each other between two steps."""

from __future__ import annotations

from typing import Any

import msgspec

from waypost.cluster.channel import connected
from waypost.cluster.gates import Gate, LockstepGate, StopGate
from waypost.recovery.tier.tier import Due
from waypost.training.core import Core
from waypost.training.guard import Alarm
from waypost.training.observer import Metrics, Observer


class News(msgspec.Struct, array_like=True):
    """What one rank brings to a meeting, and what all take from it."""

    alarm: Alarm | None = None
    signal: str | None = None
    save: bool = False
    """For a new best, or because the location is behind."""
    save_locally: bool = False
    metrics: dict[str, Any] = {}
    has_watched: bool = False
    """Whether the guard has been given any of its metrics."""
    stop: bool = False
    mistake: str | None = None
    """Why the job must end, once it has saved this step."""
    is_time: bool = False


def pool(each: list[News]) -> News:
    """The earliest alarm, any signal, any request to save, and the lowest rank's word on each metric."""
    alarms = [(news.alarm.step, rank, news.alarm) for rank, news in enumerate(each) if news.alarm]
    alarm = None
    if alarms:
        step, rank, alarm = min(alarms, key=lambda found: found[:2])
        if len(each) > 1 and not alarm.is_of_replicas:
            alarm = Alarm(step, f"{alarm.cause} on rank {rank}", alarm.skips)
    return News(
        alarm,
        next((news.signal for news in each if news.signal), None),
        any(news.save for news in each),
        any(news.save_locally for news in each),
        {name: value for news in reversed(each) for name, value in news.metrics.items()},
        any(news.has_watched for news in each),
        any(news.stop for news in each),
        is_time=any(news.is_time for news in each),
    )


class Meetings:
    """Ranks pass most boundaries without waiting for each other. They meet only where one of them has news."""

    def __init__(self, core: Core, observer: Observer) -> None:
        self._core, self._observer, self._ranks = core, observer, core.ranks
        self._gate: Gate | LockstepGate | None = None
        self._told_names: set[str] = set()
        """Of the metrics that this rank has brought to a meeting."""
        self._stop_gate: StopGate | None = None

    def agree(self, step: int, metrics: Metrics, own: News, *, is_due: bool, local: Due) -> News:
        """Call on every rank after every step; all get the same. `own` has this rank's signal, stop and timer."""
        core, observer = self._core, self._observer
        own.save, own.save_locally = core.is_behind(), local.by_clock
        self._forget_an_unsaved_best()
        # Unless all meet now, state from after a spike could be saved.
        must_meet = observer.guard and (is_due or (local.by_step and local.needs_meeting))
        if self._gate and not must_meet:
            has_news = own.signal or own.stop or own.save or own.is_time or (local.by_clock and local.needs_meeting)
            has_news = bool(has_news or observer.alarm(wait=False) or self._has_news_for_best(metrics))
            with connected("maybe_save()"):
                if not self._gate.must_meet(wanted=has_news, snapshot=local.by_clock and not local.needs_meeting):
                    return News(save_locally=self._gate.is_at_snapshot)
        return self._meet(step, metrics, own)

    def _has_news_for_best(self, metrics: Metrics) -> bool:
        """A metric that ranks may be a new best, and one with a new name may be a misspelling of such a metric."""
        if (best := self._core.best) is None:
            return False
        names = self._observer.metric_names(metrics)
        return self._observer.has_refusal or not (names <= self._told_names and names.isdisjoint(best.names))

    def _forget_an_unsaved_best(self) -> None:
        core = self._core
        if core.best and core.last_save(at_location=True) is not core.tier.last(at_location=True):
            core.best.forget()

    def _meet(self, step: int, metrics: Metrics, own: News) -> News:
        gate, self._gate = self._gate, None

        def settle(each: list[News]) -> News:
            if gate:
                gate.remove()
            return self._judged(pool(each))

        with self._ranks.operation(f"maybe_save(step={step})") as operation:
            self._observer.refuse_bad_metrics()
            own.metrics = self._observer.metrics(metrics) if self._core.best else {}
            own.alarm, own.has_watched = self._observer.alarm(wait=True), self._observer.has_watched
            agreed = operation.agree(own, settle, types=(News, News))
        self._told_names |= own.metrics.keys()
        values, key = self._ranks.job().channel.values, operation.own_key("gate")
        # A new best must be saved at its own step, so no rank may pass a boundary before all have spoken.
        self._gate = LockstepGate(values, key, operation.size) if self._core.best else Gate(values, key)
        return agreed

    def has_new_best(self, step: int) -> bool:
        """Call on every rank, between two boundaries."""
        with self._ranks.operation(f"observe() after step {step}") as operation:
            own = News(metrics=self._observer.metrics(None), alarm=self._observer.alarm(wait=True), has_watched=True)
            return operation.agree(own, lambda each: self._judged(pool(each)).save, types=(News, bool))

    def _judged(self, news: News) -> News:
        """On the first rank, which alone knows the run's best."""
        core = self._core
        if not news.has_watched and core.tier.has_saved:
            self._observer.warn_of_an_idle_guard()
        if core.best and not news.alarm:
            self._forget_an_unsaved_best()
            news.save |= core.best.is_new(news.metrics)
            news.mistake = core.best.misspelling()
        return news

    def must_stop_at_save(self, step: int, *, wanted: bool) -> bool:
        """Call on every rank after starting a save. It is True for the same step on all, and never waits."""
        if self._stop_gate is None:
            channel = self._ranks.job().channel
            self._stop_gate = StopGate(channel.values, channel.new_key())
        with connected("save()"):
            return self._stop_gate.must_stop(step, wanted=wanted)

    def start_over(self) -> None:
        """The steps may go back, and the ranks may have been interrupted at different ones."""
        self._gate = self._stop_gate = None
