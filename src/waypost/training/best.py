"""Whether a step's metrics are the best of the run so far, by what its `Keep` ranks."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from waypost.errors import StorageError
from waypost.run.catalog import Catalog
from waypost.run.leases import in_force
from waypost.run.marks import Marks
from waypost.run.retention import Keep, metric_names, rankings, usable
from waypost.storage.base import Store

log = logging.getLogger("waypost")


def _letters(name: str) -> str:
    return re.sub(r"[-_/. ]", "", name).casefold()


class Best:
    """Used by the first rank only."""

    def __init__(self, store: Store, keep: Keep, is_first_rank: Callable[[], bool] = lambda: True) -> None:
        self._store, self._catalog, self._is_first_rank = store, Catalog(store), is_first_rank
        self._rankings = rankings(keep)
        self.names = {ranking.metric for ranking in self._rankings}
        self._unseen, self._given, self._new = set(self.names), set[str](), set[str]()
        self.forget()

    def _look_for_unseen(self) -> set[str]:
        """The metrics that no rank has given, that no checkpoint has, and that no follower may yet score."""
        if self._unseen and self._is_first_rank():
            try:
                is_followed = any(lease.first_step is not None for lease in in_force(Marks(self._store).leases))
                stored = set(metric_names(usable(self._catalog.current().values())))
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
            for candidate in usable(self._catalog.current(self._rankings).values()):
                self._note(candidate.metrics)
        is_new = self._beats(metrics)
        self._note(metrics)
        return is_new
