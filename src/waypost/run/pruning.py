"""Applying a retention policy to a run."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from waypost.errors import CorruptError, NotFoundError, StorageError
from waypost.format.record import Cut
from waypost.parallel import each
from waypost.run import leases, marks, retention, rules
from waypost.run.damage import verify
from waypost.run.line import Link, Run
from waypost.run.marks import metrics_of
from waypost.run.names import Folder
from waypost.run.retention import LAST_FINITE, UNRANKED, Candidate, Keep, Ranking, keeps_weights_only, reasons_to_keep
from waypost.run.retiring import NOT_THINNED, retire
from waypost.run.stored import Stored
from waypost.run.thinning import finish_thinning
from waypost.storage.base import Store
from waypost.units import format_bytes

log = logging.getLogger("waypost")


class Decision(NamedTuple):
    folder: Folder
    candidate: Candidate
    size_bytes: int
    reasons: list[str]
    """Why it stays; empty if it is to go."""

    @property
    def is_to_thin(self) -> bool:
        return keeps_weights_only(self.reasons) and not self.candidate.thinned

    @property
    def loses_files(self) -> bool:
        return not self.reasons or self.is_to_thin


def count_nonfinite(line: Sequence[Candidate], count: Callable[[int], int]) -> list[Candidate]:
    """`line`, with what retention must know of the steps whose save did not count their non-finite weights."""
    known = {each.step: each for each in line}
    for step in sorted((one.step for one in line if one.healthy and not (one.damaged or one.thinned)), reverse=True):
        if known[step].nonfinite is None:
            with suppress(CorruptError, NotFoundError):
                known[step] = known[step]._replace(nonfinite=count(step))
        if known[step].nonfinite == 0:
            break
    return list(known.values())


def _current(line: Sequence[Decision]) -> dict[int, Decision]:
    """By step. Of the saves of one step, the last whole one counts."""
    return {each.folder.step: each for each in sorted(line, key=lambda d: (not d.candidate.damaged, d.folder))}


class LineReader:
    """Remembers the records and claims that it has read, since they never change."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[Folder, tuple[Candidate, int]] = {}
        self._links: dict[int, Link] = {}
        self._scores: dict[str, dict[str, Any]] = {}
        self._marks: marks.Marks | None = None

    def look(self) -> Run:
        return Run(self._store, self._links)

    def _look_at(self, folder: Folder) -> tuple[Candidate, int] | None:
        if folder not in self._known:
            try:
                summary = Stored(self._store, folder).summary()
                candidate = Candidate(
                    folder.step,
                    metrics_of(summary),
                    healthy=summary.healthy,
                    nonfinite=summary.nonfinite,
                    thinned=summary.is_thinned,
                    unasked=summary.unasked,
                    has_mates=bool(summary.mates),
                )
                self._known[folder] = candidate, summary.size_bytes
            except NotFoundError:
                return None
            except CorruptError:
                return Candidate(folder.step, {}, damaged=True), 0
        return self._known[folder]

    def line(self) -> list[Decision]:
        """The checkpoints on the line, newest first and undecided. Of a step that was saved again, all are there."""
        folders = list(self.look().line_folders())
        self._known = {folder: self._known[folder] for folder in folders if folder in self._known}
        seen = each(self._look_at, folders, threads=self._store.hints.parallel)
        marked = self._marks = marks.Marks(self._store, self._scores)
        line = []
        for folder, found in zip(folders, seen, strict=True):
            if found is not None:
                candidate = found[0]._replace(
                    metrics={**found[0].metrics, **marked.scores(folder)},
                    pinned=marked.has(folder, marks.PIN),
                    damaged=found[0].damaged or marked.has(folder, marks.DAMAGED),
                )
                line.append(Decision(folder, candidate, found[1], []))
        return line

    def current(self) -> dict[Folder, Candidate]:
        """The line, with one save of each step."""
        return {each.folder: each.candidate for each in _current(self.line()).values()}


