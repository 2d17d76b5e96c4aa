"""One rank's metrics, step by step, and what the guard makes of them."""

from __future__ import annotations

import logging
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from waypost.events import Observed, ReplicasDiffer
from waypost.state.markers import EPOCHS, EPOCHS_KEY, PerRank
from waypost.state.small_values import check_metric, plain_metrics
from waypost.state.survey import find
from waypost.training.guard import Alarm, Guard, Reading, Watch, fullest

log = logging.getLogger("waypost")
Metrics = Mapping[str, Any] | None


class Observer:
    def __init__(self, state: Mapping[str, Any], guard: Guard | None) -> None:
        self._state, self.guard, self._has_warned = state, guard, False
        self._unreported: dict[str, Reading] = {}
        self._arriving: deque[tuple[int, dict[str, Reading]]] = deque()
        self._watch = Watch(guard) if guard else None
        self._epochs: dict[str, Any] = {}
        self.own_state: dict[str, Any] = {"guard": PerRank(self._watch, on_resize=fullest)} if self._watch else {}
        self._refusal: Exception | None = None
        self._left_out: set[str] = set()
        self._latest: dict[str, Reading] = {}
        self._unwatched: list[Reading] = []
        self._positions: dict[str, int] = {}
        self.begin_step()

    def follow_epochs(self, own: PerRank[Any], epochs: Any) -> None:
        """From now on, saves have the place in the epochs, and the guard can skip their batches."""
        self.own_state[EPOCHS], self._epochs = own, {EPOCHS_KEY: epochs}

    def streams(self) -> dict[str, Any]:
        """By key, whatever has a `position` and can `skip`. A script that has `Batches` has imported the class."""
        module = sys.modules.get("waypost.data.batches")
        return (find(self._state, module.Batches) if module else {}) | self._epochs

    def observe(self, metrics: Mapping[str, Any]) -> None:
        readings = [Reading(name, value) for name, value in metrics.items()]
        self._latest.update(zip(metrics, readings, strict=True))
        self._unreported.update(zip(metrics, readings, strict=True))
        if self._watch:
            self._unwatched += readings

    def usable(self, step: int, given: Metrics, *, is_first: bool) -> Metrics:
        """`given` without what is no metric. At the first step that is refused; later it would cost the job."""
        if given is None:
            return None
        kept = {}
        for name, value in given.items() if isinstance(given, Mapping) else [(None, given)]:
            try:
                if isinstance(given, Mapping):
                    check_metric(name, value)
                    kept[name] = value
                else:
                    plain_metrics(given)
            except TypeError as error:
                if is_first:
                    self._refusal = error
                elif str(name) not in self._left_out:
                    self._left_out.add(str(name))
                    log.warning("%s It is left out, at step %d and from there on.", error, step)
        return kept

    def refuse_at_the_next_step(self, error: Exception) -> None:
        self._refusal = error

    @property
    def has_refusal(self) -> bool:
        return self._refusal is not None

    def refuse_bad_metrics(self) -> None:
        """Call where all ranks learn of the error."""
        refusal, self._refusal = self._refusal, None
        if refusal:
            raise refusal

    def begin_step(self) -> None:
        self._latest.clear()
        if self._watch:
            self._positions = {name: stream.position for name, stream in self.streams().items()}

    def end_step(self, step: int, given: Mapping[str, Any] | None) -> None:
        """What has been observed so far belongs to `step`, and so do the metrics that came with it."""
        if self._watch and isinstance(given, Mapping):
            with suppress(TypeError):  # A bad metric is raised by the save, where all ranks learn of it.
                self.observe({name: value for name, value in given.items() if name not in self._latest})
        for name, value in given.items() if isinstance(given, Mapping) else ():
            with suppress(TypeError):
                self._unreported[name] = Reading(name, value)
        if self._unreported:
            self._arriving.append((step, self._unreported))
            self._unreported = {}
        if self._watch and self._unwatched:
            streams = self.streams()
            skips = {
                name: (start, streams[name].position) for name, start in self._positions.items() if name in streams
            }
            scaled = any(scaler.is_enabled() for scaler in find(self._state, torch.amp.GradScaler).values())
            self._watch.add(step, self._unwatched, skips, scaled=scaled)
            self._unwatched = []

    def arrived(self, *, wait: bool) -> Iterator[Observed]:
        """The metrics of the steps that have ended, once each, as far as they are on the host."""
        while self._arriving and (wait or all(each.is_ready() for each in self._arriving[0][1].values())):
            step, readings = self._arriving.popleft()
            with suppress(TypeError):
                yield Observed(step, {name: reading.value() for name, reading in readings.items()})

    def metrics(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        """This step's metrics. This waits for those that are on a device."""
        return {**{name: reading.value() for name, reading in self._latest.items()}, **plain_metrics(given)}

    def metric_names(self, given: Metrics) -> set[str]:
        """Those of `metrics`, without a wait."""
        return {*self._latest, *(given or ())}

    def alarm(self, *, wait: bool) -> Alarm | None:
        if self._watch is None:
            return None
        self._watch.catch_up(wait=wait)
        return self._watch.alarm

    @property
    def has_watched(self) -> bool:
        return self._watch is not None and self._watch.has_readings

    def is_healthy(self) -> bool:
        self.alarm(wait=True)
        return self._watch is None or self._watch.healthy

    def set_alarm(self, alarm: Alarm | None) -> None:
        if self._watch:
            self._watch.alarm = alarm

    def replicas_differ(self, found: ReplicasDiffer) -> None:
        """On any thread. An earlier alarm stands."""
        if self.guard and self.guard.replicas and self._watch and self._watch.alarm is None:
            self._watch.alarm = Alarm(found.step, found.description, {}, is_of_replicas=True)

    def warn_of_an_idle_guard(self) -> None:
        if self.guard and not self._has_warned:
            self._has_warned = True
            log.warning("The guard watches %s, but no rank has observed any.", " and ".join(self.guard.metrics))

    def restored(self) -> None:
        """The state has been loaded, so what was observed before is of another history."""
        self._arriving.clear()
        if self._watch:
            self._watch.restored()
        self.forget_the_step()

    def forget_the_step(self) -> None:
        self._unwatched, self._unreported = [], {}
        self.begin_step()
