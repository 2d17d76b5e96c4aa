"""Applying a retention policy to a run."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial

import msgspec

from waypost.errors import CorruptError, NotFoundError, StorageError
from waypost.format.record import Cut
from waypost.run import leases, marks, retention, rules
from waypost.run.catalog import Catalog, Decision, by_step
from waypost.run.damage import verify
from waypost.run.index import RecordFacts
from waypost.run.names import Folder
from waypost.run.retention import LAST_FINITE, UNRANKED, Candidate, Keep, Ranking, reasons_to_keep
from waypost.run.retiring import NOT_THINNED, retire
from waypost.run.stored import Stored
from waypost.run.thinning import finish_thinning
from waypost.storage.base import Store
from waypost.units import format_bytes

log = logging.getLogger("waypost")

_NEWEST_CONFIRMED = 8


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


class Pruner(Catalog):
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
        own = rules.Rules.of(self._keep, self._rankings, guarded=self._spare)
        if own != self._rules_of_the_run():
            check()
            with suppress(StorageError):  # A full disk needs the deletions most. The next commit tries again.
                rules.put(self._store, self._marks.rules, own)

    def _decide(self, coming: int | None) -> list[Decision]:
        """A decision for each checkpoint on the line, oldest first.

        The index may be out of date, so nothing goes until its own record has been read, and so have the records of
        the checkpoints that take its place: the newest, the best, and the last with finite weights.
        """
        while True:
            decisions = self._judge(coming)
            if not any(each.loses_files for each in decisions):
                return decisions
            current = by_step(decisions)
            whole = [each for each in retention.usable(d.candidate for d in current.values()) if not each.thinned]
            vital = [each.folder for each in decisions if each.loses_files or LAST_FINITE in each.reasons]
            vital += [current[each.step].folder for each in whole[:_NEWEST_CONFIRMED]]
            if self._confirm(vital + self._best_among(current, self._rankings)):
                return decisions

    @property
    def _rankings(self) -> list[Ranking]:
        return [*retention.rankings(self._keep), *self._taken_over]

    def _judge(self, coming: int | None) -> list[Decision]:
        line = self.line()
        current = by_step(line)

        def count(step: int) -> int:
            facts = self._known[folder := current[step].folder]
            number = Stored(self._store, folder).count_nonfinite()
            self._known[folder] = msgspec.structs.replace(facts, nonfinite=number)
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
            if decision.candidate.thinned and not (folder in self._settled or self._is_indexed_as_thinned(folder)):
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
        if left := self._look_at(folder) if decision.is_to_thin else None:
            self.note_new_record()
        verb, place = ("Thinned", "in") if decision.is_to_thin else ("Deleted", "from")
        size = format_bytes(decision.size_bytes - (left.size_bytes if isinstance(left, RecordFacts) else 0))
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