class Pruner(LineReader):
    def __init__(
        self,
        store: Store,
        keep: Keep | None,
        *,
        spare: bool = False,
        is_partial: bool = False,
        also_keep: Callable[[list[int]], Collection[int]] = lambda steps: (),
    ) -> None:
        """Without `keep`, it deletes only saves that nobody asked for.

        `is_partial`: the store is one node's, and holds only some of each checkpoint's shards.

        `also_keep` is a framework's rule: given the line's steps, oldest first, it returns those that it wants kept.
        """
        super().__init__(store)
        self._spare, self._is_partial, self._also_keep = spare, is_partial, also_keep
        self._keep, self.is_by_default = keep or retention.NEWEST_ONLY, keep is None
        self._read_back: Folder | None = None
        self._warned_of: Folder | None = None
        self._has_warned_of_unranked = False
        self._settled: set[Folder] = set()
        """Those that are known to be thinned to the end, or that cannot be."""
        self._stored_rules: tuple[list[str], rules.Rules | None] = [], None
        self._taken_over: list[Ranking] = []

    def _rules_of_the_run(self) -> rules.Rules | None:
        assert self._marks is not None
        if (keys := self._marks.rules) != self._stored_rules[0]:
            try:
                self._stored_rules = keys, rules.read(self._store, keys)
            except CorruptError as error:
                log.warning("%s This job's rules replace it.", error)
                self._stored_rules = keys, None
        return self._stored_rules[1]

    def _store_rules(self, check: Callable[[], None]) -> None:
        """So that a prune from outside, and a later job, know which checkpoint is the best."""
        assert self._marks is not None
        own = rules.Rules.of(self._keep, [*retention.rankings(self._keep), *self._taken_over], guarded=self._spare)
        if own != self._rules_of_the_run():
            check()
            with suppress(StorageError):  # A full disk needs the deletions most. The next commit tries again.
                rules.put(self._store, self._marks.rules, own)

    def _decide(self, coming: int | None) -> list[Decision]:
        """A decision for each checkpoint on the line, oldest first."""
        line = self.line()
        current = _current(line)

        def count(step: int) -> int:
            candidate, size_bytes = self._known[folder := current[step].folder]
            number = Stored(self._store, folder).count_nonfinite()
            self._known[folder] = candidate._replace(nonfinite=number), size_bytes
            return number

        candidates = [each.candidate for each in current.values()]
        candidates = candidates if self.is_by_default else count_nonfinite(candidates, count)
        decide = retention.reasons_by_default if self.is_by_default else partial(reasons_to_keep, self._keep)
        reasons = decide(candidates, spare=self._spare, coming=coming)
        for step in set(self._also_keep(sorted(current))) & current.keys():
            reasons[step].append("the framework's rule")
        sound, earlier = retention.usable(candidates), self._rules_of_the_run()
        self._taken_over = retention.taken_over(self._keep, earlier.rankings if earlier else (), sound)
        for ranking in self._taken_over:
            for best in retention.best_by(ranking, sound):
                reasons[best.step].append(ranking.as_the_runs)
        assert self._marks is not None
        spared = leases.spared(self._marks.leases, [d.folder for d in current.values()], is_full=coming is not None)
        if coming is not None and all(reasons.values()):
            reasons |= retention.to_give_up(
                self._keep, [c for c in sound if current[c.step].folder not in spared], reasons
            )
        for decision in line:
            if decision.folder in spared:
                decision.reasons.append(spared[decision.folder])
            if decision is current[decision.folder.step]:
                decision.reasons.extend(reasons[decision.folder.step])
            elif self.is_by_default and not decision.candidate.unasked:
                decision.reasons.append("asked for")
            elif decision.candidate.pinned or decision.candidate.damaged:
                decision.reasons.append("pinned" if decision.candidate.pinned else "damaged")
        return sorted(line, key=lambda decision: decision.folder)

    def is_sound(self, decisions: Sequence[Decision] | None = None) -> bool:
        """If the deletions would leave one checkpoint only, read it back. One that is damaged is marked so."""
        decisions = self._decide(None) if decisions is None else decisions
        left = [d.folder for d in decisions if not (d.loses_files or d.candidate.damaged or d.candidate.thinned)]
        if len(left) != 1 or left[0] == self._read_back or not any(each.loses_files for each in decisions):
            return True
        try:
            held = self._store.list(left[0].name).files if self._is_partial else None
            verify(Stored(self._store, left[0]), only=held)
        except CorruptError as error:
            log.warning("Step %d does not read back as it was saved, so an older one stays: %s", left[0].step, error)
            marks.put(self._store, left[0], marks.DAMAGED)
            return False
        self._read_back = left[0]
        return True

    def prune(self, check: Callable[[], None], *, head: Cut | None = None, coming: int | None = None) -> bool:
        """For the run's writer, whose state descends from `head`. Returns whether anything was deleted.

        `check` raises if the run is no longer the writer's.
        """
        while not self.is_sound(decisions := self._decide(coming)):
            pass
        if not self.is_by_default:
            self._store_rules(check)
        self._warn_of_unranked(decisions)
        has_deleted = False
        for decision in decisions:
            folder = decision.folder
            if LAST_FINITE in decision.reasons and self._warned_of != folder:
                self._warned_of = folder
                log.warning("The weights hold NaN or infinity after step %d, so that checkpoint stays.", folder.step)
            if decision.candidate.thinned and folder not in self._settled:
                finish_thinning(self._store, folder)
                self._settled.add(folder)
            if not decision.loses_files or (decision.is_to_thin and folder in self._settled):
                log.debug("Kept step %d: %s", folder.step, ", ".join(decision.reasons))
            elif head != Cut(folder.attempt, folder.step):
                check()  # Before each, because a successor may be continuing from this very checkpoint.
                has_deleted |= self._retire(decision)
        leases.remove_expired(self._store, self._marks.leases if self._marks else ())
        return has_deleted

    def _warn_of_unranked(self, decisions: Sequence[Decision]) -> None:
        waiting = [d.reasons for d in decisions if d.reasons and all(why.startswith(UNRANKED) for why in d.reasons)]
        if waiting and not self._has_warned_of_unranked:
            self._has_warned_of_unranked = True
            names = ", ".join(retention.metric_names(each.candidate for each in decisions)) or "none"
            log.warning("Keep deletes nothing for now, since %s. The run's metrics are: %s.", waiting[0][0], names)

    def _retire(self, decision: Decision) -> bool:
        assert self._marks is not None
        started, folder = time.monotonic(), decision.folder
        known = self._known.pop(folder, None)
        if why := retire(self._store, folder, self._marks, keep_weights=decision.is_to_thin):
            if why.startswith(NOT_THINNED):
                log.warning("Step %d stays whole: it was %s.", folder.step, why)
                self._settled.add(folder)
            self._known |= {folder: known} if known else {}
            return False
        left = self._look_at(folder) if decision.is_to_thin else None
        verb, place = ("Thinned", "in") if decision.is_to_thin else ("Deleted", "from")
        size = format_bytes(decision.size_bytes - (left[1] if left else 0))
        log.info(
            "%s step %d %s %s: %s in %.3f s",
            verb,
            folder.step,
            place,
            self._store.url,
            size,
            time.monotonic() - started,
        )
        return True
