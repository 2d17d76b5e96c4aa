"""Telling when a metric is the best that the run has had."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from waypost.catalog.pruning import Pruner
from waypost.catalog.retention import Keep, rankings
from waypost.errors import StorageError
from waypost.storage.base import Store


class Best:
    """Used by the first rank only."""

    def __init__(self, store: Store, keep: Keep) -> None:
        self._pruner = Pruner(store, keep)
        self._rankings = rankings(keep)
        self.names = {ranking.metric for ranking in self._rankings}
        self.unseen = set(self.names)
        self.forget()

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
        self.unseen -= metrics.keys()
        if not self._beats(metrics):
            return False
        with suppress(StorageError):  # Then try to save; that save will report the outage.
            for decision in self._pruner.line():
                if decision.candidate.healthy and not decision.candidate.damaged:
                    self._note(decision.candidate.metrics)
        is_new = self._beats(metrics)
        self._note(metrics)
        return is_new
