"""One rank's metrics, step by step: what the guard makes of them, and whether one is the run's best."""

from __future__ import annotations

import logging
import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from waypost.data import Batches
from waypost.errors import StorageError
from waypost.events import Observed
from waypost.run.leases import in_force
from waypost.run.marks import Marks
from waypost.run.pruning import LineReader
from waypost.run.retention import Keep, metric_names, rankings, usable
from waypost.state.markers import PerRank
from waypost.state.small_values import plain_metrics
from waypost.state.survey import find
from waypost.storage.base import Store
from waypost.training.guard import Alarm, Guard, Reading, Watch, fullest

log = logging.getLogger("waypost")


class Observer:
    def __init__(self, state: Mapping[str, Any], guard: Guard | None) -> None:
        self._state = state
        self._unreported: dict[str, Reading] = {}
        self._arriving: deque[tuple[int, dict[str, Reading]]] = deque()
        self._watch = Watch(guard) if guard else None
        self.own_state = {"guard": PerRank(self._watch, on_resize=fullest)} if self._watch else {}
        self._latest: dict[str, Reading] = {}
        self._unwatched: list[Reading] = []
        self._positions: dict[str, int] = {}
        self.begin_step()

    def observe(self, metrics: Mapping[str, Any]) -> None:
        readings = [Reading(name, value) for name, value in metrics.items()]
        self._latest.update(zip(metrics, readings, strict=True))
        self._unreported.update(zip(metrics, readings, strict=True))
        if self._watch:
            self._unwatched += readings

    def begin_step(self) -> None:
        self._latest.clear()
        if self._watch:
            self._positions = {name: stream.position for name, stream in find(self._state, Batches).items()}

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
            streams = find(self._state, Batches)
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

    def raise_alarm(self, alarm: Alarm) -> None:
        """On any thread. An earlier one stands."""
        if self._watch and self._watch.alarm is None:
            self._watch.alarm = alarm

    def restored(self) -> None:
        """The state has been loaded, so what was observed before is of another history."""
        self._unwatched, self._unreported = [], {}
        self._arriving.clear()
        if self._watch:
            self._watch.restored()
        self.begin_step()


def _letters(name: str) -> str:
    return re.sub(r"[-_/. ]", "", name).casefold()


class Best:
    """Used by the first rank only."""

    def __init__(self, store: Store, keep: Keep, is_first_rank: Callable[[], bool] = lambda: True) -> None:
        self._store, self._line, self._is_first_rank = store, LineReader(store), is_first_rank
        self._rankings = rankings(keep)
        self.names = {ranking.metric for ranking in self._rankings}
        self._unseen, self._given, self._new = set(self.names), set[str](), set[str]()
        self.forget()

    def _look_for_unseen(self) -> set[str]:
        """The metrics that no rank has given, that no checkpoint has, and that no follower may yet score."""
        if self._unseen and self._is_first_rank():
            try:
                is_followed = any(lease.first_step is not None for lease in in_force(Marks(self._store).leases))
                stored = set(metric_names(usable(self._line.current().values())))
            except StorageError:
                return set()
            self._unseen -= stored
            self._given |= stored
            return set() if is_followed else self._unseen
        return set()

    def _complaint(self, names: Iterable[str]) -> str:
        return (
            f"Keep ranks by {' and '.join(sorted(names))}, which no rank has given, so it has deleted nothing. "
            f"The metrics that were given are: {', '.join(sorted(self._given)) or 'none'}."
        )

    def misspelling(self) -> str | None:
        """What to raise, if a metric that has just come differs from a wanted one only in case or separators.

        Any other name that is unseen may yet come, and must not end the job.
        """
        new, self._new = {_letters(name): name for name in self._new}, set()
        alike = {name: new[_letters(name)] for name in self._unseen if _letters(name) in new}
        if alike and (wrong := alike.keys() & self._look_for_unseen()):
            return f"{self._complaint(wrong)} Give Keep the name {alike[min(wrong)]!r}."
        return None

    def report_unseen(self) -> None:
        """At the end of training. It raises nothing, since the script may have work left, or score them later."""
        if unseen := self._look_for_unseen():
            log.error("%s Give Keep one of those, or score the checkpoints.", self._complaint(unseen))
            self._unseen = set()

    def forget(self) -> None:
        """What was noted may not be on the line any more."""
        self._scores = dict.fromkeys(self._rankings, math.inf)

    def _beats(self, metrics: Mapping[str, Any]) -> bool:
        return any((score := each.score(metrics)) is not None and score < best for each, best in self._scores.items())

    def _note(self, metrics: Mapping[str, Any]) -> None:
        for ranking, best in self._scores.items():
            score = ranking.score(metrics)
            self._scores[ranking] = best if score is None else min(best, score)

    def is_new(self, metrics: Mapping[str, Any]) -> bool:
        """Whether `metrics` has a new best, which from now on counts as saved."""
        if self._unseen:
            self._unseen -= metrics.keys()
            self._new = metrics.keys() - self._given
            self._given |= self._new
        if not self._beats(metrics):
            return False
        with suppress(StorageError):  # Then try to save; that save will report the outage.
            for decision in self._line.line():
                if decision.candidate.healthy and not decision.candidate.damaged:
                    self._note(decision.candidate.metrics)
        is_new = self._beats(metrics)
        self._note(metrics)
        return is_new
